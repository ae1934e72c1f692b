"""Plans a write whole in memory before it is made, so that a preview shows exactly what the call would do."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tierline.capabilities.workspace import disk, text_file
from tierline.capabilities.workspace.access.boundary import FileAccess, WorkspaceBoundary
from tierline.capabilities.workspace.edit import hints
from tierline.capabilities.workspace.edit.patches import FilePatch, apply_hunks, parse_patch
from tierline.capabilities.workspace.edit.read_tracking import FileReadTracker
from tierline.capabilities.workspace.folder_listing import explain_file_errors
from tierline.capabilities.workspace.text_codec import normalize_newlines
from tierline.capabilities.workspace.text_file import TextFile, TextSplice
from tierline.core.errors import ToolError
from tierline.core.limits import MAX_TEXT

MAX_REPLACED = 100_000  # Matches of one edit.


def replace_text(data: bytes, old: str, new: str, *, everywhere: bool = False) -> bytes:
    """Return `data` with the one occurrence of `old`, or each of them, replaced by `new`."""
    document = TextFile(data)
    old = normalize_newlines(old)
    new = normalize_newlines(new)
    if not old:
        raise ToolError("`old` is empty. Give the text to replace, or use write_file for a whole file.")
    if old == new:
        raise ToolError("`old` and `new` are the same, so nothing would change. Put the changed text in `new`.")
    text = document.text
    if (first := text.find(old)) < 0:
        raise hints.MissingTextError("`old` is not in it.", hints.missing_text_hint(text, old, new), old)
    if not everywhere and (second := text.find(old, first + 1)) >= 0:  # str.count would miss one that overlaps.
        one, two = (text.count("\n", 0, at) + 1 for at in (first, second))
        raise ToolError(
            f"`old` is in it more than once, first on lines {one} and {two}. "
            "Add nearby text to make it unique, or set replace_all."
        )
    if (count := text.count(old)) > MAX_REPLACED or count * len(new) > MAX_TEXT:
        raise ToolError(f"an edit may replace {MAX_REPLACED:,} matches with {MAX_TEXT:,} characters. Do it in parts.")
    splices = []
    at = first
    while at >= 0:
        splices.append(TextSplice(at, at + len(old), new))
        at = text.find(old, at + len(old))
    return document.apply_splices(splices)


@dataclass(frozen=True, slots=True)
class FileChange:
    """What a call would do to one file, as `Workspace.preview` returns it.

    Attributes:
        path: The file's path.
        before: Its text now, as `read_file` shows it, or None if it does not exist.
        after: Its text after the call, or None if it would not exist.

    Example:
        for change in Workspace(".").preview("write_file", {"path": "notes.txt", "content": "Hello"}):
            print(change.path, change.before, change.after)
    """

    path: str
    before: str | None
    after: str | None


def patch_paths(files: list[FilePatch]) -> Iterator[tuple[str, FileAccess]]:
    """Each path of a patch, with the access that it needs."""
    for file in files:
        yield file.path, "write" if file.action == "add" else "edit"
        if file.target is not None:
            yield file.target, "edit"  # Else a move could carry a file's text into or out of hiding.


class FileWritePlan:
    def __init__(self, boundary: WorkspaceBoundary, tracker: FileReadTracker | None = None) -> None:
        self._boundary = boundary
        self._tracker = tracker
        self._writes: dict[Path, disk.FileWrite] = {}
        self._unseen: set[Path] = set()  # Files that hold changes of someone else's, which the model has not read.

    def add_call(self, tool: str, arguments: dict[str, Any]) -> None:
        """Plan a call of one of the three writing tools, whose arguments are valid."""
        if tool == "apply_patch":
            self.patch(parse_patch(arguments["patch"]))
        elif tool == "write_file":
            self.write(**arguments)
        else:
            self.edit(**arguments)

    def write(self, path: str, content: str) -> None:
        with self._resolved(path, "write") as real:
            before = self._content(real)
            data = content.encode()
            if before and text_file.is_text(before):
                data = text_file.TextFile(before).encode_like(content)
            if data != before:
                self._require_seen(real)
            self._unseen.discard(real)
            self._set(real, data)

    def edit(self, path: str, old: str, new: str, replace_all: bool = False) -> None:
        with self._resolved(path, "edit") as real:
            self._set(real, replace_text(self._existing_content(real), old, new, everywhere=replace_all))

    def patch(self, files: list[FilePatch]) -> None:
        for file in files:
            if file.action == "either" and file.target is not None:
                with self._resolved(file.target, "edit") as target:
                    if self._content(target) is not None:
                        file = FilePatch("update", file.target, None, file.hunks, file.executable)
            with self._resolved(file.path, "write" if file.action == "add" else "edit") as real:
                data = self._patched(real, file)
                mode = self._mode(real, file)
            if file.target is None or self._boundary.resolve(file.target, "edit") == real:
                self._set(real, data, mode)
            else:
                self._move(real, file, data, mode)

    def changes(self) -> list[FileChange]:
        return [
            FileChange(self._boundary.relative_name(real), _preview_text(write.before), _preview_text(write.after))
            for real, write in self._changed().items()
        ]

    def check(self) -> None:
        """Raise what `commit` would, as far as that can be told without writing."""
        for real, write in self._changed().items():
            with explain_file_errors(self._boundary, real, "write"):
                disk.check_writable(real, write.after)

    def commit(self) -> None:
        try:
            disk.commit(self._changed())
        except disk.FileWriteError as error:
            with explain_file_errors(self._boundary, error.real, "write"):
                raise error.__cause__ or error from None
        for real, write in self._writes.items():
            if self._tracker and real not in self._unseen:
                self._tracker.mark_seen(real, write.after)

    def warning(self) -> str:
        """Of the files that hold more than the model knows."""
        names = ", ".join(sorted(map(self._boundary.relative_name, self._unseen)))
        return f" Other changes were made to {names} since you read it, and are kept." if names else ""

    def summary(self) -> str:
        changed = self._changed()
        return ", ".join(f"{_change_verb(changed[real])} {self._boundary.relative_name(real)}" for real in changed)

    def size(self) -> int:
        return sum(len(write.after or b"") for write in self._writes.values())

    def _patched(self, real: Path, file: FilePatch) -> bytes | None:
        only_adds = all(kind == "+" for hunk in file.hunks for kind, _ in hunk.lines)
        if file.action == "add":
            if self._content(real):
                raise ToolError("it exists already. Update it, or use write_file to replace it.")
            if not only_adds:
                raise ToolError("it is new, so each of its lines in the patch must start with +.")
            return apply_hunks(b"", file.hunks)
        starts_at_top = [hunk.line for hunk in file.hunks] == [0]
        if file.action == "update" and self._content(real) is None and only_adds and starts_at_top:
            return apply_hunks(b"", file.hunks)  # As diff -N writes a new file.
        is_removed = file.action == "delete" or (file.target is not None and file.action != "copy")
        if is_removed and (self._boundary.root / file.path).is_symlink():
            raise ToolError(f"{file.path} is a link to it, and a patch cannot move or delete a link. Use a command.")
        data = apply_hunks(self._existing_content(real), file.hunks) if file.hunks else self._existing_content(real)
        if file.action != "delete":
            return data
        self._require_seen(real)
        if file.hunks and text_file.TextFile(data).text.strip():
            raise ToolError("it has more lines than the patch removes. Read it before you delete it.")
        return None

    def _mode(self, real: Path, file: FilePatch) -> int | None:
        mode = self._writes[real].mode
        if file.executable is None and file.target is None:
            return mode
        if mode is None and self._writes[real].before is None:
            return 0o755 if file.executable else None
        mode = stat.S_IMODE(real.stat().st_mode) if mode is None else mode
        if file.executable is None:
            return mode
        readers = (mode & 0o444) >> 2  # Whoever may read it may run it.
        return mode | readers if file.executable else mode & ~0o111

    def _move(self, source: Path, file: FilePatch, data: bytes | None, mode: int | None) -> None:
        with self._resolved(file.target or "", "edit") as target:
            if self._content(target) is not None:
                raise ToolError("it exists already. Choose another name, or delete it earlier in the patch.")
        self._set(target, data, mode)
        if source in self._unseen:
            self._unseen.add(target)
        if file.action != "copy":
            self._unseen.discard(source)
            self._set(source, None)

    @contextmanager
    def _resolved(self, path: str, access: FileAccess) -> Iterator[Path]:
        real = self._boundary.resolve(path, access)
        with explain_file_errors(self._boundary, real, access):
            try:
                yield real
            except hints.MissingTextError as error:
                raise ToolError(self._explain_missing_text(error)) from None

    def _explain_missing_text(self, error: hints.MissingTextError) -> str:
        return str(error)

    def _content(self, real: Path) -> bytes | None:
        """What the file holds at this point of the plan."""
        if real not in self._writes:
            try:
                data = disk.load(real)
            except FileNotFoundError:
                data = None
            self._writes[real] = disk.FileWrite(data, data)
            if self._tracker and self._tracker.is_outdated(real, data):
                self._unseen.add(real)
        return self._writes[real].after

    def _existing_content(self, real: Path) -> bytes:
        if (data := self._content(real)) is None:
            raise FileNotFoundError(os.fspath(real))
        return data

    def _require_seen(self, real: Path) -> None:
        if real in self._unseen:
            raise ToolError("it has changed since you read it, and that change would be lost. Read it again first.")

    def _set(self, real: Path, data: bytes | None, mode: int | None = None) -> None:
        self._writes[real] = disk.FileWrite(self._writes[real].before, data, mode)

    def _changed(self) -> dict[Path, disk.FileWrite]:
        return {
            real: write
            for real, write in self._writes.items()
            if write.before != write.after or (write.after is not None and write.mode is not None)
        }


def _change_verb(write: disk.FileWrite) -> str:
    if write.before is None:
        return "added"
    return "deleted" if write.after is None else "changed"


def _preview_text(data: bytes | None) -> str | None:
    if data is None:
        return None
    return text_file.TextFile(data).text if text_file.is_text(data) else f"(binary, {len(data):,} bytes)\n"
