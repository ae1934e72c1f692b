"""The background event loop that owns every MCP connection, so that a server outlasts a run and its loop.

It runs on a thread of its own. A forked child gets a loop of its own, and never touches its parent's: they share
pipes, sockets and a selector.
"""

import asyncio
import atexit
import concurrent.futures
import os
from collections.abc import Coroutine
from typing import Any, TypeVar

from tierline.foundation.system.concurrency import spawn_thread

T = TypeVar("T")
CLOSING_SECONDS = 6.0  # At exit, for all servers together. A server's watchdog ends whatever is left after that.


class _MCPBackgroundLoop:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.loop = asyncio.new_event_loop()
        self.owners: dict[asyncio.Task[None], asyncio.Event] = {}

    def run(self) -> None:
        # A fork never unwinds this frame. So in a child it keeps the parent's connections from being finalized.
        self.loop.run_forever()

    def stop(self) -> None:
        if self.pid == os.getpid():
            concurrent.futures.wait([submit(self._close_all())], CLOSING_SECONDS)

    async def _close_all(self) -> None:
        for closing in self.owners.values():
            closing.set()
        await asyncio.gather(*self.owners, return_exceptions=True)


_loops: dict[int, _MCPBackgroundLoop] = {}  # By process id.


def submit(work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _current_loop().loop)


async def run_in_background(work: Coroutine[Any, Any, T]) -> T:
    """Cancelling the caller cancels the work."""
    return await asyncio.wrap_future(submit(work))


def connection_owners() -> dict[asyncio.Task[None], asyncio.Event]:
    """What ends each open connection. Only the task that opened one may close it, so that task is asked to."""
    return _current_loop().owners


def _current_loop() -> _MCPBackgroundLoop:
    if os.getpid() not in _loops:
        new = _MCPBackgroundLoop()
        if _loops.setdefault(new.pid, new) is new:  # No lock, since a fork could inherit one that is held.
            spawn_thread(new.run)
            atexit.register(new.stop)
        else:
            new.loop.close()
    return _loops[os.getpid()]
