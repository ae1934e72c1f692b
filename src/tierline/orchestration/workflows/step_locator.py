"""Finds the tool, the agent and the policies behind a recorded path, on the code as it is today.

A journal holds only names, and a workflow's tools are known only to its code. So the workflows above the path are
entered again, in a dry run: each finished step returns its record, and nothing else is done or stored.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from tierline.core import events as e
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import ToolError
from tierline.core.event_path import EventPath
from tierline.core.store import Lease, Store
from tierline.core.tools import Tool
from tierline.core.workflow_settings import WorkflowSettings
from tierline.governance.budget import Budget
from tierline.orchestration.journal import Journal
from tierline.orchestration.kernel.event_bus import EventBus
from tierline.orchestration.kernel.handoff import holder_scope
from tierline.orchestration.kernel.scope import KernelContext, RunScope
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.kernel.tool_registry import ToolRegistry
from tierline.orchestration.state.conversation import Conversation
from tierline.orchestration.state.session_state import SessionState, ToolCallState
from tierline.orchestration.workflows.placeholders import PlaceholderMaker

E = TypeVar("E", bound=e.Event)
MAX_NEW_STEPS = 10  # That get a placeholder, for each recorded step. A loop might never come to the rest.


class WorkflowCode(NamedTuple):
    body: Callable[[Context], Awaitable[object]]
    settings: WorkflowSettings


class LocatedStep(NamedTuple):
    """`subject` is what acts there: a `Tool`, an `AgentSpec`, a `WorkflowCode`, or the `OutputSchema` of a wait."""

    scope: RunScope
    subject: object


class StepLocator:
    """`context_type` is `RunContext`, which imports this module. The scopes that it finds belong to its dry runs."""

    def __init__(
        self, store: Store, state: SessionState, deps: Any, context_type: Callable[[RunScope], KernelContext]
    ) -> None:
        self._store = store
        self._state = state
        self._deps = deps
        self._context_type = context_type
        self._calls = state.acting_calls | state.calls
        self._root: AgentSpec | None = None
        self._passes_new_steps = False
        self._found: dict[str, LocatedStep | None] = {}
        self._entered: dict[str, dict[str, LocatedStep]] = {}
        self._registries: dict[tuple[str, str], ToolRegistry] = {}

    def start_at_root(self, agent: AgentSpec) -> "StepLocator":
        self._root = agent
        return self

    def start_at(self, scope: RunScope, code: WorkflowCode) -> "StepLocator":
        """For the paths below a workflow that is at hand."""
        self._found[scope.path] = LocatedStep(scope, code)
        return self

    def past_new_steps(self) -> "StepLocator":
        """Go on past steps that the code has gained, with placeholders for their results. A new `record` is run."""
        self._passes_new_steps = True
        return self

    async def locate(self, path: str) -> LocatedStep | None:
        """None if today's code does not come to that place."""
        if path not in self._found:
            self._found[path] = await self._search(EventPath(path))
        return self._found[path]

    async def _search(self, path: EventPath) -> LocatedStep | None:
        if path.is_root:
            if self._root is None:
                return None
            return LocatedStep(RunScope(self._new_supervisor(), self._context_type, str(path), self._root), self._root)
        call = self._calls.get(path)
        if call and call.conversation:
            if not (scope := await self._conversation_scope(path.calling_conversation)):
                return None
            return await self._agents_tool(holder_scope(scope, call.agent), str(path), call)
        if turn := self._state.workflow_turns.get(path):
            scope = await self._conversation_scope(path.parent)
            if not (scope and (workflow := scope.spec.strategy.workflow)):
                return None
            strategy = scope.spec.strategy
            if turn.start.name not in (strategy.name, *strategy.aliases):
                return None
            goal = Conversation(requests=turn.requests).request_text
            return LocatedStep(scope.at(str(path)), WorkflowCode(lambda ctx: workflow(ctx, goal), strategy.settings))
        if not (parent := await self.locate(path.parent)):
            return None
        found = (await self._steps_of(parent)).get(path)
        if not call or (found and isinstance(found.subject, Tool) and call.tool in found.subject.spellings):
            return found
        # It was called by its name, or the code no longer comes to it.
        return await self._agents_tool(found.scope if found else parent.scope, str(path), call)

    async def _conversation_scope(self, path: str) -> RunScope | None:
        found = await self.locate(path)
        return found.scope.for_agent(found.subject) if found and isinstance(found.subject, AgentSpec) else None

    async def _agents_tool(self, scope: RunScope, path: str, call: ToolCallState) -> LocatedStep | None:
        key = (EventPath(scope.path).parent if scope.path == path else scope.path, scope.spec.name)
        if key not in self._registries:
            self._registries[key] = ToolRegistry(scope.spec, Conversation(), scope.path)
            await self._registries[key].refresh(scope.new_context())
        tool = self._registries[key].get(self._registries[key].name_for(call))
        return LocatedStep(scope.at(path), tool) if tool else None

    async def _steps_of(self, workflow: LocatedStep) -> dict[str, LocatedStep]:
        path = workflow.scope.path
        if path not in self._entered:
            supervisor = self._new_supervisor()
            if code := self._code_of(workflow):
                if turn := self._state.workflow_turns.get(path):
                    conversation = supervisor.state.conversation(EventPath(path).parent)
                    conversation.workflow = turn.start
                    conversation.requests = turn.requests
                scope = replace(
                    workflow.scope, supervisor=supervisor, context_type=self._context_type, preconditions=()
                )
                if self._passes_new_steps:
                    code = supervisor.seek_writes(path, code)
                await supervisor.supervise(partial(_enter, scope, code))
            self._entered[path] = supervisor.steps
        return self._entered[path]

    def _code_of(self, workflow: LocatedStep) -> WorkflowCode | None:
        match workflow.subject:
            case WorkflowCode() as code:
                return code
            case Tool(effect="composite") as tool:
                try:
                    return WorkflowCode(
                        tool.bind(self._calls[workflow.scope.path].arguments).run, tool.workflow_settings
                    )
                except ToolError:  # Its parameters have changed.
                    return None
        return None

    def _new_supervisor(self) -> "_DryRunSupervisor":
        state = copy.copy(self._state)  # It is only read, but for the conversations.
        state.root = Conversation()
        state.conversations = {}
        state.calls = self._calls
        state.undos = {}
        state.cancelled_by = None
        state.has_deps = False
        return _DryRunSupervisor(_ReadOnlyJournal(self._store, state), self._deps)


