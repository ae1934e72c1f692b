"""What each kind of keyed step does. Each reads the journal first, so making it again repeats nothing."""

import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from msgspec.structs import replace

from tierline.core import events as e
from tierline.core import legacy
from tierline.core.context import Context
from tierline.core.errors import BudgetShareError, ToolBugError, ToolError
from tierline.core.event_path import EventPath
from tierline.core.json_values import checked_json_value, to_json_value
from tierline.core.messages import ToolCall
from tierline.core.signals import StoredSignal
from tierline.core.tools import Tool
from tierline.core.workflow_settings import WorkflowSettings
from tierline.orchestration.kernel.gateway.pipeline import run_tool_call
from tierline.orchestration.kernel.loop import run_agent
from tierline.orchestration.kernel.scope import RunScope
from tierline.orchestration.kernel.task_tracking import TaskTracker
from tierline.orchestration.kernel.tool_registry import ToolRegistry, missing_tool_failure
from tierline.orchestration.kernel.user_code import run_user_code
from tierline.orchestration.signals import address_of_wait, leave_mailbox, settle_assignments, waiter_of
from tierline.orchestration.state.conversation import Conversation
from tierline.orchestration.state.session_state import SessionState

IN_RECORD_STEP = ContextVar("in_record_step", default=False)


async def call_tool(scope: RunScope, tool: Tool | str, request: ToolCall) -> e.Event:
    if isinstance(tool, str):
        with scope.supervisor.branch(scope.path):
            registry = ToolRegistry(scope.spec, Conversation(), scope.path, scope.without)
            await registry.refresh(scope.new_context())
            if tool not in registry and scope.state.step_record(scope.path):
                await scope.supervisor.halt_with(scope.path, missing_tool_failure(tool))
        tool = registry.find(request, 0)
    return await run_tool_call(scope, tool, request, actor=e.RUNTIME)


async def ask(scope: RunScope, question: e.QuestionAsked) -> e.Event:
    supervisor = scope.supervisor
    state = scope.state
    with supervisor.branch(scope.path):
        if not state.step_record(scope.path):
            supervisor.journal.record_question(question, scope.path)
        step = state.step_record(scope.path)
        assert step
        while not step.last:
            await supervisor.wait_for_answer(
                next(asked for asked in state.questions.values() if asked.path == scope.path)
            )
        return step.last


async def sleep(scope: RunScope, start: e.SleepStarted) -> e.Event:
    supervisor = scope.supervisor
    with supervisor.branch(scope.path):
        step = supervisor.state.step_record(scope.path)
        first = step.first if step else supervisor.journal.record(start, scope.path)
        assert isinstance(first, e.SleepStarted)
        await supervisor.journal.flush()
        await supervisor.sleep(scope.path, first.until)
        return await _end(scope, e.ValueRecorded(None))


async def wait(scope: RunScope, start: e.WaitStarted) -> e.Event:
    supervisor = scope.supervisor
    state = scope.state
    with supervisor.branch(scope.path):
        if (step := state.step_record(scope.path)) and isinstance(step.first, e.WaitStarted):
            start = replace(start, until=step.first.until)
        if scope.path not in state.signals.waits:  # It is new, or was cancelled with its run.
            scope.journal.record(start, scope.path)
        step = state.step_record(scope.path)
        assert step
        await scope.journal.flush()
        if not step.last:
            await _check_mailbox(scope, start)
        await supervisor.wait_until(scope.path, lambda: step.last, start.until)
        if not step.last:  # One that was sent in time may be on its way.
            await _check_mailbox(scope, start)
            await scope.journal.take_inbox()
        last = step.last or await _end(scope, e.ValueRecorded(None))
        await _leave_mailbox(scope, start, last)
        return last


async def _check_mailbox(scope: RunScope, start: e.WaitStarted) -> None:
    """Join the queue for signals that name no session, and take one that has come."""
    journal = scope.journal
    state = scope.state
    if not (mailbox := journal.mailbox):
        return

    async def take(stored: StoredSignal, signal: e.SignalReceived, assigned_to: SessionState) -> SessionState:
        if assigned_to is state and state.accepts(signal):
            journal.record(signal, state.path_of(signal), stored.actor)
            await journal.flush(sync=True)
            journal.wakeup.set()
        return assigned_to

    address = address_of_wait(state, start)
    with journal.failing_with_store():
        await mailbox.add_waiter(address, waiter_of(state, scope.path))
        await settle_assignments(journal.store, mailbox, address, take, state)


async def _leave_mailbox(scope: RunScope, start: e.WaitStarted, last: e.Event) -> None:
    if mailbox := scope.journal.mailbox:
        await scope.journal.flush(sync=True)
        with scope.journal.failing_with_store():
            await leave_mailbox(mailbox, scope.state, replace(start, path=scope.path), last)


async def run_subagent(scope: RunScope, task: e.InputReceived) -> e.Event:
    if not scope.state.step_record(scope.path):
        scope.journal.record(replace(task, item=scope.map_item), scope.path)
    try:
        last = e.ValueRecorded(await run_agent(scope))
    except Exception as error:
        last = _failure(scope, error, f"The agent {scope.spec.name!r} stopped without an answer. ")
    with scope.supervisor.branch(scope.path):
        return await _end(scope, last)


async def run_child(
    scope: RunScope, start: e.NodeStarted, body: Callable[[Context], Awaitable[object]], settings: WorkflowSettings
) -> e.Event:
    with scope.supervisor.branch(scope.path):
        if not scope.state.step_record(scope.path):
            scope.journal.record(start, scope.path)
        try:
            with scope.supervisor.interruptible(scope.path):
                value = await scope.new_context().run_workflow(body, settings)
        except Exception:
            if source := scope.state.taints.at(scope.path):  # An error can carry text as a result can.
                scope.journal.record(e.ContextTainted(source), EventPath(scope.path).parent)
            raise
        return await _end(scope, e.ValueRecorded(checked_json_value(value, "The result")))


async def record(scope: RunScope, produce: Callable[[], object]) -> e.Event:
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
        case (
            e.ToolFinished(outcome="ok")
            | e.ValueRecorded(failed=False)
            | e.QuestionAnswered(approve=True)
            | e.SignalReceived()
        ):
            return to_json_value(last.value)
        case e.ToolFinished():
            raise (ToolBugError if last.is_bug else ToolError)(last.value, outcome=last.outcome)
        case e.QuestionAnswered():
            raise ToolError(f"A person declined to answer. {last.reason or ''}".strip(), outcome="denied")
    assert isinstance(last, e.ValueRecorded)
    raise BudgetShareError(last.value) if legacy.was_over_budget(last) else ToolError(last.value)


async def _end(scope: RunScope, last: e.ValueRecorded) -> e.Event:
    """Flushes take turns, so steps return in the order of their last events."""
    recorded = scope.journal.record(last, scope.path)
    await scope.journal.flush()
    return recorded


def _failure(scope: RunScope, error: Exception, preface: str = "") -> e.ValueRecorded:
    """A failure is recorded too. The composite has acted on it, and must take the same turn next time."""
    scope.supervisor.raise_if_stopping()
    reason = preface + scope.supervisor.describe_user_error(scope.path, error)
    return e.ValueRecorded(reason[:100_000], failed=True, over_budget=isinstance(error, BudgetShareError))
