"""The section type, the size limits and the text decoding that all document parsers share.

Text that is not UTF-8 is refused, because a wrong guess at an encoding would index the wrong words.
"""

from typing import NamedTuple

from tierline.core.errors import TierlineError

MAX_CHARACTERS = 10_000_000  # Of text from one file.
MAX_PARTS = 2_000_000  # Lines, cells or values. Each takes far more memory, once parsed, than its text.


class DocumentSection(NamedTuple):
    place: str  # Its headings, page or rows.
    text: str


class UnreadableDocumentError(TierlineError):
    """The message completes "Cannot read FILE: "."""


def check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UnreadableDocumentError(f"it has more than {limit:,} {what}. Split it.")


def decode_utf8(content: bytes) -> str:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UnreadableDocumentError(f"line {line} is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text:
        raise UnreadableDocumentError("it has NUL bytes, so it is binary or UTF-16. Save it as UTF-8.")
    return text
