"""The supervisor, which decides when a run stops. It pauses only once nothing in the whole tree can go on.

A branch that needs a person, or meets a limit, simply waits, and its siblings carry on. When every branch is waiting,
the tree is cancelled, which interrupts nothing. So no exception carries a pause through users' code, where `finally`
would act on it and `asyncio.TaskGroup` would cancel live writes.
"""

import asyncio
import inspect
import logging
import random
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from tierline.core import limits
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import (
    AgentStoppedError,
    ServerUnavailableError,
    TierlineError,
    UsageError,
    describe_error,
    is_programming_error,
)
from tierline.core.event_path import EventPath
from tierline.core.events import Event, RunFinished
from tierline.core.limits import IN_PROCESS_SLEEP_SECONDS
from tierline.core.results import FinalStatus, Question, StopReason
from tierline.governance.budget import Budget
from tierline.orchestration.journal import Journal
from tierline.orchestration.kernel.event_bus import EventBus
from tierline.orchestration.kernel.model_override import ModelOverride
from tierline.orchestration.kernel.task_tracking import TaskTracker, awaits_lock, tracking
from tierline.orchestration.kernel.user_code import mark_seen, without_exit
from tierline.orchestration.state.session_state import ToolCallState, session_full_message

T = TypeVar("T")
log = logging.getLogger("tierline")

# Seconds that a pause allows code between steps. It may be waiting for a lock that a waiting branch holds.
PAUSE_GRACE_SECONDS = 1.0
HOOK_GRACE_SECONDS = 60.0  # The same for the plugins of a call that has yet to start, unless they visibly await a lock.


