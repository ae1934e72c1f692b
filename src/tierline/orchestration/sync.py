"""Runs a coroutine for a caller that is not async: again and again, inside a running loop, and under Ctrl-C.

The coroutine runs on another thread, so the caller's own loop (Jupyter's, say) does not matter. Loops are kept between
calls, so that connections and other objects tied to one, ours or the user's, still work the next time.
"""

import asyncio
import atexit
import concurrent.futures
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from tierline.foundation.system.concurrency import abandon_after_fork, spawn_thread

T = TypeVar("T")

_idle_loops: list[asyncio.AbstractEventLoop] = []


def block_on(work: Coroutine[Any, Any, T], wait: Callable[[concurrent.futures.Future[T]], None] | None = None) -> T:
    """`wait` is for a caller with work of its own on this thread. It must return once the future is done."""
    try:
        loop = _idle_loops.pop()
    except IndexError:
        loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    done = spawn_thread(lambda: loop.run_until_complete(task))
    wait = wait or _wait
    try:
        wait(done)
    except BaseException:
        # Ctrl-C, as a rule. Let the run record that it was cancelled; a second Ctrl-C does not wait for that.
        loop.call_soon_threadsafe(task.cancel)
        _wait(done)
        raise
    finally:
        if done.done():
            _idle_loops.append(loop)
    return done.result()


def _wait(future: concurrent.futures.Future[T]) -> None:
    while not future.done():  # An endless wait cannot be interrupted on every platform.
        concurrent.futures.wait([future], timeout=0.2)


def _close_idle() -> None:
    while _idle_loops:
        loop = _idle_loops.pop()
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


atexit.register(_close_idle)
abandon_after_fork(_idle_loops)
