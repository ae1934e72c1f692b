"""A remote task's question as one of ours, and the answer as its next message. Nothing that is asked is cut short."""

from contextlib import suppress
from typing import Any, Literal

import msgspec
from a2a.types import Part, Task, TaskState

from tierline.capabilities.a2a.parts import QUESTIONS, data_of, data_part, text_of
from tierline.core.values import digest

Json = dict[str, Any]
MAX_QUESTION = 100_000  # Characters, with its form.
_YES_OR_NO: Json = {"type": "object", "properties": {}}
_WORDS: Json = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}


class Asked(msgspec.Struct, frozen=True):
    """It has an `id` if the other side is Tierline. `mark` changes when the task has gone on to another question."""

    kind: Literal["approval", "input"]
    text: str
    id: str = ""
    schema: Json | None = None
    problem: str | None = None  # Why the last answer was not taken.
    mark: str = ""

    @property
    def form(self) -> Json:
        return self.schema or (_YES_OR_NO if self.kind == "approval" else _WORDS)

    def reply(self, filled: Json | None) -> Part | None:
        """A2A has no word for declining, so only Tierline is told of it."""
        if not self.id:
            return None if filled is None else Part(text=filled.get("answer", "That is done. Go on."))
        if filled is None:
            return data_part({"question": self.id, "approve": False})
        value = filled if self.schema else filled.get("answer")
        return data_part({"question": self.id, "approve": True, "value": value})


def asked(task: Task) -> Asked:
    message = task.status.message
    for part in message.parts:
        if part.media_type == QUESTIONS:
            with suppress(msgspec.DecodeError, RecursionError, LookupError, TypeError):
                first = msgspec.convert(data_of(part)["questions"][0], Asked)
                return msgspec.structs.replace(first, mark=digest((first.id, first.text)))
    text = text_of(message.parts) or "It needs more input, and does not say what."
    mark = digest((message.message_id, text))
    if task.status.state == TaskState.TASK_STATE_AUTH_REQUIRED:  # A key that was typed here would be journalled.
        return Asked("approval", f"{text}\nAuthorise it there, and then approve here.", mark=mark)
    return Asked("input", text, mark=mark)
