"""Crash recovery: what becomes of a tool call that did not reach its end. A write is never repeated from here."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

from tierline.core.errors import Outcome, ResultLostError, ToolBugError, ToolError
from tierline.core.event_path import EventPath
from tierline.core.events import RUNTIME, QuestionAnswered, RunFinished, ToolFinished, WaitCancelled
from tierline.core.json_values import as_text
from tierline.core.limits import MAX_ATTEMPTS
from tierline.core.messages import Attachment
from tierline.core.results import UndoItem
from tierline.core.tools import Effect
from tierline.orchestration.journal import Journal
from tierline.orchestration.state.session_state import SessionState, ToolCallState

REPEAT_NEEDS_APPROVAL = "A person must approve any further call of it."


class RecoveryAction(Enum):
    RUN = auto()
    GIVE_UP = auto()
    IN_DOUBT = auto()


def recovery_action(call: ToolCallState, declared: Effect) -> RecoveryAction:
    """`declared` is the tool's effect today. If it was a write when it started, or is one now, it counts as one."""
    if call.effect is None:
        return RecoveryAction.RUN
    if "write" in (call.effect, declared):
        return RecoveryAction.IN_DOUBT
    # A tool that kills its process would otherwise do so at every resume.
    return RecoveryAction.RUN if declared == "composite" or call.attempts < MAX_ATTEMPTS else RecoveryAction.GIVE_UP


def unknown_outcome_error(tool: str, what: str) -> ToolError:
    return ToolError(
        f"Outcome unknown: {tool} {what}, so it may or may not have taken effect. "
        f"Check if you can, and tell the user. {REPEAT_NEEDS_APPROVAL}",
        outcome="unknown",
    )


def record_result(
    journal: Journal,
    call: ToolCallState,
    outcome: Outcome,
    value: object,
    why: str = "its call ended",
    files: tuple[Attachment, ...] = (),
    lasting: bool = False,
    *,
    may_have_arrived: bool = False,
    error: ToolError | None = None,
    is_waiting: bool = False,
) -> ToolFinished:
    """Record a call's result. Any question or step of it that is still open is closed, for the reason `why`."""
    note = None
    if call.edited_by and call.effect:
        note = f"A person changed the arguments to {as_text(call.arguments):.2000}. Do not try the original ones."
    if (
        call.effect == "composite"
        or (call.question and not call.answer)
        or (call.elicitation and not call.elicitation_answer)
    ):
        close_open_work(journal, call.path, why)
        has_told = call.path in journal.state.undos  # Its error lists all its writes.
        if outcome != "ok" and not has_told and (made := describe_writes(journal.state, call.path)):
            value = f"{value}\n{made}"
        if outcome != "ok" and (unknowns := _unknown_outcome_texts(journal.state, call.path)):
            outcome = "unknown"
            value = " ".join([str(value), *(text for text in unknowns if text not in str(value))])
    may_have_arrived = may_have_arrived and call.effect == "idempotent"
    is_lost = isinstance(error, ResultLostError)
    # With no decision, it never got past the validation of its arguments.
    is_bug = outcome == "error" and not call.conversation and (isinstance(error, ToolBugError) or not call.decision)
    result = ToolFinished(
        call.tool,
        outcome,
        value,
        note,
        files,
        lasting,
        may_have_arrived,
        is_lost or None,
        is_bug or None,
        is_waiting or None,
    )
    return journal.record(result, call.path)


def cancel_run(
    journal: Journal, why: str, actor: str = RUNTIME, *, spare: Callable[[str], bool] = lambda path: False
) -> None:
    """End the run for good, and leave a conversation that can go on. What is open at a path to `spare` stays so."""
    close_open_work(journal, "", why, spare)
    journal.record(RunFinished("cancelled", error=f"{why.capitalize()}."), journal.state.run_path, actor)


def cancel_replaced_run(journal: Journal) -> None:
    """The next run takes its background calls over."""
    cancel_run(journal, "a new request replaced the run", spare=journal.state.outlasts_run)


def close_open_work(
    journal: Journal, under: str, why: str, is_spared: Callable[[str], bool] = lambda path: False
) -> None:
    """Withdraw the open questions, cancel the waits and finish the open calls under a path."""
    for path in list(journal.state.signals.waits):
        if EventPath(path).is_within(under) and not is_spared(path):
            journal.record(WaitCancelled(), path)
    for question in list(journal.state.questions.values()):
        if EventPath(question.path).is_within(under) and not is_spared(question.path):
            journal.record(QuestionAnswered(question.id, approve=False, reason=why, withdrawn=True), question.path)
    for call in journal.state.open_calls(under):
        if call.result or call.path == under or is_spared(call.path):  # The first was closed with its composite.
            continue
        cancel_call(journal, call, why)


def cancel_call(journal: Journal, call: ToolCallState, why: str) -> None:
    if call.effect == "write":
        error = unknown_outcome_error(call.tool, f"was still running when {why}")
    elif call.effect or call.elicitation:
        error = ToolError(f"Cancelled part-way, because {why}.", outcome="cancelled")
    else:
        error = ToolError(f"Cancelled and not run, because {why}.", outcome="cancelled")
    record_result(journal, call, error.outcome, str(error), why, may_have_arrived=True)


def describe_writes(state: SessionState, under: str) -> str:
    """Tells a model of the writes under a path, which it has not seen, so that it does not ask for them again."""
    calls = [call for path, call in state.calls.items() if EventPath(path).is_below(under)]
    made = list_calls([call for call in calls if call.effect == "write" and _is_standing(call)])
    undone = list_calls([call for call in calls if call.is_undone])
    sentences = [
        made and f"These writes were made before that, so do not repeat them: {made}.",
        undone and f"These writes were undone: {undone}.",
    ]
    return " ".join(filter(None, sentences))


def _is_standing(call: ToolCallState) -> bool:
    """Whether it succeeded, and was neither undone nor itself an undo."""
    is_undo = bool(call.request and call.request.undoes)
    return bool(call.result and call.result.outcome == "ok") and not (call.is_undone or is_undo)


def list_calls(calls: Sequence[ToolCallState | UndoItem]) -> str:
    lines = [f"{call.tool} {as_text(call.arguments):.200}{_how_undone(call)}" for call in calls]
    return "; ".join(lines if len(lines) <= 20 else [*lines[:10], f"{len(lines) - 20:,} more", *lines[-10:]])


def _how_undone(call: ToolCallState | UndoItem) -> str:
    if isinstance(call, UndoItem) and call.status == "failed":
        return f" ({call.reason:.300})"
    if not (isinstance(call, UndoItem) and call.status == "undone"):
        return ""
    return f" (by {call.undo_tool})" if call.result is None else f" (by {call.undo_tool}: {as_text(call.result):.200})"


def _unknown_outcome_texts(state: SessionState, under: str) -> list[str]:
    """What was said of the writes under a path whose outcome is unknown."""
    calls = dict.fromkeys(
        call for calls in state.uncleared_unknowns.values() for call in calls if call.effect == "write"
    )
    return [
        call.result.value
        for call in calls
        if call.result and not call.is_undone and EventPath(call.path).is_below(under)
    ]
