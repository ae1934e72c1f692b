"""Undo: takes back the writes of a run or a workflow, the last first, each by a call through the gateway.

The list is recorded before anything is done, and each call is a keyed step below it. So an undo goes on after a crash
like any workflow. One that cannot be made does not keep the earlier writes from being undone.
"""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import msgspec

from tierline.core import events as e
from tierline.core.errors import AgentStoppedError, ToolError, may_be_bug
from tierline.core.event_path import EventPath
from tierline.core.json_values import as_text
from tierline.core.messages import ToolCall
from tierline.core.results import QuestionCause, UndoItem, UndoStatus
from tierline.core.tools import Tool
from tierline.orchestration.kernel.gateway.pipeline import run_tool_call
from tierline.orchestration.kernel.recovery import list_calls
from tierline.orchestration.kernel.scope import KernelContext, RunScope
from tierline.orchestration.state.session_state import SessionState, ToolCallState
from tierline.orchestration.workflows import steps
from tierline.orchestration.workflows.step_locator import StepLocator, WorkflowCode

T = TypeVar("T")
_MAY_BE_BUG = (
    "That may be a bug, so nothing was undone. Mend it and resume, with retry_failed if a step has failed, or undo "
    "the run."
)
_NO_HOOK = "Its tool has no undo."
_NOT_FOUND = "Today's code does not come to this call. To undo it, list its tool among the agent's tools."
_STOPPED = "A person stopped the undo before this write."
_PROMPTS: dict[QuestionCause, str] = {
    "unknown_outcome": "Nobody knows whether this call took effect, or what its result was.",
    "fork": "This call was made before this session was forked, so its parent may undo it too.",
}


class _UndoCall(NamedTuple):
    scope: RunScope
    tool: Tool
    arguments: dict[str, Any]


def writes_of_run(state: SessionState, run: int) -> list[ToolCallState]:
    """With all those of the background calls that were open during it."""
    background = {path for path, call in state.acting_calls.items() if run in call.open_in_runs}
    calls = state.acting_calls.items()
    return _undoable(
        [call for at, call in calls if call.run == run or not background.isdisjoint((at, *EventPath(at).ancestors()))]
    )


def writes_under(state: SessionState, path: str) -> list[ToolCallState]:
    return _undoable([call for at, call in state.acting_calls.items() if EventPath(at).is_below(path)])


async def plan_undo(state: SessionState, writes: Sequence[ToolCallState], locator: StepLocator) -> list[UndoItem]:
    items = []
    for write in writes:
        item = _as_it_stands(UndoItem(write.path, write.tool, write.arguments, "pending"), state)
        if not write.is_undone:
            found = await _undo_call(write, locator)
            if isinstance(found, str):
                item = _with_status(item, "irreversible", found)
            else:
                doubt = _doubt_about(write, state)
                item = msgspec.structs.replace(item, undo_tool=found.tool.name)
                item = _with_status(item, "pending", _PROMPTS[doubt] if doubt else None)
        items.append(item)
    return items


async def undo_writes(
    scope: RunScope, writes: Sequence[ToolCallState], locator: StepLocator, error: str | None = None
) -> tuple[UndoItem, ...]:
    """Go on with the unfinished undo at `scope.path`, or else begin one of these writes."""
    state = scope.state
    undos = state.undos.get(scope.path, [])
    is_new = not undos or undos[-1].end is not None
    path = EventPath(scope.path).undo(len(undos) + is_new)
    with scope.supervisor.branch(path):
        if is_new:
            scope.journal.record(e.UndoStarted(tuple(await plan_undo(state, writes, locator)), error), path)
            await scope.journal.flush()
        planned = state.undos[scope.path][-1].start.items
        last_pending = max((at for at, item in enumerate(planned) if item.status == "pending"), default=-1)
        items = []
        is_stopped = False
        for number, item in enumerate(planned):
            undoer = _WriteUndoer(scope.at(path), number + 1, item)
            if item.status == "pending":
                item = _with_status(item, "kept", _STOPPED) if is_stopped else await undoer.undo(locator)
            elif item.status == "irreversible" and number < last_pending and not is_stopped:
                is_stopped = not await undoer.may_pass()
            items.append(item)
        scope.supervisor.raise_if_stopping()
        ending = scope.journal.record(e.UndoFinished(tuple(items)), path)
        await scope.journal.flush()
    return ending.items


