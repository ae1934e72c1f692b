"""The connection to one MCP server, which is reopened when it is lost.

One task opens and closes it, on the background event loop.
"""

import asyncio
import math
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, NamedTuple, TextIO, TypeVar

import anyio
import mcp_types as types
from mcp import Client
from mcp.client.oauth import OAuthError
from mcp.client.session import ElicitationFnT
from mcp.client.subscriptions import ResourcesListChanged
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from tierline.capabilities.mcp.connections import background_loop
from tierline.capabilities.mcp.settings import MCPAddress
from tierline.capabilities.mcp.transports.transport import MCPTransport, is_unreachable
from tierline.core.errors import ToolError, describe_error

T = TypeVar("T")

CLOSE_SECONDS = 5.0  # For an HTTP server to end its session.
EXTRAS_SECONDS = 10.0  # For the list of prompts, and for that of resources. The tools are offered without them.
MAX_LISTEN_BACKOFF = 60.0  # Seconds between attempts to open the stream of changes.
LIST_SECONDS = 300.0  # A list is read again after this long, since not every server says when it changes.
MAX_LISTED = 10_000  # Tools, resources or prompts of one server.


@dataclass(eq=False)
class MCPServerListing:
    tools: list[types.Tool]
    prompts: list[types.Prompt]
    has_resources: bool
    instructions: str
    expires: float = field(default_factory=lambda: time.monotonic() + LIST_SECONDS)


@dataclass(eq=False)
class MCPSession:
    """A connection that is open until `closing` is set."""

    client: Client
    closing: asyncio.Event

    @property
    def is_modern(self) -> bool:
        return self.client.protocol_version in MODERN_PROTOCOL_VERSIONS


class _MCPHandshake(NamedTuple):
    kind: str  # Of transport.
    probes: bool  # Whether `server/discover` goes before `initialize`.


