"""`RunContext`, the `Context` that tools, plugins and workflows get. `core.context.Context` documents its members.

Each keyed step passes `KeyedStep`, which holds it to its record, and is then done by `workflows.steps`.
"""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Literal, NoReturn, Self, TypeVar

from tierline.capabilities.builtin.todos import WRITE_TODOS
from tierline.capabilities.function_tools import run_tool_function, to_tool
from tierline.capabilities.subagent import InheritedToolset
from tierline.core import events as e
from tierline.core.context import (
    REACT,
    AgentLike,
    AgentSpec,
    Context,
    ConversationSnapshot,
    Duration,
    StepStatus,
    ToolCallRecord,
    ToolChoice,
)
from tierline.core.errors import AgentStoppedError, ToolError, UsageError
from tierline.core.event_path import EventPath
from tierline.core.json_values import (
    checked_json_value,
    checked_name,
    checked_text,
    digest,
    replace_surrogates,
    to_json_value,
)
from tierline.core.limits import MAX_DEPTH
from tierline.core.memory import MemoryStore
from tierline.core.messages import Attachment, Message, ModelBackend, ToolCall, ToolSpec
from tierline.core.output import OutputSchema
from tierline.core.policy import PolicyProtocol
from tierline.core.tools import SupportsAsTool, Tool, ToolLike
from tierline.core.workflow_settings import DEFAULT_SETTINGS, WorkflowSettings
from tierline.orchestration.kernel.loop import deliver_input
from tierline.orchestration.kernel.scope import RunScope
from tierline.orchestration.kernel.tool_registry import ToolRegistry
from tierline.orchestration.kernel.user_code import run_user_code
from tierline.orchestration.state.conversation import Conversation
from tierline.orchestration.workflows import steps
from tierline.orchestration.workflows.code_changes import (
    item_digest,
)
from tierline.orchestration.workflows.keyed_step import KeyedStep, StepWork, signal_schema
from tierline.orchestration.workflows.replay import WorkflowReplay
from tierline.orchestration.workflows.step_locator import WorkflowCode
from tierline.orchestration.workflows.undo import run_or_undo

T = TypeVar("T")
R = TypeVar("R")


