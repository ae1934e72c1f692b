"""Questions as chat messages with buttons. There is no button to approve what the messages do not show in full."""

from typing import Any, NamedTuple

from tierline.channels.chat.api import ChatButton, ChatLimits, ChatPage
from tierline.channels.chat.pages import split_text
from tierline.channels.common.access_warning import access_warning
from tierline.channels.common.screen import abbreviate
from tierline.core.json_values import as_text, digest, escaped_json
from tierline.core.results import Answer, Question
from tierline.core.store import SessionSummary
from tierline.foundation.text.escaping import escape_controls
from tierline.orchestration.views.question_view import QuestionView

MAX_PAGES = 8
INBOX_PREFIX = "i"  # Begins the data of the buttons that /inbox shows.
OUTCOME_LENGTH = 700  # What a page keeps free for what became of the question, up to a quarter of a message.
_TOO_LONG = "[This is too long to show whole. To say yes, use the Lab or the command line.]"


class ChatQuestionCard(NamedTuple):
    pages: tuple[ChatPage, ...]
    answers: dict[str, Answer]  # By a button's data.


def question_card(view: QuestionView, limits: ChatLimits, tag: int | str, heading: str = "") -> ChatQuestionCard:
    """A button's data has the session's `tag` and a digest of the question, so it fits no other, and needs no state."""
    reserved = min(OUTCOME_LENGTH, limits.message_length // 4)
    pieces, is_whole = split_text(heading + _question_text(view, limits), limits, MAX_PAGES, reserved)
    *earlier, last = _with_ellipses(pieces) if is_whole else [f"{pieces[0]}\n\n{_TOO_LONG}"]
    if view.outcome:
        last = limits.truncate(f"{last}\n\n{escape_controls(view.outcome)}", limits.message_length)
        return ChatQuestionCard(tuple(map(ChatPage, [*earlier, last])), {})
    choices = _choices(view, limits, is_whole)
    prefix = f"{tag}:{view.question.id}:{_digest(view.question, choices)}"
    buttons = tuple(ChatButton(label, f"{prefix}:{position}") for position, (label, _) in enumerate(choices))
    answers = {button.data: answer for button, (_, answer) in zip(buttons, choices, strict=True)}
    return ChatQuestionCard((*map(ChatPage, earlier), ChatPage(last, buttons)), answers)


def inbox_card(session: SessionSummary, question: Question, limits: ChatLimits) -> ChatQuestionCard:
    """For a question of any session, which need not be a chat's."""
    owner = f"{session.owner} at {session.tenant}" if session.tenant else session.owner
    heading = escape_controls(f"From {session.agent}, in the session {session.session} of {owner}:")
    return question_card(QuestionView(question), limits, INBOX_PREFIX + digest(session.session)[:20], f"{heading}\n\n")


def session_tag(button_data: str) -> str:
    return button_data.partition(":")[0]


def _with_ellipses(pieces: list[str]) -> list[str]:
    """Marks each cut on both sides. An app may trim its messages, and a space can matter in a command."""
    continued = [pieces[0], *(f"…{piece}" for piece in pieces[1:])]
    return [*(f"{piece}…" for piece in continued[:-1]), continued[-1]]


def _choices(view: QuestionView, limits: ChatLimits, is_whole: bool) -> list[tuple[str, Answer]]:
    """Each button's label and answer."""
    if view.question.kind == "approval":
        accept = [("Approve", Answer(approve=True))]
        refuse = ("Deny", Answer(approve=False))
    else:
        numbered = enumerate(view.suggestions, 1)
        accept = [(_button_label(number, value, limits), Answer(value=value)) for number, value in numbered]
        refuse = ("Decline", Answer(approve=False))
    return [*accept, refuse] if is_whole else [refuse]


def _digest(question: Question, choices: list[tuple[str, Answer]]) -> str:
    """Buttons that have been sent carry this, so what goes into it cannot change."""
    encoded = [
        (label, {"value": answer.value} if answer.approve is None else {"approve": answer.approve})
        for label, answer in choices
    ]
    return digest([question.path, question.tool, question.arguments, question.prompt, encoded])[:16]


def _question_text(view: QuestionView, limits: ChatLimits) -> str:
    question = view.question
    if question.kind == "approval":
        parts = [escape_controls(view.title), escape_controls(question.prompt)]
        if warning := access_warning(question):
            parts.insert(1, escape_controls(warning))
        if question.arguments or view.is_call_approval:
            parts.append(f"Arguments:\n{escaped_json(question.arguments, indent=2)}")
        return "\n\n".join(parts)
    lines = [field.label for field in view.fields]
    for number, value in enumerate(view.suggestions, 1):
        if not _fits_on_button(value, limits):
            lines.append(f"{number}. {as_text(value)}")
    how = "Reply to this message with a JSON object." if len(view.fields) > 1 else "Reply to this message to answer."
    return escape_controls("\n\n".join(filter(None, [question.prompt, "\n".join(lines), how])))


def _fits_on_button(value: Any, limits: ChatLimits) -> bool:
    return bool(text := as_text(value)) and text == escape_controls(abbreviate(value, limits.button_label_length))


def _button_label(number: int, value: Any, limits: ChatLimits) -> str:
    label = escape_controls(abbreviate(value, limits.button_label_length))
    return label if _fits_on_button(value, limits) else f"{number}. {label}"