class MCPConnection:
    def __init__(self, title: str, address: MCPAddress, elicit: ElicitationFnT) -> None:
        self.title = title
        self._address = address
        self._elicit = elicit
        self.listing: MCPServerListing | None = None
        self._changes = 0
        self._probes_first = True
        self._opening: asyncio.Future[MCPSession] | None = None
        self._closing = asyncio.Event()

    async def session(self) -> MCPSession:
        """The open connection. All who wait for a new one share one attempt. Raises ToolError."""
        if self._opening is None or (self._opening.done() and self._closing.is_set()):
            self._opening = asyncio.get_running_loop().create_future()
            self._closing = asyncio.Event()
            self._opening.add_done_callback(lambda attempt: attempt.exception())  # Nobody may be waiting any more.
            owner = asyncio.create_task(self._run_connection(self._opening, self._closing))
            background_loop.connection_owners()[owner] = self._closing
            owner.add_done_callback(background_loop.connection_owners().pop)
        return await asyncio.shield(self._opening)

    async def close(self) -> None:
        self._closing.set()
        owners = background_loop.connection_owners()
        if tasks := [owner for owner, closing in owners.items() if closing is self._closing]:
            await asyncio.wait(tasks)  # Unlike `gather`, it does not pass on a cancellation.

    async def request(self, send: Callable[[MCPSession], Awaitable[T]]) -> T:
        """Make a request. It is sent a second time only if the first is known not to have reached the server."""
        for may_retry in (True, False):
            session = await self.session()
            try:
                return await send(session)
            except ValidationError:
                raise ToolError(f"{self.title} answered with what is not MCP", outcome="unknown") from None
            except MCPError as error:
                unsent = isinstance(error, SessionNotFoundError) or is_unreachable(error)
                if unsent:
                    session.closing.set()
                if not (unsent and may_retry):
                    raise self._failure(error, unsent) from error
        raise AssertionError

    def _failure(self, error: MCPError, unsent: bool) -> ToolError:
        if isinstance(error, ConnectionClosedError) and not unsent:
            return ToolError(f"{self.title} went away before it answered", outcome="unknown")
        if error.code == types.PARSE_ERROR:
            return ToolError(f"{self.title} failed: {error}", outcome="unknown")
        return ToolError(f"{self.title} refused: {error}")

    async def refresh(self) -> MCPServerListing:
        """Its failure is never an unknown outcome: listing changes nothing, and a call that waits for it is unsent."""
        try:
            self.listing = await self.request(self._list)
        except ToolError as error:
            problem = str(error)
        except (TimeoutError, ValueError) as error:
            problem = f"{self.title} did not list its tools ({describe_error(error):.200})"
        else:
            return self.listing
        raise ToolError(problem)  # Outside the handlers, since the gateway looks for a lost reply in its context.

    async def _list(self, session: MCPSession) -> MCPServerListing:
        changes = self._changes
        client = session.client
        declared = client.server_capabilities
        listing = MCPServerListing([], [], False, client.instructions or "")
        async with asyncio.timeout(self._address.startup_timeout):
            if declared.tools:
                listing.tools = await list_all_pages(client.list_tools, "tools", "name")
            elif not (declared.prompts or declared.resources):  # Some servers declare nothing, and have tools.
                with suppress(MCPError):
                    listing.tools = await list_all_pages(client.list_tools, "tools", "name")
        timeout = min(EXTRAS_SECONDS, self._address.startup_timeout)
        with suppress(MCPError, TimeoutError):  # Others declare what they do not have.
            async with asyncio.timeout(timeout):
                if declared.prompts:
                    listing.prompts = await list_all_pages(client.list_prompts, "prompts", "name")
        with suppress(MCPError, TimeoutError):
            async with asyncio.timeout(timeout):
                listing.has_resources = bool(declared.resources) and await _has_resources(client)
        if changes != self._changes:  # It changed while it was being read.
            listing.expires = 0
        return listing

    def _invalidate_listing(self) -> None:
        self._changes += 1
        if self.listing:
            self.listing.expires = 0

    def _on_resources_changed(self) -> None:
        """The list of tools depends only on whether there are any."""
        if not (self.listing and self.listing.has_resources):
            self._invalidate_listing()

    async def _run_connection(self, opening: asyncio.Future[MCPSession], closing: asyncio.Event) -> None:
        with tempfile.TemporaryFile("w+", errors="replace") as stderr:
            reason = await self._negotiate(stderr, opening, closing)
            closing.set()
            stderr.seek(0)
            last_lines = [text.strip() for text in stderr.read().splitlines() if text.strip()][-3:]
        if not opening.done():
            if last_lines:
                reason += f". It said: {' '.join(last_lines)[-500:]}"
            opening.set_exception(ToolError(f"{self.title} did not answer at {self._address.location} ({reason})"))

    async def _negotiate(self, stderr: TextIO, opening: asyncio.Future[MCPSession], closing: asyncio.Event) -> str:
        """Try each handshake that may work, and hold the connection that does. Returns why the others failed.

        A server may exit or hang at a method that it does not know, so each attempt has a connection of its own.
        """
        address = self._address
        kind = address.transport or ("stdio" if address.command else "http")
        handshakes = [_MCPHandshake(kind, self._probes_first), _MCPHandshake(kind, not self._probes_first)]
        if kind == "sse":
            handshakes = [_MCPHandshake("sse", False)]
        reason = "it was closed"
        while handshakes and not (opening.done() or closing.is_set()):
            handshake = handshakes.pop(0)
            stderr.seek(0)
            stderr.truncate()
            transport = MCPTransport(address, handshake.kind, stderr, lambda: closing.set() if opening.done() else None)
            try:
                await self._connect(transport, handshake.probes, opening, closing)
            except Exception as group:
                error = _first_leaf_error(group)
                if handshake.kind == kind or not transport.status:  # Else the first refusal says more.
                    reason = _failure_reason(error, transport)
                if transport.probe_crashed:  # It may need a restart, and the next probe would break it again.
                    self._probes_first = False
                if is_unreachable(error) or _oauth_error(error) or transport.status in (401, 403):
                    break
                if transport.status and handshake.probes:  # The SDK has tried `initialize` too.
                    handshakes = []
                looks_like_sse = transport.status in (400, 404, 405)  # Those are how an SSE server answers a POST.
                if looks_like_sse and not (handshakes or address.transport or transport.kind == "sse"):
                    handshakes = [_MCPHandshake("sse", False)]
        return reason

    async def _connect(
        self, transport: MCPTransport, probes: bool, opening: asyncio.Future[MCPSession], closing: asyncio.Event
    ) -> None:
        async def on_message(message: object) -> None:
            if isinstance(message, types.ToolListChangedNotification | types.PromptListChangedNotification):
                self._invalidate_listing()
            elif isinstance(message, types.ResourceListChangedNotification):
                self._on_resources_changed()

        client = Client(
            transport.streams(),
            client_info=types.Implementation(name="tierline", version=version("tierline")),
            elicitation_callback=self._elicit,
            message_handler=on_message,
            middleware=[transport.middleware],
            validate_tool_results=False,
            cache=None,
            mode="auto" if probes else "legacy",
        )
        closed = asyncio.create_task(closing.wait())
        try:
            # Unlike asyncio's, this deadline waits while the SDK shields the stopping of a process.
            with anyio.fail_after(self._address.startup_timeout) as deadline:
                closed.add_done_callback(lambda _: None if opening.done() else deadline.cancel())
                async with client:
                    deadline.deadline = math.inf
                    self._probes_first = probes
                    await self._serve(MCPSession(client, closing), opening)
                    deadline.deadline = anyio.current_time() + CLOSE_SECONDS
        finally:
            closed.cancel()

    async def _serve(self, session: MCPSession, opening: asyncio.Future[MCPSession]) -> None:
        self._invalidate_listing()
        listening = asyncio.Event()
        listener = asyncio.create_task(self._listen(session, listening))
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(listening.wait(), 2)
            opening.set_result(session)
            await session.closing.wait()
        finally:
            listener.cancel()
            await asyncio.wait([listener])

    async def _listen(self, session: MCPSession, listening: asyncio.Event) -> None:
        """From 2026-07-28 on, a server says that its lists have changed only to those who ask."""
        declared = session.client.server_capabilities
        kinds = {"tools": declared.tools, "prompts": declared.prompts, "resources": declared.resources}
        wanted: dict[str, Any] = {f"{name}_list_changed": True for name, of in kinds.items() if of and of.list_changed}
        backoff = 0.25
        while session.is_modern and wanted:
            opened = time.monotonic()
            with suppress(Exception):
                async with session.client.listen(**wanted) as changes:
                    if listening.is_set():  # No notification came of what changed while the stream was down.
                        self._invalidate_listing()
                    listening.set()
                    async for change in changes:
                        if isinstance(change, ResourcesListChanged):
                            self._on_resources_changed()
                        else:
                            self._invalidate_listing()
            listening.set()
            backoff = 0.25 if time.monotonic() - opened > backoff else min(MAX_LISTEN_BACKOFF, backoff * 2)
            await asyncio.sleep(backoff)
        listening.set()


