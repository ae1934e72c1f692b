"""What each kind of keyed step does. Each reads the journal first, so making it again repeats nothing."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import msgspec

from tierline.core import events as e
from tierline.core.errors import ToolError
from tierline.core.json_values import checked_json_value, to_json_value
from tierline.core.messages import ToolCall
from tierline.core.tools import Tool
from tierline.orchestration.kernel.gateway.pipeline import run_tool_call
from tierline.orchestration.kernel.loop import run_agent
from tierline.orchestration.kernel.scope import IN_RECORD_STEP
from tierline.orchestration.kernel.task_tracking import TaskTracker
from tierline.orchestration.kernel.tool_registry import ToolRegistry, missing_tool_message
from tierline.orchestration.kernel.user_code import run_user_code
from tierline.orchestration.state.conversation import Conversation

if TYPE_CHECKING:
    from tierline.orchestration.workflows.context import RunContext


async def call_tool(scope: RunContext, tool: Tool | str, request: ToolCall) -> e.Event:
    if isinstance(tool, str):
        with scope.run.branch(scope.path):
            registry = ToolRegistry(scope.spec, Conversation(), scope.path, scope.run.state.without)
            await registry.refresh(scope)
            if tool not in registry and scope.run.state.step(scope.path):
                await scope.run.halt(scope.path, "failed", missing_tool_message(tool))
        tool = registry.find(request, 0)
    return await run_tool_call(scope, tool, request, actor=e.RUNTIME)


async def ask(scope: RunContext, question: e.QuestionAsked) -> e.Event:
    run = scope.run
    state = scope.run.state
    with run.branch(scope.path):
        if not state.step(scope.path):
            run.journal.record(msgspec.structs.replace(question, id=state.next_question), scope.path)
        while not (answer := scope.recall(scope.path)):
            await run.wait_for_answer(next(asked for asked in state.questions.values() if asked.path == scope.path))
        return answer


async def sleep(scope: RunContext, start: e.SleepStarted) -> e.Event:
    run = scope.run
    with run.branch(scope.path):
        made = run.state.step(scope.path)
        first = made.first if made else run.journal.record(start, scope.path)
        assert isinstance(first, e.SleepStarted)
        await run.journal.flush()
        await run.sleep(scope.path, first.until)
        return await _end(scope, e.ValueRecorded(None))


async def run_subagent(scope: RunContext, task: e.InputReceived) -> e.Event:
    if not scope.run.state.step(scope.path):
        scope.run.journal.record(task, scope.path)
    try:
        last = e.ValueRecorded(await run_agent(scope))
    except Exception as error:
        last = _failure(scope, error, f"The agent {scope.spec.name!r} stopped without an answer. ")
    with scope.run.branch(scope.path):
        return await _end(scope, last)


async def run_node(scope: RunContext, start: e.NodeStarted, body: Callable[[RunContext], Awaitable[object]]) -> e.Event:
    with scope.run.branch(scope.path):
        if not scope.run.state.step(scope.path):
            scope.run.journal.record(start, scope.path)
        try:
            with scope.run.loosely(scope.path):
                value = await scope.compose(body)
        except Exception:
            if source := scope.taint:  # An error can carry text as a result can.
                scope.run.journal.record(e.ContextTainted(source), scope.path.rpartition("/")[0])
            raise
        return await _end(scope, e.ValueRecorded(checked_json_value(value, "The result")))


async def record(scope: RunContext, produce: Callable[[], object]) -> e.Event:
    async def value_to_record() -> object:
        return await value if inspect.isawaitable(value := produce()) else value

    with scope.run.branch(scope.path):
        await scope.run.halt_if_full(scope.path)
        IN_RECORD_STEP.set(True)
        try:
            value = await run_user_code(value_to_record, TaskTracker(scope.run.tracker), f"The step at {scope.path}")
            last = e.ValueRecorded(checked_json_value(value, "The value"))
        except Exception as error:
            last = _failure(scope, error)
        return await _end(scope, last)


def value_of(last: e.Event) -> Any:
    """What a step gives its caller, from the event that ended it."""
    match last:
        case e.ToolFinished(outcome="ok") | e.ValueRecorded(failed=False) | e.QuestionAnswered(approve=True):
            return to_json_value(last.value)
        case e.ToolFinished():
            raise ToolError(last.value, outcome=last.outcome)
        case e.QuestionAnswered():
            raise ToolError(f"A person declined to answer. {last.reason or ''}".strip(), outcome="denied")
    assert isinstance(last, e.ValueRecorded)
    raise ToolError(last.value)


async def _end(scope: RunContext, last: e.ValueRecorded) -> e.Event:
    """Flushes take turns, so steps return in the order of their last events."""
    recorded = scope.run.journal.record(last, scope.path)
    await scope.run.journal.flush()
    return recorded


def _failure(scope: RunContext, error: Exception, preface: str = "") -> e.ValueRecorded:
    """A failure is recorded too. The composite has acted on it, and must take the same turn next time."""
    scope.run.check()
    reason = preface + scope.run.explain(scope.path, error)
    return e.ValueRecorded(reason[:100_000], failed=True)
