"""Questions as chat messages with buttons. There is no button to approve what the messages do not show in full."""

from typing import Any, NamedTuple

from tierline.channels.chat.telegram.pages import MAX_UNITS, ChatButton, ChatPage, split_text
from tierline.channels.common.screen import abbreviate, escape_text
from tierline.channels.hub.wording import form_lines
from tierline.core.events import QuestionAnswered, QuestionAsked
from tierline.core.forms import field_choices, form_fields
from tierline.core.json_values import as_text, digest, escaped_json
from tierline.core.results import Question
from tierline.core.store import SessionSummary

MAX_PAGES = 8
MAX_OPTIONS = 20
INBOX_PREFIX = "i"  # Begins the data of the buttons that /inbox shows.
BUTTON_LABEL_LENGTH = 40  # Characters that a button has room for.
_OUTCOME_UNITS = 700  # Units of the last page that are kept for what became of the question.
AnyQuestion = Question | QuestionAsked


class ChatQuestionCard(NamedTuple):
    pages: tuple[ChatPage, ...]
    answers: dict[str, dict[str, Any]]  # By a button's data, the arguments for `Hub.answer`.


def question_card(question: AnyQuestion, number: int | str, heading: str = "") -> ChatQuestionCard:
    """A button's data names the session's `number` and all of the question, so it fits no other, and keeps no state."""
    pieces, whole = split_text(heading + _question_text(question), MAX_PAGES, MAX_UNITS - _OUTCOME_UNITS)
    offers: list[tuple[str, dict[str, Any]]]
    if question.kind == "input":
        offers = [
            (_button_label(at, value), {"value": value})
            for at, value in enumerate(_suggested_answers(question) if whole else ())
        ]
        offers.append(("Decline", {"approve": False}))
    else:
        offers = [("Approve", {"approve": True})] * whole + [("Deny", {"approve": False})]
    if not whole:
        pieces = [f"{pieces[0]}\n\n[This is too long to show whole. To say yes, use the Lab or the command line.]"]
    # Telegram trims each message, and a space can matter in a command.
    texts = [f"{'…' * (at > 0)}{piece}{'…' * (at < len(pieces) - 1)}" for at, piece in enumerate(pieces)]
    seal = digest([question.path, question.tool, question.arguments, question.prompt, offers])[:16]
    buttons = tuple(ChatButton(label, f"{number}:{question.id}:{seal}:{at}") for at, (label, _) in enumerate(offers))
    answers = {button.data: answer for button, (_, answer) in zip(buttons, offers, strict=True)}
    return ChatQuestionCard((*map(ChatPage, texts[:-1]), ChatPage(texts[-1], buttons)), answers)


def inbox_card(session: SessionSummary, question: Question) -> ChatQuestionCard:
    """For a question of any session, which need not be a chat's."""
    heading = escape_text(f"From {session.agent}, in the session {session.session} of {session.owner}:")
    return question_card(question, INBOX_PREFIX + digest(session.session)[:20], f"{heading}\n\n")


def closed_card_pages(
    pages: tuple[ChatPage, ...], question: QuestionAsked, answer: QuestionAnswered
) -> tuple[ChatPage, ...]:
    if answer.withdrawn:
        fate = f"Withdrawn, because {answer.reason}."
    elif question.kind == "input":
        fate = f"Answered by {answer.actor}." if answer.approve else f"Declined by {answer.actor}."
    elif answer.approve:
        fate = f"Approved by {answer.actor}{', with other arguments' * (answer.arguments is not None)}."
    else:
        fate = f"Denied by {answer.actor}."
    return (*pages[:-1], ChatPage(f"{pages[-1].text}\n\n{escape_text(fate)[: _OUTCOME_UNITS // 2 - 10]}"))


def session_number(data: str) -> str:
    return data.partition(":")[0]


def _question_text(question: AnyQuestion) -> str:
    if question.kind == "approval":
        parts = [escape_text(f"Approve {question.tool}?"), escape_text(question.prompt)]
        if question.arguments or question.cause != "tool":
            parts.append(f"Arguments:\n{escaped_json(question.arguments, indent=2)}")
        return "\n\n".join(parts)
    form = form_lines(question.schema)
    lines = form + [
        f"{at + 1}. {as_text(value)}"
        for at, value in enumerate(_suggested_answers(question))
        if not _fits_on_button(value)
    ]
    how = "Reply to this message" + (" with a JSON object." if len(form) > 1 else " to answer.")
    return escape_text("\n\n".join(filter(None, [question.prompt, "\n".join(lines), how])))


def _suggested_answers(question: AnyQuestion) -> list[Any]:
    form = list(form_fields(question.schema).values())
    return (field_choices(form[0]) if len(form) == 1 else list(question.options))[:MAX_OPTIONS]


def _fits_on_button(value: Any) -> bool:
    return bool(text := as_text(value)) and text == escape_text(abbreviate(value, BUTTON_LABEL_LENGTH))


def _button_label(at: int, value: Any) -> str:
    return (
        as_text(value) if _fits_on_button(value) else f"{at + 1}. {escape_text(abbreviate(value, BUTTON_LABEL_LENGTH))}"
    )
