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
        with scope.supervisor.branch(scope.path):
            registry = ToolRegistry(scope.spec, Conversation(), scope.path, scope.supervisor.state.without)
            await registry.refresh(scope)
            if tool not in registry and scope.supervisor.state.step_record(scope.path):
                await scope.supervisor.halt(scope.path, "failed", missing_tool_message(tool))
        tool = registry.find(request, 0)
    return await run_tool_call(scope, tool, request, actor=e.RUNTIME)


async def ask(scope: RunContext, question: e.QuestionAsked) -> e.Event:
    run = scope.supervisor
    state = scope.supervisor.state
    with run.branch(scope.path):
        if not state.step_record(scope.path):
            run.journal.record(msgspec.structs.replace(question, id=state.next_question_id), scope.path)
        while not (answer := scope.step_result(scope.path)):
            await run.wait_for_answer(next(asked for asked in state.questions.values() if asked.path == scope.path))
        return answer


async def sleep(scope: RunContext, start: e.SleepStarted) -> e.Event:
    run = scope.supervisor
    with run.branch(scope.path):
        made = run.state.step_record(scope.path)
        first = made.first if made else run.journal.record(start, scope.path)
        assert isinstance(first, e.SleepStarted)
        await run.journal.flush()
        await run.sleep(scope.path, first.until)
        return await _end(scope, e.ValueRecorded(None))


async def run_subagent(scope: RunContext, task: e.InputReceived) -> e.Event:
    if not scope.supervisor.state.step_record(scope.path):
        scope.supervisor.journal.record(task, scope.path)
    try:
        last = e.ValueRecorded(await run_agent(scope))
    except Exception as error:
        last = _failure(scope, error, f"The agent {scope.spec.name!r} stopped without an answer. ")
    with scope.supervisor.branch(scope.path):
        return await _end(scope, last)


async def run_node(scope: RunContext, start: e.NodeStarted, body: Callable[[RunContext], Awaitable[object]]) -> e.Event:
    with scope.supervisor.branch(scope.path):
        if not scope.supervisor.state.step_record(scope.path):
            scope.supervisor.journal.record(start, scope.path)
        try:
            with scope.supervisor.interruptible(scope.path):
                value = await scope.compose(body)
        except Exception:
            if source := scope.taint:  # An error can carry text as a result can.
                scope.supervisor.journal.record(e.ContextTainted(source), scope.path.rpartition("/")[0])
            raise
        return await _end(scope, e.ValueRecorded(checked_json_value(value, "The result")))


async def record(scope: RunContext, produce: Callable[[], object]) -> e.Event:
    async def value_to_record() -> object:
        return await value if inspect.isawaitable(value := produce()) else value

    with scope.supervisor.branch(scope.path):
        await scope.supervisor.halt_if_full(scope.path)
        IN_RECORD_STEP.set(True)
        try:
            value = await run_user_code(
                value_to_record, TaskTracker(scope.supervisor.tracker), f"The step at {scope.path}"
            )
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
    recorded = scope.supervisor.journal.record(last, scope.path)
    await scope.supervisor.journal.flush()
    return recorded


def _failure(scope: RunContext, error: Exception, preface: str = "") -> e.ValueRecorded:
    """A failure is recorded too. The composite has acted on it, and must take the same turn next time."""
    scope.supervisor.raise_if_stopping()
    reason = preface + scope.supervisor.describe_user_error(scope.path, error)
    return e.ValueRecorded(reason[:100_000], failed=True)
