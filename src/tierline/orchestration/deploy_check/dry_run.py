"""A dry run of a stored session: the real kernel resumes it in memory, and no branch gets as far as any work.

A branch that comes to work waits there, as it would for a person. But while a workflow above it has yet to come to
recorded steps, the work gets a placeholder for its result, so that those steps are still compared with the code.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from random import Random
from typing import Any, NamedTuple, TypeVar, cast

from tierline.core import events as e
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import is_programming_error
from tierline.core.event_path import EventPath
from tierline.core.json_values import as_text
from tierline.core.ledger import UsageLedger
from tierline.core.memory import MemoryStore
from tierline.core.messages import Reply, Request
from tierline.core.output import OutputSchema
from tierline.core.plugin import Plugin
from tierline.core.records import StoredRecord
from tierline.core.results import Question
from tierline.core.store import Lease, Store
from tierline.core.tools import Tool, ToolLike
from tierline.core.workflow_settings import DEFAULT_SETTINGS, WorkflowSettings, is_listed
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.foundation.text.redaction import secrets_of_tenant
from tierline.governance.budget import Budget
from tierline.orchestration.context import RunContext
from tierline.orchestration.journal import Journal
from tierline.orchestration.kernel.event_bus import EventBus
from tierline.orchestration.kernel.recovery import record_result
from tierline.orchestration.kernel.scope import PluginHooks, RunScope
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.runner import run_goal
from tierline.orchestration.state.session_state import SessionState
from tierline.orchestration.workflows.placeholders import PlaceholderMaker
from tierline.orchestration.workflows.replay import WorkflowReplay
from tierline.orchestration.workflows.step_locator import WorkflowCode

E = TypeVar("E", bound=e.Event)
T = TypeVar("T")
MAX_PLACEHOLDERS = 25  # In a row, besides one for each recorded step. A loop might never come to the rest.
_STEP = ContextVar[str]("dry_run_step")


class ScratchJournal(Journal):
    """It begins with a session's records, and keeps what is added in memory."""

    def __init__(self, store: Store, session: str, records: Sequence[StoredRecord]) -> None:
        super().__init__(store, Lease(session, 0), asyncio.Event())
        self._fold(records)
        self.added: list[e.Event] = []

    @property
    def notes(self) -> MemoryStore:
        return self._scratch.notes

    @property
    def ledger(self) -> UsageLedger:
        return self._scratch.ledger

    @property
    def mailbox(self) -> None:
        return None

    def record(self, event: E, path: str = "", actor: str = e.RUNTIME) -> E:
        self.added.append(recorded := super().record(event, path, actor))
        return recorded

    async def flush(self, *, sync: bool = False) -> None:
        self.raise_if_failed()

    async def take_inbox(self) -> bool:
        return False

    @cached_property
    def _scratch(self) -> InMemoryStore:
        return InMemoryStore()


class EnteredWorkflow:
    """Which of a workflow's recorded steps its code has yet to come to."""

    def __init__(self, replay: WorkflowReplay, state: SessionState, path: str) -> None:
        self.replay = replay
        self.path = path
        self.recorded = {EventPath(at).first_version: step for at, step in state.step_records.get(path, {}).items()}
        self.missing = {
            at: step for at, step in self.recorded.items() if not is_listed(EventPath(at).key, replay.settings.retired)
        }
        self.placeholders = 0  # Since it last came to a recorded step.
        self._reached = 0

    def come_to(self, path: str) -> None:
        if step := self.missing.pop(EventPath(path).first_version, None):
            self._reached = max(self._reached, step.first.seq)
            self.placeholders = 0

    def missing_binding_step(self) -> str | None:
        """One that the code must account for, sooner or later."""
        paths = (step.first.path for step in self.missing.values())
        return next(filter(self.replay.guard.is_binding, paths), None)

    def has_steps_ahead(self) -> bool:
        return any(step.first.seq > self._reached for step in self.missing.values())


class SkippedStep(NamedTuple):
    """A binding step that the code had not made when it came to the step at which the session stands."""

    workflow: EnteredWorkflow
    path: str


