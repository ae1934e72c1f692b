"""The text that a mention sends: a whole file, numbered lines of one, or the listing of a folder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tierline.channels.common.format import format_count
from tierline.foundation.files.user_files import UnusableFileError, decode_text

MAX_READ_BYTES = 8 << 20  # From the start of a file.
MAX_START_CHARS = 24_000  # Of a file that does not fit. The model can read on, so more would only fill its context.
MAX_LISTED = 200  # Entries of a folder.


class LineRange(NamedTuple):
    first: int
    last: int


@dataclass(frozen=True, eq=False)
class MentionedText:
    name: str
    whole: str
    lines: list[str]  # The first of those that were asked for, if it is a file: more than `fitted` can send.
    first: int = 1  # The number of the first of them.

    def fitted(self, room: int, warn: Callable[[str], None]) -> str:
        """The whole, or else its start, or else nothing."""
        if len(self.whole) <= room:
            return self.whole
        room = min(room, MAX_START_CHARS) - len(self.name) - 200  # The tags and the last line take some.
        kept = []
        for number, line in enumerate(self.lines, self.first):
            room -= len(f"{number}\t{line}\n")
            if room < 0:
                break
            kept.append(line)
        if not kept:
            warn(f"Only the name of {self.name} is sent. It is too long for this message.")
            return ""
        last = self.first + len(kept) - 1
        warn(
            f"{self.name} is too long for one message, so lines {self.first} to {last} are sent. The model can read on."
        )
        ending = f"[The rest is left out. To go on, call read_file with offset={last + 1}.]"
        return f"{_numbered(self.name, kept, self.first)}\n{ending}"


def read_mentioned_text(path: Path, name: str, wanted: LineRange | None) -> MentionedText:
    """Raises `UnusableFileError` if it is not text, or has no such lines."""
    try:
        if not path.is_file():  # Merely opening a pipe can block for ever.
            raise UnusableFileError(path, None, "It is not a regular file.")
        with path.open("rb") as file:
            data = file.read(MAX_READ_BYTES + 1)
    except OSError as error:
        raise UnusableFileError(path, None, f"It cannot be read: {error.strerror}.") from None
    is_complete = len(data) <= MAX_READ_BYTES
    if not is_complete and not (data := data[: data.rfind(b"\n") + 1]):
        raise UnusableFileError(path, None, "It is too long for a message.")
    text = decode_text(path, data).removesuffix("\n")
    lines = text.split("\n")
    if not wanted:
        return MentionedText(name, f'<file path="{name}">\n{text}\n</file>', lines[:MAX_START_CHARS])
    if not is_complete and wanted.last > len(lines):
        raise UnusableFileError(path, None, f"Lines past its first {MAX_READ_BYTES >> 20} MiB cannot be mentioned.")
    if wanted.first > len(lines):
        raise UnusableFileError(path, None, f"It has only {format_count(len(lines), 'line')}.")
    lines = lines[wanted.first - 1 : wanted.last]
    return MentionedText(name, _numbered(name, lines, wanted.first), lines[:MAX_START_CHARS], wanted.first)


def list_folder(name: str, paths: list[str]) -> MentionedText:
    """All the paths below a folder, or only its own entries if those are too many."""
    if len(paths) > MAX_LISTED:
        paths = list({"".join(path.partition("/")[:2]) for path in paths})
    rows = sorted(paths)[:MAX_LISTED]
    if more := len(paths) - len(rows):
        rows.append(f"[And {more:,} more.]")
    return MentionedText(f"{name}/", "\n".join([f'<folder path="{name}/">', *rows, "</folder>"]), [])


def _numbered(name: str, lines: list[str], first: int) -> str:
    rows = (f"{number}\t{line}" for number, line in enumerate(lines, first))
    return "\n".join([f'<file path="{name}" lines="{first}-{first + len(lines) - 1}">', *rows, "</file>"])
