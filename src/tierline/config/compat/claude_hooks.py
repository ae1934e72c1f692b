"""Reads the `hooks` of a Claude Code settings file, as data. Each hook that will not run is reported."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from tierline.foundation.files.user_files import FileProblem, UnusableFileError
from tierline.foundation.system.dirs import claude_config_dir

TOOL_EVENTS = ("PreToolUse", "PostToolUse", "PostToolUseFailure")
HOOK_EVENTS = (*TOOL_EVENTS, "UserPromptSubmit", "Stop", "SessionStart", "Notification")
MAX_HOOKS = 100  # Of one file.
MAX_HOOK_SECONDS = 3600

_SUBJECTS = {"SessionStart": ("startup", "resume"), "Notification": ("permission_prompt", "idle_prompt")}
_DEFAULT_SECONDS = 600
_DEFAULT_PROMPT_SECONDS = 30
_LIST_OF_NAMES = re.compile(r"[\w\s,|-]*")
_PROJECT_VARIABLE = re.compile(r"\$CLAUDE_PROJECT_DIR\b|\$\{CLAUDE_PROJECT_DIR(?::?-[^}]*)?\}")
_REPOSITORY_TOP = re.compile(r"\$\(git rev-parse --show-toplevel[^)]*\)|\$\(pwd\)|\$PWD\b")
_SCRIPT_NAME = re.compile(r"[^*$\\{]+\.((ba|z)?sh|py|[cm]?[jt]s|rb|pl|php|go|lua|ps1)", re.IGNORECASE)
_INTERPRETER = re.compile(
    r"(.*/)?((ba|z|pw)?sh|python[\d.]*|node|bun|deno|tsx|ts-node|ruby|perl|php|lua|run|source|\.)"
)


@dataclass(frozen=True)
class HookConfig:
    event: str
    command: str
    file: Path
    matcher: str = ""
    args: tuple[str, ...] | None = None  # With these, `command` is a program, and no shell reads it.
    condition: str = ""  # Its `if`, such as Bash(git *).
    timeout: float = _DEFAULT_SECONDS
    is_async: bool = False

    @property
    def command_line(self) -> str:
        return self.command if self.args is None else shlex.join([self.command, *self.args])

    @property
    def summary(self) -> str:
        """All of it, on one line."""
        on = f" on {self.matcher}" if self.matcher else ""
        return re.sub(r"\n[ \t]*", r" \\n ", f"{self.event}{on} runs {self.command_line}".strip())

    def matches(self, name: str) -> bool:
        if not self.matcher:
            return True
        if _LIST_OF_NAMES.fullmatch(self.matcher):
            return name in map(str.strip, re.split("[|,]", self.matcher))
        return bool(re.search(self.matcher, name))

    def project_folder(self, root: Path) -> Path:
        """Where it runs. That is the folder whose settings declare it or, for a personal one, `root`."""
        return root if self.file.parent == claude_config_dir() else self.file.parent.parent

    def argv(self, project: Path) -> list[str]:
        if self.args is None:
            return [shutil.which("bash") or "sh", "-c", self.command]
        return [word.replace("${CLAUDE_PROJECT_DIR}", str(project)) for word in (self.command, *self.args)]

    def scripts(self, root: Path) -> list[Path]:
        """The files that its command names as code. It runs outside the sandbox, so the agent must not change them."""
        project = self.project_folder(root)
        found = []
        for word, may_be_run in _shell_words(_REPOSITORY_TOP.sub(".", self.command_line.replace("\0", ""))):
            name = os.path.expanduser(_PROJECT_VARIABLE.sub(".", word).replace("$HOME", "~"))
            path = Path(os.path.normpath(project / name))
            # One that is missing counts too, or the agent could create it.
            is_script = (may_be_run or name.startswith("./")) and _SCRIPT_NAME.fullmatch(path.name)
            if project in path.parents and (is_script or _is_executable(path)):
                found.append(path)
        return list(dict.fromkeys(found))

    def runs_script_of(self, root: Path) -> bool:
        """Whether it finds a script there, by a path that goes with the folder that it runs in."""
        absolute = self.scripts(Path(root.anchor))
        return any(os.path.lexists(script) for script in self.scripts(root) if script not in absolute)


def read_hooks(table: object, file: Path, problems: list[FileProblem]) -> list[HookConfig]:
    """`table` is the value of "hooks" in `file`."""
    hooks: list[HookConfig] = []
    for event, matcher, handler in _handlers(table, file, problems):
        if len(hooks) == MAX_HOOKS:
            problems.append(FileProblem(file, None, f"Only {MAX_HOOKS} of its hooks are run. Remove some."))
            break
        try:
            hooks.append(_parse_hook(event, matcher, handler, file))
        except UnusableFileError as error:
            problems.append(error.problem)
    return hooks


def _handlers(table: object, file: Path, problems: list[FileProblem]) -> Iterator[tuple[str, object, object]]:
    if not isinstance(table, dict):
        problems.append(FileProblem(file, None, 'No hook is run, because "hooks" is not an object. Make it one.'))
        return
    if others := [event for event, groups in table.items() if groups and event not in HOOK_EVENTS]:
        message = f"Its {', '.join(others):.400} hooks are not used. Hooks run at {', '.join(HOOK_EVENTS)}."
        problems.append(FileProblem(file, None, message))
    for event, groups in table.items():
        if not groups or event not in HOOK_EVENTS:
            continue
        for group in groups if isinstance(groups, list) else [None]:
            if isinstance(group, dict) and isinstance(group.get("hooks"), list):
                yield from ((event, group.get("matcher") or "", handler) for handler in group["hooks"])
            else:
                message = f'A {event} hook is not run. Write it as [{{"matcher": "...", "hooks": [...]}}].'
                problems.append(FileProblem(file, None, message))


def _parse_hook(event: str, matcher: object, handler: Any, file: Path) -> HookConfig:
    def unusable(fix: str) -> UnusableFileError:
        return UnusableFileError(file, None, f"A {event} hook is not run. {fix}")

    if not isinstance(handler, dict):
        raise unusable('Write it as {"type": "command", "command": "..."}.')
    if (kind := handler.get("type", "command")) != "command":
        raise unusable(f'Its type is {kind!s:.40}, and only "command" is used.')
    command = handler.get("command")
    args = handler.get("args")
    if not isinstance(command, str) or not command.strip():
        raise unusable("Give it a command, as text.")
    if args is not None and not (isinstance(args, list) and all(isinstance(word, str) for word in args)):
        raise unusable("Make its args a list of texts.")
    if args is None and handler.get("shell", "bash") != "bash":
        raise unusable("Only bash is used as its shell.")
    timeout = handler.get("timeout", _DEFAULT_PROMPT_SECONDS if event == "UserPromptSubmit" else _DEFAULT_SECONDS)
    if type(timeout) not in (int, float) or not timeout > 0:
        raise unusable("Make its timeout a number of seconds above 0.")
    condition = handler.get("if", "")
    if not isinstance(condition, str) or (condition and event not in TOOL_EVENTS):
        raise unusable('Its "if" must be one rule, such as Bash(git *), on an event of a tool.')
    if not isinstance(matcher, str):
        raise unusable("Make its matcher a text.")
    matcher = "" if matcher.strip() == "*" or event in ("UserPromptSubmit", "Stop") else matcher.strip()
    try:
        re.compile(matcher)
    except (re.error, RecursionError, OverflowError) as error:
        raise unusable(f"Its matcher {matcher:.80} is not a regular expression: {error}.") from None
    hook = HookConfig(
        event,
        command,
        file,
        matcher,
        None if args is None else tuple(args),
        condition.strip(),
        min(timeout, MAX_HOOK_SECONDS),
        handler.get("async") is True or handler.get("asyncRewake") is True,
    )
    if event in _SUBJECTS and not any(map(hook.matches, _SUBJECTS[event])):
        raise unusable(f"It is for {matcher:.80}, and only {' and '.join(_SUBJECTS[event])} happen here.")
    return hook


def _shell_words(line: str, depth: int = 0) -> Iterator[tuple[str, bool]]:
    """Each word that it does not write to, and whether that is a command or follows an interpreter."""
    lexer = shlex.shlex(line.replace("`", ";").replace("\n", "\n;"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:
        words = re.split(r"""[\s;&|()"']+""", line)
    is_interpreted = False
    for before, word in pairwise([";", *words]):
        starts_command = not before.strip(";&|()")
        is_interpreted = bool(_INTERPRETER.fullmatch(before)) or (is_interpreted and not starts_command)
        if depth < 3 and (re.fullmatch(r"-\w*c", before) or "$(" in word):
            yield from _shell_words(word, depth + 1)
        elif not before.endswith(">"):
            yield word.rpartition("=")[2], starts_command or is_interpreted


def _is_executable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)  # noqa: PTH113 - Path.is_file raises on a long name.