class RunContext:
    __slots__ = ("_prefix", "_replay", "_scope")

    def __init__(self, scope: RunScope, replay: WorkflowReplay | None = None, prefix: str = "") -> None:
        self._scope = scope
        self._replay = replay  # Of the workflow that runs here.
        self._prefix = prefix  # What its keys begin with.

    # Where the code is running.

    @property
    def session(self) -> str:
        return self._scope.state.session

    @property
    def path(self) -> str:
        return self._scope.path

    @property
    def agent(self) -> str:
        return self._scope.spec.name

    @property
    def user(self) -> str | None:
        return self._scope.state.user

    @property
    def tenant(self) -> str | None:
        return self._scope.state.tenant

    @property
    def deps(self) -> Any:
        deps = self._scope.supervisor.deps
        if deps is None and self._scope.state.has_deps:
            self.warn(f"This run was given deps, and was resumed without them, so {self.path} finds none.")
        return deps

    @property
    def idempotency_key(self) -> str:
        state = self._scope.state
        call = state.calls.get(self.path)
        return call.idempotency_key if call and call.nonce else digest((state.nonce, self.path))

    @property
    def notes(self) -> MemoryStore:
        return self._scope.journal.notes

    @property
    def taint(self) -> str | None:
        return self._scope.state.taints.at(self.path)

    @property
    def is_approved(self) -> bool:
        call = self._scope.state.calls.get(self.path)
        return bool(call and call.answer and call.answer.approve and not call.answer.automatic)

    @property
    def messages(self) -> Sequence[Message]:
        call = self._scope.state.calls.get(self.path)
        is_model = getattr(self._scope.spec.model, "is_metered", True)  # The MCP server relays a client's call.
        return tuple(call.conversation.messages) if is_model and call and call.conversation else ()

    @property
    def callers_taint(self) -> str | None:
        call = self._scope.state.calls.get(self.path)
        return call.taint if call else self.taint

    @property
    def context_window(self) -> int | None:
        return self._scope.spec.model.window

    @property
    def output_type(self) -> Any:
        output = self._scope.spec.output
        return output.type if output else str

    # What any tool or plugin can do.

    def mark_untrusted(self, source: str) -> None:
        self._scope.supervisor.record_from_any_thread(e.ContextTainted(self._clean(source)), self.path)

    distrust = mark_untrusted

    def progress(self, text: str, *, done: float | None = None, total: float | None = None) -> None:
        self._scope.supervisor.publish_from_any_thread(e.ToolProgress(self._clean(text), done, total, path=self.path))

    def warn(self, text: str) -> None:
        supervisor = self._scope.supervisor
        if (text := self._clean(text)) not in supervisor.warnings:
            supervisor.warnings.add(text)
            logging.getLogger("tierline.warnings").warning(text)
            supervisor.publish_from_any_thread(e.WarningIssued(text, path=self.path))

    def hand_over(self, agent: str) -> None:
        call = self._scope.state.calls.get(self.path)
        team = self._scope.spec.team
        if not (call and call.conversation) or call.is_deferred or agent not in team:
            raise UsageError(f"Only a tool that the model waits for can hand over, and only to one of {[*team]}.")
        if call.conversation.next_agent not in (None, agent):
            raise ToolError(f"The conversation is already going to {call.conversation.next_agent}.")
        self._scope.supervisor.record_from_any_thread(e.HandoffRequested(agent, inherits=True), self.path)

    def get(self, name: str, default: Any = None) -> Any:
        values = self._scope.state.values
        return to_json_value(values[name]) if name in values else default

    def set(self, name: str, value: object) -> None:
        if self._replay and self._replay.open and not steps.IN_RECORD_STEP.get():
            raise UsageError("A workflow would do this again at every resume. Call ctx.set inside ctx.record.")
        event = e.ValueRecorded(checked_json_value(value, "The value"), checked_name(name, "A value's name"))
        self._scope.supervisor.record_from_any_thread(event, self.path)

    def raise_if_cancelled(self) -> None:
        self._scope.supervisor.raise_if_stopping()

    # Keyed steps.

    async def call(self, key: str, tool: ToolLike | str, /, *args: Any, **arguments: Any) -> Any:
        found = tool if isinstance(tool, str) else to_tool(tool)
        name = found if isinstance(found, str) else found.name
        if args:
            arguments = _named_arguments(found, args, arguments)
        request = ToolCall(name, checked_json_value(arguments, f"The arguments of {name}"))
        first = e.ToolRequested(name, request.arguments, self._aliases_of(found))
        is_task = isinstance(spec := getattr(tool, "spec", None), AgentSpec) and not spec.input
        work = partial(steps.call_tool, tool=found, request=request)
        return await self._step(key, first, work, found, is_task=is_task)

    async def run_tool(self, key: str, function: Callable[..., Any], /, *args: Any, **arguments: Any) -> Any:
        from tierline.core.function_schema import result_loader  # Pydantic is slow to import.

        if not callable(function):
            raise UsageError(f"run_tool takes a function, not {function!r:.60}. Use ctx.call or ctx.run_agent.")
        return result_loader(function)(await self.call(key, function, *args, **arguments))

    async def run_agent(self, key: str, task: Any, *, agent: AgentLike | None = None, output: Any = str) -> Any:
        if agent is None:
            spec = self._worker(output)
            answer = await self._run_subagent(key, spec, _task(task))
        elif OutputSchema.of(output):
            raise UsageError("An agent has its own type of answer. Give output= to the Agent.")
        else:
            spec = agent.spec
            arguments = spec.input.dump(task) if spec.input else {"task": task}
            if not isinstance(arguments, dict):
                raise UsageError(f"{spec.name} has an input_type, so its task must be a value of that type.")
            answer = await self.call(key, agent, **arguments)
        return spec.output.load(answer) if spec.output else answer

    async def complete(
        self, key: str, prompt: str, *, output: Any = str, instructions: str = "", model: ModelBackend | None = None
    ) -> Any:
        spec = self.subagent(tools=False, output=output)
        spec = replace(spec, model=model or spec.model, instructions=instructions, dynamic_instructions=None)
        answer = await self._run_subagent(key, spec, _task(prompt))
        return spec.output.load(answer) if spec.output else answer

    async def delegate(
        self, key: str, agent: AgentSpec, task: str, files: Sequence[Attachment] = (), *, title: str | None = None
    ) -> Any:
        if not isinstance(agent, AgentSpec):
            raise UsageError("delegate takes what ctx.subagent() returns. To run another Agent, use ctx.run_agent.")
        return await self._run_subagent(key, agent, _task(task, files, title), compare=False)

    async def ask(
        self, key: str, prompt: str, *, options: Sequence[str] = (), schema: dict[str, Any] | None = None
    ) -> Any:
        return await self._ask(key, "input", prompt, tuple(map(str, options)), checked_json_value(schema, "The form"))

    async def confirm(self, key: str, prompt: str) -> bool:
        try:
            await self._ask(key, "approval", prompt, (), None)
        except ToolError:
            return False
        return True

    async def sleep(self, key: str, length: Duration) -> None:
        start = e.SleepStarted(_wake_time(length, "Sleep for"))
        await self._step(key, start, lambda scope: steps.sleep(scope, start))

    async def wait(
        self, key: str, name: str, *, output: Any = Any, timeout: Duration | None = None, trusted: bool = False
    ) -> Any:
        schema = None if output is Any else signal_schema(output)
        until = None if timeout is None else _wake_time(timeout, "Wait for")
        start = e.WaitStarted(checked_name(name, "A signal's name"), digest(name), until, True if schema else None)
        value = await (await self._new_step(key)).wait(start, schema)
        if value is not None and not (trusted or self.taint):
            self.mark_untrusted(f"the signal {name}")
        return value

    async def map(
        self,
        key: str,
        function: Callable[[Context, T], Awaitable[R]],
        items: Iterable[T],
        *,
        limit: int = 8,
        return_exceptions: bool = False,
    ) -> list[Any]:
        if type(limit) is not int or limit < 1:
            raise UsageError(f"A map's limit must be a whole number above 0, not {limit!r}.")
        listed = list(items)
        waiting = enumerate(listed)
        results: dict[int, Any] = {}
        errors = {}

        async def work() -> None:
            for index, item in waiting:
                try:
                    own = self._with_scope(map_item=item_digest(item, self._scope.map_item))
                    results[index] = await function(own.with_prefix(f"{key}.{index}"), item)
                except Exception as error:
                    results[index] = errors[index] = error

        await asyncio.gather(*(work() for _ in listed[:limit]))
        if errors and not return_exceptions:
            raise errors[min(errors)]
        return [results[index] for index in range(len(listed))]

    async def record(self, key: str, produce: Callable[[], object]) -> Any:
        return await self._step(key, e.ValueRecorded(None), lambda scope: steps.record(scope, produce), produce)

    async def now(self, key: str) -> datetime:
        return datetime.fromisoformat(await self.record(key, lambda: datetime.now(UTC)))

    async def random(self, key: str) -> random.Random:
        return random.Random(await self.record(key, random.SystemRandom().random))

    async def run_child(self, key: str, body: Callable[[Context], Awaitable[object]], *, name: str = "") -> Any:
        start = e.NodeStarted(name or key)
        code = WorkflowCode(body, replace(self._open_replay().settings, undo_on_failure=False))
        return await self._step(key, start, lambda scope: steps.run_child(scope, start, *code), code)

    async def receive_messages(self, key: str) -> str:
        conversation = self._strategy_conversation()

        async def deliver() -> str:
            if conversation.inbox:
                await deliver_input(self._scope.at(EventPath(self.path).parent))
            return conversation.request_text

        request: str = await self.record(key, deliver)
        if conversation.refusal:
            raise AgentStoppedError(conversation.refusal)
        return request

    # What a workflow needs between its steps.

    def with_prefix(self, prefix: str) -> Self:
        return type(self)(self._scope, self._replay, f"{self._prefix}{prefix}.")

    def with_policy(self, policy: PolicyProtocol) -> Self:
        return self._with_scope(policies=(*self._scope.policies, policy))

    def with_budget_share(self, fraction: float, *, spare_steps: int = 0) -> Self:
        if not (0 < fraction <= 1 and spare_steps >= 0):
            raise UsageError("A share of the budget is a fraction above 0 and up to 1, and spare_steps is from 0.")
        whole = self._scope.budget_share or self._scope.supervisor.budget
        return self._with_scope(budget_share=whole.share(fraction, spare_steps))

    def on_behalf_of(self, agent: str) -> Self:
        return self._with_scope(agents=(agent, *self._scope.agents))

    def subagent(self, *, tools: ToolChoice = True, output: Any = str) -> AgentSpec:
        own = self._scope.spec
        if tools is False:
            return AgentSpec(
                own.name,
                own.model,
                own.instructions,
                output=OutputSchema.of(output),
                max_result_chars=None,
                dynamic_instructions=own.dynamic_instructions,
                retries=own.retries,
            )
        worker = replace(self._worker(output), tools=[found for found in own.tools if found.name != WRITE_TODOS])
        if tools is True:
            return worker
        return replace(worker, tools=(), toolsets=[InheritedToolset(worker, _as_filter(tools))])

    async def list_tools(self, agent: AgentSpec) -> Sequence[ToolSpec]:
        showing_all = replace(agent, tool_search_threshold=None)
        with self.busy():  # Servers may have to start.
            registry = ToolRegistry(showing_all, Conversation(), self.path, self._scope.without)
            return (await registry.request(self)).tools

    def conversation(self) -> ConversationSnapshot:
        conversation = self._strategy_conversation()
        return ConversationSnapshot(
            earlier=tuple(conversation.messages[: -len(conversation.requests)]),
            files=tuple(file for item in conversation.requests for file in item.files),
            has_new_messages=bool(conversation.inbox),
        )

    def tool_calls(self, key: str | None = None) -> list[ToolCallRecord]:
        under = self.path if key is None else self._path_of(key)
        return [
            ToolCallRecord(
                call.tool,
                deepcopy(call.arguments),
                call.effect,
                call.result.outcome,
                deepcopy(call.result.value),
                call.result.lasting,
            )
            for path, call in self._scope.state.calls.items()
            if call.result and EventPath(path).is_within(under)
        ]

    def step_status(self, key: str) -> StepStatus:
        path = self._path_of(key)
        if not (step := self._scope.state.step_record(path)):
            return "new"
        if step.last:
            return "finished"
        call = self._scope.state.calls.get(path)
        return "awaiting_approval" if call and call.question and not call.effect else "running"

    def step_result(self, path: str) -> e.Event | None:
        step = self._scope.state.step_record(path)
        return step.last if step else None

    async def run_tool_function(self, call: Callable[[], object], name: str, *, is_async: bool) -> object:
        return await run_tool_function(call, self, name, is_async=is_async)

    def busy(self) -> AbstractContextManager[None]:
        return self._open_replay().busy()

    async def halt(self, reason: str) -> NoReturn:
        self._open_replay()
        await self._scope.supervisor.halt(self.path, "failed", reason)

    # For the kernel.

    async def run_workflow(
        self, body: Callable[[Context], Awaitable[T]], settings: WorkflowSettings = DEFAULT_SETTINGS
    ) -> T:
        run = partial(self._run_steps, body, settings)
        return await run_or_undo(self._scope, WorkflowCode(body, settings), run, RunContext)

    async def _run_steps(self, body: Callable[[Context], Awaitable[T]], settings: WorkflowSettings) -> T:
        """However the workflow's code ends, the steps that it started run on to their own end."""
        replay = self._replay = WorkflowReplay(self._scope.supervisor, self.path, settings)
        try:
            try:
                value = await run_user_code(lambda: body(self), replay.tracker, f"The workflow at {self.path}")
            except Exception as error:
                await replay.check_replayed(error)
                raise
            await replay.check_replayed(None)
            return value
        finally:
            await replay.end()

    def _worker(self, output: Any) -> AgentSpec:
        """This agent as a plain loop, for a part of its own work. Its policy applies here already."""
        own = self._scope.spec
        strategy = REACT if own.strategy.workflow else own.strategy
        return replace(
            own, strategy=strategy, output=OutputSchema.of(output), policy=None, validators=(), is_worker=True
        )

    def _aliases_of(self, tool: Tool | str) -> tuple[str, ...] | None:
        """A name alone is looked up only among the agent's own functions, since a server may be slow to list its."""
        own = (found for found in self._scope.spec.tools if tool in (found.name, *found.aliases))
        found = next(own, None) if isinstance(tool, str) else tool
        return (found.name, *found.aliases) if found and found.aliases else None

    async def _run_subagent(self, key: str, agent: AgentSpec, task: e.InputReceived, *, compare: bool = True) -> Any:
        def work(scope: RunScope) -> Awaitable[e.Event]:
            return steps.run_subagent(scope.for_agent(agent), task)

        return await self._step(key, task, work, agent, is_task=compare)

    async def _ask(
        self,
        key: str,
        kind: Literal["approval", "input"],
        prompt: str,
        options: tuple[str, ...],
        schema: dict[str, Any] | None,
    ) -> Any:
        call = self._scope.state.calls.get(self.path)
        asker = call.tool if call else self._scope.spec.strategy.name
        question = e.QuestionAsked("", kind, "tool", asker, {}, checked_text(prompt, "The question"), options, schema)
        return await self._step(key, question, lambda scope: steps.ask(scope, question))

    async def _step(
        self, key: str, first: e.Event, work: StepWork, subject: object = None, *, is_task: bool = False
    ) -> Any:
        step = await self._new_step(key)
        return steps.value_of(await step.run(first, work, subject, is_task=is_task))

    async def _new_step(self, key: str) -> KeyedStep:
        supervisor = self._scope.supervisor
        if supervisor.stopping or supervisor.state.cancelled_by:
            await asyncio.sleep(0.001)  # A retry loop that swallows the cancellation would never yield otherwise.
        supervisor.raise_if_stopping()
        if self._replay and not self._replay.open:  # A task that has outlived its workflow is told the true cause.
            supervisor.journal.raise_if_failed()
        replay = self._open_replay()
        checked_name(key, "A key")
        if steps.IN_RECORD_STEP.get():
            raise UsageError(f"The step {key!r} is inside ctx.record, which a resume skips. Make it outside.")
        if self._scope.depth >= MAX_DEPTH:
            raise UsageError(f"Workflows and subagents are nested {MAX_DEPTH} deep, which is the limit.")
        return KeyedStep(self._scope, replay, self._prefix + key, self.warn)

    def _open_replay(self) -> WorkflowReplay:
        if not (self._replay and self._replay.open):
            raise UsageError("Keyed steps can be used only while a workflow is running. Declare it with @workflow.")
        return self._replay

    def _strategy_conversation(self) -> Conversation:
        conversation = self._scope.state.conversation_of_workflow(self.path)
        if not conversation:
            raise UsageError("Only the workflow that is an agent's strategy has a conversation. A tool has arguments.")
        return conversation

    def _with_scope(self, **changes: Any) -> Self:
        return type(self)(replace(self._scope, **changes), self._replay, self._prefix)

    def _path_of(self, key: str) -> str:
        key = self._prefix + checked_name(key, "A key")
        return self._replay.path_of(key) if self._replay else EventPath(self.path).step(key)

    def _clean(self, text: str) -> str:
        return self._scope.journal.redactor.redact(replace_surrogates(text))[:2000]


