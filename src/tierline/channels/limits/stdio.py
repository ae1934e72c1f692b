"""Limits on one line of JSON-RPC on standard input. A line over them gets an error, and is never parsed."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec

from tierline.channels.limits.json_payload import MAX_VALUES, JsonLimitError, check_json

MAX_LINE = 64 << 20
_READ_CHUNK_BYTES = 256 << 10
_MAX_ID = 1000  # Bytes.
_INVALID_REQUEST = -32600


class _JsonRpcEnvelope(msgspec.Struct):
    """The decoder skips all else, and builds nothing for it."""

    id: msgspec.Raw = msgspec.Raw()
    method: msgspec.Raw = msgspec.Raw()


async def read_lines_within_limits(
    read: Callable[[int], Awaitable[bytes]],
    reply: Callable[[dict[str, Any]], Awaitable[object]],
    max_values: int = MAX_VALUES,
) -> AsyncIterator[bytes]:
    """The lines that are within the limits. For a response that is not, an error with its id takes its place."""
    async for line in _read_lines(read):
        try:
            if len(line) > MAX_LINE:
                raise JsonLimitError(f"A message may have {MAX_LINE >> 20} MiB. Send less at once.")
            check_json(line, "The message", max_values)
        except JsonLimitError as error:
            id, is_response = _read_id_and_kind(line)
            refusal = {"jsonrpc": "2.0", "id": id, "error": {"code": _INVALID_REQUEST, "message": str(error)}}
            if is_response:
                yield msgspec.json.encode(refusal)
            else:
                await reply(refusal)
        else:
            yield line


async def _read_lines(read: Callable[[int], Awaitable[bytes]]) -> AsyncIterator[bytes]:
    """Of a line that is too long, only a little more than the limit is kept."""
    line = bytearray()
    while chunk := await read(_READ_CHUNK_BYTES):
        for piece in chunk.splitlines(keepends=True):
            if len(line) <= MAX_LINE:
                line += piece
            if piece.endswith(b"\n"):
                whole = bytes(line)
                line.clear()
                yield whole
    if line:
        yield bytes(line)


def _read_id_and_kind(line: bytes) -> tuple[str | int | None, bool]:
    """The message's id, if it can be read, and whether the message is a response."""
    try:
        envelope = msgspec.json.decode(line, type=_JsonRpcEnvelope)
        id = msgspec.json.decode(envelope.id, type=str | int) if len(envelope.id) <= _MAX_ID else None
    except (ValueError, RecursionError):
        return None, False
    return id, not envelope.method
