"""A question as messages with buttons. There is no button to approve what the messages do not show whole."""

import json
from typing import Any, NamedTuple

from tierline.channels.chat.pages import MAX_UNITS, Button, Page, cut
from tierline.channels.cli.screen import brief, safe
from tierline.core.events import QuestionAnswered, QuestionAsked
from tierline.core.forms import choices, fields
from tierline.core.results import Question
from tierline.core.values import as_text, digest

MAX_PAGES = 8
MAX_OPTIONS = 20
LABEL = 40  # Characters that a button has room for.
_ROOM = 700  # Units of the last page that are kept for what became of the question.
Asked = Question | QuestionAsked


class Card(NamedTuple):
    pages: tuple[Page, ...]
    answers: dict[str, dict[str, Any]]  # By a button's data, the arguments for `Hub.answer`.


def card(question: Asked, number: int) -> Card:
    """A button's data names the session's `number` and all of the question, so it fits no other, and keeps no state."""
    pieces, whole = cut(_text(question), MAX_PAGES, MAX_UNITS - _ROOM)
    offers: list[tuple[str, dict[str, Any]]]
    if question.kind == "input":
        offers = [(_label(at, value), {"value": value}) for at, value in enumerate(_likely(question) if whole else ())]
        offers.append(("Decline", {"approve": False}))
    else:
        offers = [("Approve", {"approve": True})] * whole + [("Deny", {"approve": False})]
    if not whole:
        pieces = [f"{pieces[0]}\n\n[This is too long to show whole. To say yes, use the Lab or the command line.]"]
    # Telegram trims each message, and a space can matter in a command.
    texts = [f"{'…' * (at > 0)}{piece}{'…' * (at < len(pieces) - 1)}" for at, piece in enumerate(pieces)]
    seal = digest([question.path, question.tool, question.arguments, question.prompt, offers])[:16]
    buttons = tuple(Button(label, f"{number}:{question.id}:{seal}:{at}") for at, (label, _) in enumerate(offers))
    answers = {button.data: answer for button, (_, answer) in zip(buttons, offers, strict=True)}
    return Card((*map(Page, texts[:-1]), Page(texts[-1], buttons)), answers)


def closed(pages: tuple[Page, ...], question: QuestionAsked, answer: QuestionAnswered) -> tuple[Page, ...]:
    if answer.withdrawn:
        fate = f"Withdrawn, because {answer.reason}."
    elif question.kind == "input":
        fate = f"Answered by {answer.actor}." if answer.approve else f"Declined by {answer.actor}."
    elif answer.approve:
        fate = f"Approved by {answer.actor}{', with other arguments' * (answer.arguments is not None)}."
    else:
        fate = f"Denied by {answer.actor}."
    return (*pages[:-1], Page(f"{pages[-1].text}\n\n{safe(fate)[: _ROOM // 2 - 10]}"))


def session_number(data: str) -> str:
    return data.partition(":")[0]


def _text(question: Asked) -> str:
    if question.kind == "approval":
        parts = [f"Approve {_visible(question.tool)}?", safe(question.prompt)]
        if question.arguments or question.cause != "tool":
            lines = json.dumps(question.arguments, ensure_ascii=False, indent=2).split("\n")
            parts.append("\n".join(["Arguments:", *map(_visible, lines)]))
        return "\n\n".join(parts)
    form = fields(question.schema)
    lines = [
        f"{name} ({' | '.join(map(str, choices(field))) or field.get('type')}) {field.get('description', '')}".strip()
        for name, field in form.items()
    ]
    lines += [f"{at + 1}. {as_text(value)}" for at, value in enumerate(_likely(question)) if not _fits(value)]
    how = "Reply to this message" + (" with a JSON object." if len(form) > 1 else " to answer.")
    return safe("\n\n".join(filter(None, [question.prompt, "\n".join(lines), how])))


def _visible(line: str) -> str:
    """With JSON's escape in the place of each character that cannot be seen, or that reorders others."""
    return line if line.isprintable() else "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in line)


def _likely(question: Asked) -> list[Any]:
    form = list(fields(question.schema).values())
    return (choices(form[0]) if len(form) == 1 else list(question.options))[:MAX_OPTIONS]


def _fits(value: Any) -> bool:
    return bool(text := as_text(value)) and text == safe(brief(value, LABEL))


def _label(at: int, value: Any) -> str:
    return as_text(value) if _fits(value) else f"{at + 1}. {safe(brief(value, LABEL))}"
