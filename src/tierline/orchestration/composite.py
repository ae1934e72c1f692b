"""One entry into a composite. Before it does anything new, it must retrace all that the journal says it has done.

Steps return one at a time, in the order in which they first ended, so code that races them takes the same turns again.
Code that does not make a recorded step has changed, and might make a write again under another key. The run then stops.
"""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any, NoReturn, TypeVar

from tierline.core.errors import UsageError
from tierline.core.events import QuestionAnswered, QuestionAsked, SleepStarted
from tierline.orchestration.recovery import close
from tierline.orchestration.run import SETTLE_ROUNDS, Run
from tierline.orchestration.state import Made

T = TypeVar("T")
PATIENCE = 1.0  # Seconds, of which so many may pass with no recorded step made:
ALONE, AMONG_TASKS = 2, 20  # in code of one task, and in code whose other tasks may be slow on their way to one.


class Composite:
    def __init__(self, run: Run, path: str) -> None:
        self._run, self._path, self._body = run, path, asyncio.current_task()
        made = run.state.made.get(path, {})
        self._unclaimed = dict.fromkeys(made)
        self._ended = _endings(made)
        self._order = deque(sorted(self._ended, key=self._ended.__getitem__))
        self._turns: dict[str, asyncio.Future[None]] = {}  # Of the steps that wait for earlier ones to be retraced.
        self._keys: set[str] = set()
        self._steps: dict[str, asyncio.Task[Any]] = {}  # Those under way.
        self._exit = asyncio.Lock()
        self._busy, self._numbers = 0, itertools.count()
        self.open = True

    async def step(self, path: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run a step in a task of its own, so that cancelling its caller does not cut a write short."""
        if path in self._keys:
            key = path.rpartition("/")[2]
            raise UsageError(f"Two steps have the key {key!r}. Give each its own, such as f'{key}-{{number}}'.")
        self._keys.add(path)
        self._unclaimed.pop(path, None)
        spans = ALONE if asyncio.current_task() is self._body else AMONG_TASKS
        step = self._run.spawn(self._in_turn(path, work, spans))
        self._steps[path] = step
        step.add_done_callback(lambda _: self._steps.pop(path))
        try:
            await asyncio.wait([step])
        except asyncio.CancelledError:
            self._drop(path)
            raise
        return step.result()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._busy += 1
        try:
            with self._run.branch(f"{self._path}/%busy{next(self._numbers)}"):
                yield
        finally:
            self._busy -= 1

    async def check_retraced(self, how: str) -> None:
        """The composite's own code has ended. Its other tasks may be just about to make their steps."""
        for _ in range(SETTLE_ROUNDS if self._unclaimed else 0):
            await asyncio.sleep(0)
        if self._unclaimed:
            await self.changed(self._path, f"it {how} before its step {self._missing}")

    async def end(self) -> None:
        """Let the steps that have effects run to their own end."""
        self.open = False
        for path in list(self._steps):
            self._drop(path)
        await asyncio.gather(*self._steps.values(), return_exceptions=True)

    async def changed(self, branch: str, what: str) -> NoReturn:
        await self._run.halt(
            branch,
            "failed",
            f"The workflow at {self._path} does not do what it did before this run stopped: {what}. If its code "
            "has changed, put that back and resume, or else cancel the run. Whatever varies, such as the time, or is "
            "slow must be in a step.",
        )

    @property
    def _missing(self) -> str:
        return repr(next(iter(self._unclaimed), self._path).rpartition("/")[2])

    def _drop(self, path: str) -> None:
        """Nobody awaits this step any more. If it only waits, for a time or a person, it is given up."""
        run, step = self._run, self._steps.get(path)
        made, call = run.state.step(path), run.state.calls.get(path)
        if run.stopping or run.state.cancelled_by or not (step and made) or made.last:
            return
        if isinstance(made.first, QuestionAsked | SleepStarted) or (call and call.question and not call.effect):
            step.cancel()
            close(run.journal, f"{path}/", "its workflow went on without it")
            asyncio.get_running_loop().call_soon(self._pass_on, path)

    async def _in_turn(self, path: str, work: Callable[[], Coroutine[Any, Any, T]], spans: int) -> T:
        if not (self._order[0] == path if path in self._ended else not (self._order or self._unclaimed)):
            await self._await_turn(path, spans)
        if path not in self._ended:
            self._pass_on(path)
        result = await work()
        with self._run.branch(path):
            await self._exit.acquire()
        self._leave(path, SETTLE_ROUNDS // 2 if self._order or len(self._steps) > 1 else 0)
        return result

    def _leave(self, path: str, rounds: int) -> None:
        """A result climbs through the composite's own tasks before the next may follow it."""
        if rounds:
            asyncio.get_running_loop().call_soon(self._leave, path, rounds - 1)
        else:
            self._exit.release()
            self._pass_on(path)

    async def _await_turn(self, path: str, spans: int) -> None:
        turn, waited = self._turns.setdefault(path, asyncio.get_running_loop().create_future()), 0
        with self._run.branch(path):
            while not turn.done():
                progress = (len(self._order), len(self._unclaimed))
                await asyncio.wait([turn], timeout=PATIENCE)
                waited = 0 if self._busy or progress != (len(self._order), len(self._unclaimed)) else waited + 1
                if waited == spans and not turn.done():
                    await self.changed(path, f"it no longer makes its step {self._missing}")

    def _pass_on(self, path: str) -> None:
        if self._ended.pop(path, None) is not None:
            self._order.remove(path)
        for waiting in [self._order[0]] if self._order else [] if self._unclaimed else list(self._turns):
            if turn := self._turns.pop(waiting, None):
                turn.set_result(None)


def _endings(made: Mapping[str, Made]) -> dict[str, float]:
    """Where each step that has ended did so. A sleep ends at its time, even if nobody resumed the run until later."""
    ends: dict[str, float] = {path: step.last.seq for path, step in made.items() if step.last}
    answers = [step.last for step in made.values() if isinstance(step.last, QuestionAnswered)]
    for path, step in made.items():
        if isinstance(start := step.first, SleepStarted) and (step.last or start.until <= datetime.now(UTC)):
            late = (a.seq - 0.5 for a in answers if a.seq > start.seq and a.at - start.until > timedelta(seconds=1))
            ends[path] = min([ends.get(path, math.inf), *late])
    return ends
