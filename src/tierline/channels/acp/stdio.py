"""The editor's pipes carry only protocol, and when the editor goes, each run records its end before we do."""

import asyncio
import os
import signal
import sys
from contextlib import suppress

import acp
from acp.core import AgentSideConnection

from tierline.channels.acp.server import Server
from tierline.channels.acp.transport import LimitedTransport

LAST_ANSWERS = 0.25  # Seconds for requests that came just before the end of input, as from `echo`.


def serve(server: Server) -> None:
    with suppress(asyncio.CancelledError):
        asyncio.run(_serve(server))


async def _serve(server: Server) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(task.cancel))
    reader, writer = await _private_streams()
    # The SDK answers "method not found" for the parts of its protocol that a server leaves out.
    connection = AgentSideConnection(server, LimitedTransport(reader, writer), listening=False)  # type: ignore[arg-type]
    try:
        await connection.listen()
        if requests := asyncio.all_tasks() - {task}:
            await asyncio.wait(requests, timeout=LAST_ANSWERS)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        await connection.close()
        await server.close()


async def _private_streams() -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Move the pipes to descriptors of their own. What a tool or its child prints then goes to standard error."""
    sys.stdin, sys.stdout = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    os.dup2(2, 1)
    try:
        return await acp.stdio_streams()
    finally:
        if os.name == "posix":  # On Windows the SDK looks these two up at every message.
            sys.stdin, sys.stdout = sys.__stdin__, sys.stderr
