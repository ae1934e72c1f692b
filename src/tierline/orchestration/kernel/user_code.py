"""Runs a tool or a workflow so that it can neither end the process nor outlast its cancellation."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from tierline.core import limits
from tierline.core.errors import TierlineError, ToolError, describe_error
from tierline.orchestration.kernel.task_tracking import TaskTracker

T = TypeVar("T")
log = logging.getLogger("tierline.warnings")


async def run_user_code(start: Callable[[], Awaitable[T]], tracker: TaskTracker, name: str) -> T:
    """Await the code in a task of its own. A cancellation is passed on, and code that ignores it is closed."""
    task = tracker.create_task(without_exit(start))
    try:
        await _ended(task)
    except asyncio.CancelledError:
        if not task.cancel():  # It has just ended, so it cannot pass the cancellation back.
            mark_seen(task)
            raise
        await _await_cancelled(task, tracker, name)
    finally:
        tracker.detach()
    return task.result()


def _ended(task: asyncio.Task[Any]) -> asyncio.Future[None]:
    """As `asyncio.wait([task])`, at less cost. To cancel it leaves the task alone."""
    future: asyncio.Future[None] = task.get_loop().create_future()
    task.add_done_callback(lambda _: None if future.done() else future.set_result(None))
    return future


async def _await_cancelled(task: asyncio.Task[Any], tracker: TaskTracker, name: str) -> None:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + limits.CANCEL_GRACE
    while not task.done() and loop.time() < deadline:
        try:
            await asyncio.wait([task], timeout=deadline - loop.time())
        except asyncio.CancelledError:
            if not task.cancel():
                mark_seen(task)
                raise
        else:
            break
    if not task.done():
        log.warning("%s ignored its cancellation for %g seconds, so it was closed.", name, limits.CANCEL_GRACE)
        others = [other for other in tracker.tasks if other is not task and other.cancelling() and not other.done()]
        for deaf in [task, *others]:
            _close(deaf)
        raise asyncio.CancelledError
    if not task.cancelled() and (error := task.exception()) and not _reports_cancellation(error):
        raise asyncio.CancelledError from error  # Whatever its clean-up raised, it was cut short.


async def without_exit(start: Callable[[], Awaitable[T]]) -> T:
    """Turns `SystemExit`, and any other exception that `except Exception` would miss, into an ordinary error."""
    try:
        return await start()
    except (Exception, asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        raise TierlineError(describe_error(error)) from error


def _reports_cancellation(error: BaseException) -> bool:
    return isinstance(error, ToolError) and error.outcome == "cancelled"


def _close(task: asyncio.Task[Any]) -> None:
    """Left running, it would go on acting, and `asyncio.run` would wait for it for ever."""
    coroutine: Any = task.get_coro()
    chain = [coroutine]
    while inspect.iscoroutine(inner := getattr(chain[-1], "cr_await", None)):
        chain.append(inner)
    with suppress(Exception, asyncio.CancelledError):
        coroutine.close()
    for survivor in (one for one in chain if getattr(one, "cr_frame", None)):
        _never_finalize(survivor)
    task.add_done_callback(mark_seen)
    task.cancel()
    if getattr(coroutine, "cr_frame", None):  # It has swallowed that too. As a finished task, it is not run again.
        asyncio.Future.cancel(task)


def _never_finalize(coroutine: object) -> None:
    """To collect it would run its retry loop again. With no event loop to yield to, as at exit, that never ends."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(coroutine))


def mark_seen(task: asyncio.Task[Any]) -> None:
    """Otherwise asyncio would log its exception as never retrieved."""
    if not task.cancelled():
        task.exception()
