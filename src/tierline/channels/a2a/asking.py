"""A question for a client, and its reply as an answer. What is not a clear yes to this question approves nothing."""

import re
from typing import Any

import msgspec
from a2a.types import Message, Part

from tierline.capabilities.a2a.parts import QUESTIONS, data_of, data_part, text_of
from tierline.channels.a2a.tasks import Work
from tierline.channels.hub.wording import form_lines
from tierline.core.errors import UsageError
from tierline.core.events import QuestionAsked
from tierline.core.values import visible

_YES, _NO = ("yes", "y", "approve", "approved"), ("no", "n", "deny", "denied")
_NAMED = re.compile(r"(q\d{1,9}) ?:(.*)", re.DOTALL | re.IGNORECASE)
_SHOWN = ("id", "kind", "cause", "path", "tool", "arguments", "prompt", "options", "schema", "expires", "roles")


class Answer(msgspec.Struct, forbid_unknown_fields=True):
    """A key that is misspelt is refused, since it could be the one that says no."""

    question: str | None = None
    approve: bool | None = None
    arguments: dict[str, Any] | None = None
    reason: str | None = None
    value: Any = None


def ask(work: Work, problem: str | None) -> list[Part]:
    """The first question in words, and all of them as data. `problem` is why the last reply was not taken."""
    first, *others = work.questions.values()
    form = form_lines(first.schema)
    how = (
        ["Reply yes or no."] if first.kind == "approval" else ["Reply with a JSON object of:"] * (len(form) > 1) + form
    )
    more = f"This is the first of {len(others) + 1} questions." if others else None
    listed = [
        {name: value for name, value in question.to_dict().items() if name in _SHOWN} | {"text": _words(question)}
        for question in (first, *others)
    ]
    listed[0] |= {"problem": problem} if problem else {}
    text = "\n".join(filter(None, [problem, _words(first), more, *how]))
    return [Part(text=text), data_part({"questions": listed}, QUESTIONS)]


def read(message: Message, work: Work, caller: str) -> tuple[str, Answer]:
    """The question that a message answers, and how. Raises UsageError if either is unclear."""
    text = text_of(part for part in message.parts if not part.HasField("data"))
    data = [data_of(part) for part in message.parts if part.HasField("data")]
    if data:
        answer = _from_data(data, text)
        return _meant(answer.question, work, caller).id, answer
    named = _NAMED.fullmatch(text)
    question = _meant(named[1].lower() if named else None, work, caller)
    if not (text := named[2].strip() if named else text):
        raise UsageError("That reply was empty.")
    if question.kind == "input":
        return question.id, Answer(value=text)
    if _word(text) not in (*_YES, *_NO):
        raise UsageError("That was neither yes nor no, so nothing was approved.")
    return question.id, Answer(approve=_word(text) in _YES)


def _from_data(data: list[Any], text: str) -> Answer:
    try:
        (only,) = data
        answer = msgspec.convert(only, Answer)
    except ValueError as error:
        fault = str(error) if len(data) == 1 else "There is more than one"
        keys = ", ".join(Answer.__struct_fields__)
        raise UsageError(f"An answer is one data part, with keys among: {keys}. {fault:.200}.") from None
    if answer.approve is not False and _word(text) in _NO:
        raise UsageError("The text of that reply says no and its data does not, so nothing was approved.")
    return answer


def _meant(id: str | None, work: Work, caller: str) -> QuestionAsked:
    first = next(iter(work.questions.values()))
    if id is not None:
        if id not in work.questions:
            raise UsageError(f"The question {id!r:.60} is not open.")
        return work.questions[id]
    # The client may have been shown only an earlier question, and be answering that.
    if work.answers and not (work.answers[-1].key and work.answers[-1].actor == caller):
        raise UsageError(f'An earlier question was settled elsewhere. Begin with "{first.id}:" to answer this one.')
    return first


def _word(text: str) -> str:
    return text.rstrip(".! ").casefold()


def _words(question: QuestionAsked) -> str:
    lines = [question.prompt]
    if question.kind == "approval" and question.cause != "tool":
        lines.insert(0, f"Approve {question.tool} with the arguments {visible(question.arguments)}?")
    if question.options:
        lines.append(f"Likely answers: {', '.join(question.options)}")
    return "\n".join(lines)
