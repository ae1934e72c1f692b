"""Questions as AG-UI interrupts, and resume entries as answers. Only a literal `true` approves."""

from collections.abc import Sequence, Set
from typing import Any

from ag_ui import core as ui

from tierline.core.errors import UsageError
from tierline.core.events import Event, QuestionAnswered, QuestionAsked, RunFinished
from tierline.core.results import Question

_APPROVAL_FIELDS = {
    "approved": {"type": "boolean"},
    "editedArgs": {"type": "object", "description": "With an approval: all the arguments, in place of those shown."},
    "reason": {"type": "string", "description": "With a denial: what to tell the model."},
}


def to_interrupt(question: Question, call: str | None, subagent: str | None) -> ui.Interrupt:
    details = {"cause": question.cause, "tool": question.tool, "arguments": question.arguments}
    optional = {"options": question.options, "roles": question.roles}
    return ui.Interrupt(
        id=question.id,
        reason=_interrupt_reason(question),
        message=question.prompt,
        tool_call_id=call,
        subagent_run_id=subagent,
        response_schema=_response_schema(question),
        expires_at=question.expires.isoformat() if question.expires else None,
        metadata=details | {name: value for name, value in optional.items() if value},
    )


def parse_answer(entry: ui.ResumeEntry, question: Question) -> dict[str, Any]:
    """The arguments for `Hub.answer`. Raises `UsageError` if the entry does not say what the person wants."""
    payload: Any = entry.payload
    if entry.status == "cancelled":
        return {"approve": False}
    if question.kind == "input":
        if payload is None:
            raise UsageError(f"The answer to {question.id} has no payload. Give the value, or cancel the interrupt.")
        return {"value": payload}
    if isinstance(payload, bool):
        return {"approve": payload}
    match payload:
        case {"approved": False}:
            reason = payload.get("reason")
            return {"approve": False, "reason": reason if isinstance(reason, str) else None}
        # A field that we do not know may be a condition, or edited arguments under another name.
        case {"approved": True} if payload.keys() <= _APPROVAL_FIELDS.keys():
            return {"approve": True, "arguments": payload.get("editedArgs")}
    raise UsageError(
        f"The answer to {question.id} is unclear, so it is still open. "
        'Send {"approved": true or false}, and at most "editedArgs" or "reason" with it.'
    )


class AGUIPauseHistory:
    """Which questions a thread has had at each of its pauses, and what became of them."""

    def __init__(self) -> None:
        self.fates: dict[str, str] = {}  # Each ends the sentence "The question was already ...".
        self._pause_of: dict[str, int] = {}
        self._pauses = 0

    def apply(self, event: Event) -> None:
        match event:
            case QuestionAsked():
                self._pause_of.setdefault(event.id, self._pauses)
            case QuestionAnswered(withdrawn=True):
                self.fates[event.id] = f"withdrawn, because {event.reason}"
            case QuestionAnswered():
                self.fates[event.id] = f"answered by {event.actor}"
            case RunFinished():
                self._pauses += 1

    def check_covered(self, still_open: Sequence[Question], answered: Set[str]) -> None:
        """The protocol wants a pause's interrupts answered together. The client cannot know those of a later pause."""
        if strange := answered - self._pause_of.keys():
            raise UsageError(f"This thread has no interrupt {min(strange)!r:.60}.")
        latest = max((self._pause_of[id] for id in answered), default=self._pauses)
        due = {id for id, pause in self._pause_of.items() if pause <= latest} - set(answered)
        if left := [question.id for question in still_open if question.id in due]:
            raise UsageError(
                f"This thread waits for an answer to {', '.join(left)}, so nothing of this run was taken. "
                "Answer each in `resume`. A run with no new message gives the interrupts again."
            )


def _interrupt_reason(question: Question) -> str:
    if question.kind == "input":
        return "input_required"
    return "confirmation" if question.cause == "tool" else "tool_call"


def _response_schema(question: Question) -> dict[str, Any]:
    if question.kind == "input":
        return question.schema or {"type": "string", **({"examples": question.options} if question.options else {})}
    fields = {
        name: field for name, field in _APPROVAL_FIELDS.items() if name != "editedArgs" or question.cause != "tool"
    }
    return {"type": "object", "properties": fields, "required": ["approved"], "additionalProperties": False}
