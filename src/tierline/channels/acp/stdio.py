"""The editor's pipes carry only protocol, and when the editor goes, each run records its end before we do."""

import asyncio
import os
import signal
import sys
from contextlib import suppress

import acp

from tierline.channels.acp.server import Server
from tierline.core.errors import UsageError


def serve(server: Server) -> None:
    with suppress(asyncio.CancelledError):
        asyncio.run(_serve(server))


async def _serve(server: Server) -> None:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(task.cancel))
    reader, writer = await _private_streams()
    try:
        # The SDK answers "method not found" for the parts of its protocol that a server leaves out.
        await acp.run_agent(server, writer, reader)  # type: ignore[arg-type]
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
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
    except ValueError:
        raise UsageError("`tierline acp` talks through pipes, not files. Let an editor start it.") from None
    finally:
        if os.name == "posix":  # On Windows the SDK looks these two up at every message.
            sys.stdin, sys.stdout = sys.__stdin__, sys.stderr
