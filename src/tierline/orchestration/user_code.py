"""Runs a tool or a workflow so that it can neither end the process nor outlast its cancellation."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from tierline.core import limits
from tierline.core.errors import TierlineError, describe
from tierline.orchestration.task_tracking import TaskTracker

T = TypeVar("T")
log = logging.getLogger("tierline.warnings")


async def run_user_code(start: Callable[[], Awaitable[T]], tracker: TaskTracker, name: str) -> T:
    """Await the code in a task of its own. A cancellation is passed on, and code that ignores it is closed."""
    task = tracker.create_task(without_exit(start))
    loop = asyncio.get_running_loop()
    deadline = None
    while not task.done():
        try:
            await asyncio.wait([task], timeout=deadline and deadline - loop.time())
        except asyncio.CancelledError:
            if not task.cancel():  # It has just ended, so it cannot pass the cancellation back.
                mark_seen(task)
                raise
            deadline = deadline or loop.time() + limits.CANCEL_GRACE
            continue
        if not task.done():
            log.warning("%s ignored its cancellation for %g seconds, so it was closed.", name, limits.CANCEL_GRACE)
            _close(task)
            raise asyncio.CancelledError
    return task.result()


async def without_exit(start: Callable[[], Awaitable[T]]) -> T:
    """Turns `SystemExit`, and any other exception that `except Exception` would miss, into an ordinary error."""
    try:
        return await start()
    except (Exception, asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        raise TierlineError(describe(error)) from error


def _close(task: asyncio.Task[Any]) -> None:
    """Left running, it would go on acting, and `asyncio.run` would wait for it for ever."""
    coroutine: Any = task.get_coro()
    with suppress(Exception, asyncio.CancelledError):
        coroutine.close()
    task.add_done_callback(mark_seen)
    task.cancel()


def mark_seen(task: asyncio.Task[Any]) -> None:
    """Otherwise asyncio would log its exception as never retrieved."""
    if not task.cancelled():
        task.exception()
