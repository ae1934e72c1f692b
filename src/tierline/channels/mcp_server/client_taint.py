"""Tracks which MCP clients have been given untrusted text. Each call is a new session, so no journal can say.

Clients are distinguished as finely as their transport allows. One that has no connection is remembered in the store,
where other replicas and later processes find it. Nothing that a request says clears its taint.
"""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from mcp.server.context import ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from tierline.core import events as e
from tierline.core.context import Context
from tierline.core.json_values import digest
from tierline.core.plugin import Plugin
from tierline.core.store import Store, notes_of
from tierline.core.tenants import scoped_name

CLIENT_HEADER = "tierline-client"


@dataclass(frozen=True)
class MCPClientScope:
    """The calls that share their taint."""

    id: str
    is_stored: bool


class MCPClientTaintTracker:
    def __init__(self, store: Store, token: str | None, tenant: str | None = None) -> None:
        self._tenant = tenant
        self._store = store
        # Slow on purpose, since the store must not help anyone to guess the token.
        self._user = hashlib.pbkdf2_hmac("sha256", token.encode(), b"mcp client", 100_000).hex() if token else ""
        self._connections: dict[str, str] = {}

    def scope_of(self, ctx: ServerRequestContext) -> MCPClientScope:
        if ctx.request is None:  # Standard input has one client.
            return MCPClientScope("", is_stored=False)
        headers = ctx.request.headers
        named = headers.get(CLIENT_HEADER)
        session = None if ctx.protocol_version in MODERN_PROTOCOL_VERSIONS else headers.get("mcp-session-id")
        if session and not named:
            return MCPClientScope(session, is_stored=False)
        client = ctx.session.client_params
        name = {"header": named} if named else {"name": client and client.client_info.name}
        # As an owner of notes. No user can be that one, because a user's name has no tab.
        owner = f"mcp client\t{digest([self._user, name])}"
        return MCPClientScope(scoped_name(self._tenant, owner), is_stored=True)

    async def source(self, scope: MCPClientScope) -> str | None:
        """Where the untrusted text came from that this client was given, if it was given any."""
        if not scope.is_stored:
            return self._connections.get(scope.id)
        return next((note.text for note in await notes_of(self._store).read(scope.id)), None)

    async def mark(self, scope: MCPClientScope, session: str) -> None:
        source = f"an earlier result for this MCP client, in session {session}"
        if not scope.is_stored:
            self._connections.setdefault(scope.id, source)
        elif not await self.source(scope):
            await notes_of(self._store).add(scope.id, session, source, datetime.now(UTC))
            await self._store.sync()


class InheritedTaint(Plugin):
    """Taints a call's session before the call is made in it."""

    def __init__(self, source: str) -> None:
        self._source = source

    async def around_run(self, ctx: Context, proceed: Callable[[], Awaitable[Any]]) -> Any:
        if not ctx.taint:
            ctx.mark_untrusted(self._source)
        return await proceed()


def brings_taint(event: e.Event, inherited: str | None) -> bool:
    """Whether the event brings untrusted text besides what the client had read already."""
    if isinstance(event, e.ContextTainted):
        return event.source != inherited
    return isinstance(event, e.ModelFinished) and bool(event.reply.server_tool_calls)