def _as_filter(tools: Collection[ToolLike | str] | Callable[[Tool], bool]) -> Callable[[Tool], bool]:
    if isinstance(tools, str | SupportsAsTool):
        tools = [tools]
    if callable(tools):
        return tools
    names = {item if isinstance(item, str) else to_tool(item).name for item in tools}
    return lambda tool: tool.name in names


def _named_arguments(tool: Tool | str, args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    names = [] if isinstance(tool, str) else list(tool.spec.parameters.get("properties", ()))[: len(args)]
    if len(names) < len(args) or named.keys() & names:
        raise UsageError(
            "These arguments do not fit the tool by their position. Give them by name, without the context."
        )
    return dict(zip(names, args, strict=True)) | named


def _task(text: str, files: Sequence[Attachment] = (), title: str | None = None) -> e.InputReceived:
    return e.InputReceived(checked_text(text, "The task"), files=tuple(files), title=title)


def _wake_time(length: Duration, verb: str) -> datetime:
    try:
        if isinstance(length, datetime):
            return length.astimezone(UTC)
        return datetime.now(UTC) + (length if isinstance(length, timedelta) else timedelta(seconds=length))
    except (TypeError, ValueError, OverflowError):
        raise UsageError(f"{verb} a number of seconds or a timedelta, or until a datetime, not {length!r}.") from None
