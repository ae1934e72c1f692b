"""Reads what is new in an AG-UI run's input. The client's history is never trusted, and no URL in it is fetched."""

import base64
from itertools import takewhile

from ag_ui import core as ui

from tierline.core.errors import UsageError
from tierline.core.json_values import digest

MAX_NEW = 20  # Messages in one run.
JOURNAL_ID_PREFIX = "input#"  # Of a `MessageView`'s id, which a user's message has if this client did not name it.


def check_serializable(body: ui.RunAgentInput) -> None:
    """Parts of the input are sent back, and by then it would be too late to refuse it."""
    try:
        body.model_dump_json()
    except ValueError:
        raise UsageError("The input is nested too deeply, or has text that is not valid Unicode.") from None


def idempotency_key(message: ui.Message) -> str:
    return digest(["ag-ui", message.id])


def unanswered_messages(body: ui.RunAgentInput) -> list[ui.UserMessage]:
    """The person's messages since the agent's last."""
    tail = takewhile(lambda message: message.role not in ("assistant", "tool"), reversed(body.messages))
    return [message for message in tail if isinstance(message, ui.UserMessage)][::-1]


def text_and_files(message: ui.UserMessage) -> tuple[str, list[bytes]]:
    if isinstance(message.content, str):
        return message.content, []
    texts = []
    files = []
    for part in message.content:
        if isinstance(part, ui.TextPart):
            texts.append(part.text)
        elif isinstance(part.source, ui.DataSource):
            try:
                files.append(base64.b64decode("".join(part.source.value.split()), validate=True))
            except ValueError:
                raise UsageError(f"A file of message {message.id!r:.60} is not in base64.") from None
        else:
            raise UsageError('A file must be in the message itself, as a source of the type "data". None is fetched.')
    text = "\n".join(texts).strip()
    if files and not text:
        return "See the attached.", files
    return text, files


def ignored_parts(body: ui.RunAgentInput) -> list[str]:
    has_instructions = any(message.role in ("system", "developer") for message in body.messages)
    parts = {"tools": body.tools, "context": body.context, "system messages": has_instructions}
    return [name for name, is_present in parts.items() if is_present]
