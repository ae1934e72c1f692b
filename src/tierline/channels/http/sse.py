"""Server-sent events. Only a stored event has an id, so a client that comes back with its last one misses none."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

import msgspec
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from tierline.channels.http.view_changes import ViewChangeEncoder
from tierline.channels.hub.auth import EventBatches, TokenCheck, while_authorized
from tierline.channels.limits.asgi import SEND_CHUNK_BYTES
from tierline.core.errors import TierlineError
from tierline.core.events import Event, PartialOutput
from tierline.orchestration.views.partial_output import PartialOutputReader

_PARTIAL_BYTES = 256 << 10  # Past so many in one batch, each partial output takes the place of the one before.
_FIELDS = {name: {"type": "string"} for name in ("id", "event", "data")}
EVENT_STREAM_SCHEMA = {"content": {"text/event-stream": {"itemSchema": {"type": "object", "properties": _FIELDS}}}}


class EventStreamResponse(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(self, content: AsyncGenerator[bytes, None], status_code: int = 200) -> None:
        super().__init__(content, status_code, {"X-Accel-Buffering": "no"})
        self._content = content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._content):
            await super().__call__(scope, receive, send)


async def stream_frames(
    batches: EventBatches, is_token_valid: TokenCheck, view: ViewChangeEncoder | None, partials: PartialOutputReader
) -> AsyncGenerator[bytes, None]:
    async with aclosing(while_authorized(batches, is_token_valid)) as authorized:
        try:
            async for batch in authorized:
                if view:
                    await view.claim_memory()
                for chunk in split_into_chunks(_encode_batch(batch, view, partials)):
                    yield chunk
        except TierlineError as error:
            yield b"event: error\ndata: %b\n\n" % msgspec.json.encode({"type": "error", "error": str(error)})


def split_into_chunks(frames: bytes) -> Iterator[bytes]:
    """Starlette keeps the last thing that it sent until it gets the next, so that has to be small."""
    if not frames:
        yield b":\n\n"  # A comment keeps proxies from closing the stream.
    for start in range(0, len(frames), SEND_CHUNK_BYTES):
        yield frames[start : start + SEND_CHUNK_BYTES]


def _encode_batch(batch: list[Event], view: ViewChangeEncoder | None, partials: PartialOutputReader) -> bytes:
    """Empties the batch, so that a slow reader holds its events only once."""
    frames: list[bytes] = []
    partial_bytes = 0
    last_partial = 0
    for event in partials.expand(batch):
        frames.append(_encode_frame(event, view))
        if isinstance(event, PartialOutput):  # Each repeats the whole answer so far.
            if partial_bytes > _PARTIAL_BYTES:
                frames[last_partial] = b""
            last_partial = len(frames) - 1
            partial_bytes += len(frames[-1])
    batch.clear()
    return b"".join(frames)


def _encode_frame(event: Event, view: ViewChangeEncoder | None) -> bytes:
    data = event.to_dict()
    if view:
        data["changes"] = view.encode(event)  # In the event's own frame, so that a client has both or neither.
    id = b"id: %d\n" % event.seq if event.seq else b""
    return b"%bevent: %b\ndata: %b\n\n" % (id, event.type.encode(), msgspec.json.encode(data))
