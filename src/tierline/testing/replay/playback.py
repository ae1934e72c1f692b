"""Runs today's agent through the real kernel, in memory. No model is asked, no tool runs and nothing sleeps."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, Self, TypeVar, cast

import msgspec

from tierline.capabilities.a2a.toolset import RECORDED
from tierline.capabilities.delegate import Subset
from tierline.capabilities.mcp.toolset import MCP, STAND_IN
from tierline.core import events as e
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import ToolError
from tierline.core.ledger import Ledger
from tierline.core.plugin import Plugin
from tierline.core.tools import Inquiry
from tierline.core.values import plain
from tierline.foundation.stores.memory import MemoryStore
from tierline.foundation.stores.memory_ledger import MemoryLedger
from tierline.governance.budget import Budget
from tierline.orchestration.drive import check_agent
from tierline.orchestration.journal import Journal, encode
from tierline.orchestration.loop import converse
from tierline.orchestration.observers import Observers
from tierline.orchestration.run import Run
from tierline.orchestration.scope import Scope
from tierline.orchestration.shortlist import SEARCH_TOOLS
from tierline.orchestration.task_tracking import TaskTracker
from tierline.testing.replay.casting import Casting
from tierline.testing.replay.differences import Divergence
from tierline.testing.replay.recording import Recording, Stretch
from tierline.testing.replay.servers import Servers
from tierline.testing.replay.speaker import Speaker
from tierline.testing.replay.tape import Tape

E = TypeVar("E", bound=e.Event)
PATIENCE = 2.0  # Seconds with no recorded event made again, after which a result is let in out of turn.
STANDSTILL = 15  # So many of those in a row, with nothing to let in, end the replay.


async def first_divergence(recording: Recording, casting: Casting, deps: Any = None) -> Divergence | None:
    for stretch in recording.stretches:
        if found := await _play(recording, stretch, casting, deps):
            return found
    return None


async def _play(recording: Recording, stretch: Stretch, casting: Casting, deps: Any) -> Divergence | None:
    role = casting(stretch.origin)
    async with _Journal.open(MemoryStore(), recording.session) as journal:
        assert isinstance(journal, _Journal)
        state, since = journal.state, datetime.now(UTC) - stretch.start.at
        for event in recording.events[: stretch.start.seq]:
            state.apply(_later(event, since))
        check_agent(state, role.agent)
        tape = journal.tape = Tape(recording, stretch, state, role.folder)
        journal.servers = Servers(tape)
        given = Budget(**state.budget) if state.budget else role.budget
        budget = Budget(steps=given.steps, tokens=given.tokens)
        run = _Run(journal, _Unheard(None), budget, deps)
        journal.tracker = run.tracker
        scope = _Scope(run, stretch.start.path, role.agent).entering(role.agent)

        async def work() -> None:
            STAND_IN.set(journal.servers.tools)
            RECORDED.set(journal.servers.shown)
            tape.end(encode(await run.supervise(lambda: converse(scope)), journal.redactor)[0])

        task = asyncio.create_task(work())
        task.add_done_callback(lambda _: tape.over.set())
        try:
            await _watch(tape)
            return tape.divergence
        finally:
            if task.cancel():
                await asyncio.wait([task])
            if not task.cancelled():
                task.result()


async def _watch(tape: Tape) -> None:
    still = 0
    while still < STANDSTILL:
        before = tape.progress
        try:
            await asyncio.wait_for(tape.over.wait(), PATIENCE)
            return
        except TimeoutError:
            still = 0 if tape.busy or tape.progress != before or tape.hurry() else still + 1
    tape.end(None)


def _later(event: e.Event, by: timedelta) -> e.Event:
    """As if the stretch began just now, so that a deadline has passed only if it had then."""
    times = {name: value for name in event.__struct_fields__ if isinstance(value := getattr(event, name), datetime)}
    latest = datetime.max.replace(tzinfo=UTC) - abs(by)
    return msgspec.structs.replace(event, **{name: min(time, latest) + by for name, time in times.items()})


class _Journal(Journal):
    tape: Tape
    servers: Servers
    tracker: TaskTracker

    @property
    def ledger(self) -> Ledger:
        """Always an empty one, so that no rate is waited for."""
        return MemoryLedger()

    def record(self, event: E, path: str = "", actor: str = e.RUNTIME) -> E:
        *carried, own = self.tape.take(encode(event, self.redactor)[0], path)
        for earlier in carried:
            super().record(earlier, earlier.path, earlier.actor)
        if self.tape.command:
            self.attention.set()
        return cast(E, super().record(own, path, actor))

    async def flush(self, *, sync: bool = False) -> None:
        await super().flush(sync=sync)
        await self.tape.give_way(self.tracker)

    async def tell_abandoned_tools(self) -> None:
        """That would reach a real server."""

    async def take_letters(self) -> bool:
        taken = False
        while (command := self.tape.command) and self.tape.next_at(command.path) is command:
            if isinstance(command, e.QuestionAnswered):  # Parallel branches may have asked in another order.
                asked = (question.id for question in self.state.questions.values() if question.path == command.path)
                if not (id := next(asked, None)):
                    break
                command = msgspec.structs.replace(command, id=id)
            self.record(command, command.path, command.actor)
            taken = True
        await self.flush()
        return taken


class _Unheard(Observers):
    def add(self, plugin: Plugin, path: str) -> None:
        """`on_event` cannot change a run, and all that it does is to act on the world."""


class _Run(Run):
    journal: _Journal

    async def sleep(self, path: str, until: datetime) -> None:
        if isinstance(self.journal.tape.next_at(path), e.ValueRecorded):
            await self.journal.tape.turn(path)
        else:
            await super().sleep(path, datetime.now(UTC) + timedelta(days=1))  # The run pauses, as it did.


class _Scope(Scope):
    __slots__ = ()
    run: _Run

    def entering(self, spec: AgentSpec) -> Self:
        journal = self.run.journal
        spec = replace(spec, model=Speaker(spec.model, journal.tape, self.path, self.run.state.thread(self.path)))
        served = any(isinstance(toolset, MCP | Subset) for toolset in spec.toolsets)
        if served and any(shown.name == SEARCH_TOOLS for shown in journal.servers.shown(self.path)):
            spec = replace(spec, search_past=0)  # The file names too few of a server's tools to need a search.
        return Scope.entering(self, spec)

    async def perform(self, work: Callable[[Context], Awaitable[object]]) -> object:
        tape = self.run.journal.tape
        match await tape.result(self.path):
            case e.ToolFinished(outcome="ok", value=value):
                return plain(value)
            case e.QuestionAsked(prompt=prompt, schema=schema, state=state):
                return Inquiry(prompt, schema or {}, state)
            case failed:
                raise ToolError(str(getattr(failed, "value", failed.type)))

    async def record(self, key: str, produce: Callable[[], object]) -> Any:
        tape, path = self.run.journal.tape, self.path_of(key)

        async def recorded() -> None:
            if tape.next_at(path) or not tape.stretch.ending:
                await tape.result(path)

        return await Scope.record(self, key, recorded)

    @contextmanager
    def busy(self) -> Iterator[None]:
        tape = self.run.journal.tape
        tape.busy += 1
        try:
            with Scope.busy(self):
                yield
        finally:
            tape.busy -= 1