async def list_all_pages(method: Callable[..., Awaitable[Any]], name: str, key: str) -> list[Any]:
    """Every entry of a list, once for each value of its `key`.

    An empty cursor leads to a next page. But some servers mean the end by it, and then refuse it or start again.
    """
    items: dict[str, Any] = {}
    cursors: set[str | None] = set()
    cursor = None
    for _ in range(MAX_LISTED):
        cursors.add(cursor)
        try:
            page = await method(cursor=cursor)
        except MCPError as error:
            if cursor != "" or isinstance(error, ConnectionClosedError):
                raise
            break
        known = len(items)
        for item in getattr(page, name):
            items.setdefault(getattr(item, key), item)
        cursor = page.next_cursor
        if cursor is None or len(items) >= MAX_LISTED or (cursor in cursors and len(items) == known):
            break
    return list(items.values())[:MAX_LISTED]


async def _has_resources(client: Client) -> bool:
    with suppress(MCPError):
        first = await client.list_resources()
        if first.resources or first.next_cursor:
            return True
    return bool((await client.list_resource_templates()).resource_templates)


def _first_leaf_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _oauth_error(error: BaseException) -> OAuthError | None:
    return next((cause for cause in (error, error.__cause__) if isinstance(cause, OAuthError)), None)


def _failure_reason(error: BaseException, transport: MCPTransport) -> str:
    if refusal := _oauth_error(error):
        return f"signing in failed: {refusal!s:.300}"
    if transport.status in (401, 403):
        return f"it answered {transport.status}: check its headers or oauth"
    if is_unreachable(error):
        return f"no connection: {error.__cause__ or error}"
    if isinstance(error, TimeoutError):
        return "it took too long to start: raise its startup_timeout"
    if transport.status:
        return f"it answered {transport.status}"
    return str(error).partition("\n")[0][:200] or describe_error(error)
