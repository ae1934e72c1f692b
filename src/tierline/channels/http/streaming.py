"""Server-sent events. Only a stored event has an id, so a client that comes back with its last one misses none."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

import msgspec
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from tierline.channels.asgi_limits import PIECE_BYTES
from tierline.channels.hub.rechecking import Batches, Still, rechecked
from tierline.core.errors import TierlineError
from tierline.core.events import Event

_FIELDS = {name: {"type": "string"} for name in ("id", "event", "data")}
EVENTS = {"content": {"text/event-stream": {"itemSchema": {"type": "object", "properties": _FIELDS}}}}  # For OpenAPI.


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(self, content: AsyncGenerator[bytes, None], status_code: int = 200) -> None:
        super().__init__(content, status_code, {"X-Accel-Buffering": "no"})
        self._content = content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._content):
            await super().__call__(scope, receive, send)


async def frames(batches: Batches, still: Still) -> AsyncGenerator[bytes, None]:
    async with aclosing(rechecked(batches, still)) as allowed:
        try:
            async for batch in allowed:
                for piece in pieces(_frames(batch)):
                    yield piece
        except TierlineError as error:
            yield b"event: error\ndata: %b\n\n" % msgspec.json.encode({"type": "error", "error": str(error)})


def pieces(frames: bytes) -> Iterator[bytes]:
    """Starlette keeps the last thing that it sent until it gets the next, so that has to be small."""
    if not frames:
        yield b":\n\n"  # A comment keeps proxies from closing the stream.
    for start in range(0, len(frames), PIECE_BYTES):
        yield frames[start : start + PIECE_BYTES]


def _frames(batch: list[Event]) -> bytes:
    """Empties the batch, so that a slow reader holds its events only once."""
    encoded = b"".join(map(_frame, batch))
    batch.clear()
    return encoded


def _frame(event: Event) -> bytes:
    id = b"id: %d\n" % event.seq if event.seq else b""
    return b"%bevent: %b\ndata: %b\n\n" % (id, event.type.encode(), msgspec.json.encode(event.to_dict()))
