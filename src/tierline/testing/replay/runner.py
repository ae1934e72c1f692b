"""The replay runner. It runs the current agent through the real kernel, in memory.

No model is called, no tool runs and nothing sleeps.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar, cast

import msgspec

from tierline.capabilities.a2a.toolset import RECORDED_TOOL_SPECS
from tierline.capabilities.mcp.toolset import MCP, TOOL_LIST_OVERRIDE
from tierline.capabilities.subagent import InheritedToolset
from tierline.core import events as e
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import ToolError
from tierline.core.json_values import to_json_value
from tierline.core.ledger import UsageLedger
from tierline.core.plugin import Plugin
from tierline.core.tools import SEARCH_TOOLS, Elicitation
from tierline.foundation.stores.in_memory import InMemoryLedger, InMemoryStore
from tierline.governance.budget import Budget
from tierline.orchestration.context import RunContext
from tierline.orchestration.journal import Journal, encode_event
from tierline.orchestration.kernel.event_bus import EventBus
from tierline.orchestration.kernel.loop import run_agent
from tierline.orchestration.kernel.scope import RunScope
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.kernel.task_tracking import TaskTracker
from tierline.orchestration.runner import check_agent
from tierline.testing.replay.agent_factory import ReplayAgentFactory
from tierline.testing.replay.diff import ReplayDivergence
from tierline.testing.replay.mock_mcp import ReplayMCPServers
from tierline.testing.replay.mock_model import ReplayModelBackend
from tierline.testing.replay.recording import RecordedAttempt, SessionRecording
from tierline.testing.replay.sequencer import ReplaySequencer

E = TypeVar("E", bound=e.Event)
STALL_SECONDS = 2.0  # Seconds with no recorded event made again, after which a result is let in out of turn.
MAX_STALLS = 15  # So many of those in a row, with nothing to let in, end the replay.


async def first_divergence(
    recording: SessionRecording, casting: ReplayAgentFactory, deps: Any = None
) -> ReplayDivergence | None:
    for stretch in recording.stretches:
        if found := await _replay_attempt(recording, stretch, casting, deps):
            return found
    return None


async def _replay_attempt(
    recording: SessionRecording, stretch: RecordedAttempt, casting: ReplayAgentFactory, deps: Any
) -> ReplayDivergence | None:
    role = casting(stretch.origin)
    async with _ReplayJournal.open(InMemoryStore(), recording.session) as journal:
        assert isinstance(journal, _ReplayJournal)
        state = journal.state
        since = datetime.now(UTC) - stretch.start.at
        for event in recording.events[: stretch.start.seq]:
            state.apply(_shift_times(event, since))
        check_agent(state, role.agent)
        tape = journal.tape = ReplaySequencer(recording, stretch, state, role.folder)
        journal.servers = ReplayMCPServers(tape)
        given = Budget(**state.budget) if state.budget else role.budget
        budget = Budget(steps=given.steps, tokens=given.tokens)
        run = _ReplayRunSupervisor(journal, _MutedReplayObservers(None), budget, deps)
        journal.tracker = run.tracker
        scope = RunScope(run, _ReplayRunContext, stretch.start.path, role.agent).for_agent(role.agent)

        async def work() -> None:
            TOOL_LIST_OVERRIDE.set(journal.servers.tools)
            RECORDED_TOOL_SPECS.set(journal.servers.shown)
            tape.end(encode_event(await run.supervise(lambda: run_agent(scope)), journal.redactor)[0])

        task = asyncio.create_task(work())
        task.add_done_callback(lambda _: tape.over.set())
        try:
            await _wait_until_done_or_stalled(tape)
            return tape.divergence
        finally:
            if task.cancel():
                await asyncio.wait([task])
            if not task.cancelled():
                task.result()


async def _wait_until_done_or_stalled(tape: ReplaySequencer) -> None:
    still = 0
    while still < MAX_STALLS:
        before = tape.progress
        try:
            await asyncio.wait_for(tape.over.wait(), STALL_SECONDS)
            return
        except TimeoutError:
            still = 0 if tape.busy or tape.progress != before or tape.hurry() else still + 1
    tape.end(None)


def _shift_times(event: e.Event, by: timedelta) -> e.Event:
    """As if the stretch began just now, so that a deadline has passed only if it had then."""
    times = {name: value for name in event.__struct_fields__ if isinstance(value := getattr(event, name), datetime)}
    latest = datetime.max.replace(tzinfo=UTC) - abs(by)
    return msgspec.structs.replace(event, **{name: min(time, latest) + by for name, time in times.items()})


class _ReplayJournal(Journal):
    tape: ReplaySequencer
    servers: ReplayMCPServers
    tracker: TaskTracker

    @property
    def ledger(self) -> UsageLedger:
        """Always an empty one, so that no rate is waited for."""
        return InMemoryLedger()

    def record(self, event: E, path: str = "", actor: str = e.RUNTIME) -> E:
        *carried, own = self.tape.take(encode_event(event, self.redactor)[0], path)
        for earlier in carried:
            super().record(earlier, earlier.path, earlier.actor)
        if self.tape.command:
            self.wakeup.set()
        return cast(E, super().record(own, path, actor))

    async def flush(self, *, sync: bool = False) -> None:
        await super().flush(sync=sync)
        await self.tape.give_way(self.tracker)

    async def cancel_abandoned_elicitations(self) -> None:
        """That would reach a real server."""

    async def take_inbox(self) -> bool:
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


class _MutedReplayObservers(EventBus):
    def add(self, plugin: Plugin, path: str) -> None:
        """`on_event` cannot change a run, and all that it does is to act on the world."""


class _ReplayRunSupervisor(RunSupervisor):
    journal: _ReplayJournal

    async def sleep(self, path: str, until: datetime) -> None:
        if isinstance(self.journal.tape.next_at(path), e.ValueRecorded):
            await self.journal.tape.turn(path)
        else:
            await super().sleep(path, datetime.now(UTC) + timedelta(days=1))  # The run pauses, as it did.

    def register_agent(self, spec: AgentSpec, path: str) -> AgentSpec:
        journal = self.journal
        spec = replace(spec, model=ReplayModelBackend(spec.model, journal.tape, path, self.state.conversation(path)))
        served = any(isinstance(toolset, MCP | InheritedToolset) for toolset in spec.toolsets)
        if served and any(shown.name == SEARCH_TOOLS for shown in journal.servers.shown(path)):
            # The file names too few of a server's tools to need a search.
            spec = replace(spec, tool_search_threshold=0)
        return super().register_agent(spec, path)

    async def run_tool(self, code: Callable[[Context], Awaitable[object]], ctx: Context) -> object:
        match await self.journal.tape.result(ctx.path):
            case e.ToolFinished(outcome="ok", value=value):
                return to_json_value(value)
            case e.QuestionAsked(prompt=prompt, schema=schema, state=state):
                return Elicitation(prompt, schema or {}, state)
            case failed:
                raise ToolError(str(getattr(failed, "value", failed.type)))


class _ReplayRunContext(RunContext):
    __slots__ = ()

    @property
    def _journal(self) -> _ReplayJournal:
        return cast(_ReplayJournal, self._scope.journal)

    async def record(self, key: str, produce: Callable[[], object]) -> Any:
        tape = self._journal.tape
        path = self._path_of(key)

        async def recorded() -> None:
            if tape.next_at(path) or not tape.stretch.ending:
                await tape.result(path)

        return await RunContext.record(self, key, recorded)

    @contextmanager
    def busy(self) -> Iterator[None]:
        tape = self._journal.tape
        tape.busy += 1
        try:
            with RunContext.busy(self):
                yield
        finally:
            tape.busy -= 1
