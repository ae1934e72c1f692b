"""Finds the connection that belongs to this process and to a run's user.

It is asked at each call. So a tool that was listed for one user, or before a fork, never takes that connection along.
"""

import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from tierline.capabilities.mcp import host
from tierline.capabilities.mcp.address import Address
from tierline.capabilities.mcp.headers import RunHeaders
from tierline.core.context import Context

if TYPE_CHECKING:
    from tierline.capabilities.mcp.calls import Calls
    from tierline.capabilities.mcp.client import ServerClient
    from tierline.capabilities.mcp.pool import ClientPool

T = TypeVar("T")


class ConnectionRouter:
    def __init__(self, title: str, address: Address, headers: RunHeaders) -> None:
        self.headers = headers
        self._title = title
        self._address = address
        self._pools: dict[int, ClientPool] = {}  # By process id.

    @property
    def pool(self) -> "ClientPool":
        from tierline.capabilities.mcp.pool import ClientPool

        pid = os.getpid()
        return self._pools.get(pid) or self._pools.setdefault(pid, ClientPool(self._title, self._address))

    async def use(self, ctx: Context, work: Callable[["Calls"], Awaitable[T]]) -> T:
        async def with_client(client: "ServerClient") -> T:
            if not client.calls.connection.listing:  # The SDK learns from the list which arguments go in headers.
                await client.calls.connection.refresh()
            return await work(client.calls)

        identity = await self.headers.identity(ctx)
        return await host.on_host(self.pool.use(identity, with_client))

    def abandon(self) -> None:
        """Close this process's connections, without waiting."""
        if pool := self._pools.get(os.getpid()):
            host.start(pool.close())
