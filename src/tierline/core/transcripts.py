"""A conversation as plain text of a given length, for the prompts of summaries and strategies."""

from collections.abc import Iterator, Sequence

from tierline.core.files import quoted_text_file
from tierline.core.json_values import as_text
from tierline.core.messages import Message, Reply, ToolMessage, UserMessage


def clipped_transcript(messages: Sequence[Message], max_chars: int) -> str:
    """Long messages give way first, results before words, and then the middle."""
    lines = [line for message in messages for line in _weighted_lines(message)]
    width = max_chars
    while width > 80 and sum(min(len(line), width * weight) + 1 for line, weight in lines) > max_chars:
        width = width * 3 // 4
    return clip("\n".join(clip(line, width * weight) for line, weight in lines), max_chars)


def clip(text: str, max_chars: int) -> str:
    """Keep the start and the end of a text that is too long."""
    if len(text) <= max_chars:
        return text
    head = max_chars // 2
    return f"{text[:head]} […] {text[-(max_chars - head - 5) :]}"


def _weighted_lines(message: Message) -> Iterator[tuple[str, int]]:
    """A line with a greater weight gets more of the room."""
    match message:
        case UserMessage(kind="summary"):
            _heading, _, summary = message.text.partition("\n")
            yield summary, 100
        case UserMessage():
            yield f"User: {message.text}", 8
        case Reply():
            if message.text.strip():
                yield f"Agent: {message.text}", 2
            for call in message.tool_calls:
                yield f"Called {call.name} {as_text(call.arguments)}", 1
        case ToolMessage():
            yield f"Result of {message.name}: {message.text}", 1
    for file in message.files:
        if file.is_text:
            yield quoted_text_file(file), 1