async def run_or_undo(
    scope: RunScope,
    code: WorkflowCode,
    run: Callable[[], Awaitable[T]],
    context_type: Callable[[RunScope], KernelContext],
) -> T:
    """Run a workflow. Once it has begun to undo itself, it has failed, whatever its code has since become."""
    supervisor = scope.supervisor
    if undos := scope.state.undos.get(scope.path):
        reason = undos[0].start.error
    else:
        try:
            return await run()
        except Exception as error:
            supervisor.journal.raise_if_failed()
            is_limit = isinstance(error, AgentStoppedError) and error.status == "limit"
            if is_limit or not (code.settings.undo_on_failure and writes_under(scope.state, scope.path)):
                raise
            reason = supervisor.describe_user_error(scope.path, error)[:100_000]
            if may_be_bug(error):
                await supervisor.halt(scope.path, "failed", f"{reason} {_MAY_BE_BUG}", "code")
    if undos and undos[0].end:
        items = undos[0].end.items
    else:
        locator = StepLocator(scope.journal.store, scope.state, supervisor.deps, context_type).start_at(scope, code)
        items = await undo_writes(scope, writes_under(scope.state, scope.path), locator, reason)
    advice = " To try those again, undo the run." if any(item.status in ("failed", "unknown") for item in items) else ""
    raise ToolError(f"{reason}\n{describe_undo(items)}{advice}")


def describe_undo(items: Sequence[UndoItem]) -> str:
    """For a model or a person."""
    headings: dict[UndoStatus, str] = {
        "undone": "These writes were undone",
        "irreversible": "These cannot be undone",
        "kept": "These were not undone",
        "pending": "These were not undone either",
        "failed": "The undo of these failed",
        "unknown": "Nobody knows whether these were undone",
    }
    groups = {heading: [item for item in items if item.status == status] for status, heading in headings.items()}
    return " ".join(f"{heading}: {list_calls(group)}." for heading, group in groups.items() if group)


def describe_latest_undo(state: SessionState) -> str:
    """As it stands, also if it was cancelled half-way."""
    return describe_undo([_as_it_stands(item, state) for item in state.undo_items or ()])


def _as_it_stands(item: UndoItem, state: SessionState) -> UndoItem:
    if undo := state.acting_calls[item.path].undone_by:
        return UndoItem(
            item.path,
            item.tool,
            item.arguments,
            "undone",
            undo.tool,
            result=undo.value if undo.outcome == "ok" else None,
        )
    return item


