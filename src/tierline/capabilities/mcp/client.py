"""One identity's client of a server: its connection, its calls, and the tools that it was last offered.

A server that is down does not hold up every step. This lives on the host loop.
"""

import asyncio
import time
from collections.abc import Callable

from tierline.capabilities.mcp.address import Address
from tierline.capabilities.mcp.calls import Calls
from tierline.capabilities.mcp.connection import Listing
from tierline.capabilities.mcp.offers import Offered
from tierline.core.errors import ToolError

PATIENCE = 3.0  # Seconds that a step waits for a server that has failed before. The attempt goes on after that.
MAX_REST = 60.0  # Seconds between attempts.


class ServerClient:
    def __init__(self, title: str, address: Address) -> None:
        self.calls = Calls(title, address)
        self.offered: Offered | None = None
        self.in_use = 0
        self.last_used = time.monotonic()
        self._attempt: asyncio.Task[Listing] | None = None
        self._problem = ""
        self._failures = 0
        self._rest_until = 0.0

    async def tools(self, build: Callable[[Listing], Offered], *, required: bool) -> Offered:
        """Once a server has answered, its tools stay on offer while it is away. Until then, this raises ToolError."""
        is_fresh = self.offered and self.offered.is_fresh
        if not is_fresh and (required or time.monotonic() >= self._rest_until):
            await self._refresh(build, PATIENCE if self._failures and not required else None)
        if not self.offered:
            raise ToolError(self._problem)
        return self.offered

    async def close(self) -> None:
        if self._attempt:  # Or it would connect again.
            self._attempt.cancel()
        await self.calls.connection.close()

    async def _refresh(self, build: Callable[[Listing], Offered], patience: float | None) -> None:
        if self._attempt is None or self._attempt.cancelled():
            self._attempt = asyncio.create_task(self.calls.connection.refresh())
            self._attempt.add_done_callback(lambda done: done.cancelled() or done.exception())
        attempt = self._attempt
        await asyncio.wait([attempt], timeout=patience)
        if self._attempt is not attempt:  # Another session has dealt with it.
            return
        self._attempt = None if attempt.done() else attempt
        if attempt.cancelled():
            self._problem = f"{self.calls.connection.title} was closed"
        elif attempt.done() and not attempt.exception():
            self.offered = build(attempt.result())
            self._failures = 0
            self._rest_until = 0.0
        else:
            self._problem = str(attempt.exception()) if attempt.done() else self._problem
            self._rest_until = time.monotonic() + min(MAX_REST, 2.0 ** min(self._failures, 10) - 1)
            self._failures += 1
