"""Workflow replay. On resume, a workflow must make all its recorded steps again before it does anything new.

Steps return one at a time, in the order of their last events, and each only when the workflow's own tasks have
nothing left to run. So code that races them takes the same turns again, however deep its branches are. Code that
does not make a recorded step has changed, and might make a write again under another key. The run then stops.
"""

import asyncio
import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NoReturn, TypeVar

from tierline.core import limits
from tierline.core.errors import UsageError
from tierline.core.event_path import EventPath
from tierline.core.events import QuestionAnswered, QuestionAsked, SleepStarted, ValueRecorded
from tierline.orchestration.kernel.recovery import close_open_work
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.kernel.task_tracking import TaskTracker
from tierline.orchestration.state.session_state import StepRecord

T = TypeVar("T")
POLL_SECONDS = 0.01
SLOW_REPLAY_SECONDS = 5.0  # After which the user is told what the run waits for.
_ABANDONED = "tierline.abandoned "  # With a step's path, the name of a value of the session.
log = logging.getLogger("tierline.warnings")


class WorkflowReplay:
    def __init__(self, supervisor: RunSupervisor, path: str) -> None:
        self._supervisor = supervisor
        self._path = path
        recorded = supervisor.state.step_records.get(path, {})
        self._unclaimed = dict.fromkeys(recorded)
        self._ended = _end_positions(recorded)
        self._order = deque(sorted(self._ended, key=self._ended.__getitem__))
        self._turns: dict[str, asyncio.Future[None]] = {}  # Of the steps that wait for earlier ones to be replayed.
        self._keys: set[str] = set()
        self._steps: dict[str, asyncio.Task[Any]] = {}  # Those under way.
        self._dropped: set[str] = set()
        self._watchdog: asyncio.Task[None] | None = None
        self.mismatch: str | None = None  # Why the run stops, once the code is known to have changed.
        self._busy = 0
        self._numbers = itertools.count()
        self.tracker = TaskTracker(supervisor.tracker)
        self.tracker.records_timers = bool(recorded)
        self.open = True

    async def step(self, path: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run a step in a task of its own, so that cancelling its caller does not cut a write short."""
        if path in self._keys:
            key = EventPath(path).name
            raise UsageError(f"Two steps have the key {key!r}. Give each its own, such as f'{key}-{{number}}'.")
        self._keys.add(path)
        self._unclaimed.pop(path, None)
        timers = self.tracker.pending_timers() if self._supervisor.state.values.get(_ABANDONED + path) else set()
        self.tracker.records_timers = bool(self._unclaimed)
        step = self._supervisor.spawn(partial(self._in_turn, path, work))
        self._steps[path] = step
        step.add_done_callback(lambda _: self._steps.pop(path))
        try:
            await asyncio.wait([step])
            while timers & self.tracker.pending_timers():  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)  # It came too late the first time, so its caller must time out again.
        except asyncio.CancelledError:
            self._drop(path)
            self._note_abandoned(path)
            raise
        return step.result()

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._busy += 1
        try:
            with self._supervisor.branch(EventPath(self._path).internal(f"busy{next(self._numbers)}")):
                yield
        finally:
            self._busy -= 1

    async def check_replayed(self, how: str) -> None:
        """The composite's own code has ended. Its other tasks may be on their way to their steps."""
        if await self._find_missing_step():
            await self.halt_on_mismatch(self._path, f"it {how} before its step {self._missing}")

    async def end(self) -> None:
        """Let the steps that have effects run to their own end."""
        self.open = False
        for path in list(self._steps):
            self._drop(path)
        await asyncio.gather(*self._steps.values(), return_exceptions=True)

    async def halt_on_mismatch(self, branch: str, what: str) -> NoReturn:
        self._stop_replay(what)
        await self._supervisor.halt(
            branch,
            "failed",
            f"The workflow at {self._path} does not do what it did before this run stopped: {what}. If its code "
            "has changed, put that back and resume, or else cancel the run. Whatever varies, such as the time, or is "
            "slow must be in a step.",
        )

    @property
    def _missing(self) -> str:
        return repr(EventPath(next(iter(self._unclaimed), self._path)).name)

    def _drop(self, path: str) -> None:
        """Nobody awaits this step any more. If it only waits, for a time or a person, it is given up."""
        supervisor = self._supervisor
        step = self._steps.get(path)
        recorded = supervisor.state.step_record(path)
        call = supervisor.state.calls.get(path)
        if supervisor.stopping or supervisor.state.cancelled_by or not (step and recorded) or recorded.last:
            return
        if isinstance(recorded.first, QuestionAsked | SleepStarted) or (call and call.question and not call.effect):
            step.cancel()
            self._dropped.add(path)
            close_open_work(supervisor.journal, path, "its workflow went on without it")
            asyncio.get_running_loop().call_soon(self._pass_on, path)

    def _note_abandoned(self, path: str) -> None:
        """Its caller has given up, as after a timeout, and it runs on to a result that nobody sees."""
        supervisor = self._supervisor
        recorded = self._supervisor.state.step_record(path)
        is_running = recorded and not recorded.last and path not in self._dropped
        if is_running and not (
            supervisor.stopping or supervisor.state.cancelled_by or _ABANDONED + path in supervisor.state.values
        ):
            supervisor.journal.record(ValueRecorded(True, _ABANDONED + path), self._path)

    async def _in_turn(self, path: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        is_replayed = path in self._ended
        if not (self._order[0] == path if is_replayed else not (self._order or self._unclaimed)):
            await self._await_turn(path)
        if not is_replayed:
            self._pass_on(path)
        result = await work()
        with self._supervisor.branch(path):
            if not is_replayed and (earlier := self._step_before(path)):
                await asyncio.wait([earlier])
            await self.tracker.idle()
        self._pass_on(path)
        return result

    def _step_before(self, path: str) -> asyncio.Task[Any] | None:
        """The one that ended just before, if it has yet to return. An answer takes longer to return than a result."""
        while (recorded := self._supervisor.state.step_record(path)) and recorded.ended_after:
            path = recorded.ended_after
            if path not in self._dropped:
                return self._steps.get(path)
        return None

    async def _await_turn(self, path: str) -> None:
        with self._supervisor.branch(path):
            if not self.mismatch:
                self._watchdog = self._watchdog or self._supervisor.spawn(self._watch_replay)
                self._turns[path] = turn = asyncio.get_running_loop().create_future()
                await asyncio.wait([turn])
            if self.mismatch:
                await self.halt_on_mismatch(path, self.mismatch)
            if path not in self._ended:
                await self.tracker.idle()  # The last recorded result may be the reason to drop this step.

    def _pass_on(self, path: str) -> None:
        if self._ended.pop(path, None) is not None:
            self._order.remove(path)
        if self._order:
            self._wake([self._order[0]])
        elif not self._unclaimed:
            self._wake(list(self._turns))

    def _wake(self, paths: list[str]) -> None:
        for path in paths:
            if turn := self._turns.pop(path, None):
                turn.set_result(None)

    def _stop_replay(self, why: str) -> None:
        self.mismatch = self.mismatch or why
        self._wake(list(self._turns))

    async def _watch_replay(self) -> None:
        if why := await self._find_missing_step():
            self._stop_replay(why)

    async def _find_missing_step(self) -> str | None:
        """Wait until the code has made all its recorded steps. If it is not going to, say so."""
        loop = asyncio.get_running_loop()
        left = len(self._unclaimed)
        since = loop.time()
        has_warned = False
        while self._unclaimed:
            await self.tracker.idle()
            if self.mismatch or not self._unclaimed:
                break
            is_returning = bool(self._order) and self._order[0] not in self._unclaimed
            if is_returning or self._busy or len(self._unclaimed) < left:
                left = len(self._unclaimed)
                since = loop.time()
            elif self.tracker.is_blocked(on=self._steps.values()):
                return f"it no longer makes its step {self._missing}"
            elif loop.time() - since > limits.REPLAY_TIMEOUT:
                return f"it has not made its step {self._missing} in {limits.REPLAY_TIMEOUT:g} seconds"
            elif loop.time() - since > SLOW_REPLAY_SECONDS and not has_warned:
                has_warned = True
                log.warning("The workflow at %s has yet to make its recorded step %s.", self._path, self._missing)
            await asyncio.sleep(POLL_SECONDS)
        return self.mismatch


def _end_positions(recorded: Mapping[str, StepRecord]) -> dict[str, tuple[float, datetime]]:
    """Where each step that has ended did so. A sleep ends at its time, even if nobody resumed the run until later."""
    ends: dict[str, tuple[float, datetime]] = {
        path: (step.last.seq, step.last.at) for path, step in recorded.items() if step.last
    }
    answers = [step.last for step in recorded.values() if isinstance(step.last, QuestionAnswered)]
    for path, step in recorded.items():
        if isinstance(start := step.first, SleepStarted) and (step.last or start.until <= datetime.now(UTC)):
            late = (a.seq - 0.5 for a in answers if a.seq > start.seq and a.at - start.until > timedelta(seconds=1))
            ends[path] = (min([step.last.seq if step.last else math.inf, *late]), start.until)
    return ends
