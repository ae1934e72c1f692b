"""Runs a tool or a workflow so that it can neither end the process nor outlast its cancellation."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from tierline.core import limits
from tierline.core.errors import TierlineError, ToolError, describe
from tierline.orchestration.task_tracking import TaskTracker

T = TypeVar("T")
log = logging.getLogger("tierline.warnings")


async def run_user_code(start: Callable[[], Awaitable[T]], tracker: TaskTracker, name: str) -> T:
    """Await the code in a task of its own. A cancellation is passed on, and code that ignores it is closed."""
    task = tracker.create_task(without_exit(start))
    task.add_done_callback(lambda _: tracker.detach())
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
            for deaf in [task, *(other for other in tracker.tasks if other is not task and other.cancelling())]:
                _close(deaf)
            raise asyncio.CancelledError
    if deadline and not task.cancelled() and (error := task.exception()) and not _reports_cancellation(error):
        raise asyncio.CancelledError from error  # Whatever its clean-up raised, it was cut short.
    return task.result()


async def without_exit(start: Callable[[], Awaitable[T]]) -> T:
    """Turns `SystemExit`, and any other exception that `except Exception` would miss, into an ordinary error."""
    try:
        return await start()
    except (Exception, asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        raise TierlineError(describe(error)) from error


def _reports_cancellation(error: BaseException) -> bool:
    return isinstance(error, ToolError) and error.outcome == "cancelled"


def _close(task: asyncio.Task[Any]) -> None:
    """Left running, it would go on acting, and `asyncio.run` would wait for it for ever."""
    coroutine: Any = task.get_coro()
    with suppress(Exception, asyncio.CancelledError):
        coroutine.close()
    task.add_done_callback(mark_seen)
    task.cancel()
    if getattr(coroutine, "cr_frame", None):  # It has swallowed that too. As a finished task, it is not run again.
        asyncio.Future.cancel(task)


def mark_seen(task: asyncio.Task[Any]) -> None:
    """Otherwise asyncio would log its exception as never retrieved."""
    if not task.cancelled():
        task.exception()
