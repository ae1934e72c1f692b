"""Conversion between A2A message parts and values, for both the client and the server.

A question is sent as text, for any client, and also as data.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
from a2a.types import Part
from google.protobuf.json_format import MessageToDict, ParseDict

from tierline.core.json_values import as_text

QUESTIONS_MEDIA_TYPE = "application/vnd.tierline.questions+json"
_EXACT = 2**53
_DEPTH = 25  # Each level is three of the hundred that protobuf allows.


def data_part(value: Any, media_type: str = "application/json") -> Part:
    """A value that protobuf would change or refuse goes as JSON text."""
    if not _fits_protobuf(value, _DEPTH):
        return Part(text=msgspec.json.encode(value).decode(), media_type=media_type)
    return ParseDict({"data": value, "mediaType": media_type}, Part())


def part_data(part: Part) -> Any:
    return _restore_integers(MessageToDict(part.data)) if part.HasField("data") else msgspec.json.decode(part.text)


def parts_text(parts: Iterable[Part], separator: str = "\n") -> str:
    """Chunks of one text are parts too, which is what `separator` is for."""
    return separator.join(map(_part_text, parts)).strip()


def _part_text(part: Part) -> str:
    match part.WhichOneof("content"):
        case "data":
            return f"\n{as_text(part_data(part))}\n"
        case "url":
            return f"\n[File {part.filename or part.media_type} at {part.url}]\n"
        case "raw" if part.media_type.startswith("text/"):
            return f"\n{part.raw.decode('utf-8-sig', errors='replace')}\n"
        case "raw":
            return f"\n[File {part.filename or part.media_type} of {len(part.raw):,} bytes, which is not shown]\n"
        case _:
            return part.text


def _fits_protobuf(value: Any, depth: int) -> bool:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_fits_protobuf(item, depth - 1) for item in items)
    return not isinstance(value, int) or abs(value) <= _EXACT


def _restore_integers(value: Any) -> Any:
    """Protobuf has only doubles, so 3 arrives as 3.0."""
    if isinstance(value, dict):
        return {key: _restore_integers(item) for key, item in sorted(value.items())}
    if isinstance(value, list):
        return [_restore_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT else value
