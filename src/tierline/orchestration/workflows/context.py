"""The `Context` that tools, plugins and workflows get. Each keyed step passes `_step`, which holds it to its record."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, TypeVar

from tierline.capabilities.function_tools import to_tool
from tierline.core import events as e
from tierline.core.context import REACT, AgentLike, AgentSpec
from tierline.core.errors import ToolError, UsageError, describe_error
from tierline.core.json_values import checked_json_value, checked_name, checked_text
from tierline.core.limits import MAX_DEPTH
from tierline.core.messages import Attachment, ModelBackend, ToolCall
from tierline.core.output import OutputSchema
from tierline.core.records import with_envelope
from tierline.core.tools import ToolLike
from tierline.orchestration.journal import encode_event
from tierline.orchestration.kernel.scope import IN_RECORD_STEP, RunScope
from tierline.orchestration.kernel.user_code import run_user_code
from tierline.orchestration.workflows import steps
from tierline.orchestration.workflows.replay import WorkflowReplay

T = TypeVar("T")
R = TypeVar("R")


class RunContext(RunScope):
    __slots__ = ()

    async def compose(self, body: Callable[[RunContext], Awaitable[T]]) -> T:
        """Run a composite here. However its code ends, the steps that it started run on to their own end."""
        composite = self.composite = WorkflowReplay(self.supervisor, self.path)
        try:
            try:
                value = await run_user_code(lambda: body(self), composite.tracker, f"The workflow at {self.path}")
            except Exception as error:
                await composite.check_replayed(f"failed ({describe_error(error):.500})")
                raise
            await composite.check_replayed("ended")
            return value
        finally:
            await composite.end()

    async def call(self, key: str, tool: ToolLike | str, /, **arguments: Any) -> Any:
        found = tool if isinstance(tool, str) else to_tool(tool)
        name = found if isinstance(found, str) else found.name
        request = ToolCall(name, checked_json_value(arguments, f"The arguments of {name}"))
        return await self._step(
            key, e.ToolRequested(name, request.arguments), lambda at: steps.call_tool(at, found, request)
        )

    async def run_agent(self, key: str, task: str, *, agent: AgentLike | None = None, output: Any = str) -> Any:
        shape = OutputSchema.of(output)
        if agent is None:
            answer = await self._converse(key, self.worker(shape), task)
        elif shape:
            raise UsageError("An agent has its own type of answer. Give output= to the Agent.")
        else:
            answer = await self.call(key, agent, task=task)
            shape = agent.spec.output
        return shape.load(answer) if shape else answer

    async def complete(
        self, key: str, prompt: str, *, output: Any = str, instructions: str = "", model: ModelBackend | None = None
    ) -> Any:
        shape = OutputSchema.of(output)
        spec = AgentSpec(self.spec.name, model or self.spec.model, instructions, output=shape, max_result_chars=None)
        answer = await self._converse(key, spec, prompt)
        return shape.load(answer) if shape else answer

    async def delegate(self, key: str, agent: AgentSpec, task: str, files: Sequence[Attachment] = ()) -> Any:
        """The task is not held to its record, so that a release may reword those that the runtime writes."""
        return await self._converse(key, agent, task, files, fixed=False)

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

    async def sleep(self, key: str, length: float | timedelta | datetime) -> None:
        start = e.SleepStarted(_wake_time(length))
        await self._step(key, e.SleepStarted, lambda at: steps.sleep(at, start))

    async def map(
        self, key: str, function: Callable[[RunContext, T], Awaitable[R]], items: Iterable[T], *, limit: int = 8
    ) -> list[R]:
        if type(limit) is not int or limit < 1:
            raise UsageError(f"A map's limit must be a whole number above 0, not {limit!r}.")
        listed = list(items)
        results = {}
        errors = {}
        waiting = enumerate(listed)

        async def work() -> None:
            for index, item in waiting:
                try:
                    results[index] = await function(self.within(f"{key}.{index}"), item)
                except Exception as error:
                    errors[index] = error

        await asyncio.gather(*(work() for _ in listed[:limit]))
        if errors:
            raise errors[min(errors)]
        return [results[index] for index in range(len(listed))]

    async def record(self, key: str, produce: Callable[[], object]) -> Any:
        return await self._step(key, e.ValueRecorded, lambda at: steps.record(at, produce))

    async def now(self, key: str) -> datetime:
        return datetime.fromisoformat(await self.record(key, lambda: datetime.now(UTC)))

    async def random(self, key: str) -> random.Random:
        return random.Random(await self.record(key, random.SystemRandom().random))

    async def nest(self, key: str, name: str, body: Callable[[RunContext], Awaitable[object]]) -> Any:
        """Run a part of a workflow, with steps of its own. Its result is recorded, but an error is only raised."""
        start = e.NodeStarted(name)
        return await self._step(key, start, lambda at: steps.run_node(at, start, body))

    def busy(self) -> AbstractContextManager[None]:
        return self._running().busy()

    def within(self, key: str) -> RunContext:
        """The same composite, with keys of its own."""
        return replace(self, prefix=f"{self.prefix}{key}.")

    def path_of(self, key: str) -> str:
        return f"{self.path}/{(self.prefix + checked_name(key, 'A key')).replace('%', '%25').replace('/', '%2F')}"

    def worker(self, output: OutputSchema | None) -> AgentSpec:
        """This agent, for a part of its own work. Its policy already applies here."""
        strategy = REACT if self.spec.strategy.workflow else self.spec.strategy
        return replace(self.spec, strategy=strategy, output=output, policy=None, is_worker=True)

    async def _converse(
        self, key: str, agent: AgentSpec, task: str, files: Sequence[Attachment] = (), *, fixed: bool = True
    ) -> Any:
        given = e.InputReceived(checked_text(task, "The task"), files=tuple(files))
        return await self._step(
            key, given if fixed else type(given), lambda at: steps.run_subagent(at.for_agent(agent), given)
        )

    async def _ask(
        self,
        key: str,
        kind: Literal["approval", "input"],
        prompt: str,
        options: tuple[str, ...],
        schema: dict[str, Any] | None,
    ) -> Any:
        call = self.supervisor.state.calls.get(self.path)
        made = self.supervisor.state.step_record(self.path_of(key))
        id = made.first.id if made and isinstance(made.first, e.QuestionAsked) else ""
        asker = call.tool if call else self.spec.strategy.name
        prompt = checked_text(prompt, "The question")
        question = e.QuestionAsked(id, kind, "tool", asker, {}, prompt, options, schema)
        return await self._step(key, question, lambda at: steps.ask(at, question))

    async def _step(
        self,
        key: str,
        first: e.Event | type[e.Event],
        work: Callable[[RunContext], Awaitable[e.Event]],
    ) -> Any:
        """`first` is the event that the step begins with or, if its content may vary, the kind of that event."""
        if self.supervisor.stopping or self.supervisor.state.cancelled_by:
            await asyncio.sleep(0.001)  # A retry loop that swallows the cancellation would never yield otherwise.
        self.supervisor.raise_if_stopping()
        composite = self._running()
        path = self.path_of(key)
        if IN_RECORD_STEP.get():
            raise UsageError(f"The step {key!r} is inside ctx.record, which a resume skips. Make it outside.")
        if self.depth >= MAX_DEPTH:
            raise UsageError(f"Workflows and subagents are nested {MAX_DEPTH} deep, which is the limit.")

        async def make() -> e.Event:
            if (made := self.supervisor.state.step_record(path)) and not self._is_same(first, made.first):
                with self.supervisor.branch(path):
                    await composite.halt_on_mismatch(path, f"its step {self.prefix + key!r} is another one now")
            return made.last if made and made.last else await work(self.at(path, deeper=1))

        return steps.value_of(await composite.step(path, make))

    def _is_same(self, now: e.Event | type[e.Event], recorded: e.Event) -> bool:
        if isinstance(now, type):
            return isinstance(recorded, now)
        clean = encode_event(now, self.supervisor.journal.redactor)[0]
        return with_envelope(clean, recorded.seq, recorded.at, recorded.path, recorded.actor) == recorded

    def _running(self) -> WorkflowReplay:
        if not (self.composite and self.composite.open):
            raise UsageError("Keyed steps can be used only while a workflow is running. Declare it with @workflow.")
        return self.composite


def _wake_time(length: float | timedelta | datetime) -> datetime:
    try:
        if isinstance(length, datetime):
            return length.astimezone(UTC)
        return datetime.now(UTC) + (length if isinstance(length, timedelta) else timedelta(seconds=length))
    except (TypeError, ValueError, OverflowError):
        raise UsageError(
            f"Sleep for a number of seconds or a timedelta, or until a datetime, not {length!r}."
        ) from None
