"""/diff: the workspace's staged, unstaged and untracked changes. A file that the agent cannot read is only named."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from rich.console import RenderableType
from rich.text import Text

from tierline.capabilities.workspace import Workspace
from tierline.channels.common import layout
from tierline.channels.common.format import format_count
from tierline.channels.common.screen import StyledPart, styled_text
from tierline.channels.slash.host import SlashCommandHost
from tierline.core.errors import UsageError
from tierline.core.json_values import replace_surrogates
from tierline.foundation.files.user_files import UnusableFileError, read_text
from tierline.foundation.system.concurrency import run_in_thread
from tierline.foundation.system.git_changes import MAX_DIFFED_FILE, GitChangeReader, GitFileChange
from tierline.foundation.text.redaction import SecretRedactor

T = TypeVar("T")

MAX_DIFF_FILES = 100  # Of each kind.
MAX_DIFF_LINES = 2000  # Added and removed, in all.
MAX_FILE_DIFF_LINES = 400  # Unless the file is the only one, so that a lock file leaves room for the rest.
MAX_DIFF_COLUMNS = 500

_LINE_STYLES = {"+": "green", "-": "red", "@": "cyan", "\\": "dim"}
_REDUNDANT_HEADERS = ("index ", "--- ", "+++ ", "similarity index ")


@dataclass(frozen=True)
class ColouredPatch:
    text: str

    def __rich__(self) -> Text:
        return styled_text(*self._parts())

    def _parts(self) -> Iterator[StyledPart]:
        is_header = True
        for number, line in enumerate(self.text.split("\n")):
            is_header = line.startswith("diff ") or (is_header and not line.startswith("@@"))
            if not (is_header and line.startswith(_REDUNDANT_HEADERS)):
                style = "bold" if is_header else _LINE_STYLES.get(line[:1], "")
                yield ("\n" if number else "") + line, style


async def show_changes(host: SlashCommandHost, path: str) -> None:
    if not (workspace := host.coding.workspace):
        raise UsageError("This agent has no workspace.")
    for item in await run_in_thread(partial(_DiffReport, workspace, path.strip("'\"").removeprefix("@"))):
        host.show(item)


class _DiffReport:
    """Making one blocks."""

    def __init__(self, workspace: Workspace, path: str) -> None:
        self._workspace = workspace
        self._root = workspace.root
        self._wanted = Path(os.path.normpath(self._root / path))
        self._room = MAX_DIFF_LINES
        self._items: list[RenderableType] = []
        staged = self._changed(staged=True)
        unstaged = self._changed(staged=False)
        untracked = [name for name in _checked(self._git().untracked_files()) if self._is_wanted(name)]
        names = {*(change.path for change in (*staged, *unstaged)), *untracked}
        self._file_limit = MAX_DIFF_LINES if len(names) == 1 else MAX_FILE_DIFF_LINES
        self._add_tracked("Staged", staged, staged=True)
        self._add_tracked("Not staged", unstaged, staged=False)
        self._add_untracked(untracked)
        if not names:
            self._items.append(styled_text(f"There are no uncommitted changes{f' in {path}' if path else ''}."))

    def __iter__(self) -> Iterator[RenderableType]:
        return iter(self._items)

    def _git(self) -> GitChangeReader:
        """A new one, with a time limit of its own."""
        if not (git := GitChangeReader.of(self._root)):
            raise UsageError(f"{self._root} is not in a git repository, or git is not installed.")
        return git

    def _is_wanted(self, name: str) -> bool:
        return (self._root / name).is_relative_to(self._wanted)

    def _changed(self, *, staged: bool) -> list[GitFileChange]:
        return [change for change in _checked(self._git().changed_files(staged=staged)) if self._is_wanted(change.path)]

    def _add_tracked(self, title: str, changes: list[GitFileChange], *, staged: bool) -> None:
        listed = [(change, self._reserve(change)) for change in changes[:MAX_DIFF_FILES]]
        paths = [path for change, omission in listed if not omission for path in (change.old_path, change.path)]
        self._add_section(title, len(changes), listed, _checked(self._git().patch(paths, staged=staged)))

    def _add_untracked(self, names: list[str]) -> None:
        listed = []
        patches = []
        for name in names[:MAX_DIFF_FILES]:
            lines = self._read_lines(name)
            change = GitFileChange(name, name, None if lines is None else len(lines), 0)
            listed.append((change, omission := self._reserve(change)))
            if lines and not omission:
                header = f"diff --git a/{name} b/{name}\n@@ -0,0 +1,{len(lines)} @@\n"
                patches.append(header + "".join(f"+{line}\n" for line in lines))
        self._add_section("Untracked", len(names), listed, "".join(patches))

    def _read_lines(self, name: str) -> list[str] | None:
        file = self._root / name
        if file.is_symlink() or not self._workspace.readable_path(name):
            return None
        try:
            return read_text(file, MAX_DIFFED_FILE).splitlines()
        except UnusableFileError:
            return None

    def _reserve(self, change: GitFileChange) -> str:
        """Take room for its lines. Returns why they are left out, if they are."""
        if not (self._workspace.readable_path(change.path) and self._workspace.readable_path(change.old_path)):
            return "not shown: it is hidden from the agent"
        if change.added is None or change.removed is None:
            return "not shown: it is large, or no text file"
        size = change.added + change.removed
        if size > MAX_DIFF_LINES:
            return "too long to show: use git diff"
        if size > min(self._room, self._file_limit):
            return "too long to show with the rest: give /diff its path"
        self._room -= size
        return ""

    def _add_section(self, title: str, count: int, listed: list[tuple[GitFileChange, str]], patch: str) -> None:
        if not count:
            return
        rows = [(_describe_path(change), _describe_size(change), omission) for change, omission in listed]
        if count > len(listed):
            rows.append((f"and {count - len(listed):,} more", "", ""))
        self._items += [
            styled_text((f"{title}: {format_count(count, 'file')}", "bold")),
            layout.grid(rows, "", "", "dim"),
        ]
        if patch:
            lines = SecretRedactor().redact(replace_surrogates(patch)).removesuffix("\n").split("\n")
            self._items.append(ColouredPatch("\n".join(map(_shorten, lines))))


def _checked(answer: T | None) -> T:
    if answer is None:
        raise UsageError("Git failed, or took too long. Run `git status` yourself to see why.")
    return answer


def _describe_path(change: GitFileChange) -> str:
    name = change.path if change.path == change.old_path else f"{change.old_path} → {change.path}"
    return replace_surrogates(name).replace("\n", "\\n")


def _describe_size(change: GitFileChange) -> str:
    return "" if change.added is None else f"+{change.added} -{change.removed}"


def _shorten(line: str) -> str:
    line = line.removesuffix("\r")
    return line if len(line) <= MAX_DIFF_COLUMNS else f"{line[:MAX_DIFF_COLUMNS]}…"
