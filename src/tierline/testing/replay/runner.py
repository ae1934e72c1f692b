"""The replay runner. It runs the current agent through the real kernel, in memory.

No model is called, no tool runs and nothing sleeps.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, NoReturn, TypeVar, cast

import msgspec

from tierline.capabilities.a2a.toolset import RECORDED_TOOL_SPECS
from tierline.capabilities.mcp.toolset import MCP, TOOL_LIST_OVERRIDE
from tierline.capabilities.subagent import InheritedToolset
from tierline.coding.hooks import REPLAYED_VALUES
from tierline.core import events as e
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import ToolError, UsageError
from tierline.core.json_values import to_json_value
from tierline.core.ledger import UsageLedger
from tierline.core.messages import ModelBackend
from tierline.core.plugin import Plugin
from tierline.core.signals import SignalMailbox
from tierline.core.tools import SEARCH_TOOLS, Elicitation
from tierline.core.workflow_settings import DEFAULT_SETTINGS, WorkflowSettings
from tierline.foundation.stores.in_memory import InMemoryLedger, InMemoryStore
from tierline.governance.budget import Budget
from tierline.orchestration.context import RunContext
from tierline.orchestration.journal import Journal, encode_event
from tierline.orchestration.kernel.event_bus import EventBus
from tierline.orchestration.kernel.gateway.execution import TransientToolError
from tierline.orchestration.kernel.model_override import ModelOverride
from tierline.orchestration.kernel.scope import RunScope
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.kernel.task_tracking import TaskTracker
from tierline.orchestration.runner import check_agent, run_goal
from tierline.testing.replay.agent_factory import ReplayAgentFactory
from tierline.testing.replay.deliveries import BackgroundDeliveries
from tierline.testing.replay.diff import ReplayDivergence
from tierline.testing.replay.mock_mcp import ReplayMCPServers
from tierline.testing.replay.mock_model import ReplayModelBackend
from tierline.testing.replay.recording import RecordedAttempt, SessionRecording
from tierline.testing.replay.sequencer import ReplaySequencer, shift_times
from tierline.testing.scripted import Scripted

E = TypeVar("E", bound=e.Event)
T = TypeVar("T")
STALL_SECONDS = 2.0  # With no recorded event matched for this long, a result is released out of turn.
MAX_STALLS = 15  # So many of those in a row, with nothing to release, end the replay.
_BRANCH = ContextVar("replayed_branch", default="")  # The path of the innermost one that a task is in.


class _AbsentDeps:
    """Stands for deps that were not given. With None, the kernel would stop before a tool that needs them.

    Only a workflow that an undo enters again, to find its tools, is ever given this.
    """

    was_read = False

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        self.was_read = True
        raise AttributeError(name)

    __getitem__ = __getattr__


async def first_divergence(
    recording: SessionRecording, agent_factory: ReplayAgentFactory, deps: Any = None, model: ModelBackend | None = None
) -> ReplayDivergence | None:
    """Raises `UsageError` in place of a divergence that may only come from the lack of `deps` or `model`."""
    for attempt in recording.attempts:
        if found := await _replay_attempt(recording, attempt, agent_factory, deps, model):
            return found
    return None


async def _replay_attempt(
    recording: SessionRecording,
    attempt: RecordedAttempt,
    agent_factory: ReplayAgentFactory,
    deps: Any,
    model: ModelBackend | None,
) -> ReplayDivergence | None:
    setup = agent_factory(attempt.origin)
    async with _ReplayJournal.open(InMemoryStore(), recording.session) as journal:
        assert isinstance(journal, _ReplayJournal)
        state = journal.state
        age = datetime.now(UTC) - attempt.start.at
        for event in recording.events[: attempt.start.seq]:
            state.apply(shift_times(event, age))
        check_agent(state, setup.agent)
        sequencer = journal.sequencer = ReplaySequencer(recording, attempt, state, setup.folder, age)
        journal.deliveries = BackgroundDeliveries(sequencer, state)
        journal.servers = ReplayMCPServers(sequencer)
        given = Budget(**state.budget) if state.budget else setup.budget
        budget = Budget(steps=given.steps, tokens=given.tokens)
        if state.has_deps and not attempt.start.has_deps:  # It was resumed without them.
            deps = None
        elif deps is None:
            deps = _AbsentDeps()
        supervisor = _ReplayRunSupervisor(journal, _MutedReplayObservers(None), budget, deps)
        lacks_model = not model and attempt.start.model not in (None, setup.agent.model.name)
        own = Scripted() if lacks_model else model or setup.agent.model  # A script has no window.
        supervisor.model_override = ModelOverride.of_run(setup.agent, own if attempt.start.model else None)
        journal.tracker = supervisor.tracker
        scope = RunScope(supervisor, _ReplayRunContext, attempt.start.path, setup.agent).for_agent(setup.agent)

        async def work() -> None:
            TOOL_LIST_OVERRIDE.set(journal.servers.tools)
            RECORDED_TOOL_SPECS.set(journal.servers.recorded_specs)
            values = (event for event in attempt.events if isinstance(event, e.ValueRecorded))
            REPLAYED_VALUES.set({event.name: event.value for event in values if event.name})
            ending = await supervisor.supervise(lambda: run_goal(scope))
            sequencer.check_ending(encode_event(ending, journal.redactor)[0])

        task = asyncio.create_task(work())
        task.add_done_callback(lambda _: sequencer.finished.set())
        try:
            await _wait_until_done_or_stalled(sequencer)
            if sequencer.divergence:
                if isinstance(deps, _AbsentDeps) and deps.was_read and state.has_deps:
                    supervisor.deps_wanted_at = supervisor.deps_wanted_at or attempt.start.path
                _check_nothing_lacked(sequencer.divergence, attempt, supervisor.deps_wanted_at, lacks_model)
            return sequencer.divergence
        finally:
            if task.cancel():
                await asyncio.wait([task])
            if not task.cancelled():
                task.result()


def _check_nothing_lacked(
    divergence: ReplayDivergence, attempt: RecordedAttempt, deps_wanted_at: str | None, lacks_model: bool
) -> None:
    if deps_wanted_at is not None:
        raise UsageError(
            f"The agent reads its deps at {deps_wanted_at}, and an export never holds them. Give replay deps=, or the "
            f"command --deps MODULE:NAME. Without them: {divergence.headline}"
        )
    if lacks_model and any(isinstance(event, e.ContextCompacted) for event in attempt.events):
        raise UsageError(
            f"This run was compacted for a model of its own ({attempt.start.model}), whose window an export does not "
            f"hold. Give replay that model as model=. Without it: {divergence.headline}"
        )


async def _wait_until_done_or_stalled(sequencer: ReplaySequencer) -> None:
    stalls = 0
    while stalls < MAX_STALLS:
        before = sequencer.progress
        try:
            await asyncio.wait_for(sequencer.finished.wait(), STALL_SECONDS)
            return
        except TimeoutError:
            is_moving = sequencer.busy or sequencer.progress != before or sequencer.release_out_of_turn()
            stalls = 0 if is_moving else stalls + 1
    sequencer.check_ending(None)


class _ReplayJournal(Journal):
    sequencer: ReplaySequencer
    deliveries: BackgroundDeliveries
    servers: ReplayMCPServers
    tracker: TaskTracker

    @property
    def ledger(self) -> UsageLedger:
        """Always an empty one, so that no rate is waited for."""
        return InMemoryLedger()

    @property
    def mailbox(self) -> SignalMailbox | None:
        """The file has each signal that a mailbox gave, and it comes as a command."""
        return None

    def record(self, event: E, path: str = "", actor: str = e.RUNTIME) -> E:
        *carried, own = self.sequencer.match(encode_event(event, self.redactor)[0], path)
        for earlier in carried:
            super().record(earlier, earlier.path, earlier.actor)
        if self.sequencer.due_command:
            self.wakeup.set()
        recorded = super().record(own, path, actor)
        if self.deliveries.note(recorded):
            self.wakeup.set()
        return cast(E, recorded)

    async def flush(self, *, sync: bool = False) -> None:
        await super().flush(sync=sync)
        await self.sequencer.yield_to_released(self.tracker)

    async def cancel_abandoned_elicitations(self) -> None:
        """That would reach a real server."""

    async def take_inbox(self) -> bool:
        taken = False
        while (command := self.sequencer.due_command) and self.sequencer.next_at(command.path) is command:
            if isinstance(command, e.QuestionAnswered):  # Parallel branches may have asked in another order.
                asked = (question.id for question in self.state.questions.values() if question.path == command.path)
                if not (id := next(asked, None)):
                    break
                command = msgspec.structs.replace(command, id=id)
            elif isinstance(command, e.SignalReceived):
                if command.path and command.path not in self.state.signals.waits:
                    break
                command = shift_times(command, self.sequencer.age)
            self.record(command, command.path, command.actor)
            taken = True
        await self.flush()
        return taken


class _MutedReplayObservers(EventBus):
    def add(self, plugin: Plugin, path: str) -> None:
        """`on_event` cannot change a run, and all that it does is to act on the world."""


class _ReplayRunSupervisor(RunSupervisor):
    journal: _ReplayJournal

    def __init__(self, journal: Journal, event_bus: EventBus, budget: Budget, deps: Any) -> None:
        super().__init__(journal, event_bus, budget, deps)
        self.deps_wanted_at: str | None = None  # The first place that read deps which the run had and the replay lacks.

    @contextmanager
    def branch(self, path: str) -> Iterator[None]:
        token = _BRANCH.set(path)
        try:
            with super().branch(path):
                yield
        finally:
            _BRANCH.reset(token)

    async def flush_and_take_inbox(self) -> None:
        await super().flush_and_take_inbox()
        await self.journal.deliveries.wait_for_next(_BRANCH.get())

    async def back_off(self, retry: int) -> None:
        """A retry starts at once, and its result still waits for its turn."""

    async def sleep(self, path: str, until: datetime) -> None:
        if isinstance(self.journal.sequencer.next_at(path), e.ValueRecorded):
            await self.journal.sequencer.wait_until_due(path)
        else:
            await super().sleep(path, datetime.now(UTC) + timedelta(days=1))  # The run pauses, as it did.

    def register_agent(self, spec: AgentSpec, path: str) -> AgentSpec:
        journal = self.journal
        model = ReplayModelBackend(spec.model, journal.sequencer, path, self.state.conversation(path))
        spec = replace(spec, model=model)
        has_servers = any(isinstance(toolset, MCP | InheritedToolset) for toolset in spec.toolsets)
        if has_servers and any(tool.name == SEARCH_TOOLS for tool in journal.servers.recorded_specs(path)):
            # The file names too few of a server's tools to need a search.
            spec = replace(spec, tool_search_threshold=0)
        return super().register_agent(spec, path)

    async def run_check(self, check: Callable[[Context], Awaitable[None]], ctx: Context) -> None:
        sequencer = self.journal.sequencer
        if isinstance(result := sequencer.next_at(ctx.path), e.ToolFinished) and result.outcome == "error":
            await sequencer.release_result(ctx.path)
            raise ToolError(str(result.value))

    async def run_tool(self, code: Callable[[Context], Awaitable[object]], ctx: Context) -> object:
        match await self.journal.sequencer.release_result(ctx.path):
            case e.ToolFinished(outcome="ok", value=value):
                return to_json_value(value)
            case e.QuestionAsked(prompt=prompt, schema=schema, state=state):
                return Elicitation(prompt, schema or {}, state)
            case e.ToolRetrying(error=error):
                raise TransientToolError(error)
            case failed:
                raise ToolError(str(getattr(failed, "value", failed.type)))


class _ReplayRunContext(RunContext):
    __slots__ = ()

    @property
    def _journal(self) -> _ReplayJournal:
        return cast(_ReplayJournal, self._scope.journal)

    @property
    def deps(self) -> Any:
        supervisor = cast(_ReplayRunSupervisor, self._scope.supervisor)
        if not isinstance(supervisor.deps, _AbsentDeps):
            return supervisor.deps
        if supervisor.deps_wanted_at is None and (supervisor.state.has_deps or self._scope.spec.needs_deps):
            supervisor.deps_wanted_at = self.path
        return None

    async def record(self, key: str, produce: Callable[[], object]) -> Any:
        sequencer = self._journal.sequencer

        async def recorded() -> None:
            path = _BRANCH.get()
            if sequencer.next_at(path) or not sequencer.attempt.ending:
                await sequencer.release_result(path)

        return await RunContext.record(self, key, recorded)

    async def run_workflow(
        self, body: Callable[[Context], Awaitable[T]], settings: WorkflowSettings = DEFAULT_SETTINGS
    ) -> T:
        """One in the background ends in its turn, since what it has read taints its caller from then on."""
        sequencer = self._journal.sequencer
        try:
            return await RunContext.run_workflow(self, body, settings)
        finally:
            supervisor = self._scope.supervisor
            is_ending = isinstance(sequencer.next_at(self.path), e.ToolFinished) and not supervisor.stopping
            if is_ending and self.path in supervisor.state.background:
                await sequencer.wait_until_due(self.path)

    @contextmanager
    def busy(self) -> Iterator[None]:
        sequencer = self._journal.sequencer
        sequencer.busy += 1
        try:
            with RunContext.busy(self):
                yield
        finally:
            sequencer.busy -= 1
