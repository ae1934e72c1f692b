"""An MCP server as a toolset. One that is down costs only its own tools, and does not hold up every step."""

import asyncio
import os
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tierline.capabilities.mcp import host
from tierline.capabilities.mcp.address import Address
from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.limits import TOOL_TIMEOUT
from tierline.core.tools import Tool
from tierline.core.values import checked_name
from tierline.foundation.extras import require_extra

if TYPE_CHECKING:
    from tierline.capabilities.mcp.calls import Calls
    from tierline.capabilities.mcp.connection import Listing

PATIENCE = 3.0  # Seconds that a step waits for a server that has failed before. The attempt goes on after that.
MAX_REST = 60.0  # Seconds between attempts.
# Gives the tools of a server, by its name, label and trust, where none may start. It reaches into any other toolset.
STAND_IN: ContextVar[Callable[..., Awaitable[Sequence[Tool]]] | None] = ContextVar("", default=None)


class _Offered(NamedTuple):
    listing: "Listing"
    tools: list[Tool]
    dropped: list[str]


class MCP:
    """The tools, resources and prompts of an MCP server. It starts at its first use, and ends with this process.

    Args:
        url: A server on streamable HTTP or legacy SSE.
        command: A program that serves on stdio, with its arguments.
        name: Goes before each tool's own name, as in `NAME__tool`.
        env: For the command. Of this process's variables it gets only a few, such as PATH and HOME.
        cwd: The command's folder. By default the current one.
        headers: For the URL.
        transport: "http" or "sse". By default the first, and the second if the server does not know that.
        oauth: True to sign in with a browser; a mapping of `issuer`, `client_id`, `client_secret` and `scopes` for
            client credentials; or any `httpx2.Auth`.
        tools: Patterns for the tools to offer, by the server's own names. By default all.
        exclude: Patterns for those to leave out.
        trusted: Believe the server where it says that a tool only reads or is idempotent. Otherwise each is a write.
        untrusted: Label all its tools `untrusted` and `sends`.
        required: Fail the run if the server is down, and do not go on without it.
        timeout: Seconds for a call, without the time that it waits for a person.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        command: Sequence[str | os.PathLike[str]] | None = None,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        transport: Literal["http", "sse", "stdio"] | None = None,
        oauth: Any = False,
        tools: Sequence[str] | None = None,
        exclude: Sequence[str] = (),
        trusted: bool = False,
        untrusted: bool = False,
        required: bool = False,
        timeout: float | None = TOOL_TIMEOUT,
    ) -> None:
        require_extra("mcp", "An MCP server", "mcp")
        if any(isinstance(given, str) for given in (command, tools, exclude)):
            raise UsageError('command, tools and exclude are lists, such as command=["npx", "server"].')
        if timeout is not None and not timeout > 0:
            raise UsageError("An MCP server's timeout must be more than 0 seconds, or None.")
        words, folder = tuple(str(word) for word in command or ()), Path(cwd or ".").absolute()
        self._address = Address((url or "").strip(), words, env or {}, folder, headers or {}, transport, oauth)
        self.name = "" if name is None else checked_name(name, "An MCP server's name")
        self.secrets = self._address.secrets
        self._title = f'MCP server "{name}"' if name else "The MCP server"
        self._keep, self._exclude, self._required = ("*",) if tools is None else tuple(tools), tuple(exclude), required
        self._trusted, self._untrusted, self._timeout = trusted, untrusted, timeout
        self._offered: _Offered | None = None
        self._attempt: Future[Listing] | None = None
        self._problem, self._failures, self._rest_until = "", 0, 0.0

    def __repr__(self) -> str:
        return f"MCP({self.name or self._address.where!r})"

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        """Once a server has answered, its tools stay on offer while it is away. A call then connects again."""
        if stand_in := STAND_IN.get():
            return await stand_in(ctx, self.name, self._label, self._trusted, self._untrusted)
        now = time.monotonic()
        is_fresh = self._offered and now < self._offered.listing.expires
        if not is_fresh and (now >= self._rest_until or self._required):
            await self._refresh()
        if not self._offered:
            if self._required:
                raise ToolError(f"{self._problem}. It is required: start it, and resume.")
            ctx.warn(
                f"{self._problem}.\nGoing on without its tools. Start it, or mark it required to stop here instead."
            )
            return ()
        if dropped := self._offered.dropped:
            ctx.warn(f"{self._title} lists tools that cannot be read, so they are left out: {', '.join(dropped)}.")
        return self._offered.tools

    async def prompt(self, name: str, /, **arguments: str) -> str:
        """The text of one of the server's prompts, to use as a goal or as instructions."""
        from tierline.capabilities.mcp.content import text_of
        from tierline.capabilities.mcp.reading import prompt

        return text_of(await host.on_host(prompt(self._calls.connection, name, arguments)))

    async def close(self) -> None:
        """End the connection now. A later use opens another."""
        await host.on_host(self._calls.connection.close())

    @property
    def _label(self) -> str:
        return self.name or self._address.label

    @cached_property
    def _calls(self) -> "Calls":
        from tierline.capabilities.mcp.calls import Calls

        calls = Calls(self._title, self._address)
        weakref.finalize(self, lambda: host.start(calls.connection.close())).atexit = False
        return calls

    async def _refresh(self) -> None:
        from tierline.capabilities.mcp.offers import Terms, offers

        attempt = self._attempt = self._attempt or host.start(self._calls.connection.refresh())
        waiting = asyncio.wrap_future(attempt)
        waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([waiting], timeout=PATIENCE if self._failures and not self._required else None)
        if self._attempt is not attempt:  # Another session has dealt with it.
            return
        if not attempt.done() or attempt.exception():
            self._problem = str(attempt.exception()) if attempt.done() else self._problem
            self._rest_until = time.monotonic() + min(MAX_REST, 2.0 ** min(self._failures, 10) - 1)
            self._failures += 1
        else:
            terms = Terms(self.name, self._label, self._wanted, self._trusted, self._untrusted, self._timeout)
            self._offered = _Offered(attempt.result(), *offers(self._calls, attempt.result(), terms))
            self._failures, self._rest_until = 0, 0.0
        self._attempt = None if attempt.done() else attempt

    def _wanted(self, name: str) -> bool:
        return _matches(name, self._keep) and not _matches(name, self._exclude)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)
