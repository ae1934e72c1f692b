"""The changes of a `SessionView` as JSON, which the event stream sends with `?view=true`.

A change names its item, and has the fields that are new. A reply's last one has its whole text, so a client that has
missed some deltas still ends with all of it.
"""

from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from tierline.channels.common.access_warning import access_warning
from tierline.channels.hub.journal_reader import JournalReader
from tierline.core import events as e
from tierline.core.json_values import as_text
from tierline.orchestration.views.items import (
    MessageChanged,
    NoticeAdded,
    QuestionChanged,
    RunChanged,
    StepChanged,
    TodosChanged,
    ToolCallChanged,
    ViewChange,
    ViewItem,
)
from tierline.orchestration.views.question_view import QuestionView
from tierline.orchestration.views.session_view import SessionView

Json = dict[str, Any]
_COPIES = 2  # A question repeats its call's arguments, and a run's end its answer.


class ViewChangeEncoder:
    """One stream's view of a session. What it holds is charged to the claim of the stream's `journal`."""

    def __init__(self, journal: JournalReader) -> None:
        self._journal = journal
        self._view = SessionView(keep_finished=False)
        self._sizes: WeakKeyDictionary[ViewItem, int] = WeakKeyDictionary()  # Of the items that the view still holds.

    async def skip_to(self, seq: int) -> None:
        """Take in the events that the client has had, so that the changes are those of a stream that never broke."""

        def apply(event: e.Event) -> None:
            if event.seq <= seq:
                self._apply(event)

        if seq:
            await self._journal.replay(apply, self.claim_memory)

    def encode(self, event: e.Event) -> list[Json]:
        return [_encode_change(change, self._view) for change in self._apply(event) if not _is_implied(change)]

    async def claim_memory(self) -> None:
        """For what is under way, and for the changes of the page that was just read, which repeat its values."""
        under_way = sum(self._sizes.values()) + len(self._view.answer)
        await self._journal.claim.hold("view", _COPIES * under_way + self._journal.loaded)

    def _apply(self, event: e.Event) -> list[ViewChange]:
        changes = self._view.apply(event)
        for change in changes:
            match change:
                case MessageChanged("queued", message):
                    self._sizes[message] = len(message.text) + sum(len(file.data) for file in message.files)
                case ToolCallChanged("requested" | "edited", call):
                    self._sizes[call] = len(as_text(call.arguments))
                case StepChanged("started", step):
                    self._sizes[step] = len(step.task)
        return changes


def encode_question(view: QuestionView) -> Json:
    fields: Json = msgspec.to_builtins(view.question)
    if warning := access_warning(view.question):
        fields["access_warning"] = warning
    return fields | {"title": view.title, "is_call_approval": view.is_call_approval}


def _is_implied(change: ViewChange) -> bool:
    """Whether it is a delta that comes together with its message's end."""
    return isinstance(change, MessageChanged) and bool(change.delta) and change.message.status != "streaming"


def _encode_change(change: ViewChange, session: SessionView) -> Json:
    match change:
        case MessageChanged(what, message):
            return {"type": "message", "what": what, "id": message.id, **_message_fields(change)}
        case ToolCallChanged(what, call):
            return {"type": "tool_call", "what": what, "id": call.path, **_call_fields(change)}
        case StepChanged(what, step):
            return {"type": "step", "what": what, "id": step.path, **_step_fields(change)}
        case QuestionChanged(what, view):
            return {"type": "question", "what": what, "id": view.question.id, **_question_fields(change)}
        case NoticeAdded(kind, text):
            return {"type": "notice", "kind": kind, "text": text}
        case TodosChanged(todos):
            return {"type": "todos", "todos": todos}
        case RunChanged(e.RunStarted() as run):
            return {"type": "run", "what": "started", "id": run.path, "without": run.without}
        case RunChanged(e.RunFinished() as run):
            ending = {"status": run.status, "error": run.error, "wake_at": run.wake_at}
            waits = {"waiting_for": session.waiting_for, "has_replied": run.has_replied}
            return {"type": "run", "what": "finished", "id": run.path, **ending, **_without_empty(waits)}
        case RunChanged():
            return {"type": "run", "what": "cancel_requested"}


def _message_fields(change: MessageChanged) -> Json:
    message = change.message
    match change.what:
        case "queued":
            return {"author": message.author, "text": message.text, "files": [file.name for file in message.files]}
        case "started":
            return {"author": message.author, "is_root": message.is_root, "subagent": _subagent_name(message)}
        case "text" | "reasoning":
            return {"delta": change.delta}
        case "completed" if message.author != "user":
            return {
                "text": message.text,
                "reasoning": message.reasoning,
                "server_tool_calls": message.reply.server_tool_calls if message.reply else (),
                "citations": message.reply.citations if message.reply else (),
            }
        case _:
            return {}


def _call_fields(change: ToolCallChanged) -> Json:
    call = change.call
    fields: Json = {"tool": call.tool, "subagent": _subagent_name(call), "status": call.status}
    fields |= _without_empty({"is_background": call.is_background, "retries": call.retries, "undoes": call.undoes})
    if change.what in ("requested", "edited", "reopened"):
        fields["arguments"] = call.arguments
    elif change.what == "retrying":
        fields["error"] = call.value
    elif change.what == "finished":
        fields |= {"value": call.value, "seconds": call.seconds}
    elif change.progress:
        fields["progress"] = change.progress.text
    return fields


def _step_fields(change: StepChanged) -> Json:
    step = change.step
    fields: Json = {"kind": step.kind, "name": step.name, "status": step.status}
    if change.what == "started":
        return fields | {"task": step.title or step.task}
    return fields | {"value": step.value, "seconds": step.seconds}


def _question_fields(change: QuestionChanged) -> Json:
    if answer := change.view.answer:
        reason = None if answer.withdrawn else answer.reason  # That of a withdrawal is in its outcome.
        return {"outcome": change.view.outcome, "reason": reason, "value": answer.value}
    waiting = [change.owner, *change.owner.ancestors()] if change.owner else []
    return encode_question(change.view) | {"blocks": [item.path for item in waiting]}


def _without_empty(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value}


def _subagent_name(item: ViewItem) -> str | None:
    return item.subagent.name if item.subagent else None