class RunSupervisor:
    """One attempt of a run: from its start or resumption to its next stop."""

    def __init__(self, journal: Journal, event_bus: EventBus, budget: Budget, deps: Any) -> None:
        self.journal = journal
        self.state = journal.state
        self.event_bus = event_bus
        self.budget = budget
        self.shared_caps = budget.shared_caps(self.state.tenant, self.state.user)
        self.deps = deps
        self.model_override: ModelOverride | None = None
        self.stopping = False
        self.is_pausing = False
        # Those under way, each with the most tokens that it may take.
        self.model_requests: dict[asyncio.Future[None], int] = {}
        self.warnings: set[str] = set()
        self.tracker = TaskTracker()
        # The writes that were cut short and have no result yet. Each may be about to become an unknown outcome.
        self.interrupted_writes = [call for call in self.state.open_calls() if call.effect == "write"]
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self.seconds, self._clock = self.state.seconds, self._loop.time()
        self._branches: set[str] = set()  # The paths of all that is under way.
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._waiting: set[str] = set()
        self._asking: set[str] = set()
        self._interruptible: set[str] = set()
        self._hooks: dict[str, tuple[asyncio.Task[Any], float]] = {}  # Those in a call's plugins, and since when.
        self._collecting: set[str] = set()  # The conversations that only wait for their background calls.
        self._conditions: dict[str, tuple[Callable[[], object], asyncio.Event]] = {}  # By the path that waits.
        self._holds: dict[str, RunFinished] = {}  # The same, for those that fail the run if nothing lifts them.
        self.reply: RunFinished | None = None  # How a pause ends the run, while only background calls are open.
        self._timers: dict[str, datetime] = {}
        self._halt: RunFinished | None = None
        self._draining = False

    async def supervise(self, work: Callable[[], Awaitable[Any]]) -> RunFinished:
        """Run the tree until it ends or must stop. When this returns or raises, all its tasks have ended."""
        with tracking():
            task = self.spawn(work)
            task.add_done_callback(lambda _: self.journal.wakeup.set())
            try:
                return await self._watch(task)
            finally:
                self.stopping = True
                if stopped := [branch for branch in self._tasks if branch.cancel()]:
                    # Tools and workflows are closed well before this. A plugin that still goes on can start nothing.
                    await asyncio.wait(stopped, timeout=2 * limits.CANCEL_GRACE)

    def drain(self) -> None:
        """Stop as a crash would, but once no write is under way: `supervise` is then cancelled."""
        self._draining = True
        self.journal.wakeup.set()

    def register_agent(self, spec: AgentSpec, path: str) -> AgentSpec:
        """An agent joins the run at a path. A replay overrides this, to give it a recorded model."""
        self.journal.redactor.add_agent_secrets(spec)
        for plugin in spec.plugins:
            self.event_bus.add(plugin, path)
        return spec

    async def run_tool(self, code: Callable[[Context], Awaitable[object]], ctx: Context) -> object:
        """Start a tool's own code. Replays and crash tests override this."""
        result: object = code(ctx)
        return await result if inspect.isawaitable(result) else result  # A sync one has had its effect by now.

    async def run_reconcile_hook(self, hook: Callable[[Context], Awaitable[object]], ctx: Context) -> object:
        return await self.run_tool(hook, ctx)

    async def run_check(self, check: Callable[[Context], Awaitable[None]], ctx: Context) -> None:
        """Run a call's check, which has no effects. A replay overrides this."""
        await check(ctx)

    def note_step(self, path: str, place: object, subject: object) -> None:
        """A workflow has come to a step, in its scope `place`. A dry run overrides this, to learn its tool or agent."""

    async def run_step(self, path: str, work: Callable[[], Awaitable[Event]]) -> Event:
        """Do a step that has not finished. A dry run overrides this too."""
        return await work()

    async def back_off(self, retry: int) -> None:
        """Wait before a tool's retry. The jitter keeps calls that failed together from coming back together."""
        await asyncio.sleep(min(limits.RETRY_DELAY * 2 ** (retry - 1), limits.RETRY_DELAY_CAP) * random.uniform(0.5, 1))

    @property
    def elapsed(self) -> float:
        """Seconds that the run has spent so far."""
        return self.seconds + self._loop.time() - self._clock

    def spawn(self, work: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        """Start a task that only the end of the run cancels."""
        task = self.tracker.create_task(without_exit(work))
        self._tasks[task] = None
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        mark_seen(task)  # A stop may leave nobody to await it.

    @contextmanager
    def branch(self, path: str) -> Iterator[None]:
        """Count a call, conversation or question as under way."""
        self.raise_if_stopping()
        self._branches.add(path)
        try:
            yield
        finally:
            self._branches.remove(path)
            if self._waiting or self._asking or self._draining:
                self.journal.wakeup.set()

    @contextmanager
    def interruptible(self, path: str) -> Iterator[None]:
        """Count a branch as being in code that has no effects, and that a pause may therefore interrupt."""
        self._interruptible.add(path)
        if self._waiting:
            self.journal.wakeup.set()
        try:
            yield
        finally:
            self.mark_uninterruptible(path)

    @contextmanager
    def in_hooks(self, path: str) -> Iterator[None]:
        """As `interruptible`, for the plugins around a call. Until `mark_hooks_passed`, a pause allows them longer."""
        task = asyncio.current_task()
        assert task
        self._hooks[path] = (task, self._loop.time())
        try:
            with self.interruptible(path):
                yield
        finally:
            self.mark_hooks_passed(path)

    def mark_hooks_passed(self, path: str) -> None:
        self._hooks.pop(path, None)

    def mark_uninterruptible(self, path: str) -> None:
        """From here on, a pause waits for this branch."""
        self._interruptible.discard(path)

    def raise_if_stopping(self) -> None:
        """Code that swallows the cancellation of a stopping run must still start nothing."""
        if self.stopping or self.state.cancelled_by:
            raise asyncio.CancelledError

    async def flush_and_take_inbox(self) -> None:
        """Let readers see all that has happened, and take what they and others have to say about it."""
        await self.journal.flush()
        await self.event_bus.catch_up()
        await self._take_inbox()
        self.raise_if_stopping()

    async def halt_if_full(self, path: str) -> None:
        if self.state.is_full:
            await self.halt(path, "failed", session_full_message(self.state.session))

    async def wait(self, path: str, until: Awaitable[object]) -> None:
        """Wait for something that cannot happen unless another branch or a person acts."""
        with self._waiting_in(self._waiting, path):
            await until

    async def wait_for_answer(self, question: Question) -> None:
        """Readers see the question first. If one of them answers it, the run never has to pause."""
        with self._waiting_in(self._asking, question.path):
            await self.flush_and_take_inbox()
        await self.wait_until(question.path, lambda: question.id not in self.state.questions)

    async def wait_until(self, path: str, condition: Callable[[], object], deadline: datetime | None = None) -> None:
        """Wait until a command or another branch has made something true of the state. The run may pause meanwhile."""
        if condition():
            return
        met = asyncio.Event()
        self._conditions[path] = (condition, met)
        try:
            if deadline is None:
                await self.wait(path, met.wait())
                return
            async with asyncio.TaskGroup() as group:
                timer = group.create_task(self.sleep(path, deadline))
                timer.add_done_callback(lambda _: met.set())
                await met.wait()
                timer.cancel()
        finally:
            del self._conditions[path]

    async def wait_for_background(self, path: str, condition: Callable[[], object]) -> None:
        """As `wait_until`, but by itself no reason to pause, since nothing outside the run would resume it."""
        self._collecting.add(path)
        try:
            await self.wait_until(path, condition)
        finally:
            self._collecting.remove(path)

    async def hold_until(self, path: str, condition: Callable[[], object], failure: RunFinished) -> None:
        """As `wait_until`, for what only another branch can bring about. If none does, the run ends in `failure`."""
        self._holds[path] = failure
        try:
            await self.wait_until(path, condition)
        finally:
            del self._holds[path]

    async def wait_for_interrupted(self, call: ToolCallState) -> None:
        """Wait until each write of the same tool that was cut short has its result, which may be an unknown outcome."""

        def is_pending() -> bool:
            self.interrupted_writes = [other for other in self.interrupted_writes if not other.result]
            return any(other.tool == call.tool for other in self.interrupted_writes)

        if is_pending():
            with self._waiting_in(self._waiting, call.path):
                while is_pending():  # noqa: ASYNC110
                    await asyncio.sleep(0.01)

    async def sleep(self, path: str, until: datetime) -> None:
        """A long sleep lets the run pause. It still ends here if other branches keep the run going until then."""
        while (left := (until - datetime.now(UTC)).total_seconds()) > IN_PROCESS_SLEEP_SECONDS:
            self._timers[path] = until
            try:
                await self.wait(path, asyncio.sleep(left - IN_PROCESS_SLEEP_SECONDS))
            finally:
                del self._timers[path]
        await asyncio.sleep(left)

    async def halt(self, path: str, status: FinalStatus, reason: str, cause: StopReason | None = None) -> NoReturn:
        """Stop this branch until the run is resumed."""
        await self.halt_with(path, RunFinished(status, error=reason, cause=cause))

    async def halt_with(self, path: str, ending: RunFinished) -> NoReturn:
        self._halt = self._halt or ending
        while True:
            await self.wait(path, asyncio.Event().wait())

    def record_from_any_thread(self, event: Event, path: str) -> None:
        """Record an event for a tool, which runs on a thread of its own unless it is async."""

        async def on_the_loop() -> None:
            self.record_from_any_thread(event, path)

        if self.stopping:
            raise UsageError("The run has stopped, so nothing more can be recorded in it.")
        if threading.get_ident() == self._thread:
            self.journal.record(event, path)
        else:
            asyncio.run_coroutine_threadsafe(on_the_loop(), self._loop).result()

    def publish_from_any_thread(self, event: Event) -> None:
        if threading.get_ident() == self._thread:
            self.event_bus.publish_live(event)
        elif not self.stopping:
            self._loop.call_soon_threadsafe(self.event_bus.publish_live, event)

    def describe_user_error(self, path: str, error: BaseException) -> str:
        """Put an exception from users' code into words, and log its traceback."""
        if not isinstance(error, TierlineError) and log.isEnabledFor(logging.INFO):
            trace = self.journal.redactor.redact("".join(traceback.format_exception(error)))
            log.info("%s of session %s raised:\n%s", path, self.state.session, trace)
        return describe_error(error)

    @contextmanager
    def _waiting_in(self, paths: set[str], path: str) -> Iterator[None]:
        paths.add(path)
        self.journal.wakeup.set()
        try:
            yield
        finally:
            paths.remove(path)
            self.journal.wakeup.set()

    async def _watch(self, task: asyncio.Task[Any]) -> RunFinished:
        while self.budget.seconds is None or self.seconds < self.budget.seconds:
            await self._await_attention()
            if task.done():
                return self._outcome(task)
            await self._take_inbox()
            if self.state.cancelled_by:
                return RunFinished("cancelled")
            if self._draining and not any(call.effect == "write" for call in self.state.open_calls()):
                raise asyncio.CancelledError
            if await self._is_stalled():
                self.is_pausing = True
                return self._stalled_ending()
        return RunFinished("limit", error=self.budget.limit_message("seconds"), cause="seconds")

    def _stalled_ending(self) -> RunFinished:
        """A background call keeps its deadlines although its conversation has failed, or has met a limit."""
        if stop := self._halt or next(iter(self._holds.values()), None):
            times = [time for path, time in self._timers.items() if self.state.outlasts_run(path)]
            stop = replace(stop, output=self.reply.output, has_replied=True) if self.reply else stop
            return replace(stop, wake_at=min(times, default=None))
        return replace(self.reply or RunFinished("waiting"), wake_at=min(self._timers.values(), default=None))

    async def _await_attention(self) -> None:
        """Wait for something to look at, or for the deadline. The clock stands still while only a person is awaited."""
        idle = bool(self._asking) and self._all_in(self._waiting | self._asking)
        left = None if idle or self.budget.seconds is None else self.budget.seconds - self.seconds
        with suppress(TimeoutError):
            async with asyncio.timeout(left):
                await self.journal.wakeup.wait()
        self.journal.wakeup.clear()
        last = self._clock
        self._clock = self._loop.time()
        self.seconds += 0 if idle else self._clock - last

    def _outcome(self, task: asyncio.Task[Any]) -> RunFinished:
        if task.cancelled():
            return RunFinished("cancelled")
        error = task.exception()
        return RunFinished("completed", task.result()) if error is None else self.ending_for(error)

    def ending_for(self, error: BaseException) -> RunFinished:
        match error:
            case AgentStoppedError():
                return RunFinished(error.status, error=str(error), cause=error.cause)
            case ServerUnavailableError():
                return RunFinished("failed", error=str(error), cause="server")
            case Exception():
                reason = self.describe_user_error(self.state.run_path, error)
                return RunFinished("failed", error=reason, cause="code" if is_programming_error(error) else None)
            case _:
                raise error

    async def _take_inbox(self) -> None:
        if await self.journal.take_inbox():
            self.journal.wakeup.set()
        for condition, met in self._conditions.values():
            if condition():
                met.set()

    async def _is_stalled(self) -> bool:
        """Whether every branch waits, and nothing is about to change that."""
        is_awaited = self._halt or self._timers or len(self._conditions) > len(self._collecting)
        if not (is_awaited and self._all_in(self._waiting | self._interruptible)):
            return False
        if not self._all_in(self._waiting):
            with suppress(TimeoutError):
                async with asyncio.timeout(PAUSE_GRACE_SECONDS):  # Before Python 3.12, `wait_for` can lose a cancel.
                    await self.journal.wakeup.wait()
            if self._has_hook_at_work():
                self.journal.wakeup.set()
        await self.tracker.idle()
        return not self.journal.wakeup.is_set() and self._all_in(self._waiting | self._interruptible)

    def _has_hook_at_work(self) -> bool:
        """A call that a pause kept from starting may be what brings about the signal that the run waits for."""
        earliest = self._loop.time() - HOOK_GRACE_SECONDS
        return any(since > earliest and not awaits_lock(task) for task, since in self._hooks.values())

    def _all_in(self, paths: set[str]) -> bool:
        """Whether every branch is one of these, or has branches under it."""
        parents = {above for path in self._branches for above in self._awaiting(path)}
        return not self._branches - paths - parents

    def _awaiting(self, path: str) -> Iterator[str]:
        """The places above a branch that wait for it. A conversation does not wait for its background calls."""
        while path not in self.state.background and (path := EventPath(path).parent):
            yield path