class CheckSupervisor(RunSupervisor):
    def __init__(self, journal: ScratchJournal, deps: Any, *, truth: bool) -> None:
        super().__init__(journal, EventBus(None), Budget(steps=None), deps)
        self.placeholders = PlaceholderMaker(truth=truth)
        self.workflows: dict[str, EnteredWorkflow] = {}
        self.started: set[str] = set()  # The workflows that passed the gateway, also those that only undo themselves.
        self.guessed: list[str] = []  # The keys of the steps whose made-up values the code was given.
        self.skipped: SkippedStep | None = None  # Only if that was before any such value.
        self.bugs: dict[str, Exception] = {}  # By the workflow that raised it.
        self.lacks_deps = self.state.has_deps and deps is None
        self.has_read_missing_deps = False
        self.has_given_up = False
        self.has_left_out_code = False  # Whether a real run has hooks, validators or nodes that this one has not.
        self._subjects: dict[str, object] = {}

    async def resume(self, agent: AgentSpec) -> e.RunFinished:
        state = self.state
        started = e.RunStarted(state.run, state.user, roles=state.latest_roles, without=state.without)
        self.journal.record(started, state.run_path)
        state.has_deps = False  # No tool runs, so none has to wait for them.
        scope = RunScope(self, CheckContext, state.run_path, agent).for_agent(agent)
        with secrets_of_tenant(state.tenant):
            return await self.supervise(lambda: run_goal(scope))

    def register_agent(self, spec: AgentSpec, path: str) -> AgentSpec:
        """Hooks, validators and instructions may ask a model or a service, so only a plugin's tools are kept."""
        self.journal.redactor.add_agent_secrets(spec)
        self.has_left_out_code |= bool(spec.plugins or spec.validators or spec.dynamic_instructions)
        self.lacks_deps |= spec.needs_deps and self.deps is None
        return replace(
            spec,
            plugins=[_ToolsOfPlugin(plugin) for plugin in spec.plugins],
            validators=(),
            dynamic_instructions=None,
            needs_deps=False,
        )

    def note_step(self, path: str, place: object, subject: object) -> None:
        if isinstance(subject, str):
            tools = cast(RunScope, place).spec.tools
            subject = next((tool for tool in tools if subject in tool.spellings), None)
        self._subjects[path] = subject
        self.workflows[EventPath(path).parent].come_to(path)

    async def run_step(self, path: str, work: Callable[[], Awaitable[e.Event]]) -> e.Event:
        _STEP.set(path)
        call = self.state.calls.get(path)
        if call and call.effect == "write":  # A live process may be in the middle of it.
            with self.branch(path):
                return record_result(self.journal, call, "ok", await self._result_of_call(path))
        if isinstance(self._subjects[path], WorkflowCode) and not self.state.step_records.get(path):
            self.has_left_out_code = True
            with self.branch(path):  # Its own code may have effects, as that of a graph's node.
                await self.pass_or_stop(path, is_harmless=True)
                if not self.state.step_record(path):
                    self.journal.record(e.NodeStarted(EventPath(path).key), path)
                return self.journal.record(e.ValueRecorded([]), path)
        return await work()

    async def run_tool(self, code: Callable[[Context], Awaitable[object]], ctx: Context) -> object:
        return await self._result_of_call(ctx.path)

    async def wait_for_answer(self, question: Question) -> None:
        is_step = question.path not in self.state.calls
        await self.pass_or_stop(question.path, is_guess=is_step)
        is_approved = self.placeholders.boolean() if is_step and question.kind == "approval" else True
        schema = question.schema or ({"enum": question.options} if question.options else {"type": "string"})
        value = self.placeholders.of(schema) if question.kind == "input" else None
        self.journal.record(e.QuestionAnswered(question.id, is_approved, value=value), question.path)

    async def wait_until(self, path: str, condition: Callable[[], object], deadline: datetime | None = None) -> None:
        now = datetime.now(UTC)
        step = self.state.step_record(path)
        if path not in self.state.signals.waits or not (step and isinstance(step.first, e.WaitStarted)):
            await super().wait_until(path, condition)
        elif not (deadline and deadline <= now):
            await self.pass_or_stop(path)
            output = self._subjects[path]
            value = self.placeholders.of(output.schema if isinstance(output, OutputSchema) else None)
            self.journal.record(e.SignalReceived(step.first.name, value, path, now, now, step.first.name_digest), path)

    async def sleep(self, path: str, until: datetime) -> None:
        if until > datetime.now(UTC):
            await self.pass_or_stop(path, is_harmless=True, is_guess=False)

    async def pass_or_stop(self, path: str, *, is_harmless: bool = False, is_guess: bool = True) -> None:
        """Return if the work at `path` is to get a placeholder. Otherwise its branch waits for the dry run's end.

        Work `is_harmless` unless it writes or waits for the outside world. It `is_guess` if the code gets a value.
        """
        for workflow, step in self._workflows_above(path):
            is_recorded = self._is_recorded(workflow, step)
            binding = workflow.missing_binding_step()
            if not (binding or (is_harmless and not is_recorded and workflow.has_steps_ahead())):
                continue
            workflow.placeholders += 1
            if workflow.placeholders > MAX_PLACEHOLDERS + len(workflow.recorded):
                self.has_given_up = True
                break
            self._note_skipped(workflow, step)
            if is_guess:
                self.guessed.append(EventPath(step).key)
            return
        await super().wait_until(path, lambda: False)

    async def hold_until(self, path: str, condition: Callable[[], object], failure: e.RunFinished) -> None:
        for workflow, step in self._workflows_above(path):
            self._note_skipped(workflow, step)
        await super().hold_until(path, condition, failure)

    def _is_recorded(self, workflow: EnteredWorkflow, step: str) -> bool:
        """Not if the code has changed it, and so makes it again."""
        return step in workflow.recorded and workflow.recorded[step].first.path in self._subjects

    def _note_skipped(self, workflow: EnteredWorkflow, step: str) -> None:
        is_first = not (self.guessed or self.skipped)
        if is_first and self._is_recorded(workflow, step) and (binding := workflow.missing_binding_step()):
            self.skipped = SkippedStep(workflow, binding)

    async def _result_of_call(self, path: str) -> object:
        tool = self._subjects.get(path)
        schema = tool.returns() if isinstance(tool, Tool) else None
        is_read = self.state.calls[path].effect == "read"
        await self.pass_or_stop(path, is_harmless=is_read, is_guess=schema != {"type": "null"})
        return self.placeholders.of(schema)

    def _workflows_above(self, path: str) -> Iterator[tuple[EnteredWorkflow, str]]:
        """The innermost first, each with its step that leads to `path`."""
        for place in map(EventPath, (path, *EventPath(path).ancestors())):
            if workflow := self.workflows.get(place.parent):
                yield workflow, place.first_version


