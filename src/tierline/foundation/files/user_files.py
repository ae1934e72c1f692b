"""Reads and lists files that people wrote by hand, often for other programs.

A bad file affects no other file, and is never skipped without a report.
"""

import os
import stat
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MAX_BYTES = 1 << 20
MAX_DEPTH = 4  # Levels of folders that a search goes down.
MAX_ENTRIES = 20_000  # Files and folders that it looks at.


@dataclass(frozen=True)
class FileProblem:
    """What is wrong with a file, and how to fix it. It is `minor` if nothing was left out because of it."""

    file: Path
    line: int | None
    message: str
    minor: bool = False

    def __str__(self) -> str:
        location = f"{self.file}:{self.line}" if self.line else self.file
        return f"{location}: {self.message}"


class UnusableFileError(Exception):
    """Ends the reading of a file, or of one entry in it."""

    def __init__(self, file: Path, line: int | None, message: str) -> None:
        self.problem = FileProblem(file, line, message)
        super().__init__(str(self.problem))


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """The file's text, without a BOM and with "\\n" endings."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # Merely opening a pipe can block for ever.
            raise UnusableFileError(path, None, "It is not a regular file. Put one in its place.")
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise UnusableFileError(path, None, f"It is larger than {limit >> 10:,} KiB. Shorten it.")
    except OSError as error:
        raise UnusableFileError(path, None, f"It cannot be read: {error.strerror}. Restore it.") from None
    return decode_text(path, data)


def decode_text(path: Path, data: bytes, encoding: str = "utf-8-sig") -> str:
    """As `read_text`, for a file that has been read."""
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UnusableFileError(path, line, "It is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text:  # UTF-16 without a BOM is valid UTF-8.
        raise UnusableFileError(path, None, "It has NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def walk_files(root: Path, problems: list[FileProblem], depth: int = MAX_DEPTH) -> Iterator[Path]:
    """The files that are not hidden, nearest first. Links are followed, and each folder is entered once."""
    queue = deque([(root, 0)])
    visited = set()
    seen = 0
    while queue:
        folder, level = queue.popleft()
        if (real := os.path.realpath(folder)) in visited:
            continue
        visited.add(real)
        try:
            names = sorted(entry.name for entry in folder.iterdir())
        except OSError as error:
            problems.append(FileProblem(folder, None, f"It cannot be listed: {error.strerror}. Check its permissions."))
            continue
        for name in names:
            if (seen := seen + 1) > MAX_ENTRIES:
                message = f"Only {MAX_ENTRIES:,} of its files were looked at. Move those that do not belong here."
                problems.append(FileProblem(root, None, message))
                return
            if name.startswith(".") or name in ("node_modules", "__pycache__"):
                continue
            if not is_folder(folder / name):
                yield folder / name
            elif level < depth:
                queue.append((folder / name, level + 1))


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 - Path.is_dir raises where permission is lacking.
