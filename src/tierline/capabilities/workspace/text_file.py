"""A text file as the model sees it, with no BOM and with LF line endings.

An edit of that text changes only the bytes that it names.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from tierline.capabilities.workspace.edit import hints
from tierline.capabilities.workspace.text_codec import (
    LEGACY_ENCODING,
    decode,
    lossless_error_handler,
    normalize_newlines,
    to_display_text,
)
from tierline.core.errors import ToolError
from tierline.core.limits import MAX_TEXT

MAX_REPLACED = 100_000  # Matches of one edit.

_LINE_ENDING = re.compile(r"\r\n?|\n")


class TextSplice(NamedTuple):
    """What replaces a stretch of the text that the model sees."""

    start: int
    end: int
    new: str


class TextFile:
    def __init__(self, data: bytes) -> None:
        if not (decoded := decode(data)):
            raise ToolError("it is binary, or UTF-16 without a byte order mark. Ask for a copy as UTF-8 text.")
        self._mark, self.encoding, self._raw = decoded
        self.text = to_display_text(self._raw)

    def spliced(self, splices: Iterable[TextSplice]) -> bytes:
        """The file's bytes after `splices`, which are in order and do not overlap."""
        raw = self._raw
        parts = []
        done = 0
        pairs = [pair.start() - count for count, pair in enumerate(re.finditer("\r\n", raw))]
        first = ahead = _LINE_ENDING.search(raw)
        for splice in map(self._narrowed, splices):
            start, end = (at + bisect_left(pairs, at) for at in splice[:2])  # Each CRLF takes one more character.
            if ahead and ahead.start() < start:
                ahead = _LINE_ENDING.search(raw, start)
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
        endings = set(_LINE_ENDING.findall(self._raw))
        if len(endings) == 1 and "\r" not in content:
            content = content.replace("\n", endings.pop())
        try:
            return self._encoded(content.removeprefix("\ufeff") if self._mark else content)
        except UnicodeEncodeError:  # No byte of the legacy encoding is left to disagree with.
            return content.encode()

    def _encoded(self, raw: str) -> bytes:
        return self._mark + raw.encode(self.encoding, lossless_error_handler(self.encoding))

    def _narrowed(self, splice: TextSplice) -> TextSplice:
        """Text that is quoted only to make the match unique keeps its bytes, even in a file that mixes endings."""
        old = self.text[splice.start : splice.end]
        new = splice.new
        head = _common_prefix_length(old, new)
        tail = _common_prefix_length(old[head:][::-1], new[head:][::-1])
        return TextSplice(splice.start + head, splice.end - tail, new[head : len(new) - tail])


def is_text(data: bytes) -> bool:
    return decode(data) is not None


def text_for_model(data: bytes) -> str:
    document = TextFile(data)
    if document.encoding == LEGACY_ENCODING:
        return f"{document.text}\n[This file is not UTF-8. It is shown as Windows-1252.]"
    return document.text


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
        raise ToolError(f"`old` is not in it. {hints.missing_text_hint(text, old, new)}")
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
    return document.spliced(splices)


def _common_prefix_length(one: str, other: str) -> int:
    """How many characters both begin with."""
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
