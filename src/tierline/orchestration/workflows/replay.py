"""Workflow replay. On resume, a workflow's steps are matched to their records by key, on the code as it is today.

Recorded steps return one at a time, in the order of their last events, and each only when the workflow's own tasks have
nothing left to run. So code that races them takes the same turns again, however deep its branches are. If the code has
changed, and waits for a step that is new or out of turn, that one goes first. `RepeatGuard` then keeps it from
repeating a recorded write.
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
from tierline.core.errors import UsageError, describe_error, is_programming_error
from tierline.core.event_path import EventPath
from tierline.core.events import (
    QuestionAnswered,
    QuestionAsked,
    SignalReceived,
    SleepStarted,
    ToolFinished,
    ValueRecorded,
    WaitCancelled,
    WaitStarted,
)
from tierline.core.workflow_settings import WorkflowSettings, is_listed
from tierline.orchestration.kernel.recovery import cancel_call, close_open_work
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.kernel.task_tracking import TaskTracker
from tierline.orchestration.state.failed_steps import DROPPED
from tierline.orchestration.state.session_state import StepRecord
from tierline.orchestration.state.step_index import StepIndex
from tierline.orchestration.workflows.code_changes import CodeMismatch, missing_step
from tierline.orchestration.workflows.repeat_guard import RepeatGuard

T = TypeVar("T")
POLL_SECONDS = 0.01
SLOW_REPLAY_SECONDS = 5.0  # After which the user is told what the run waits for.
LOCK_WAIT_SECONDS = 2.0  # After which a workflow that only waits for its locks or timeouts counts as blocked.
_ABANDONED = "tierline.abandoned "  # With a step's path, the name of a value of the session.
_REMOVED = "tierline.removed "  # The same, for a step that was closed because the code no longer made it.
log = logging.getLogger("tierline.warnings")


class WorkflowReplay:
    def __init__(self, supervisor: RunSupervisor, path: str, settings: WorkflowSettings) -> None:
        self._supervisor = supervisor
        self._path = path
        self.settings = settings
        records = supervisor.state.step_records.get(path, {})
        recorded = {at: step for at, step in records.items() if EventPath(at).next_version() not in records}
        self._unclaimed = dict.fromkeys(recorded)
        self._ended = _end_positions(recorded)
        self._order = deque(sorted(self._ended, key=self._ended.__getitem__))
        self._turns: dict[str, asyncio.Future[None]] = {}  # Of the steps that wait for earlier ones to be replayed.
        self._retried = StepIndex(at for at, step in records.items() if step.retried is not None)
        self._keys: set[str] = set()
        self._steps: dict[str, asyncio.Task[Any]] = {}  # Those under way.
        self._dropped: set[str] = set()
        self._watchdog: asyncio.Task[None] | None = None
        self.guard = RepeatGuard(supervisor, path, settings, self._unclaimed)
        self.changes: list[str] = []  # The differences from the record that it goes on with.
        self._has_skipped = False  # Whether a step has gone out of turn.
        self._reached = 0.0  # The `seq` of the latest start among the steps that the code has come to.
        self._busy = 0
        self._numbers = itertools.count()
        self.tracker = TaskTracker(supervisor.tracker)
        self.tracker.records_timers = True
        self.open = True

    @property
    def mismatch(self) -> str | None:
        """Why the run stops, if the code has changed too much."""
        found = self.guard.failure or next(iter(self.guard.holds.values()), None)
        return found.what if found else None

    def path_of(self, key: str) -> str:
        """Where the step with this key is recorded, under this key or an earlier one, or else where it will be."""
        recorded = self._supervisor.state.step_record
        path = EventPath(self._path).step(key)
        if self.settings.renamed:
            earlier = map(EventPath(self._path).step, self.settings.earlier_keys(key))
            old = next(filter(recorded, earlier), None)
            if old and not ((own := recorded(path)) and self._supersedes(own, self._record(old))):
                path = old
        while recorded(path) and recorded(following := EventPath(path).next_version()):
            path = following
        return path

    def _supersedes(self, own: StepRecord, old: StepRecord) -> bool:
        """Code that did not declare a rename made the step again. The record from which a write followed counts."""
        if own.has_effects:
            return True
        match own.last:
            case QuestionAnswered(withdrawn=False) | SignalReceived() | ToolFinished(outcome="ok"):
                steps = self._supervisor.state.step_records[self._path]
                between = range(old.last.seq, own.last.seq) if old.last else ()
                followers = (path for path, step in steps.items() if step is old or step.first.seq in between)
                return not any(map(self.guard.is_write, followers))
        return False

    def use_key(self, key: str) -> str:
        """As `path_of`, for the code that makes the step."""
        path = self.path_of(key)
        if (first := EventPath(path).first_version) in self._keys:
            used = EventPath(path).key
            if used in self.settings.renamed:
                raise UsageError(f"The key {used!r} is listed in renamed=, so no step may have it any more.")
            raise UsageError(f"Two steps have the key {used!r}. Give each its own, such as f'{used}-{{number}}'.")
        self._keys.add(first)
        if self._supervisor.state.values.get(_REMOVED + path) and not self.guard.is_binding(path):
            path = self.replace(path)  # It is back, and was never answered or made.
        if (own := EventPath(self._path).step(key)) != first and own in self._unclaimed:
            self.replace(own)  # Code that had yet to declare the rename began the step again.
        return path

    def replace(self, path: str) -> str:
        """Set aside a recorded step that has no effects. Returns the path of the one that takes its place."""
        self._claim(path, matches=False)
        close_open_work(self._supervisor.journal, path, "its workflow has changed")
        self._close_call(path, "its workflow has changed")
        self._pass_on(path)
        return EventPath(path).next_version()

    def has_steps_after(self, path: str) -> bool:
        """Whether the record shows that the workflow went on from this finished step."""
        last = self._record(path).last
        assert last
        return any(
            self._record(other).first.seq > last.seq for other in StepIndex(self.guard.expected()).related_to(path)
        )

    def follows_retried_step(self, path: str) -> bool:
        retries = (self._record(other).retried for other in self._retried.related_to(path) if other != path)
        return any(self._record(path).first.seq in (span or ()) for span in retries)

    async def step(self, path: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run a step in a task of its own, so that cancelling its caller does not cut a write short."""
        is_recorded = self._claim(path)
        self._reached = max(self._reached, self._record(path).first.seq if is_recorded else math.inf)
        if self._has_skipped:
            self._supervisor.journal.wakeup.set()  # A write may be held until this step is made.
        timers = self.tracker.pending_timers() if self._supervisor.state.values.get(_ABANDONED + path) else set()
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
            self._warn_of_lost_timeout(path)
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

    async def check_replayed(self, error: Exception | None) -> None:
        """The composite's own code has ended, or raised `error`. Its other tasks may be on their way to their steps."""
        if not await self._await_standstill(lambda: bool(self._unclaimed)):
            return
        how = "ended" if error is None else f"failed ({describe_error(error):.500})"
        is_bug = error is not None and is_programming_error(error)
        for path in self.guard.expected():
            is_ahead = self._record(path).first.seq > self._reached
            if is_bug or self.guard.is_binding(path) or (error is not None and is_ahead):
                what = f"it {how} before its step {EventPath(path).key!r}"
                mismatch = missing_step(path, what) if error is None else CodeMismatch(what)
                await self.halt_on_mismatch(self._path, next(iter(self.guard.holds.values()), mismatch))
        for path in self._unclaimed:
            self.changes.append(f"it {how} before its step {EventPath(path).key!r}")
            self._close_removed(path)

    async def end(self) -> None:
        """Let the steps that have effects run to their own end."""
        self.open = False
        for path in list(self._steps):
            self._drop(path)
        await asyncio.gather(*self._steps.values(), return_exceptions=True)

    def note_mismatch(self, mismatch: CodeMismatch) -> None:
        """From here on, no step that waits for its turn is made, and no write."""
        self.guard.failure = self.guard.failure or mismatch
        self._wake(list(self._turns))

    async def halt_on_mismatch(self, branch: str, mismatch: CodeMismatch) -> NoReturn:
        self.note_mismatch(mismatch)
        await self._supervisor.halt_with(branch, mismatch.failure(self._path))

    @property
    def _missing(self) -> str:
        return repr(EventPath(next(iter(self._unclaimed), self._path)).key)

    def _record(self, path: str) -> StepRecord:
        return self._supervisor.state.step_records[self._path][path]

    def _claim(self, path: str, *, matches: bool = True) -> bool:
        """Returns whether the step has a record."""
        if path not in self._unclaimed:
            return False
        del self._unclaimed[path]
        self.guard.note_claimed(path, matches=matches)
        return True

    def _close_removed(self, path: str) -> None:
        if not self._record(path).last:
            close_open_work(self._supervisor.journal, path, "its workflow no longer has that step")
            self._close_call(path, "its workflow no longer has that step")
            if self._record(path).last:
                self._supervisor.journal.record(ValueRecorded(True, _REMOVED + path), self._path)

    def _close_call(self, path: str, why: str) -> None:
        if (call := self._supervisor.state.calls.get(path)) and not call.result:
            cancel_call(self._supervisor.journal, call, why)

    def _drop(self, path: str) -> None:
        """Nobody awaits this step any more. If it only waits, for a time or a person, it is given up."""
        supervisor = self._supervisor
        step = self._steps.get(path)
        recorded = supervisor.state.step_record(path)
        if supervisor.stopping or supervisor.state.cancelled_by or not (step and recorded):
            return
        if isinstance(recorded.last, SignalReceived):  # Nobody has read it, so it is kept for a later wait.
            supervisor.journal.record(WaitCancelled(), path)
            supervisor.journal.wakeup.set()
        elif self._is_waiting(path):
            close_open_work(supervisor.journal, path, DROPPED)
        else:
            return
        step.cancel()
        self._dropped.add(path)
        asyncio.get_running_loop().call_soon(self._pass_on, path)

    def _is_waiting(self, path: str) -> bool:
        """For a time, a signal or a person."""
        state = self._supervisor.state
        if not (step := state.step_record(path)) or step.last:
            return False
        call = state.calls.get(path)
        return isinstance(step.first, QuestionAsked | SleepStarted | WaitStarted) or bool(
            call and call.question and not call.effect
        )

    def _warn_of_lost_timeout(self, path: str) -> None:
        supervisor = self._supervisor
        if supervisor.is_pausing and self._is_waiting(path) and self.tracker.pending_timers():
            log.warning(
                "The workflow at %s pauses at its step %r with a timer of asyncio's running, as from wait_for. That "
                "starts again at each resume, and wakes nothing. Give ctx.wait a timeout=, or race against ctx.sleep.",
                self._path,
                EventPath(path).key,
            )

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
            if not self.guard.failure:
                self._watchdog = self._watchdog or self._supervisor.spawn(self._watch_replay)
                self._turns[path] = turn = asyncio.get_running_loop().create_future()
                await asyncio.wait([turn])
            if self.guard.failure:
                await self.halt_on_mismatch(path, self.guard.failure)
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

    async def _watch_replay(self) -> None:
        while await self._await_standstill(lambda: bool(self._unclaimed and self._turns)):
            self._skip_ahead()
        self._watchdog = None

    def _skip_ahead(self) -> None:
        """The code waits for steps whose turn would never come. The recorded ones keep their order, and go first."""
        if not self._has_skipped:
            self._has_skipped = True
            self.changes.append(f"it no longer makes its step {self._missing} where it did")
            for path in self._unclaimed:
                if is_listed(EventPath(path).key, self.settings.retired):
                    self._close_removed(path)
        if replayed := [path for path in self._turns if path in self._ended]:
            first = min(replayed, key=self._ended.__getitem__)
            self._order.remove(first)  # Those that it passes keep their places, or a race could get another winner.
            self._order.appendleft(first)
            self._wake([self._order[0]])
        else:
            self._wake(list(self._turns))

    async def _await_standstill(self, is_needed: Callable[[], bool]) -> bool:
        """Returns True once the code seems to come to no further recorded step, or False once that does not matter."""
        loop = asyncio.get_running_loop()
        left = len(self._unclaimed)
        since = loop.time()
        has_warned = False
        while is_needed():
            await self.tracker.idle()
            if not is_needed():
                break
            waited = loop.time() - since
            is_returning = bool(self._order) and self._order[0] not in self._unclaimed
            if not self.guard.failure and (is_returning or self._busy or len(self._unclaimed) < left):
                left = len(self._unclaimed)
                since = loop.time()
            elif self.guard.failure or self._has_skipped or self._is_blocked(waited):
                return True
            elif waited > SLOW_REPLAY_SECONDS and not has_warned:
                has_warned = True
                log.warning("The workflow at %s has yet to make its recorded step %s.", self._path, self._missing)
            await self._await_progress()
        return False

    async def _await_progress(self) -> None:
        """Changed code may need a skip at every step, which should not cost a poll each."""
        step = self._steps.get(self._order[0]) if self._has_skipped and self._order else None
        if step:
            await asyncio.wait([step], timeout=POLL_SECONDS)
        else:
            await asyncio.sleep(0 if self._has_skipped and not self._busy else POLL_SECONDS)

    def _is_blocked(self, seconds: float) -> bool:
        steps = self._steps.values()
        if seconds > limits.REPLAY_TIMEOUT or self.tracker.is_blocked(on=steps):
            return True
        return seconds > LOCK_WAIT_SECONDS and self.tracker.seems_blocked(on=steps)


def _end_positions(recorded: Mapping[str, StepRecord]) -> dict[str, tuple[float, datetime]]:
    """Where each step that has ended did so. A timer ends at its time, even if nobody resumed the run until later."""
    ends: dict[str, tuple[float, datetime]] = {
        path: (step.last.seq, step.last.at) for path, step in recorded.items() if step.last
    }
    answers = [step.last for step in recorded.values() if isinstance(step.last, QuestionAnswered | SignalReceived)]
    for path, step in recorded.items():
        start = step.first
        if not isinstance(start, SleepStarted | WaitStarted) or isinstance(step.last, SignalReceived):
            continue
        if start.until and (step.last or start.until <= datetime.now(UTC)):
            late = (a.seq - 0.5 for a in answers if a.seq > start.seq and a.at - start.until > timedelta(seconds=1))
            ends[path] = (min([step.last.seq if step.last else math.inf, *late]), start.until)
    return ends
