"""Splits text into the pages of several messages. As a text grows, full pages stay as they are."""

from tierline.channels.chat.api import ChatLimits


def split_text(text: str, limits: ChatLimits, max_pages: int, reserved: int = 0) -> tuple[list[str], bool]:
    """The pieces, each ending at a line or word where that wastes little, and whether they are all of the text.

    Each leaves `reserved` of a message's length free.
    """
    length = limits.message_length - reserved
    pieces: list[str] = []
    start = 0
    while start < len(text) and len(pieces) < max_pages:
        piece = limits.truncate(text[start : start + length], length)
        if start + len(piece) < len(text):
            half = len(piece) // 2
            piece = piece[: piece.rfind("\n", half) + 1 or piece.rfind(" ", half) + 1 or None]
        pieces.append(piece)
        start += len(piece)
    return pieces, start == len(text)
