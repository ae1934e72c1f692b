"""A text file as the model sees it, with no BOM and with LF line endings.

An edit of that text changes only the bytes that it names.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from tierline.capabilities.workspace.text_codec import (
    LEGACY_ENCODING,
    decode,
    lossless_error_handler,
    to_display_text,
)
from tierline.core.errors import ToolError

_LINE_ENDING = re.compile(r"\r\n?|\n")


class TextSplice(NamedTuple):
    """What replaces a range of the text that the model sees."""

    start: int
    end: int
    new: str


class TextFile:
    def __init__(self, data: bytes) -> None:
        if not (decoded := decode(data)):
            raise ToolError("it is binary, or UTF-16 without a byte order mark. Ask for a copy as UTF-8 text.")
        self._bom, self.encoding, self._raw = decoded
        self.text = to_display_text(self._raw)

    @property
    def encoding_note(self) -> str:
        """What follows the text, where the model should know how it was decoded."""
        return "\n[This file is not UTF-8. It is shown as Windows-1252.]" if self.encoding == LEGACY_ENCODING else ""

    def apply_splices(self, splices: Iterable[TextSplice]) -> bytes:
        """The file's bytes after `splices`, which are in order and do not overlap."""
        raw = self._raw
        parts = []
        done = 0
        crlf_offsets = [pair.start() - count for count, pair in enumerate(re.finditer("\r\n", raw))]
        first = _LINE_ENDING.search(raw)
        ahead = first
        for splice in map(self._narrow, splices):
            # Each CRLF takes one more character.
            start, end = (at + bisect_left(crlf_offsets, at) for at in splice[:2])
            if ahead and ahead.start() < start:
                ahead = _LINE_ENDING.search(raw, start)
            ending = ahead or first  # New lines end as the line does that they go into.
            parts += [raw[done:start], splice.new.replace("\n", ending[0] if ending else "\n")]
            done = end
        try:
            return self._encode("".join([*parts, raw[done:]]))
        except UnicodeEncodeError as error:
            raise ToolError(
                f"it is in a legacy encoding, in which {error.object[error.start]!r} cannot be written. "
                "Use an escape or another character, or convert the file to UTF-8."
            ) from None

    def encode_like(self, content: str) -> bytes:
        """Whole new content in this file's encoding and line ends, which the model could not see."""
        endings = set(_LINE_ENDING.findall(self._raw))
        if len(endings) == 1 and "\r" not in content:
            content = content.replace("\n", endings.pop())
        try:
            return self._encode(content.removeprefix("\ufeff") if self._bom else content)
        except UnicodeEncodeError:  # No byte of the legacy encoding is left to disagree with.
            return content.encode()

    def _encode(self, raw: str) -> bytes:
        return self._bom + raw.encode(self.encoding, lossless_error_handler(self.encoding))

    def _narrow(self, splice: TextSplice) -> TextSplice:
        """Text that is quoted only to make the match unique keeps its bytes, even in a file that mixes endings."""
        old = self.text[splice.start : splice.end]
        new = splice.new
        head = common_prefix_length(old, new)
        tail = common_prefix_length(old[head:][::-1], new[head:][::-1])
        return TextSplice(splice.start + head, splice.end - tail, new[head : len(new) - tail])


def is_text(data: bytes) -> bool:
    return decode(data) is not None


def text_for_model(data: bytes) -> str:
    document = TextFile(data)
    return document.text + document.encoding_note


def common_prefix_length(one: str, other: str) -> int:
    """How many characters both begin with."""
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
