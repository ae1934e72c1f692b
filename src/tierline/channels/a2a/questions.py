"""Questions as A2A messages, and replies as answers. Only a clear yes to that very question approves it."""

import re
from typing import Any

import msgspec
from a2a.types import Message, Part

from tierline.capabilities.a2a.parts import QUESTIONS_MEDIA_TYPE, data_part, part_data, parts_text
from tierline.channels.a2a.tasks import A2ATask
from tierline.core.errors import UsageError
from tierline.core.json_values import as_text
from tierline.core.results import Answer, Question
from tierline.orchestration.views.question_view import QuestionView

_YES_WORDS = ("yes", "y", "approve", "approved")
_NO_WORDS = ("no", "n", "deny", "denied")
_QUESTION_ID_PREFIX = re.compile(r"(q\d{1,9}) ?:(.*)", re.DOTALL | re.IGNORECASE)
_PUBLIC_FIELDS = ("id", "kind", "cause", "path", "tool", "arguments", "prompt", "options", "schema", "expires", "roles")


class A2AAnswer(msgspec.Struct, forbid_unknown_fields=True):
    """The data part of a reply. A key that is misspelt is refused, since it could be the one that says no."""

    question: str | None = None
    approve: bool | None = None
    arguments: dict[str, Any] | None = None
    reason: str | None = None
    value: Any = None


def question_parts(task: A2ATask, problem: str | None) -> list[Part]:
    """The first question in words, and all of them as data. `problem` is why the last reply was not taken."""
    first, *others = task.questions.values()
    reply = as_text(task.ending.output) if task.ending and task.has_replied and not problem else None
    lines = [problem, reply, first.text]
    if others:
        lines.append(f"This is the first of {len(others) + 1} questions.")
    if first.question.kind == "approval":
        lines.append("Reply yes or no.")
    else:
        if len(first.fields) > 1:
            lines.append("Reply with a JSON object of:")
        lines += [field.label for field in first.fields]
    if task.has_replied:
        lines.append("To leave this open and say something else, send a message with the contextId alone.")
    listed = list(map(_question_data, task.questions.values()))
    if problem:
        listed[0]["problem"] = problem
    return [Part(text="\n".join(filter(None, lines))), data_part({"questions": listed}, QUESTIONS_MEDIA_TYPE)]


def parse_answer(message: Message, task: A2ATask, caller: str) -> tuple[Question, Answer]:
    """The question that a message answers, and how. Raises UsageError if either is unclear."""
    text = parts_text(part for part in message.parts if not part.HasField("data"))
    data = [part_data(part) for part in message.parts if part.HasField("data")]
    if data:
        given = _answer_from_data(data, text)
        answer = Answer(given.approve, given.arguments, given.reason, given.value)
        return _target_question(given.question, task, caller), answer
    id = None
    if prefixed := _QUESTION_ID_PREFIX.fullmatch(text):
        id = prefixed[1].lower()
        text = prefixed[2].strip()
    question = _target_question(id, task, caller)
    if not text:
        raise UsageError("That reply was empty.")
    if question.kind == "input":
        return question, Answer(value=text)
    if _normalize_word(text) not in (*_YES_WORDS, *_NO_WORDS):
        raise UsageError("That was neither yes nor no, so nothing was approved.")
    return question, Answer(approve=_normalize_word(text) in _YES_WORDS)


def _question_data(view: QuestionView) -> dict[str, Any]:
    fields = {name: msgspec.to_builtins(getattr(view.question, name)) for name in _PUBLIC_FIELDS}
    return fields | {"text": view.text}


def _answer_from_data(data: list[Any], text: str) -> A2AAnswer:
    try:
        (only,) = data
        answer = msgspec.convert(only, A2AAnswer)
    except ValueError as error:
        reason = str(error) if len(data) == 1 else "There is more than one"
        keys = ", ".join(A2AAnswer.__struct_fields__)
        raise UsageError(f"An answer is one data part, with keys among: {keys}. {reason:.200}.") from None
    if answer.approve is not False and _normalize_word(text) in _NO_WORDS:
        raise UsageError("The text of that reply says no and its data does not, so nothing was approved.")
    return answer


def _target_question(id: str | None, task: A2ATask, caller: str) -> Question:
    first = next(iter(task.questions.values())).question
    if id is not None:
        if id not in task.questions:
            raise UsageError(f"The question {id!r:.60} is not open.")
        return task.questions[id].question
    # The client may have been shown only an earlier question, and be answering that.
    if task.answers and not (task.answers[-1].key and task.answers[-1].actor == caller):
        raise UsageError(f'An earlier question was settled elsewhere. Begin with "{first.id}:" to answer this one.')
    return first


def _normalize_word(text: str) -> str:
    return text.rstrip(".! ").casefold()
