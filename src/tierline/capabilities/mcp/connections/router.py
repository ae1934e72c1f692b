"""Finds the MCP connection that belongs to this process and to a run's user.

It is asked at each call, so a tool that was listed for one user, or before a fork, never takes that connection
along.
"""

import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from tierline.capabilities.mcp.connections import background_loop
from tierline.capabilities.mcp.headers import MCPRunHeaders
from tierline.capabilities.mcp.settings import MCPAddress
from tierline.core.context import Context

if TYPE_CHECKING:
    from tierline.capabilities.mcp.connections.pool import MCPClientPool, MCPServerClient
    from tierline.capabilities.mcp.connections.tool_calls import MCPCallManager

T = TypeVar("T")


class MCPConnectionRouter:
    def __init__(self, title: str, address: MCPAddress, headers: MCPRunHeaders) -> None:
        self.headers = headers
        self._title = title
        self._address = address
        self._pools: dict[int, MCPClientPool] = {}  # By process id.

    @property
    def pool(self) -> "MCPClientPool":
        from tierline.capabilities.mcp.connections.pool import MCPClientPool

        pid = os.getpid()
        return self._pools.get(pid) or self._pools.setdefault(pid, MCPClientPool(self._title, self._address))

    async def use(self, ctx: Context, work: Callable[["MCPCallManager"], Awaitable[T]]) -> T:
        async def with_client(client: "MCPServerClient") -> T:
            if not client.calls.connection.listing:  # The SDK learns from the list which arguments go in headers.
                await client.calls.connection.refresh()
            return await work(client.calls)

        identity = await self.headers.identity(ctx)
        return await background_loop.run_in_background(self.pool.use(identity, with_client))

    def close_nowait(self) -> None:
        if pool := self._pools.get(os.getpid()):
            background_loop.submit(pool.close())