async def _enter(scope: RunScope, code: WorkflowCode) -> None:
    with scope.supervisor.branch(scope.path):
        await scope.new_context().run_workflow(code.body, replace(code.settings, undo_on_failure=False))


class _ReadOnlyJournal(Journal):
    def __init__(self, store: Store, state: SessionState) -> None:
        super().__init__(store, Lease(state.session, 0), asyncio.Event())
        self.state = state
        self.redactor.tenant = state.tenant

    def record(self, event: E, path: str = "", actor: str = e.RUNTIME) -> E:
        return event

    async def take_inbox(self) -> bool:
        return False


class _EveryWarning(set[str]):
    """As the warnings that have been given, it keeps a dry run from giving any again."""

    def __contains__(self, text: object) -> bool:
        return True


class _DryRunSupervisor(RunSupervisor):
    def __init__(self, journal: Journal, deps: Any) -> None:
        super().__init__(journal, EventBus(None), Budget(steps=None), deps)
        self.warnings = _EveryWarning()
        self.steps: dict[str, LocatedStep] = {}
        self._sought: set[str] = set()  # The recorded steps with effects that the code has yet to come to.
        self._placeholders_left = 0

    def seek_writes(self, path: str, code: WorkflowCode) -> WorkflowCode:
        """A write whose arguments are made of a placeholder will differ from its record, which is no matter here."""
        recorded = self.state.step_records.get(path, {})
        self._sought = {at for at, step in recorded.items() if step.has_effects}
        self._placeholders_left = MAX_NEW_STEPS * len(recorded)
        keys = {*(EventPath(at).key.rpartition(".")[2] for at in recorded), *code.settings.renamed.values()}
        return code._replace(settings=replace(code.settings, changed=keys))

    def register_agent(self, spec: AgentSpec, path: str) -> AgentSpec:
        """No plugin hears of a dry run."""
        self.journal.redactor.add_agent_secrets(spec)
        return spec

    def note_step(self, path: str, place: object, subject: object) -> None:
        self.steps[path] = LocatedStep(cast(RunScope, place), subject)
        self._sought.discard(path)

    async def run_step(self, path: str, work: Callable[[], Awaitable[e.Event]]) -> e.Event:
        first = step.first if (step := self.state.step_record(path)) else None
        if first is None and self._sought and self._placeholders_left:
            self._placeholders_left -= 1
            return await self._placeholder(self.steps[path].subject, work)
        until = first.until if isinstance(first, e.SleepStarted | e.WaitStarted) else None
        if not (until and until <= datetime.now(UTC)):
            with self.branch(path):
                await self.halt(path, "waiting", "A dry run does no new work.")
        return e.ValueRecorded(None)  # A timer that is over has its turn among the finished steps, which wait for it.

    async def _placeholder(self, subject: object, work: Callable[[], Awaitable[e.Event]]) -> e.Event:
        schema: dict[str, Any] | None = {"type": "boolean"} if subject is None else None
        match subject:
            case Tool():
                schema = subject.returns()
            case AgentSpec():
                schema = subject.output.schema if subject.output else {"type": "string"}
            case _ if callable(subject):  # The function of `Context.record`.
                return await work()
        return e.ValueRecorded(PlaceholderMaker(truth=True).of(schema))
