"""Questions as A2A messages, and replies as answers. Only a clear yes to that very question approves it."""

import re
from typing import Any

import msgspec
from a2a.types import Message, Part

from tierline.capabilities.a2a.parts import QUESTIONS_MEDIA_TYPE, data_part, part_data, parts_text
from tierline.channels.a2a.tasks import A2ATask
from tierline.channels.hub.wording import form_lines
from tierline.core.errors import UsageError
from tierline.core.events import QuestionAsked
from tierline.core.json_values import escaped_json

_YES_WORDS = ("yes", "y", "approve", "approved")
_NO_WORDS = ("no", "n", "deny", "denied")
_QUESTION_ID_PREFIX = re.compile(r"(q\d{1,9}) ?:(.*)", re.DOTALL | re.IGNORECASE)
_PUBLIC_FIELDS = ("id", "kind", "cause", "path", "tool", "arguments", "prompt", "options", "schema", "expires", "roles")


class A2AAnswer(msgspec.Struct, forbid_unknown_fields=True):
    """A key that is misspelt is refused, since it could be the one that says no."""

    question: str | None = None
    approve: bool | None = None
    arguments: dict[str, Any] | None = None
    reason: str | None = None
    value: Any = None


def question_parts(work: A2ATask, problem: str | None) -> list[Part]:
    """The first question in words, and all of them as data. `problem` is why the last reply was not taken."""
    first, *others = work.questions.values()
    form = form_lines(first.schema)
    how = (
        ["Reply yes or no."] if first.kind == "approval" else ["Reply with a JSON object of:"] * (len(form) > 1) + form
    )
    more = f"This is the first of {len(others) + 1} questions." if others else None
    listed = [
        {name: value for name, value in question.to_dict().items() if name in _PUBLIC_FIELDS}
        | {"text": _question_text(question)}
        for question in (first, *others)
    ]
    listed[0] |= {"problem": problem} if problem else {}
    text = "\n".join(filter(None, [problem, _question_text(first), more, *how]))
    return [Part(text=text), data_part({"questions": listed}, QUESTIONS_MEDIA_TYPE)]


def parse_answer(message: Message, work: A2ATask, caller: str) -> tuple[str, A2AAnswer]:
    """The question that a message answers, and how. Raises UsageError if either is unclear."""
    text = parts_text(part for part in message.parts if not part.HasField("data"))
    data = [part_data(part) for part in message.parts if part.HasField("data")]
    if data:
        answer = _answer_from_data(data, text)
        return _target_question(answer.question, work, caller).id, answer
    named = _QUESTION_ID_PREFIX.fullmatch(text)
    question = _target_question(named[1].lower() if named else None, work, caller)
    if not (text := named[2].strip() if named else text):
        raise UsageError("That reply was empty.")
    if question.kind == "input":
        return question.id, A2AAnswer(value=text)
    if _normalize_word(text) not in (*_YES_WORDS, *_NO_WORDS):
        raise UsageError("That was neither yes nor no, so nothing was approved.")
    return question.id, A2AAnswer(approve=_normalize_word(text) in _YES_WORDS)


def _answer_from_data(data: list[Any], text: str) -> A2AAnswer:
    try:
        (only,) = data
        answer = msgspec.convert(only, A2AAnswer)
    except ValueError as error:
        fault = str(error) if len(data) == 1 else "There is more than one"
        keys = ", ".join(A2AAnswer.__struct_fields__)
        raise UsageError(f"An answer is one data part, with keys among: {keys}. {fault:.200}.") from None
    if answer.approve is not False and _normalize_word(text) in _NO_WORDS:
        raise UsageError("The text of that reply says no and its data does not, so nothing was approved.")
    return answer


def _target_question(id: str | None, work: A2ATask, caller: str) -> QuestionAsked:
    first = next(iter(work.questions.values()))
    if id is not None:
        if id not in work.questions:
            raise UsageError(f"The question {id!r:.60} is not open.")
        return work.questions[id]
    # The client may have been shown only an earlier question, and be answering that.
    if work.answers and not (work.answers[-1].key and work.answers[-1].actor == caller):
        raise UsageError(f'An earlier question was settled elsewhere. Begin with "{first.id}:" to answer this one.')
    return first


def _normalize_word(text: str) -> str:
    return text.rstrip(".! ").casefold()


def _question_text(question: QuestionAsked) -> str:
    lines = [question.prompt]
    if question.kind == "approval" and question.cause != "tool":
        lines.insert(0, f"Approve {question.tool} with the arguments {escaped_json(question.arguments)}?")
    if question.options:
        lines.append(f"Likely answers: {', '.join(question.options)}")
    return "\n".join(lines)
