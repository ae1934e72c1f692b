"""Keeps git in the sandbox from taking a hidden file for one that was emptied, deleted or newly made empty.

A tracked one gets git's skip-worktree bit: in a copy of the index, or in the index itself while a command may write
that. An untracked one is excluded. Should a command undo either, git fails to read the file, and so records nothing.
"""

import hashlib
import os
import re
import shutil
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tierline.foundation.system.git import find_common_dir
from tierline.foundation.system.git_index import GitIndex
from tierline.foundation.system.paths import nofollow_opener, real_path

MAX_COMPARED = 10_000_000  # Bytes. A larger file counts as changed.
# Lists the bits that we set in an index, so that they are cleared even after a crash.
_MARKED_LIST = "tierline-skipped"

_lock = threading.Lock()
_marking_commands = Counter[Path]()  # For each repository, how many commands now rely on the bits.


class HiddenGitFiles:
    """The hidden paths of one working tree."""

    def __init__(self, index: GitIndex, hidden: Iterable[Path]) -> None:
        self._index = index
        self._list = index.git_dir / _MARKED_LIST
        with _lock:
            self._clear_marks()
        self._names = self._names_of(hidden)
        self._entries = index.entries(self._names)

    @property
    def tracked(self) -> list[Path]:
        return [self._index.top / entry.name for entry in self._entries]

    def unchanged(self) -> list[Path]:
        """The files that hold just what git has, and would show to any command."""
        files = zip(self.tracked, self._entries, strict=True)
        return [path for path, entry in files if _has_object_id(path, entry.object_id)]

    def untracked(self) -> list[Path]:
        return [self._index.top / name for name in self._index.untracked(self._names)] if self._names else []

    def marked_copy(self, copy: Path) -> dict[Path, Path]:
        """The index and its substitute, for a command that cannot write it."""
        if names := self._unmarked_names():
            shutil.copy2(self._index.file, copy)  # With its time, by which git knows which files to look into.
            if self._index.mark_skipped(names, skipped=True, file=copy):
                return {self._index.file: copy}
        return {}

    def excluding_copy(self, copy: Path, files: list[Path]) -> dict[Path, Path]:
        """The list of excluded files, and its substitute."""
        exclude = find_common_dir(self._index.git_dir) / "info/exclude"
        if not files or real_path(exclude) != exclude:
            return {}
        exclude.parent.mkdir(exist_ok=True)
        with open(exclude, "a+b", opener=nofollow_opener) as file:
            file.seek(0)
            own = file.read(MAX_COMPARED)
        copy.write_bytes(own + b"\n" + exclude_lines(self._index.top, files))
        return {exclude: copy}

    def mark(self, read_only: Iterable[Path]) -> list[str]:
        """Returns the names that git now refuses to replace.

        Unchanged files that are `read_only` are among them, or git would fail at one half-way through a checkout.
        """
        top = self._index.top
        kept = [entry for entry in self._index.entries(self._names_of(read_only)) if not entry.is_skipped]
        kept = [entry for entry in kept if _has_object_id(top / entry.name, entry.object_id)]
        with _lock:
            _marking_commands[self._index.git_dir] += 1
            if kept:
                self._index.forget_file_status(kept)
            if names := [*self._unmarked_names(), *(entry.name for entry in kept)]:
                with open(self._list, "ab", opener=nofollow_opener) as file:
                    file.write(os.fsencode("".join(f"{name}\0" for name in names)))
                self._index.mark_skipped(names, skipped=True)
        return names

    def unmark(self) -> None:
        with _lock:
            _marking_commands[self._index.git_dir] -= 1
            self._clear_marks()

    def _names_of(self, paths: Iterable[Path]) -> list[str]:
        inside = (path.relative_to(self._index.top) for path in paths if self._index.top in path.parents)
        return [path.as_posix() for path in inside if ".git" not in path.parts]

    def _unmarked_names(self) -> list[str]:
        return [entry.name for entry in self._entries if not entry.is_skipped]

    def _clear_marks(self) -> None:
        if _marking_commands[self._index.git_dir]:
            return
        with suppress(OSError):
            with open(self._list, "rb", opener=nofollow_opener) as file:
                names = os.fsdecode(file.read(MAX_COMPARED) or b"").split("\0")[:-1]
            marked = [entry.name for entry in self._index.entries(names) if entry.is_skipped]
            if not marked or self._index.mark_skipped(marked, skipped=False):
                self._list.unlink()


def exclude_lines(top: Path, paths: Iterable[Path]) -> bytes:
    names = (re.sub(r"[\\*?\[ ]", r"\\\g<0>", path.relative_to(top).as_posix()) for path in paths)
    return os.fsencode("".join(f"/{name}\n" for name in names))


def _has_object_id(path: Path, object_id: str) -> bool:
    try:
        if path.is_symlink() or not path.is_file() or path.stat().st_size > MAX_COMPARED:
            return False
        data = path.read_bytes()
    except OSError:
        return False
    algorithm = "sha1" if len(object_id) == 40 else "sha256"
    versions = (data, data.replace(b"\r\n", b"\n"))  # Git may have changed the line endings on the way out.
    return any(hashlib.new(algorithm, b"blob %d\0%b" % (len(each), each)).hexdigest() == object_id for each in versions)
