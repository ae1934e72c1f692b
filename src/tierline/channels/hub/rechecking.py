"""A stream does not outlive the token that opened it, whatever its protocol."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from tierline.channels.hub.callers import ForbiddenError
from tierline.core.events import Event

RECHECK_SECONDS = 10.0  # A token that has expired or was revoked still gets events for so long.
Batches = AsyncGenerator[list[Event], None]
Still = Callable[[], Awaitable[bool]]


async def rechecked(batches: Batches, still: Still) -> Batches:
    """Raises `ForbiddenError` once the caller's token is not `still` good. A batch is emptied after use."""
    checked = time.monotonic()
    async with aclosing(batches):
        async for batch in batches:
            if time.monotonic() - checked >= RECHECK_SECONDS:
                if not await still():
                    raise ForbiddenError("The token is no longer valid. The run goes on: follow it with a new one.")
                checked = time.monotonic()
            yield batch
            batch.clear()  # Each generator on its way still refers to it, for as long as the stream is quiet.
