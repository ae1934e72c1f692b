"""`MCP`: a server as a toolset. When a server is down, only its own tools are missing."""

import os
import re
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tierline.capabilities.mcp.connections import background_loop
from tierline.capabilities.mcp.connections.router import MCPConnectionRouter
from tierline.capabilities.mcp.headers import HeadersFunction, MCPIdentity, MCPRunHeaders
from tierline.capabilities.mcp.settings import MCPAddress, MCPToolSettings
from tierline.core.context import Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.json_values import checked_name
from tierline.core.limits import TOOL_TIMEOUT
from tierline.core.tools import Tool
from tierline.foundation.system.extras import require_extra

if TYPE_CHECKING:
    from tierline.capabilities.mcp.connections.pool import MCPOfferedTools

STARTUP_SECONDS = 30.0
SIGN_IN_SECONDS = 300.0
MCPToolLister = Callable[[Context, MCPToolSettings], Awaitable[Sequence[Tool]]]
# Gives the tools of a server where none may start. It reaches into any other toolset.
TOOL_LIST_OVERRIDE: ContextVar[MCPToolLister | None] = ContextVar("tool_list_override", default=None)


class MCP:
    """The tools, resources and prompts of an MCP server. It starts at its first use, and ends with this process.

    Args:
        url: A server on streamable HTTP or legacy SSE.
        command: A program that serves on stdio, with its arguments.
        name: Goes before each tool's own name, as in `NAME__tool`.
        env: For the command. Of this process's variables it gets only a few, such as PATH and HOME.
        cwd: The command's folder. By default the current one.
        headers: For the URL. A function of the run's `Context`, sync or async, is asked before each step and each
            call. Each user then has a connection and a list of tools of their own.
        transport: "http" or "sse". By default the first, and the second if the server does not know that.
        oauth: True to sign in with a browser, a mapping, or any `httpx2.Auth`. The mapping may have `client_id`,
            `client_secret`, `issuer`, `scopes`, and `callback_port` or `redirect_uri`. With an issuer, a secret and no
            callback it uses client credentials, and otherwise the browser.
        tools: Patterns for the tools to offer, by the server's own names. By default all.
        exclude: Patterns for those to leave out.
        trusted: Believe the server where it says that a tool only reads or is idempotent. Otherwise each is a write.
        untrusted: Label all its tools `untrusted` and `sends`.
        required: Fail the run if the server is down, and do not go on without it.
        timeout: Seconds for a call, without the time that it waits for a person.
        startup_timeout: Seconds for an attempt to connect, and again to list the tools. By default 30, or 300 with
            `oauth`, since it includes signing in.
        instructions: Put the server's instructions in the system prompt, labelled as its own text. Those of an
            `untrusted` server are always left out.
        user_header: The name of a header in which to send the run's user. A run with no user cannot use the server.

    Example:
        operations = MCP("https://operations.example.com/mcp", name="operations", exclude=["delete_*"])
        files = MCP(command=["python", "file_server.py"], name="files")
        agent = Agent(model, tools=[operations, files])
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        command: Sequence[str | os.PathLike[str]] | None = None,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | HeadersFunction | None = None,
        transport: Literal["http", "sse", "stdio"] | None = None,
        oauth: Any = False,
        tools: Sequence[str] | None = None,
        exclude: Sequence[str] = (),
        trusted: bool = False,
        untrusted: bool = False,
        required: bool = False,
        timeout: float | None = TOOL_TIMEOUT,
        startup_timeout: float | None = None,
        instructions: bool = True,
        user_header: str | None = None,
    ) -> None:
        require_extra("mcp", "An MCP server", "mcp")
        if any(isinstance(given, str) for given in (command, tools, exclude)):
            raise UsageError('command, tools and exclude are lists, such as command=["npx", "server"].')
        if timeout is not None and not timeout > 0:
            raise UsageError("An MCP server's timeout must be more than 0 seconds, or None.")
        if not isinstance(instructions, bool):
            raise UsageError("instructions is True or False: whether the model is shown the server's own.")
        if command and (callable(headers) or user_header):
            raise UsageError("headers and user_header are for a URL. A command gets its keys in env.")
        if user_header is not None and not re.fullmatch(r"[\w-]+", user_header, re.ASCII):
            raise UsageError('user_header is the name of a header, such as "X-User".')
        if startup_timeout is None:
            startup_timeout = SIGN_IN_SECONDS if oauth else STARTUP_SECONDS
        self._address = MCPAddress(
            url=(url or "").strip(),
            command=tuple(str(word) for word in command or ()),
            env=env or {},
            cwd=Path(cwd or ".").absolute(),
            headers={} if callable(headers) else headers or {},
            transport=transport,
            oauth=oauth,
            startup_timeout=startup_timeout,
        )
        self.name: str = "" if name is None else checked_name(name, "An MCP server's name")
        self.secrets: list[str] = self._address.secrets
        self._title = f'MCP server "{name}"' if name else "The MCP server"
        self._required = required
        self._settings = MCPToolSettings(
            name=self.name,
            label=self.name or self._address.label,
            include=("*",) if tools is None else tuple(tools),
            exclude=tuple(exclude),
            trusted=trusted,
            untrusted=untrusted,
            instructions=instructions,
            timeout=timeout,
        )
        run_headers = MCPRunHeaders(self._title, headers if callable(headers) else None, user_header, startup_timeout)
        self._router = MCPConnectionRouter(self._title, self._address, run_headers)
        weakref.finalize(self, self._router.close_nowait).atexit = False

    def __repr__(self) -> str:
        return f"MCP({self.name or self._address.location!r})"

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        """The server's tools. Once it has answered, they stay on offer while it is away, and a call connects again."""
        if override := TOOL_LIST_OVERRIDE.get():
            return await override(ctx, self._settings)
        try:
            offered = await self._offered(ctx)
        except ToolError as error:
            if self._required:
                raise ToolError(f"{error}. It is required: start it, and resume.") from None
            ctx.warn(f"{error}.\nGoing on without its tools. Start it, or mark it required to stop here instead.")
            return ()
        for reason, names in offered.left_out.items():
            ctx.warn(f"{self._title} lists tools that {reason}, so they are left out: {', '.join(sorted(names))}.")
        return offered.tools

    async def prompt(self, name: str, /, **arguments: str) -> str:
        """The text of one of the server's prompts, to use as a goal or as instructions."""
        from tierline.capabilities.mcp.protocol.content import result_text
        from tierline.capabilities.mcp.tools import fetch_prompt

        if self._router.headers.depend_on_run:
            raise UsageError(f"{self._title} has headers that depend on a run. Use its get_prompt tool inside one.")
        pool = self._router.pool
        work = pool.use(MCPIdentity(), lambda client: fetch_prompt(client.calls.connection, name, arguments))
        return result_text(await background_loop.run_in_background(work))

    async def close(self) -> None:
        """End the connections now. A later use opens another."""
        await background_loop.run_in_background(self._router.pool.close())

    async def _offered(self, ctx: Context) -> "MCPOfferedTools":
        from tierline.capabilities.mcp.tools import build_tools

        identity = await self._router.headers.identity(ctx)
        pool = self._router.pool
        if offered := pool.cached_tools(identity):
            return offered
        build = partial(build_tools, self._router, self._settings)
        required = self._required
        work = pool.use(identity, lambda client: client.tools(build, required=required))
        return await background_loop.run_in_background(work)