class CheckContext(RunContext):
    __slots__ = ()

    def __init__(self, scope: RunScope, replay: WorkflowReplay | None = None, prefix: str = "") -> None:
        scope.hooks = _HOOKS  # Here, since the scope of an undo's call does not come from `register_agent`.
        super().__init__(scope, replay, prefix)

    @property
    def deps(self) -> Any:
        self._supervisor.has_read_missing_deps |= self._supervisor.lacks_deps
        return self._supervisor.deps

    def warn(self, text: str) -> None:
        """The report says what matters, once for all sessions."""

    async def record(self, key: str, produce: Callable[[], object]) -> Any:
        return await super().record(key, lambda: self._supervisor.pass_or_stop(_STEP.get(), is_harmless=True))

    async def now(self, key: str) -> datetime:
        return datetime.fromisoformat(await super().record(key, lambda: datetime.now(UTC)))

    async def random(self, key: str) -> Random:
        return Random(await super().record(key, lambda: 0.5))

    async def run_workflow(
        self, body: Callable[[Context], Awaitable[T]], settings: WorkflowSettings = DEFAULT_SETTINGS
    ) -> T:
        supervisor = self._supervisor
        supervisor.started.add(self.path)

        async def watched(ctx: Context) -> T:
            if ctx is self and self._replay:  # An undo enters it again, in a dry run of its own.
                supervisor.workflows[self.path] = EnteredWorkflow(self._replay, supervisor.state, self.path)
            try:
                return await body(ctx)
            except Exception as error:
                if is_programming_error(error):
                    supervisor.bugs[self.path] = error
                raise

        return await super().run_workflow(watched, settings)

    async def placeholder_reply(self) -> Reply:
        await self._supervisor.pass_or_stop(self.path, is_harmless=True)
        output = self._scope.spec.output
        return Reply(as_text(self._supervisor.placeholders.of(output.schema if output else {"type": "string"})))

    @property
    def _supervisor(self) -> CheckSupervisor:
        return cast(CheckSupervisor, self._scope.supervisor)


class _ModelStandIn(Plugin):
    async def around_model(
        self, ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        return await cast(CheckContext, ctx).placeholder_reply()


class _ToolsOfPlugin(Plugin):
    """It equals its plugin, since a handoff looks for the plugins that two agents share."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin

    async def tools(self, ctx: Context) -> Sequence[ToolLike]:
        return await self._plugin.tools(ctx)

    def __eq__(self, other: object) -> bool:
        return other is self or self._plugin == other

    def __hash__(self) -> int:
        return id(self._plugin)


_HOOKS = PluginHooks([_ModelStandIn()])
