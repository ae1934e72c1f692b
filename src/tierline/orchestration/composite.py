"""One entry into a composite. Before it does anything new, it must retrace all that the journal says it has done.

Finished steps return in the order in which they first ended, so code that races its steps takes the same turns again.
Code that does not make a recorded step has changed, and might make a write again under another key. The run then stops.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from tierline.core.errors import UsageError
from tierline.orchestration.recovery import close
from tierline.orchestration.run import SETTLE_ROUNDS, Run

T = TypeVar("T")
PATIENCE = 1.0  # Seconds. Code that makes no recorded step in two of these spans is not going to.


class Composite:
    def __init__(self, run: Run, path: str) -> None:
        self._run, self._path = run, path
        made = run.state.made.get(path, {})
        self._unclaimed = dict.fromkeys(made)
        self._finished = {step: known.last.seq for step, known in made.items() if known.last}
        self._order = deque(sorted(self._finished, key=self._finished.__getitem__))
        self._turns: dict[str, asyncio.Future[None]] = {}  # Of the steps that wait for earlier ones to be retraced.
        self._steps: dict[str, asyncio.Task[Any]] = {}
        self._idle: list[asyncio.Task[Any]] = []
        self._busy = 0
        self.open = True

    def start(self, path: str, work: Callable[[], Coroutine[Any, Any, T]], *, idle: bool) -> asyncio.Task[T]:
        """Run a step in a task of its own, so that cancelling its caller does not cut a write short.

        An `idle` step only waits, for a person or a time. It is dropped if the composite ends without it.
        """
        if path in self._steps:
            key = path.rpartition("/")[2]
            raise UsageError(f"Two steps have the key {key!r}. Give each its own, such as f'{key}-{{number}}'.")
        self._unclaimed.pop(path, None)
        step = self._steps[path] = self._run.spawn(self._in_turn(path, work))
        self._idle += [step] if idle else []
        return step

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._busy += 1
        try:
            with self._run.branch(f"{self._path}/%busy{self._busy}"):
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
        dropped = [step for step in self._idle if step.cancel()]
        await asyncio.gather(*self._steps.values(), return_exceptions=True)
        if dropped and not (self._run.stopping or self._run.state.cancelled_by):
            close(self._run.journal, f"{self._path}/", "its workflow went on without it")

    async def changed(self, branch: str, what: str) -> NoReturn:
        await self._run.halt(
            branch,
            "failed",
            f"The workflow at {self._path} does not do what it did before this run stopped: {what}. If its code "
            "has changed, put that back and resume, or else cancel the run. Whatever varies, such as the time, "
            "must come from a step.",
        )

    @property
    def _missing(self) -> str:
        return repr(next(iter(self._unclaimed), self._path).rpartition("/")[2])

    async def _in_turn(self, path: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        try:
            if not self._is_due(path):
                await self._await_turn(path)
        finally:
            self._pass_on(path)
        return await work()

    def _is_due(self, path: str) -> bool:
        return self._order[0] == path if path in self._finished else not (self._order or self._unclaimed)

    async def _await_turn(self, path: str) -> None:
        turn = self._turns[path] = asyncio.get_running_loop().create_future()
        spans = 0
        with self._run.branch(path):
            while not turn.done():
                progress = (len(self._order), len(self._unclaimed))
                await asyncio.wait([turn], timeout=PATIENCE)
                spans = 0 if self._busy or progress != (len(self._order), len(self._unclaimed)) else spans + 1
                if spans == 2 and not turn.done():
                    await self.changed(path, f"it no longer makes its step {self._missing}")

    def _pass_on(self, path: str) -> None:
        self._turns.pop(path, None)
        if path in self._finished:
            self._order.remove(path)
        for waiting in [self._order[0]] if self._order else [] if self._unclaimed else list(self._turns):
            if turn := self._turns.pop(waiting, None):
                turn.set_result(None)
