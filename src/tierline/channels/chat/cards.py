"""A question as messages with buttons. There is no button to approve what the messages do not show whole."""

from typing import Any, NamedTuple

from tierline.channels.chat.pages import MAX_UNITS, Button, Page, cut
from tierline.channels.cli.screen import brief, safe
from tierline.channels.hub.wording import form_lines
from tierline.core.events import QuestionAnswered, QuestionAsked
from tierline.core.forms import choices, fields
from tierline.core.results import Question
from tierline.core.store import Summary
from tierline.core.values import as_text, digest, visible

MAX_PAGES = 8
MAX_OPTIONS = 20
INBOX = "i"  # Begins the data of the buttons that /inbox shows.
LABEL = 40  # Characters that a button has room for.
_ROOM = 700  # Units of the last page that are kept for what became of the question.
Asked = Question | QuestionAsked


class Card(NamedTuple):
    pages: tuple[Page, ...]
    answers: dict[str, dict[str, Any]]  # By a button's data, the arguments for `Hub.answer`.


def card(question: Asked, number: int | str, heading: str = "") -> Card:
    """A button's data names the session's `number` and all of the question, so it fits no other, and keeps no state."""
    pieces, whole = cut(heading + _text(question), MAX_PAGES, MAX_UNITS - _ROOM)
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


def inbox_card(session: Summary, question: Question) -> Card:
    """For a question of any session, which need not be a chat's."""
    heading = safe(f"From {session.agent}, in the session {session.session} of {session.owner}:")
    return card(question, INBOX + digest(session.session)[:20], f"{heading}\n\n")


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
        parts = [safe(f"Approve {question.tool}?"), safe(question.prompt)]
        if question.arguments or question.cause != "tool":
            parts.append(f"Arguments:\n{visible(question.arguments, indent=2)}")
        return "\n\n".join(parts)
    form = form_lines(question.schema)
    lines = form + [f"{at + 1}. {as_text(value)}" for at, value in enumerate(_likely(question)) if not _fits(value)]
    how = "Reply to this message" + (" with a JSON object." if len(form) > 1 else " to answer.")
    return safe("\n\n".join(filter(None, [question.prompt, "\n".join(lines), how])))


def _likely(question: Asked) -> list[Any]:
    form = list(fields(question.schema).values())
    return (choices(form[0]) if len(form) == 1 else list(question.options))[:MAX_OPTIONS]


def _fits(value: Any) -> bool:
    return bool(text := as_text(value)) and text == safe(brief(value, LABEL))


def _label(at: int, value: Any) -> str:
    return as_text(value) if _fits(value) else f"{at + 1}. {safe(brief(value, LABEL))}"
