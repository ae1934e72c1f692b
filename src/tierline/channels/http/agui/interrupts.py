"""Questions as AG-UI interrupts, and resume entries as answers. Only a literal `true` approves."""

from collections.abc import Sequence, Set
from typing import Any

from ag_ui import core as ui

from tierline.core.errors import UsageError
from tierline.core.events import RunFinished
from tierline.core.results import Answer, Question
from tierline.orchestration.views.items import QuestionChanged, RunChanged, ViewChange
from tierline.orchestration.views.question_view import QuestionView

_APPROVAL_FIELDS = {
    "approved": {"type": "boolean"},
    "editedArgs": {"type": "object", "description": "With an approval: all the arguments, in place of those shown."},
    "reason": {"type": "string", "description": "With a denial: what to tell the model."},
}


def to_interrupt(view: QuestionView, call: str | None, subagent: str | None) -> ui.Interrupt:
    question = view.question
    details = {"cause": question.cause, "tool": question.tool, "arguments": question.arguments}
    optional = {"options": question.options, "roles": question.roles}
    return ui.Interrupt(
        id=question.id,
        reason=_interrupt_reason(view),
        message=question.prompt,
        tool_call_id=call,
        subagent_run_id=subagent,
        response_schema=_response_schema(view),
        expires_at=question.expires.isoformat() if question.expires else None,
        metadata=details | {name: value for name, value in optional.items() if value},
    )


def parse_answer(entry: ui.ResumeEntry, question: Question) -> Answer:
    """Raises `UsageError` if the entry does not say what the person wants."""
    payload: Any = entry.payload
    if entry.status == "cancelled":
        return Answer(approve=False)
    if question.kind == "input":
        if payload is None:
            raise UsageError(f"The answer to {question.id} has no payload. Give the value, or cancel the interrupt.")
        return Answer(value=payload)
    if isinstance(payload, bool):
        return Answer(approve=payload)
    match payload:
        case {"approved": False}:
            reason = payload.get("reason")
            return Answer(approve=False, reason=reason if isinstance(reason, str) else None)
        # A field that we do not know may be a condition, or edited arguments under another name.
        case {"approved": True} if payload.keys() <= _APPROVAL_FIELDS.keys():
            return Answer(approve=True, arguments=payload.get("editedArgs"))
    raise UsageError(
        f"The answer to {question.id} is unclear, so it is still open. "
        'Send {"approved": true or false}, and at most "editedArgs" or "reason" with it.'
    )


class AGUIPauseHistory:
    """Which questions a thread has had at each of its pauses, and what became of them."""

    def __init__(self) -> None:
        self.outcomes: dict[str, str | None] = {}  # By the question's id.
        self._pause_of: dict[str, int] = {}
        self._pauses = 0

    def apply(self, change: ViewChange) -> None:
        match change:
            case QuestionChanged("opened", view):
                self._pause_of.setdefault(view.question.id, self._pauses)
            case QuestionChanged("closed", view):
                self.outcomes[view.question.id] = view.outcome
            case RunChanged(RunFinished()):
                self._pauses += 1

    def check_covered(self, still_open: Sequence[Question], answered: Set[str]) -> None:
        """The protocol wants a pause's interrupts answered together. The client cannot know those of a later pause."""
        if unknown := answered - self._pause_of.keys():
            raise UsageError(f"This thread has no interrupt {min(unknown)!r:.60}.")
        latest = max((self._pause_of[id] for id in answered), default=self._pauses)
        due = {id for id, pause in self._pause_of.items() if pause <= latest} - set(answered)
        if left := [question.id for question in still_open if question.id in due]:
            raise UsageError(
                f"This thread waits for an answer to {', '.join(left)}, so nothing of this run was taken. "
                "Answer each in `resume`. A run with no new message gives the interrupts again."
            )


def _interrupt_reason(view: QuestionView) -> str:
    if view.question.kind == "input":
        return "input_required"
    return "tool_call" if view.is_call_approval else "confirmation"


def _response_schema(view: QuestionView) -> dict[str, Any]:
    question = view.question
    if question.kind == "input":
        examples = {"examples": question.options} if question.options else {}
        return question.schema or {"type": "string", **examples}
    fields = {name: field for name, field in _APPROVAL_FIELDS.items() if view.is_call_approval or name != "editedArgs"}
    return {"type": "object", "properties": fields, "required": ["approved"], "additionalProperties": False}
