"""Builds the SDK's server. The state that clients hold is sealed with a key that outlives the process."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import mcp_types as types
from mcp.server import Server
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.request_state import RequestStateBoundary, RequestStateSecurity
from mcp.shared.exceptions import MCPError

from tierline.channels.mcp_server.call_handler import MCPCallHandler, MCPCallResponse
from tierline.channels.mcp_server.client_taint import MCPClientTaintTracker
from tierline.channels.mcp_server.results import to_mcp_tool
from tierline.channels.mcp_server.service import MCPToolService
from tierline.core.errors import UsageError
from tierline.core.tenants import scoped_name
from tierline.foundation.system.dirs import user_data_dir
from tierline.governance.telemetry import activation

T = TypeVar("T")
STATE_SECONDS = 7 * 24 * 3600.0  # How long a client has to answer.
CANCEL_GRACE_SECONDS = 5.0  # For cancelled runs, when the server stops.
INSTRUCTIONS_SECONDS = 5.0  # That a handshake waits for the servers behind this one. Clients give up after ten.
KEY_BYTES = 32


def build_mcp_server(service: MCPToolService) -> Server[Any]:
    name = service.agent.name
    tasks = _MCPCallTasks()
    clients = MCPClientTaintTracker(service.store, service.token, service.tenant)
    schemas = {tool.name: tool.spec.parameters for tool in service.agent.tools}  # For the SDK's check of headers.

    async def list_tools(ctx: ServerRequestContext, params: object) -> types.ListToolsResult:
        try:
            tools = await tasks.run(service.tools())
        except UsageError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        schemas.update({tool.name: tool.spec.parameters for tool in tools})
        return types.ListToolsResult(tools=list(map(to_mcp_tool, tools)))

    async def call_tool(ctx: ServerRequestContext, params: types.CallToolRequestParams) -> MCPCallResponse:
        try:
            handler = MCPCallHandler(service, clients, ctx, params)
        except UsageError as error:
            raise MCPError(types.INVALID_PARAMS, f"The call cannot be recorded: {error}.") from None
        return await tasks.run(handler.respond())

    async def add_instructions(ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> HandlerResult:
        """Those that come with the tools, such as another server's, are known only once the tools are listed."""
        result = await call_next(ctx)
        if ctx.method not in ("initialize", "server/discover") or not isinstance(result, dict):
            return result
        tools = service.agent.tools
        if service.agent.toolsets:
            with suppress(UsageError, TimeoutError):
                tools = await asyncio.wait_for(tasks.run(service.tools()), INSTRUCTIONS_SECONDS)
        parts = dict.fromkeys(filter(None, [service.agent.instructions, *(tool.instructions for tool in tools)]))
        return result | {"instructions": "\n\n".join(parts)} if parts else result

    server: Server[Any] = Server(
        name,
        version=version("tierline"),
        lifespan=tasks.lifespan,
        get_tool_input_schema=schemas.get,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    security = RequestStateSecurity(keys=[load_sealing_key(user_data_dir() / "mcp-server.key")], ttl=STATE_SECONDS)
    # The servers of two tenants may share the key and the name, and must not take each other's state.
    server.middleware.append(RequestStateBoundary(security, default_audience=scoped_name(service.tenant, name)))
    server.middleware.append(add_instructions)
    return server


def load_sealing_key(path: Path) -> bytes:
    """The user's key. It appears whole and owner-only, and of two servers that make one, the first wins."""
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as temporary, suppress(FileExistsError):
                temporary.write(os.urandom(KEY_BYTES))
                os.fsync(temporary.fileno())
                os.link(temporary.name, path)
        key = path.read_bytes()
    except OSError as error:
        raise UsageError(
            f"{path} cannot be used ({error.strerror}). Set $XDG_DATA_HOME to a folder of yours."
        ) from None
    if len(key) < KEY_BYTES:
        raise UsageError(f"The key in {path} is damaged. Delete the file, and a new one will be made.")
    return key


class _MCPCallTasks:
    """Runs go on tasks of their own, which are cancelled once and then given the time to record their end."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        try:
            return await asyncio.shield(task)
        finally:
            task.cancel()  # The SDK would do so again at every await.

    @asynccontextmanager
    async def lifespan(self, server: object) -> AsyncIterator[None]:
        try:
            yield
        finally:
            if self._running:
                await asyncio.wait(self._running, timeout=CANCEL_GRACE_SECONDS)
            # Uvicorn ends the process by the signal that stopped it, so no exit handler runs.
            activation.flush_telemetry()
