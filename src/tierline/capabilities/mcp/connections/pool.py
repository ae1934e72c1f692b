"""The pool of one MCP server's clients in one process: one for each identity, and a bounded number in all.

A client has a connection, its calls, and the tools that it was last offered. A server that is down does not hold up
every step. A client that is in use is never closed to make room. All of this lives on the background event loop, and
only `cached_tools` may be called from outside it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from tierline.capabilities.mcp.connections.connection import MCPServerListing
from tierline.capabilities.mcp.connections.tool_calls import MCPCallManager
from tierline.capabilities.mcp.headers import MCPIdentity
from tierline.capabilities.mcp.settings import MCPAddress
from tierline.core.errors import ToolError
from tierline.core.tools import Tool

T = TypeVar("T")

MAX_CONNECTIONS = 100
MAX_PER_USER = 10  # So that a user whose headers keep changing cannot take the place of all others.
MAX_BACKOFF = 60.0  # Seconds between attempts.
FAILED_SERVER_WAIT_SECONDS = 3.0  # That a step waits for a server that has failed before. The attempt goes on after it.


@dataclass(frozen=True)
class MCPOfferedTools:
    listing: MCPServerListing
    tools: list[Tool]
    left_out: dict[str, list[str]]  # The names of tools, by the reason.

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self.listing.expires


class MCPServerClient:
    def __init__(self, title: str, address: MCPAddress) -> None:
        self.calls = MCPCallManager(title, address)
        self.offered: MCPOfferedTools | None = None
        self.in_use = 0
        self.last_used = time.monotonic()
        self._attempt: asyncio.Task[MCPServerListing] | None = None
        self._problem = ""
        self._failures = 0
        self._retry_at = 0.0

    async def tools(self, build: Callable[[MCPServerListing], MCPOfferedTools], *, required: bool) -> MCPOfferedTools:
        """Once a server has answered, its tools stay on offer while it is away. Until then, this raises ToolError."""
        is_fresh = self.offered and self.offered.is_fresh
        if not is_fresh and (required or time.monotonic() >= self._retry_at):
            await self._refresh(build, FAILED_SERVER_WAIT_SECONDS if self._failures and not required else None)
        if not self.offered:
            raise ToolError(self._problem)
        return self.offered

    async def close(self) -> None:
        if self._attempt:  # Or it would connect again.
            self._attempt.cancel()
        await self.calls.connection.close()

    async def _refresh(self, build: Callable[[MCPServerListing], MCPOfferedTools], timeout: float | None) -> None:
        if self._attempt is None or self._attempt.cancelled():
            self._attempt = asyncio.create_task(self.calls.connection.refresh())
            self._attempt.add_done_callback(lambda done: done.cancelled() or done.exception())
        attempt = self._attempt
        await asyncio.wait([attempt], timeout=timeout)
        if self._attempt is not attempt:  # Another session has dealt with it.
            return
        self._attempt = None if attempt.done() else attempt
        if attempt.cancelled():
            self._problem = f"{self.calls.connection.title} was closed"
        elif attempt.done() and not attempt.exception():
            self.offered = build(attempt.result())
            self._failures = 0
            self._retry_at = 0.0
        else:
            if attempt.done():
                self._problem = str(attempt.exception())
            self._retry_at = time.monotonic() + min(MAX_BACKOFF, 2.0 ** min(self._failures, 10) - 1)
            self._failures += 1


class MCPClientPool:
    def __init__(self, title: str, address: MCPAddress) -> None:
        self._title = title
        self._address = address
        self._clients: dict[MCPIdentity, MCPServerClient] = {}
        self._released = asyncio.Event()

    def cached_tools(self, identity: MCPIdentity) -> MCPOfferedTools | None:
        """The tools of an identity, if they need not be read again."""
        client = self._clients.get(identity)
        if not (client and client.offered and client.offered.is_fresh):
            return None
        client.last_used = time.monotonic()
        return client.offered

    async def use(self, identity: MCPIdentity, work: Callable[[MCPServerClient], Awaitable[T]]) -> T:
        """Raises ToolError, before `work` begins, if no connection comes free within the start-up timeout."""
        evicted = await self._make_room(identity)
        if identity not in self._clients:
            self._clients[identity] = MCPServerClient(self._title, self._address_for(identity))
        client = self._clients[identity]
        client.in_use += 1
        try:
            if evicted:
                await evicted.close()
            return await work(client)
        finally:
            client.in_use -= 1
            client.last_used = time.monotonic()
            self._released.set()

    async def close(self) -> None:
        await asyncio.gather(*(client.close() for client in self._clients.values()))

    async def _make_room(self, identity: MCPIdentity) -> MCPServerClient | None:
        """Returns the client that was removed, for the caller to close."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._address.startup_timeout):
                while candidates := self._eviction_candidates(identity):
                    if idle := [other for other in candidates if not self._clients[other].in_use]:
                        return self._clients.pop(min(idle, key=self._eviction_order))
                    self._released.clear()
                    await self._released.wait()
                return None
        # Outside any handler, since the gateway would take a timeout in its context for a lost reply.
        raise ToolError(f"{self._title} is busy: all its connections are in use")

    def _eviction_candidates(self, identity: MCPIdentity) -> list[MCPIdentity]:
        """Those of which one has to go before this one gets a client. Empty if there is room."""
        if identity in self._clients:
            return []
        own = [other for other in self._clients if (other.tenant, other.user) == (identity.tenant, identity.user)]
        if identity.user is not None and len(own) >= MAX_PER_USER:
            return own
        return list(self._clients) if len(self._clients) >= MAX_CONNECTIONS else []

    def _eviction_order(self, identity: MCPIdentity) -> tuple[bool, float]:
        client = self._clients[identity]
        return client.calls.has_parked_calls, client.last_used

    def _address_for(self, identity: MCPIdentity) -> MCPAddress:
        own = dict(identity.headers)
        shared = {name: value for name, value in self._address.headers.items() if name.lower() not in own}
        return replace(self._address, headers=shared | own)
