"""`QuestionView`: a question as every channel puts it to a person, and what became of it."""

from dataclasses import dataclass
from typing import Any

from tierline.core.event_path import EventPath
from tierline.core.events import QuestionAnswered
from tierline.core.forms import field_choices, form_fields
from tierline.core.json_values import escaped_json
from tierline.core.results import Answer, Question

MAX_SUGGESTIONS = 20
_SOLE_FIELD = "answer"  # Of the form that stands for a question which has none.


@dataclass(frozen=True, slots=True)
class FormField:
    """One field of a question's form, from `QuestionView.fields`.

    Attributes:
        name: Its key in the answer.
        schema: The JSON Schema of its value.
        is_required: Whether the person has to fill it in, which they need not if it has a default.

    Example:
        answers = {field.name: input(field.label) for field in QuestionView(question).fields}
    """

    name: str
    schema: dict[str, Any]
    is_required: bool

    @property
    def description(self) -> str:
        """What its schema says of it, or an empty text."""
        return str(self.schema.get("description", ""))

    @property
    def label(self) -> str:
        """Such as `size (small | large; by default small) The size of the box.`"""
        kind = " | ".join(map(str, field_choices(self.schema))) or str(self.schema.get("type", "any"))
        if (default := self.schema.get("default")) is not None:
            kind = f"{kind}; by default {default}"
        return f"{self.name} ({kind}) {self.description}".strip()


@dataclass(frozen=True, slots=True)
class QuestionView:
    """A question as a channel puts it to a person, and what became of it.

    Its texts come from models and tools, so a channel escapes them for its own medium.

    Attributes:
        question: What is asked.
        answer: The event that closed it, or None while it is open.

    Example:
        view = QuestionView(question)
        print(view.title, view.text, view.suggestions)
    """

    question: Question
    answer: QuestionAnswered | None = None

    @property
    def is_call_approval(self) -> bool:
        """Whether it is about a call that has not started. Only then can the person edit the arguments."""
        return self.question.kind == "approval" and self.question.cause != "tool" and not self._is_undo_confirmation

    @property
    def _is_undo_confirmation(self) -> bool:
        """Whether an undo asks about a write that was made, which is then its `tool` and `arguments`."""
        path = EventPath(self.question.path)
        return path.key.endswith(".confirm") and EventPath(path.parent).name.startswith("%undo")

    @property
    def title(self) -> str:
        """A heading, such as "Approve order?"."""
        if self._is_undo_confirmation:
            return f"Go on with the undo at {self.question.tool}?"
        return f"Approve {self.question.tool}?" if self.question.kind == "approval" else f"{self.question.tool} asks:"

    @property
    def fields(self) -> list[FormField]:
        """The fields of its form. There are none if it has no form."""
        required = (self.question.schema or {}).get("required") or ()
        return [
            FormField(name, schema, name in required and schema.get("default") is None)
            for name, schema in form_fields(self.question.schema).items()
        ]

    @property
    def suggestions(self) -> list[Any]:
        """Likely answers, for buttons: its options, or the choices of a form's only field."""
        fields = self.fields
        values = field_choices(fields[0].schema) if len(fields) == 1 else list(self.question.options)
        return values[:MAX_SUGGESTIONS]

    @property
    def text(self) -> str:
        """All that the person needs to know, for a channel that can show only text."""
        question = self.question
        lines = [question.prompt]
        if self._is_undo_confirmation:
            lines.insert(0, f"{self.title} Its arguments were {escaped_json(question.arguments)}.")
        elif self.is_call_approval or (question.kind == "approval" and question.arguments):
            lines.insert(0, f"Approve {question.tool} with the arguments {escaped_json(question.arguments)}?")
        if question.options:
            lines.append(f"Likely answers: {', '.join(question.options)}")
        return "\n".join(lines)

    @property
    def form_schema(self) -> dict[str, Any]:
        """For a client that can show only forms. An approval's has no fields. `read_form` reads the reply."""
        schema = self.question.schema
        if schema is None and self.question.kind == "input":
            schema = {"properties": {_SOLE_FIELD: {"type": "string", "title": "Answer"}}, "required": [_SOLE_FIELD]}
        return {"type": "object", "properties": {}} | (schema or {})

    def read_form(self, content: dict[str, Any]) -> Answer:
        """The answer of a person who accepted `form_schema`. Nothing in it that says no can approve a call."""
        if known := form_fields(self.question.schema):
            return Answer(approve=True, value={name: value for name, value in content.items() if name in known})
        if self.question.kind == "input" and self.question.schema is None:
            return Answer(approve=True, value=content.get(_SOLE_FIELD))
        return Answer(approve=not any(value is False for value in content.values()))

    @property
    def outcome(self) -> str | None:
        """A sentence on what became of it. None while it is open."""
        if not (answer := self.answer):
            return None
        if answer.withdrawn:
            return f"Withdrawn, because {answer.reason}."
        if self.question.kind == "input":
            return f"Answered by {answer.actor}." if answer.approve else f"Declined by {answer.actor}."
        if not answer.approve:
            return f"Denied by {answer.actor}."
        return f"Approved by {answer.actor}{'' if answer.arguments is None else ', with other arguments'}."
