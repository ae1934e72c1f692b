"""What the parts of a message mean, to both ends. A question is in words for any client, and also in data."""

from collections.abc import Iterable
from typing import Any

import msgspec
from a2a.types import Part
from google.protobuf.json_format import MessageToDict, ParseDict

from tierline.core.values import as_text

QUESTIONS = "application/vnd.tierline.questions+json"
_EXACT = 2**53
_DEPTH = 25  # Each level is three of the hundred that protobuf allows.


def data_part(value: Any, media_type: str = "application/json") -> Part:
    """A value that protobuf would change or refuse goes as JSON text."""
    if not _fits(value, _DEPTH):
        return Part(text=msgspec.json.encode(value).decode(), media_type=media_type)
    return ParseDict({"data": value, "mediaType": media_type}, Part())


def data_of(part: Part) -> Any:
    return _whole(MessageToDict(part.data)) if part.HasField("data") else msgspec.json.decode(part.text)


def text_of(parts: Iterable[Part], joint: str = "\n") -> str:
    """Chunks of one text are parts too, which is what `joint` is for."""
    return joint.join(map(_words, parts)).strip()


def _words(part: Part) -> str:
    match part.WhichOneof("content"):
        case "data":
            return f"\n{as_text(data_of(part))}\n"
        case "url":
            return f"\n[File {part.filename or part.media_type} at {part.url}]\n"
        case "raw" if part.media_type.startswith("text/"):
            return f"\n{part.raw.decode('utf-8-sig', errors='replace')}\n"
        case "raw":
            return f"\n[File {part.filename or part.media_type} of {len(part.raw):,} bytes, which is not shown]\n"
        case _:
            return part.text


def _fits(value: Any, depth: int) -> bool:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_fits(item, depth - 1) for item in items)
    return not isinstance(value, int) or abs(value) <= _EXACT


def _whole(value: Any) -> Any:
    """Protobuf has only doubles, so 3 arrives as 3.0."""
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in sorted(value.items())}
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT else value
