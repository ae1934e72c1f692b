"""ACP's JSON-RPC transport on standard input and output, and the loop that serves it.

The SDK's own transport has no limits, and its errors quote their whole input. The editor's pipes carry only the
protocol. When the editor goes, each run records its end before this process exits.
"""

import asyncio
import json
import os
import signal
import sys
from contextlib import suppress
from typing import Any

import acp
from acp import RequestError
from acp.core import AgentSideConnection
from acp.task import MessageSender

from tierline.channels.acp.server import ACPServer
from tierline.channels.limits.stdio import read_lines_within_limits

MAX_VALUES = 10_000  # The SDK makes an error for each wrong value, and for each type that it could have had.
MAX_ERROR_DETAILS = 10
MAX_TEXT = 4000
SHUTDOWN_GRACE_SECONDS = 0.25  # For requests that came just before the end of input, as from `echo`.


class ACPStdioTransport:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._sender = MessageSender(writer)
        self._lines = read_lines_within_limits(reader.read, self.send, MAX_VALUES)

    async def send(self, message: dict[str, Any]) -> None:
        if "error" in message:
            message = message | {"error": _shorten_error(message["error"])}
        await self._sender.send(message)

    async def receive(self) -> dict[str, Any] | None:
        async for line in self._lines:
            if not line.strip():
                continue
            try:
                message = json.loads(line)
            except ValueError:
                error = RequestError.parse_error()
            else:
                if message and isinstance(message, dict):
                    return message
                error = RequestError.invalid_request()
            await self.send({"jsonrpc": "2.0", "id": None, "error": error.to_error_obj()})
        return None

    async def close(self) -> None:
        await self._sender.close()


def _shorten_error(value: Any) -> Any:
    """An error with its first few details, and without the input that each of them repeats."""
    match value:
        case dict():
            return {key: _shorten_error(item) for key, item in value.items() if key != "input"}
        case list() | tuple():
            return [_shorten_error(item) for item in value[:MAX_ERROR_DETAILS]]
        case str():
            return value[:MAX_TEXT]
    return value


def serve_acp(server: ACPServer) -> None:
    with suppress(asyncio.CancelledError):
        asyncio.run(_serve_connection(server))


async def _serve_connection(server: ACPServer) -> None:
    loop = asyncio.get_running_loop()
    task = asyncio.current_task()
    assert task
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(task.cancel))
    reader, writer = await _private_streams()
    # The SDK answers "method not found" for the parts of its protocol that a server leaves out.
    connection = AgentSideConnection(server, ACPStdioTransport(reader, writer), listening=False)  # type: ignore[arg-type]
    try:
        await connection.listen()
        if requests := asyncio.all_tasks() - {task}:
            await asyncio.wait(requests, timeout=SHUTDOWN_GRACE_SECONDS)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        await connection.close()
        await server.close()


async def _private_streams() -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Move the pipes to descriptors of their own. What a tool or its child prints then goes to standard error."""
    sys.stdin = os.fdopen(os.dup(0))
    sys.stdout = os.fdopen(os.dup(1), "w")
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    os.dup2(2, 1)
    try:
        return await acp.stdio_streams()
    finally:
        if os.name == "posix":  # On Windows the SDK looks these two up at every message.
            sys.stdin = sys.__stdin__
            sys.stdout = sys.stderr
