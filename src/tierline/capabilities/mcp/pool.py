"""One server's clients in one process: one for each identity, and a bounded number in all.

A client that is in use is never closed to make room. Only `fresh` may be called from outside the host loop.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from tierline.capabilities.mcp.address import Address
from tierline.capabilities.mcp.client import ServerClient
from tierline.capabilities.mcp.headers import Identity
from tierline.capabilities.mcp.offers import Offered
from tierline.core.errors import ToolError

T = TypeVar("T")

MAX_CONNECTIONS = 100
MAX_PER_USER = 10  # So that a user whose headers keep changing cannot take the place of all others.


class ClientPool:
    def __init__(self, title: str, address: Address) -> None:
        self._title = title
        self._address = address
        self._clients: dict[Identity, ServerClient] = {}
        self._released = asyncio.Event()

    def fresh(self, identity: Identity) -> Offered | None:
        """The tools of an identity, if they need not be read again."""
        client = self._clients.get(identity)
        if not (client and client.offered and client.offered.is_fresh):
            return None
        client.last_used = time.monotonic()
        return client.offered

    async def use(self, identity: Identity, work: Callable[[ServerClient], Awaitable[T]]) -> T:
        """Raises ToolError, before `work` begins, if no connection comes free within the start-up timeout."""
        evicted = await self._make_room(identity)
        if identity not in self._clients:
            self._clients[identity] = ServerClient(self._title, self._address_for(identity))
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

    async def _make_room(self, identity: Identity) -> ServerClient | None:
        """Returns the client that was removed, for the caller to close."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._address.startup_timeout):
                while competing := self._competing(identity):
                    if idle := [other for other in competing if not self._clients[other].in_use]:
                        return self._clients.pop(min(idle, key=self._worth))
                    self._released.clear()
                    await self._released.wait()
                return None
        # Outside any handler, since the gateway would take a timeout in its context for a lost reply.
        raise ToolError(f"{self._title} is busy: all its connections are in use")

    def _competing(self, identity: Identity) -> list[Identity]:
        """Those of which one has to go before this one gets a client. Empty if there is room."""
        if identity in self._clients:
            return []
        own = [other for other in self._clients if (other.tenant, other.user) == (identity.tenant, identity.user)]
        if identity.user is not None and len(own) >= MAX_PER_USER:
            return own
        return list(self._clients) if len(self._clients) >= MAX_CONNECTIONS else []

    def _worth(self, identity: Identity) -> tuple[bool, float]:
        client = self._clients[identity]
        return client.calls.waits_for_people, client.last_used

    def _address_for(self, identity: Identity) -> Address:
        own = dict(identity.headers)
        shared = {name: value for name, value in self._address.headers.items() if name.lower() not in own}
        return replace(self._address, headers=shared | own)
