"""The model sees text without a BOM and with "\\n" endings. An edit of that text changes only the bytes it names."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from tierline.capabilities.workspace import hints
from tierline.capabilities.workspace.decoding import LEGACY, decode, legible, lossless, unified
from tierline.core.errors import ToolError
from tierline.core.limits import MAX_TEXT

MAX_REPLACED = 100_000  # Matches of one edit.

_ENDING = re.compile(r"\r\n?|\n")


class Splice(NamedTuple):
    """What replaces a stretch of the text that the model sees."""

    start: int
    end: int
    new: str


class Document:
    def __init__(self, data: bytes) -> None:
        if not (decoded := decode(data)):
            raise ToolError("it is binary, or UTF-16 without a byte order mark. Ask for a copy as UTF-8 text.")
        self._mark, self.encoding, self._raw = decoded
        self.text = legible(self._raw)

    def spliced(self, splices: Iterable[Splice]) -> bytes:
        """The file's bytes after `splices`, which are in order and do not overlap."""
        raw, parts, done = self._raw, [], 0
        pairs = [pair.start() - count for count, pair in enumerate(re.finditer("\r\n", raw))]
        first = ahead = _ENDING.search(raw)
        for splice in map(self._narrowed, splices):
            start, end = (at + bisect_left(pairs, at) for at in splice[:2])  # Each CRLF takes one more character.
            if ahead and ahead.start() < start:
                ahead = _ENDING.search(raw, start)
            ending = ahead or first  # New lines end as the line does that they go into.
            parts += [raw[done:start], splice.new.replace("\n", ending[0] if ending else "\n")]
            done = end
        try:
            return self._encoded("".join([*parts, raw[done:]]))
        except UnicodeEncodeError as error:
            raise ToolError(
                f"it is in a legacy encoding, in which {error.object[error.start]!r} cannot be written. "
                "Use an escape or another character, or convert the file to UTF-8."
            ) from None

    def rewritten(self, content: str) -> bytes:
        """Whole new content in this file's encoding and line ends, which the model could not see."""
        endings = set(_ENDING.findall(self._raw))
        if len(endings) == 1 and "\r" not in content:
            content = content.replace("\n", endings.pop())
        try:
            return self._encoded(content.removeprefix("\ufeff") if self._mark else content)
        except UnicodeEncodeError:  # No byte of the legacy encoding is left to disagree with.
            return content.encode()

    def _encoded(self, raw: str) -> bytes:
        return self._mark + raw.encode(self.encoding, lossless(self.encoding))

    def _narrowed(self, splice: Splice) -> Splice:
        """Text that is quoted only to make the match unique keeps its bytes, even in a file that mixes endings."""
        old, new = self.text[splice.start : splice.end], splice.new
        head = _shared(old, new)
        tail = _shared(old[head:][::-1], new[head:][::-1])
        return Splice(splice.start + head, splice.end - tail, new[head : len(new) - tail])


def is_text(data: bytes) -> bool:
    return decode(data) is not None


def shown(data: bytes) -> str:
    document = Document(data)
    if document.encoding == LEGACY:
        return f"{document.text}\n[This file is not UTF-8. It is shown as Windows-1252.]"
    return document.text


def edited(data: bytes, old: str, new: str, *, everywhere: bool = False) -> bytes:
    """Return `data` with the one occurrence of `old`, or each of them, replaced by `new`."""
    document, old, new = Document(data), unified(old), unified(new)
    if not old:
        raise ToolError("`old` is empty. Give the text to replace, or use write_file for a whole file.")
    if old == new:
        raise ToolError("`old` and `new` are the same, so nothing would change. Put the changed text in `new`.")
    text = document.text
    if (first := text.find(old)) < 0:
        raise ToolError(f"`old` is not in it. {hints.for_missing(text, old, new)}")
    if not everywhere and (second := text.find(old, first + 1)) >= 0:  # str.count would miss one that overlaps.
        one, two = (text.count("\n", 0, at) + 1 for at in (first, second))
        raise ToolError(
            f"`old` is in it more than once, first on lines {one} and {two}. "
            "Add nearby text to make it unique, or set replace_all."
        )
    if (count := text.count(old)) > MAX_REPLACED or count * len(new) > MAX_TEXT:
        raise ToolError(f"an edit may replace {MAX_REPLACED:,} matches with {MAX_TEXT:,} characters. Do it in parts.")
    splices, at = [], first
    while at >= 0:
        splices.append(Splice(at, at + len(old), new))
        at = text.find(old, at + len(old))
    return document.spliced(splices)


def _shared(one: str, other: str) -> int:
    """How many characters both begin with."""
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