class _WriteUndoer:
    """The steps for one write. `scope` is that of the whole undo."""

    def __init__(self, scope: RunScope, number: int, item: UndoItem) -> None:
        self._scope = scope
        self._number = number
        self._item = item
        self._write = scope.state.acting_calls[item.path]

    async def may_pass(self) -> bool:
        """If a write that cannot be undone may or may not have happened, a person says whether to undo those before."""
        if _is_certain(self._write):
            return True
        prompt = f"{_PROMPTS['unknown_outcome']} It cannot be undone. Undo the writes before it all the same?"
        return await self._confirm("unknown_outcome", prompt)

    async def undo(self, locator: StepLocator) -> UndoItem:
        item = self._item
        first = self._scope.state.calls.get(self._path("1"))
        has_begun = first and (first.effect or first.result)
        if not has_begun and (doubt := _doubt_about(self._write, self._scope.state)):
            prompt = f"{_PROMPTS[doubt]} Undo it with {item.undo_tool}?"
            if not await self._confirm(doubt, prompt):
                return _with_status(item, "kept", "A person chose not to undo it.")
        is_in_doubt = False
        for attempt in itertools.count(1):  # After an unknown outcome, the gateway asks before the next.
            result = await self._call(self._path(str(attempt)), locator)
            if result.outcome != "unknown":
                break
            is_in_doubt = True
        if self._write.is_undone:
            return _as_it_stands(item, self._scope.state)
        status: UndoStatus = "kept" if result.outcome == "denied" else "failed"
        is_in_doubt = is_in_doubt or result.may_have_arrived
        return _with_status(item, "unknown" if is_in_doubt else status, f"{as_text(result.value):.2000}")

    async def _call(self, path: str, locator: StepLocator) -> e.ToolFinished:
        here = self._scope
        if (step := here.state.step_record(path)) and isinstance(step.last, e.ToolFinished):
            return step.last
        found = await _undo_call(self._write, locator)
        if isinstance(found, str):
            reason = f"The undo of {self._write.tool} is gone. {found} Bring it back, and resume."
            await here.supervisor.halt(here.path, "failed", reason, "code")
        scope = replace(found.scope, supervisor=here.supervisor, context_type=here.context_type, path=path)
        scope = replace(scope, preconditions=here.preconditions, budget_share=None)
        request = ToolCall(found.tool.name, found.arguments)
        return await run_tool_call(scope, found.tool, request, actor=e.RUNTIME, undoes=self._write.path)

    async def _confirm(self, cause: QuestionCause, prompt: str) -> bool:
        write = self._write
        roles = write.asked.roles if write.asked else ()
        question = e.QuestionAsked("", "approval", cause, write.tool, write.arguments, prompt, roles=roles)
        state = self._scope.state
        path = self._path("confirm")
        while (
            (step := state.step_record(path)) and _is_yes(step.last) and step.last and step.last.seq < state.forked_at
        ):
            path = EventPath(path).next_version()  # The parent has that answer too.
        return _is_yes(await steps.ask(self._scope.at(path), question))

    def _path(self, name: str) -> str:
        return EventPath(self._scope.path).step(f"{self._number}.{name}")


async def _undo_call(write: ToolCallState, locator: StepLocator) -> _UndoCall | str:
    """Or else why there is none."""
    found = await locator.past_new_steps().locate(write.path)
    if not (found and isinstance(tool := found.subject, Tool)):
        return _NOT_FOUND
    if not tool.undo:
        return _NO_HOOK
    parameters = tool.spec.parameters.get("properties", {})
    shown = (write.asked.defaults if write.asked else None) or {}
    arguments = {name: value for name, value in shown.items() if name in parameters} | write.arguments
    wanted = tool.undo.spec.parameters.get("properties", {}).keys() - parameters.keys()
    if "result" in wanted:
        arguments["result"] = write.result.value if write.result and _is_certain(write) else None
    if "original_key" in wanted:
        arguments["original_key"] = write.idempotency_key
    return _UndoCall(found.scope, tool.undo, arguments)


def _undoable(calls: Sequence[ToolCallState]) -> list[ToolCallState]:
    """Those that changed something or may have, the last first. An idempotent call and its repeat are one."""
    repeated = {call.inherited_key for call in calls if _is_certain(call)}
    found = []
    for call in calls:
        if call.effect not in ("write", "idempotent") or (call.request and call.request.undoes):
            continue
        result = call.result
        may_have_run = not result or result.outcome in ("ok", "unknown") or result.is_result_lost
        if may_have_run or (result and result.may_have_arrived and call.idempotency_key not in repeated):
            found.append(call)
    return sorted(found, key=lambda call: call.result.seq if call.result else float("inf"), reverse=True)


def _is_yes(answer: e.Event | None) -> bool:
    return isinstance(answer, e.QuestionAnswered) and answer.approve


def _is_certain(write: ToolCallState) -> bool:
    return bool(write.result and write.result.outcome == "ok")


def _doubt_about(write: ToolCallState, state: SessionState) -> QuestionCause | None:
    if not _is_certain(write):
        return "unknown_outcome"
    return "fork" if write.nonce != state.nonce else None


def _with_status(item: UndoItem, status: UndoStatus, reason: str | None) -> UndoItem:
    return msgspec.structs.replace(item, status=status, reason=reason)
