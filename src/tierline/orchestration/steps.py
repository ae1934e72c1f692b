"""What each kind of keyed step does. Each reads the journal first, so making it again repeats nothing."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import msgspec

from tierline.core import events as e
from tierline.core.errors import ToolError
from tierline.core.messages import ToolCall
from tierline.core.tools import Tool
from tierline.core.values import plain, storable
from tierline.orchestration.gateway import submit
from tierline.orchestration.loop import converse
from tierline.orchestration.place import RECORDING
from tierline.orchestration.registry import Registry, gone
from tierline.orchestration.task_tracking import TaskTracker
from tierline.orchestration.thread import Thread
from tierline.orchestration.user_code import run_user_code

if TYPE_CHECKING:
    from tierline.orchestration.scope import Scope


async def call(scope: Scope, tool: Tool | str, request: ToolCall) -> e.Event:
    if isinstance(tool, str):
        with scope.run.branch(scope.path):
            registry = Registry(scope.spec, Thread(), scope.path, scope.run.state.without)
            await registry.refresh(scope)
            if tool not in registry and scope.run.state.step(scope.path):
                await scope.run.halt(scope.path, "failed", gone(tool))
        tool = registry.find(request, 0)
    return await submit(scope, tool, request, actor=e.RUNTIME)


async def ask(scope: Scope, question: e.QuestionAsked) -> e.Event:
    run, state = scope.run, scope.run.state
    with run.branch(scope.path):
        if not state.step(scope.path):
            run.journal.record(msgspec.structs.replace(question, id=state.next_question), scope.path)
        while not (answer := scope.recall(scope.path)):
            await run.wait_for_answer(next(asked for asked in state.questions.values() if asked.path == scope.path))
        return answer


async def sleep(scope: Scope, start: e.SleepStarted) -> e.Event:
    run = scope.run
    with run.branch(scope.path):
        made = run.state.step(scope.path)
        first = made.first if made else run.journal.record(start, scope.path)
        assert isinstance(first, e.SleepStarted)
        await run.journal.flush()
        await run.sleep(scope.path, first.until)
        return await _end(scope, e.ValueRecorded(None))


async def delegate(scope: Scope, task: e.InputReceived) -> e.Event:
    if not scope.run.state.step(scope.path):
        scope.run.journal.record(task, scope.path)
    try:
        last = e.ValueRecorded(await converse(scope))
    except Exception as error:
        last = _failure(scope, error, f"The agent {scope.spec.name!r} stopped without an answer. ")
    with scope.run.branch(scope.path):
        return await _end(scope, last)


async def nest(scope: Scope, start: e.PartStarted, body: Callable[[Scope], Awaitable[object]]) -> e.Event:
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
        return await _end(scope, e.ValueRecorded(storable(value, "The result")))


async def record(scope: Scope, produce: Callable[[], object]) -> e.Event:
    async def value_to_record() -> object:
        return await value if inspect.isawaitable(value := produce()) else value

    with scope.run.branch(scope.path):
        await scope.run.halt_if_full(scope.path)
        RECORDING.set(True)
        try:
            value = await run_user_code(value_to_record, TaskTracker(scope.run.tracker), f"The step at {scope.path}")
            last = e.ValueRecorded(storable(value, "The value"))
        except Exception as error:
            last = _failure(scope, error)
        return await _end(scope, last)


def value_of(last: e.Event) -> Any:
    """What a step gives its caller, from the event that ended it."""
    match last:
        case e.ToolFinished(outcome="ok") | e.ValueRecorded(failed=False) | e.QuestionAnswered(approve=True):
            return plain(last.value)
        case e.ToolFinished():
            raise ToolError(last.value, outcome=last.outcome)
        case e.QuestionAnswered():
            raise ToolError(f"A person declined to answer. {last.reason or ''}".strip(), outcome="denied")
    assert isinstance(last, e.ValueRecorded)
    raise ToolError(last.value)


async def _end(scope: Scope, last: e.ValueRecorded) -> e.Event:
    """Flushes take turns, so steps return in the order of their last events."""
    recorded = scope.run.journal.record(last, scope.path)
    await scope.run.journal.flush()
    return recorded


def _failure(scope: Scope, error: Exception, preface: str = "") -> e.ValueRecorded:
    """A failure is recorded too. The composite has acted on it, and must take the same turn next time."""
    scope.run.check()
    reason = preface + scope.run.explain(scope.path, error)
    return e.ValueRecorded(reason[:100_000], failed=True)
