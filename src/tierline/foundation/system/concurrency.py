"""Concurrency helpers: daemon threads, a lock for each event loop, and safety across a fork.

Blocking work never holds up the event loop, and never keeps the process from exiting. A forked child stays away from
its parent's event loops and connections.
"""

import asyncio
import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from tierline.foundation.system.gevent_support import isolate_loops_of_greenlets

T = TypeVar("T")


def spawn_thread(work: Callable[[], T]) -> Future[T]:
    """Start `work` on a thread of its own, with the caller's context variables.

    A thread cannot be cancelled. One from a pool would hold its place after a timeout, and be waited for at exit.
    """
    isolate_loops_of_greenlets()
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except StopIteration as error:  # An asyncio future cannot carry it, and would never finish.
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="tierline", daemon=True).start()
    return future


async def run_in_thread(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(spawn_thread(work))


class LoopLocalLock:
    """Tasks of different loops are not kept apart, so this saves repeated work and must guard nothing more."""

    def __init__(self) -> None:
        self._latest: tuple[asyncio.AbstractEventLoop, asyncio.Lock] | None = None

    def for_running_loop(self) -> asyncio.Lock:
        latest = self._latest
        loop = asyncio.get_running_loop()
        if not latest or latest[0] is not loop:  # A lock belongs to one loop.
            latest = self._latest = loop, asyncio.Lock()
        return latest[1]


def abandon_after_fork(holder: list[Any] | dict[Any, Any]) -> None:
    """After a fork, empty the child's copy of `holder`, without ever finalizing what it held.

    The two processes share a loop's selector. Closing the loop in the child, even as garbage or at exit, would take
    the parent's sockets out of it, and the parent would wait for ever.
    """

    def abandon() -> None:
        if holder:
            import ctypes

            ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder.copy()))
            holder.clear()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=abandon)
