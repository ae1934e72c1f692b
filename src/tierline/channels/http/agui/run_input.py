"""Reads what is new in an AG-UI run's input. The client's history is never trusted, and no URL in it is fetched."""

import base64
from itertools import takewhile

from ag_ui import core as ui

from tierline.core.errors import UsageError
from tierline.core.json_values import digest

MAX_NEW = 20  # Messages in one run.


def check_serializable(given: ui.RunAgentInput) -> None:
    """Parts of the input are sent back, and by then it would be too late to refuse it."""
    try:
        given.model_dump_json()
    except ValueError:
        raise UsageError("The input is nested too deeply, or has text that is not valid Unicode.") from None


def idempotency_key(message: ui.Message) -> str:
    return digest(["ag-ui", message.id])


def unanswered_messages(given: ui.RunAgentInput) -> list[ui.UserMessage]:
    """The person's messages since the agent's last."""
    tail = takewhile(lambda message: message.role not in ("assistant", "tool"), reversed(given.messages))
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
    return "\n".join(texts).strip() or "See the attached." * bool(files), files


def ignored_parts(given: ui.RunAgentInput) -> list[str]:
    instructs = any(message.role in ("system", "developer") for message in given.messages)
    parts = {"tools": given.tools, "context": given.context, "system messages": instructs}
    return [name for name, there in parts.items() if there]
