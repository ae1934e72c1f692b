"""One server's connection, opened and closed by one task, and made anew when it is lost. It lives on the host loop."""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, TypeVar

import httpx2
import mcp_types as types
from mcp import Client
from mcp.client.oauth import OAuthError
from mcp.client.session import ElicitationFnT
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from tierline.capabilities.mcp import host
from tierline.capabilities.mcp.address import Address
from tierline.capabilities.mcp.transports import Line
from tierline.core.errors import ToolError, describe

T = TypeVar("T")

START_SECONDS, SIGN_IN_SECONDS = 30.0, 300.0
LIST_SECONDS = 300.0  # A list is read again after this long, since not every server says when it changes.
MAX_LISTED = 10_000  # Tools, resources or prompts of one server.


@dataclass(eq=False)
class Listing:
    tools: list[types.Tool]
    prompts: list[types.Prompt]
    has_resources: bool
    dropped: set[str]
    expires: float = field(default_factory=lambda: time.monotonic() + LIST_SECONDS)


@dataclass(eq=False)
class Link:
    """A connection that is open until `closing` is set."""

    client: Client
    line: Line
    closing: asyncio.Event

    @property
    def modern(self) -> bool:
        return self.client.protocol_version in MODERN_PROTOCOL_VERSIONS


class Connection:
    def __init__(self, title: str, address: Address, elicit: ElicitationFnT) -> None:
        self.title, self._address, self._elicit = title, address, elicit
        self.listing: Listing | None = None
        self._changes = 0
        self._opening: asyncio.Future[Link] | None = None
        self._closing = asyncio.Event()

    async def link(self) -> Link:
        """The open connection. All who wait for a new one share one attempt. Raises ToolError."""
        if self._opening is None or (self._opening.done() and self._closing.is_set()):
            self._opening, self._closing = asyncio.get_running_loop().create_future(), asyncio.Event()
            self._opening.add_done_callback(lambda attempt: attempt.exception())  # Nobody may be waiting any more.
            owner = asyncio.create_task(self._own(self._opening, self._closing))
            host.owners[owner] = self._closing
            owner.add_done_callback(host.owners.pop)
        return await asyncio.shield(self._opening)

    async def close(self) -> None:
        self._closing.set()
        await asyncio.gather(*(owner for owner, closing in host.owners.items() if closing is self._closing))

    async def ask(self, request: Callable[[Link], Awaitable[T]]) -> T:
        """Make a request. It is sent a second time only if the first is known not to have reached the server."""
        for again in (True, False):
            link = await self.link()
            failures = link.line.server_errors
            try:
                return await request(link)
            except ValidationError:
                raise ToolError(f"{self.title} answered with what is not MCP", outcome="unknown") from None
            except MCPError as error:
                unsent = isinstance(error, SessionNotFoundError) or isinstance(error.__cause__, httpx2.ConnectError)
                if unsent:
                    link.closing.set()
                if not (unsent and again):
                    raise self._failure(error, link, unsent, failures) from error
        raise AssertionError

    def _failure(self, error: MCPError, link: Link, unsent: bool, failures: int) -> ToolError:
        if isinstance(error, ConnectionClosedError) and not unsent:
            return ToolError(f"{self.title} went away before it answered", outcome="unknown")
        # A gateway may give up on a call that the server behind it finishes, and an answer may not be readable.
        if link.line.server_errors != failures or error.code == types.PARSE_ERROR:
            return ToolError(f"{self.title} failed: {error}", outcome="unknown")
        return ToolError(f"{self.title} refused: {error}")

    async def refresh(self) -> Listing:
        async def read(link: Link) -> Listing:
            changes, client, offers = self._changes, link.client, link.client.server_capabilities
            async with asyncio.timeout(START_SECONDS):
                tools = await pages(client.list_tools, "tools") if offers.tools else []
                prompts, resources = [], False
                with suppress(MCPError):  # Some servers declare what they do not have.
                    prompts = await pages(client.list_prompts, "prompts") if offers.prompts else []
                with suppress(MCPError):
                    if offers.resources:
                        resources = bool((await client.list_resources()).resources)
                        resources = resources or bool((await client.list_resource_templates()).resource_templates)
            listing = Listing(tools, prompts, resources, link.line.dropped.copy())
            if changes != self._changes:  # It changed while it was being read.
                listing.expires = 0
            return listing

        try:
            self.listing = await self.ask(read)
        except (TimeoutError, ValueError) as error:
            raise ToolError(f"{self.title} did not list its tools ({describe(error):.200})") from None
        return self.listing

    def _changed(self) -> None:
        self._changes += 1
        if self.listing:
            self.listing.expires = 0

    async def _own(self, opening: asyncio.Future[Link], closing: asyncio.Event) -> None:
        address, why = self._address, "it was closed"
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            for transport in [address.transport] if address.transport else ["http", "sse"]:
                line = Line(address, transport, errors, lambda: closing.set() if opening.done() else None)
                try:
                    await self._hold(line, opening, closing)
                except Exception as error:
                    was_a_guess = transport == "sse" and not address.transport
                    if not (was_a_guess and line.status):  # Then the first refusal says more.
                        why = _reason(error, line)
                if opening.done() or line.status not in (400, 404, 405):  # Those are how an SSE server answers a POST.
                    break
            closing.set()
            errors.seek(0)
            said = [text.strip() for text in errors.read().splitlines() if text.strip()][-3:]
        if not opening.done():
            why += f". It said: {' '.join(said)[-500:]}" if said else ""
            opening.set_exception(ToolError(f"{self.title} did not answer at {address.where} ({why})"))

    async def _hold(self, line: Line, opening: asyncio.Future[Link], closing: asyncio.Event) -> None:
        async def hear(message: object) -> None:
            if isinstance(message, types.ToolListChangedNotification | types.PromptListChangedNotification):
                self._changed()

        client = Client(
            line.streams(),
            client_info=types.Implementation(name="tierline", version=version("tierline")),
            elicitation_callback=self._elicit,
            message_handler=hear,
            validate_tool_results=False,
            cache=None,
            mode="legacy" if line.transport == "sse" else "auto",
        )
        async with asyncio.timeout(SIGN_IN_SECONDS if self._address.oauth else START_SECONDS) as deadline, client:
            deadline.reschedule(None)
            link = Link(client, line, closing)
            self._changed()
            listening = asyncio.Event()
            listener = asyncio.create_task(self._listen(link, listening))
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(listening.wait(), 2)
                opening.set_result(link)
                await closing.wait()
            finally:
                listener.cancel()
                await asyncio.wait([listener])

    async def _listen(self, link: Link, listening: asyncio.Event) -> None:
        """From 2026-07-28 on, a server says that its list has changed only to those who ask."""
        tools = link.client.server_capabilities.tools
        with suppress(Exception):
            if link.modern and tools and tools.list_changed:
                async with link.client.listen(tools_list_changed=True) as changes:
                    listening.set()
                    async for _ in changes:
                        self._changed()
        listening.set()


async def pages(method: Callable[..., Awaitable[Any]], name: str) -> list[Any]:
    items: list[Any] = []
    cursors: set[str | None] = set()
    cursor = None
    while cursor not in cursors and max(len(items), len(cursors)) < MAX_LISTED:
        cursors.add(cursor)
        page = await method(cursor=cursor)
        items += getattr(page, name)
        cursor = page.next_cursor or None
    return items[:MAX_LISTED]


def _reason(error: BaseException, line: Line) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if refusal := next((cause for cause in (error, error.__cause__) if isinstance(cause, OAuthError)), None):
        return f"signing in failed: {refusal!s:.300}"
    if line.status in (401, 403):
        return f"it answered {line.status}: check its headers or oauth"
    if isinstance(error.__cause__ or error, httpx2.ConnectError):
        return f"no connection: {error.__cause__ or error}"
    if isinstance(error, TimeoutError):
        return "it took too long to start"
    return f"it answered {line.status}" if line.status else str(error).partition("\n")[0][:200] or describe(error)
