"""Finds and reads instruction files: AGENTS.md, CLAUDE.md, rules, and what they import.

A project's files apply without trust. So their imports and links reach only what the file tools could read.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tierline.capabilities.workspace.access.boundary import WorkspaceBoundary
from tierline.capabilities.workspace.search.globs import filter_by_glob
from tierline.config.folder import ProjectFolder
from tierline.config.markdown_files import find_markdown_files, read_markdown
from tierline.config.merged_policy import build_policy
from tierline.core.errors import ToolError, UsageError
from tierline.core.json_values import replace_surrogates
from tierline.core.messages import ToolSpec
from tierline.core.tools import BoundCall, Tool
from tierline.foundation.files.front_matter import FrontMatterDocument
from tierline.foundation.files.user_files import FileProblem, UnusableFileError, is_folder, read_text
from tierline.foundation.system.dirs import claude_config_dir, codex_config_dir, user_config_dir, user_data_dir
from tierline.foundation.system.paths import real_path
from tierline.governance.policy.policy import Policy
from tierline.governance.policy.rule import Rule

MAX_INSTRUCTION_FILE = 64 << 10  # Bytes.
MAX_INSTRUCTIONS = 200_000  # Characters of all that goes with every request.
MAX_INSTRUCTION_FILES = 500  # Files and imports that are looked at for the system prompt, or for one folder.
MAX_IMPORT_DEPTH = 4

_OWN_NAMES = ("AGENTS.md", "AGENTS.override.md", "CLAUDE.md", "CLAUDE.local.md")
_CLAUDE_FILES = ("CLAUDE.md", ".claude/CLAUDE.md")
_DEPENDENCY_FOLDERS = frozenset(("node_modules", "site-packages", ".git"))  # What is there is not the project's word.
_CODE_BLOCK = r"^[ \t>]*(?P<fence>`{3,}+(?![^\n]*`)|~{3,}+).*?(?:^[ \t>]*(?P=fence)[`~]*[ \t]*$|\Z)"
_CODE_SPAN = r"(?<!`)(?P<ticks>`{1,3})(?!`)[^\n]{1,1000}?(?<!`)(?P=ticks)(?!`)"
_COMMENT = r"(?P<comment>^[ \t]*<!--(?:(?!<!--).)*?-->\n?)"
_IMPORT = r"(?<!\S)@(?P<path>(?:\\ |[^\s`]){1,1000})"
_MARKUP = re.compile(f"{_CODE_BLOCK}|{_CODE_SPAN}|{_COMMENT}|{_IMPORT}", re.MULTILINE | re.DOTALL)
_LOOKS_LIKE_PATH = re.compile(r"(\.{0,2}|~)/.+|.+\.md", re.IGNORECASE)


@dataclass(frozen=True)
class InstructionFile:
    file: Path
    title: str  # How the model is told of it. It has no absolute path, which would differ in a replay elsewhere.
    text: str

    def __str__(self) -> str:
        return f"From {self.title}:\n{self.text}"


@dataclass(frozen=True)
class PathRule:
    """A rule that applies only to the files that its `paths` name, from the folder `base`."""

    file: Path
    base: Path
    patterns: tuple[str, ...]
    is_personal: bool

    def applies_to(self, path: Path) -> bool:
        if not path.is_relative_to(self.base):
            return False
        names = [path.relative_to(self.base).as_posix()]
        excluded = any(filter_by_glob(names, pattern[1:]) for pattern in self.patterns if pattern.startswith("!"))
        globs = [pattern for pattern in self.patterns if not pattern.startswith("!")]
        return not excluded and any(filter_by_glob(names, glob + tail) for glob in globs for tail in ("", "/**"))


class InstructionReader:
    """`files` go with every request, the nearest last. `path_rules` and those further down wait for `files_for`."""

    def __init__(self, folder: ProjectFolder, workspace: Path, problems: list[FileProblem]) -> None:
        self._root = real_path(workspace)
        above = [self._root, *self._root.parents]
        top = next((each for each in above if os.path.lexists(each / ".git")), self._root)
        self._guard = _ImportGuard(folder, self._root, top)
        batch = _InstructionBatch(self._root, self._guard, problems)
        if folder.uses_personal_files:
            batch.add_personal_files()
        for each in reversed(above[: above.index(top) + 1]):
            batch.add_folder(each)
            problems += _misspelt_files(each)
        self.files = batch.files
        self.path_rules = batch.path_rules

    def files_for(self, paths: Iterable[Path], problems: list[FileProblem]) -> list[InstructionFile]:
        """What also applies to these files or folders of the workspace, as the disk has it now."""
        inside = [path for path in paths if self._root in path.parents]
        own = [path for path in inside if _DEPENDENCY_FOLDERS.isdisjoint(path.relative_to(self._root).parts)]
        folders = {each for path in own for each in (path, *path.parents) if self._root in each.parents}
        batch = _InstructionBatch(self._root, self._guard, problems, self.files)
        for each in sorted(filter(is_folder, folders)):
            if each != self._root / ".claude":  # Its CLAUDE.md is the workspace's own.
                batch.add_folder(each)
        for rule in (*self.path_rules, *batch.path_rules):
            if any(map(rule.applies_to, own)):
                batch.add(rule.file, is_personal=rule.is_personal, is_rule=True)
        return batch.files


class _InstructionBatch:
    """Files that the model gets together. The same file, or the same text, stands once."""

    def __init__(
        self, root: Path, guard: "_ImportGuard", problems: list[FileProblem], known: Iterable[InstructionFile] = ()
    ) -> None:
        self.files: list[InstructionFile] = []
        self.path_rules: list[PathRule] = []
        self._root = root
        self._guard = guard
        self._problems = problems
        self._seen = {real_path(one.file) for one in known}
        self._texts = {one.text for one in known}
        self._count = 0

    def add_personal_files(self) -> None:
        for file in (self._agents_file(codex_config_dir()), claude_config_dir() / "CLAUDE.md"):
            self.add(file, is_personal=True)
        self._add_rules(claude_config_dir() / "rules", self._root, is_personal=True)
        self.add(user_config_dir() / "AGENTS.md", is_personal=True)

    def add_folder(self, folder: Path) -> None:
        for file in (self._agents_file(folder), *(folder / name for name in _CLAUDE_FILES)):
            self.add(file, is_personal=False)
        rules = folder / ".claude/rules"
        if is_folder(rules) and (reason := self._guard.why_refused(rules, is_personal=False, is_import=False)):
            self._problems.append(FileProblem(rules, None, f"It links to {reason}. Put the rules themselves here."))
        else:
            self._add_rules(rules, folder, is_personal=False)
        self.add(folder / "CLAUDE.local.md", is_personal=False)

    def add(self, file: Path, *, is_personal: bool, is_rule: bool = False, depth: int = 0) -> None:
        if not os.path.lexists(file) or real_path(file) in self._seen:
            return
        try:
            self._check(file, is_personal)
            self._seen.add(real_path(file))
            text = read_markdown(file, MAX_INSTRUCTION_FILE).body if is_rule else read_text(file, MAX_INSTRUCTION_FILE)
            text, imports = _parse_markup(text, keeps_comments=not (is_rule or "CLAUDE" in file.name))
            self._keep(InstructionFile(file, replace_surrogates(self._title(file, is_personal)), text))
        except UnusableFileError as error:
            self._problems.append(error.problem)
            return
        for name in imports:
            self._add_import(file, name, is_personal, depth + 1)

    def _check(self, file: Path, is_personal: bool) -> None:
        self._count += 1
        if self._count > MAX_INSTRUCTION_FILES:
            message = f"Only {MAX_INSTRUCTION_FILES} files of instructions are read, and not this one. Remove some."
            raise UnusableFileError(file, None, message)
        if reason := self._guard.why_refused(file, is_personal=is_personal, is_import=False):
            raise UnusableFileError(file, None, f"It links to {reason}. Put the text itself here.")

    def _keep(self, found: InstructionFile) -> None:
        if not found.text or found.text in self._texts:
            return
        if sum(len(one.text) for one in (*self.files, found)) > MAX_INSTRUCTIONS:
            message = (
                f"It is left out, since instructions may have {MAX_INSTRUCTIONS:,} characters in all. Shorten some."
            )
            raise UnusableFileError(found.file, None, message)
        self._texts.add(found.text)
        self.files.append(found)

    def _add_import(self, importer: Path, written: str, is_personal: bool, depth: int) -> None:
        name = written.replace("\\ ", " ").partition("#")[0].rstrip(".,;:!?)*\"'")
        target = Path(os.path.normpath(real_path(importer).parent / os.path.expanduser(name)))
        if not os.path.isfile(target):  # noqa: PTH113 - Path.is_file raises where permission is lacking.
            if _LOOKS_LIKE_PATH.fullmatch(name):  # Any other is a person, a package or a decorator.
                message = f"It imports {name:.200}, which is not a file. Correct that, or put it in backticks."
                self._problems.append(FileProblem(importer, None, message, minor=True))
        elif real_path(target) in self._seen:
            return
        elif reason := self._guard.why_refused(target, is_personal=is_personal, is_import=True):
            message = f"Its import of {name:.200} is left out, since that is {reason}. Put the text itself here."
            self._problems.append(FileProblem(importer, None, message))
        elif depth > MAX_IMPORT_DEPTH:
            message = f"Its import of {name:.200} is left out, since imports go {MAX_IMPORT_DEPTH} deep. Move it up."
            self._problems.append(FileProblem(importer, None, message))
        else:
            self.add(target, is_personal=is_personal, depth=depth)

    def _add_rules(self, rules: Path, base: Path, *, is_personal: bool) -> None:
        for file in find_markdown_files(rules, self._problems):
            try:
                self._check(file, is_personal)
                patterns = _path_patterns(read_markdown(file, MAX_INSTRUCTION_FILE))
            except UnusableFileError as error:
                self._problems.append(error.problem)
                continue
            if patterns:
                self.path_rules.append(PathRule(file, base, patterns, is_personal))
            else:
                self._count -= 1  # It is checked again.
                self.add(file, is_personal=is_personal, is_rule=True)

    def _agents_file(self, folder: Path) -> Path:
        usual = folder / "AGENTS.md"
        override = folder / "AGENTS.override.md"
        if not os.path.lexists(override):
            return usual
        if os.path.lexists(usual):
            self._problems.append(FileProblem(usual, None, f"{override.name} is used in its place.", minor=True))
        return override

    def _title(self, file: Path, is_personal: bool) -> str:
        if not is_personal:
            return f"the project's {Path(os.path.relpath(file, self._root)).as_posix()}"
        homes = (claude_config_dir(), codex_config_dir(), user_config_dir())
        home = next((each for each in homes if file.is_relative_to(each)), file.parent)
        return f"the user's own {file.relative_to(home).as_posix()}"


class _ImportGuard:
    """Says which files must not reach the model by an import or a link."""

    def __init__(self, folder: ProjectFolder, root: Path, top: Path) -> None:
        self._folder = folder
        self._root = root
        self._top = top

    def why_refused(self, file: Path, *, is_personal: bool, is_import: bool) -> str | None:
        real = real_path(file)
        if real == file and not is_import:
            return None
        if is_personal:
            return None if WorkspaceBoundary(real.anchor, None, (), ()).is_visible(real) else "a secret"
        # A home folder that is kept in git is not the project of all that was downloaded into it.
        is_of_home = not is_import and file.parent == self._top
        reach = self._root if self._top == real_path(Path.home()) and not is_of_home else self._top
        if not real.is_relative_to(reach):
            return f"a secret, or out of {reach}" if not is_import else f"outside {reach}"
        if not self._boundary.is_visible(file) or any(map(self._is_protected, {file, real})):
            return "a secret or a protected file"
        return None if all(map(self._policy_allows, {file, real})) else "a file that policy does not let the agent read"

    @cached_property
    def _boundary(self) -> WorkspaceBoundary:
        return WorkspaceBoundary(self._top, None, (), self._folder.unreadable, data_dir=user_data_dir())

    def _is_protected(self, path: Path) -> bool:
        table = self._folder.config.workspace
        if table.read is not None and not any(path.is_relative_to(real_path(self._root / name)) for name in table.read):
            return True
        return bool(table.protect) and not self._allows(Policy(rules=[Rule("deny", path=table.protect)]), path)

    def _policy_allows(self, path: Path) -> bool:
        try:
            return self._allows(build_policy(self._folder), path)
        except UsageError:
            return False

    def _allows(self, policy: Policy, path: Path) -> bool:
        base = self._root if path.is_relative_to(self._root) else self._top
        name = Path(os.path.relpath(path, base)).as_posix()
        read_file = Tool(ToolSpec("read_file", "", {}), _never_bind, "read", touches=lambda _: (str(base), [name]))
        return policy.decide(read_file, {"path": name}).verdict == "allow"


def _misspelt_files(folder: Path) -> list[FileProblem]:
    """A name such as Claude.md is found on macOS, and not where letter case counts."""
    missing = [name for name in _OWN_NAMES if not os.path.lexists(folder / name)]
    found = []
    with suppress(OSError):
        found = [(file, name) for file in folder.iterdir() for name in missing if file.name.lower() == name.lower()]
    return [
        FileProblem(file, None, f"It is not read. If it holds instructions, name it {name}.") for file, name in found
    ]


def _never_bind(arguments: dict[str, object]) -> BoundCall:
    raise ToolError("This tool is only shown to a policy.")


def _parse_markup(text: str, *, keeps_comments: bool) -> tuple[str, list[str]]:
    """The text for the model, and the names that it imports. One that only imports has no text of its own."""
    imports = [found["path"] for found in _MARKUP.finditer(text) if found["path"]]
    if not keeps_comments:
        text = _MARKUP.sub(lambda found: "" if found["comment"] else found[0], text)
    has_own_text = any(not word.startswith("@") for word in text.split())
    return text.strip() if has_own_text else "", list(dict.fromkeys(imports))[:MAX_INSTRUCTION_FILES]


def _path_patterns(document: FrontMatterDocument) -> tuple[str, ...]:
    value = document.fields["paths"].value if "paths" in document.fields else []
    patterns = tuple(_split_patterns(value if isinstance(value, list) else [value]))
    try:
        for pattern in patterns:
            filter_by_glob([], f"{pattern}/**")
    except ToolError as error:
        raise UnusableFileError(document.path, document.line("paths"), f"The rule is not used. {error}") from None
    return patterns


def _split_patterns(values: list[object]) -> Iterator[str]:
    for value in values:
        # A list that is not valid YAML, as with a bare *, comes as one text.
        for part in re.findall(r"(?:\{[^{}]*\}|[^,\n])+", str(value)):
            if pattern := part.strip().removeprefix("- ").strip(" \"'").strip("/"):
                yield pattern
