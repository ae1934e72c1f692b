"""Splits text into messages that fit Telegram's limit. As a text grows, full pages stay as they are."""

from typing import NamedTuple

MAX_UNITS = 4096  # Telegram counts text in UTF-16, where an emoji may be two units.


class ChatButton(NamedTuple):
    label: str
    data: str  # At most 64 bytes.


class ChatPage(NamedTuple):
    text: str
    buttons: tuple[ChatButton, ...] = ()


def split_text(text: str, most: int, units: int = MAX_UNITS) -> tuple[list[str], bool]:
    """Up to `most` pieces, each ending at a line or word where that wastes little, and whether they are all of it."""
    pieces: list[str] = []
    start = 0
    while start < len(text) and len(pieces) < most:
        piece = text[start : start + units].encode("utf-16-le", "replace")[: 2 * units].decode("utf-16-le", "ignore")
        if start + len(piece) < len(text):
            half = len(piece) // 2
            piece = piece[: piece.rfind("\n", half) + 1 or piece.rfind(" ", half) + 1 or None]
        pieces.append(piece)
        start += len(piece)
    return pieces, start == len(text)
