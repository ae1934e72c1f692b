"""Keeps git in the sandbox from taking a hidden file for one that was emptied, deleted or newly made empty.

A command that cannot write the index gets a copy of it, in which they have the skip-worktree bit. One that can gets
an unreadable stand-in for each, whose status the index has cached as that of the unchanged file. Git outside finds
another status, and compares the content as usual. Git inside, should it want the content, fails and records nothing.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tierline.core.json_values import digest
from tierline.foundation.system import git_index_file
from tierline.foundation.system.git import find_common_dir
from tierline.foundation.system.git_index import GitIndex
from tierline.foundation.system.paths import nofollow_opener, real_path

MAX_COMPARED = 10_000_000  # Bytes. A larger file counts as changed.

_FILE_MODES = {"100644": 0o000, "100755": 0o100}  # Git's, and that of the stand-in.


class HiddenGitFiles:
    """The hidden paths of one working tree."""

    def __init__(self, index: GitIndex, hidden: Iterable[Path]) -> None:
        self._index = index
        inside = (path.relative_to(index.top) for path in hidden if index.top in path.parents)
        self._names = [path.as_posix() for path in inside if ".git" not in path.parts]
        self._entries = {entry.name: entry for entry in index.entries(self._names)}
        self._stand_ins: dict[str, os.stat_result] = {}

    @property
    def tracked(self) -> list[Path]:
        return [self._index.top / name for name in self._entries]

    def unchanged(self) -> list[Path]:
        """The files that hold just what git has, and would show to any command."""
        files = zip(self.tracked, self._entries.values(), strict=True)
        return [path for path, entry in files if _has_object_id(path, entry.object_id)]

    def untracked(self) -> list[Path]:
        return [self._index.top / name for name in self._index.untracked(self._names)] if self._names else []

    def marked_copy(self, copy: Path, cache: Path) -> dict[Path, Path]:
        """The index and its substitute, for a command that cannot write it. `cache` keeps that for the next one."""
        names = [name for name, entry in self._entries.items() if not (entry.is_skipped or entry.is_in_conflict)]
        if not names:
            return {}
        prefix = f"index-{digest(os.fsencode(self._index.git_dir))}-"
        kept = cache / (prefix + digest(ascii((self._index.stamp, names)).encode()))
        with suppress(OSError):
            copy.hardlink_to(kept)
            return {self._index.file: copy}
        shutil.copy2(self._index.file, copy)  # With its time, by which git knows which files to look into.
        if not self._index.mark_skipped(names, copy):
            return {}
        with suppress(OSError):
            for outdated in cache.glob(f"{prefix}*"):
                outdated.unlink()
            kept.hardlink_to(copy)
        return {self._index.file: copy}

    def excluding_copy(self, copy: Path, files: list[Path]) -> dict[Path, Path]:
        """The list of excluded files, and its substitute."""
        return self._extended_copy("exclude", copy, exclude_lines(self._index.top, files))

    def attributes_copy(self, copy: Path, stand_ins: Iterable[Path]) -> dict[Path, Path]:
        """A diff takes what is staged from the file if that is unchanged, unless an attribute may convert it."""
        names = (re.sub(r"[\s\\*\[]", "?", path.relative_to(self._index.top).as_posix()) for path in stand_ins)
        lines = "".join(f"/{name} ident\n/{name}/** ident\n" for name in names)
        return self._extended_copy("attributes", copy, os.fsencode(lines))

    def stand_ins(self, folder: Path) -> dict[Path, Path]:
        """Each hidden file or folder that git tracks, and its substitute in `folder`. Call `release` afterwards."""
        # A command may have written the index, so its names can be anything.
        entries = {name: entry for name, entry in self._entries.items() if ".." not in name.split("/")}
        for name, entry in entries.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if entry.mode in _FILE_MODES:
                self._stand_ins[name] = _make_stand_in(self._index.top / name, folder / name, _FILE_MODES[entry.mode])
        for name in entries.keys() - self._stand_ins.keys():  # After the files, so that none is made through a link.
            if real_path((folder / name).parent) == (folder / name).parent and not os.path.lexists(folder / name):
                _copy_link_or_submodule(self._index.top / name, folder / name)
        if self._stand_ins:
            git_index_file.cache_status(self._index.file, self._index.algorithm, self._stand_ins)
        pairs = ((self._index.top / name, folder / name) for name in self._names)
        return {real: made for real, made in pairs if _is_same_kind(real, made)}

    def release(self) -> None:
        if self._stand_ins:
            git_index_file.forget_status(self._index.file, self._index.algorithm, self._stand_ins)

    def _extended_copy(self, name: str, copy: Path, lines: bytes) -> dict[Path, Path]:
        original = find_common_dir(self._index.git_dir) / "info" / name
        if not lines or real_path(original) != original:
            return {}
        original.parent.mkdir(exist_ok=True)
        with open(original, "a+b", opener=nofollow_opener) as file:  # A mount needs a file to cover.
            file.seek(0)
            own = file.read(MAX_COMPARED)
        copy.write_bytes(own + b"\n" + lines)
        return {original: copy}


def exclude_lines(top: Path, paths: Iterable[Path]) -> bytes:
    names = (re.sub(r"[\\*?\[ ]", r"\\\g<0>", path.relative_to(top).as_posix()) for path in paths)
    return os.fsencode("".join(f"/{name}\n" for name in names))


def _make_stand_in(real: Path, stand_in: Path, mode: int) -> os.stat_result:
    """It has the real file's size, since git outside takes another size for a change, without looking."""
    with stand_in.open("xb") as file:
        file.truncate(max(real.lstat().st_size if os.path.lexists(real) else 0, 1))
    os.utime(stand_in, (1, 1))  # Git would look into a file that is as young as the index.
    stand_in.chmod(mode)
    return stand_in.stat()


def _copy_link_or_submodule(real: Path, copy: Path) -> None:
    if real.is_symlink():
        copy.symlink_to(real.readlink())
    else:
        copy.mkdir()


def _is_same_kind(real: Path, made: Path) -> bool:
    return not made.is_symlink() and (made.is_dir() if real.is_dir() else made.is_file())


def _has_object_id(path: Path, object_id: str) -> bool:
    try:
        if path.is_symlink():
            data = os.fsencode(path.readlink())
        elif path.is_file() and path.stat().st_size <= MAX_COMPARED:
            data = path.read_bytes()
        else:
            return False
    except OSError:
        return False
    algorithm = "sha1" if len(object_id) == 40 else "sha256"
    versions = (data, data.replace(b"\r\n", b"\n"))  # Git may have changed the line endings on the way out.
    return any(hashlib.new(algorithm, b"blob %d\0%b" % (len(each), each)).hexdigest() == object_id for each in versions)
