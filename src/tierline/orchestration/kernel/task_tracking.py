"""Tracks the tasks, callbacks and timers that a piece of code starts, to tell when it has nothing left to run.

asyncio has no hook for that. So while a run is active, its event loop's scheduling methods are wrapped, and what they
schedule is counted for the tracker in its context. What belongs to no tracker is passed on untouched.
"""

import asyncio
import contextvars
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from tierline.core.limits import MAX_BUSY_ITERATIONS

T = TypeVar("T")
_Context = contextvars.Context | None
_Callback = Callable[..., object]


class TaskTracker:
    """What is scheduled for it also counts for its `parent`. One with a parent is that of users' code."""

    def __init__(self, parent: "TaskTracker | None" = None) -> None:
        self.parent = parent
        self.scheduled = 0  # Callbacks so far.
        self.tasks: list[asyncio.Task[Any]] = []  # Some may have ended.
        self._prune_at = 64
        self.timers: dict[object, asyncio.TimerHandle] = {}
        self.records_timers = False
        self.is_detached = False
        self._polls = False  # Whether its code was still running when the last wait for it gave up.
        self.run_step: Callable[..., None] = _step_without_exit  # Runs each step of users' tasks.

    def create_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        context = contextvars.copy_context()
        context.run(_TRACKER.set, self)
        return asyncio.create_task(work, context=context)

    def add(self, task: asyncio.Task[Any]) -> None:
        self.tasks.append(task)
        if len(self.tasks) >= self._prune_at:
            self.tasks = [task for task in self.tasks if not task.done()]
            self._prune_at = 64 + 2 * len(self.tasks)

    def detach(self) -> None:
        """The code has ended. What it leaves running in the background is no longer its parent's concern."""
        self.is_detached = True
        self.tasks = [task for task in self.tasks if not task.done()]  # Their contexts would make a cycle with it.

    async def idle(self, unless: Callable[[], bool] = lambda: False) -> None:
        """Return once none of its callbacks is ready to run.

        The loop runs callbacks in order. So if one iteration schedules none, all earlier ones have run.
        """
        own = _TRACKER.get()
        _TRACKER.set(self.parent)  # This wait is no work of its own.
        try:
            # Code that polls with `sleep(0)` is never idle, and is not waited for so long again.
            for _ in range(MAX_BUSY_ITERATIONS // 100 if self._polls else MAX_BUSY_ITERATIONS):
                before = self.scheduled
                await asyncio.sleep(0)
                if self.scheduled == before or unless():
                    self._polls = False
                    return
            self._polls = True
        finally:
            _TRACKER.set(own)

    def pending_timers(self) -> set[object]:
        self.timers = {key: timer for key, timer in self.timers.items() if not timer.cancelled()}
        return set(self.timers)

    def is_blocked(self, on: Collection[asyncio.Task[Any]]) -> bool:
        """Whether it is certain that its code cannot go on before one of the tasks `on` ends."""
        known = {*self.tasks, *on}
        return not self.pending_timers() and all(task.done() or _awaits_only(task, known) for task in self.tasks)

    def seems_blocked(self, on: Collection[asyncio.Task[Any]]) -> bool:
        """The same, but for a timeout that may fire, or a lock, event or queue that other code may share."""
        known = {*self.tasks, *on}
        return all(task.done() or _awaits_only(task, known) or awaits_lock(task) for task in self.tasks)


_TRACKER: contextvars.ContextVar[TaskTracker | None] = contextvars.ContextVar("task_tracker", default=None)


def current_tracker() -> TaskTracker | None:
    return _TRACKER.get()


@contextmanager
def tracking() -> Iterator[None]:
    """Trackers work on the running loop for as long as any such block is open."""
    loop = asyncio.get_running_loop()
    hooks = getattr(loop.call_soon, "__self__", None)
    if not isinstance(hooks, _LoopHooks):
        hooks = _LoopHooks(loop)
    hooks.users += 1
    try:
        yield
    finally:
        hooks.users -= 1
        if not hooks.users:
            hooks.remove()


class _LoopHooks:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.users = 0
        self._call_soon = loop.call_soon
        self._call_at = loop.call_at
        self._call_later = loop.call_later
        self._attributes = vars(loop)
        self._hooks: dict[str, Callable[..., Any]] = {
            "call_soon": self.call_soon,
            "call_at": self.call_at,
            "call_later": self.call_later,
            "create_task": partial(_create_task, loop.create_task),
        }
        self._replaced = {name: self._attributes[name] for name in self._hooks if name in self._attributes}
        self._attributes.update(self._hooks)

    def remove(self) -> None:
        for name, hook in self._hooks.items():
            if self._attributes.get(name) is hook:  # Otherwise another library has wrapped it since, and calls it.
                del self._attributes[name]
                if name in self._replaced:
                    self._attributes[name] = self._replaced[name]

    def call_soon(self, callback: Callable[..., object], *args: object, context: _Context = None) -> asyncio.Handle:
        if tracker := _TRACKER.get() if context is None else context.get(_TRACKER):
            tracker.scheduled += 1
            if tracker.parent:
                tracker.parent.scheduled += 0 if tracker.is_detached else 1
                if isinstance(getattr(callback, "__self__", None), asyncio.Task):
                    return self._call_soon(tracker.run_step, callback, *args, context=context)
        return self._call_soon(callback, *args, context=context)

    def call_at(self, when: float, callback: _Callback, *args: object, context: _Context = None) -> asyncio.TimerHandle:
        return _start_timer(self._call_at, when, callback, *args, context=context)

    def call_later(
        self, delay: float, callback: _Callback, *args: object, context: _Context = None
    ) -> asyncio.TimerHandle:
        return _start_timer(self._call_later, delay, callback, *args, context=context)


def _tracker_in(context: _Context) -> TaskTracker | None:
    return _TRACKER.get() if context is None else context.get(_TRACKER)


def _step_without_exit(step: Callable[..., object], *args: object) -> None:
    """A task keeps a SystemExit for whoever awaits it, but also raises it here, which would end the event loop."""
    with suppress(SystemExit):
        step(*args)


def _create_task(create: Callable[..., asyncio.Task[Any]], coro: Any, **options: Any) -> asyncio.Task[Any]:
    task = create(coro, **options)
    if (tracker := _tracker_in(options.get("context"))) and tracker.parent:
        tracker.add(task)
    return task


def _start_timer(
    start: Callable[..., asyncio.TimerHandle],
    when: float,
    callback: Callable[..., object],
    *args: object,
    context: _Context = None,
) -> asyncio.TimerHandle:
    tracker = _tracker_in(context)
    if not (tracker and tracker.records_timers):
        return start(when, callback, *args, context=context)

    def fire() -> None:
        tracker.timers.pop(fire, None)
        callback(*args)

    timer = tracker.timers[fire] = start(when, fire, context=context)
    return timer


def _awaits_only(task: asyncio.Task[Any], known: set[asyncio.Task[Any]]) -> bool:
    """Recognises asyncio's ways to await tasks. Anything else, such as a lock or a socket, may end by itself."""
    waiter = getattr(task, "_fut_waiter", None)
    if waiter is None or waiter.done():
        return False
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        match frame.f_globals.get("__name__"), frame.f_code.co_name:
            case "asyncio.tasks", "_wait":
                return _are_among(frame.f_locals.get("fs", [waiter]), known)
            case "asyncio.tasks", "_wait_for_one":  # Before Python 3.13, `as_completed` hides its tasks.
                return _are_among(getattr(frame.f_locals.get("self"), "_todo", [waiter]), known)
            case "asyncio.taskgroups", "__aexit__":
                return _are_among(getattr(frame.f_locals.get("self"), "_tasks", [waiter]), known)
        coroutine = coroutine.cr_await
    return _are_among([waiter], known)


def awaits_lock(task: asyncio.Task[Any]) -> bool:
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        if frame.f_globals.get("__name__") in ("asyncio.locks", "asyncio.queues"):
            return True
        coroutine = coroutine.cr_await
    return False


def _are_among(futures: Iterable[Any], known: set[asyncio.Task[Any]]) -> bool:
    """The future of `gather` stands for its children."""
    return all(
        future.done() or future in known or (hasattr(future, "_children") and _are_among(future._children, known))
        for future in futures
    )
