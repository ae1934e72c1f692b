"""Symlink-safe path helpers. A path is checked by its real target, and then opened without following a link."""

import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

PathName = str | os.PathLike[str]

# Windows has neither flag.
OPEN_NOFOLLOW = getattr(os, "O_NOFOLLOW", 0)
OPEN_NONBLOCK = getattr(os, "O_NONBLOCK", 0)  # Merely opening a pipe can block for ever.


def real_path(path: PathName) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises at a loop, in some versions of Python.


def is_within(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def overlapping_folders(some: Sequence[Path], others: Sequence[Path]) -> list[Path]:
    """The folders that both lists cover."""
    return [each for each in some if is_within(each, others)] + [each for each in others if is_within(each, some)]


def nofollow_opener(name: str, flags: int) -> int:
    """For `open`, where the file may have become a link or a pipe since it was looked at."""
    return os.open(name, flags | OPEN_NOFOLLOW | OPEN_NONBLOCK)


def find_program(name: str, root: Path) -> str | None:
    """A program that will run unconfined, and so must not come from the workspace, as from an active .venv."""
    for folder in os.get_exec_path():
        if (found := shutil.which(name, path=folder)) and (path := Path(found)).is_absolute():
            places = (path, real_path(path.parent), real_path(path))
            if root == root.parent or not any(place.is_relative_to(root) for place in places):
                return found
    return None
