"""A conversation as an application keeps it: `HistoryMessage`, and the reader of `history=`."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import islice
from typing import Any, Literal

import msgspec

from tierline.core.errors import UsageError
from tierline.core.json_values import checked_json_value, replace_surrogates
from tierline.core.limits import MAX_HISTORY, MAX_TEXT
from tierline.core.messages import Attachment, Message, Reply, ToolCall, ToolMessage, UserMessage, never_blank


class HistoryMessage(msgspec.Struct, frozen=True):
    """One message of a conversation, as `Session.messages` gives it and `history=` takes it.

    Attributes:
        role: "user", "assistant" or "tool".
        text: What was said, or a tool's result.
        agent: The agent that wrote an assistant's message.
        files: The files that came with it.
        tool_calls: The calls that an assistant's message makes.
        tool_call_id: The call that a tool's message answers.
        at: When it was recorded.

    Example:
        for message in await session.messages():
            print(f"{message.role}: {message.text}")
    """

    role: Literal["user", "assistant", "tool"]
    text: str
    agent: str | None = None
    files: tuple[Attachment, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    at: datetime | None = None

    def to_dict(self) -> dict[str, Any]:
        """As JSON in the shape of Chat Completions, with `agent` and without files. `history=` takes this too."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _encoded(call)}}
            for call in self.tool_calls
        ]
        optional = {"agent": self.agent, "tool_calls": calls, "tool_call_id": self.tool_call_id}
        return {"role": self.role, "content": self.text} | {name: value for name, value in optional.items() if value}


History = Iterable[HistoryMessage | Message | Mapping[str, Any]]


class _TextPart(msgspec.Struct):
    type: Literal["text", "input_text", "output_text"]
    text: str


class _FunctionCall(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ChatToolCall(msgspec.Struct):
    id: str
    function: _FunctionCall


class _ChatCompletionsMessage(msgspec.Struct):
    role: Literal["user", "assistant", "tool", "system", "developer"]
    content: str | list[_TextPart] | None = None
    text: str | None = None
    agent: str | None = None
    tool_calls: list[_ChatToolCall] | None = None
    tool_call_id: str | None = None


def read_history(history: History) -> tuple[list[Message], str | None]:
    """The messages as a model takes them, and the last agent that they name. Raises `UsageError` if none would."""
    if isinstance(history, str | Mapping) or not isinstance(history, Iterable):
        raise UsageError('history must be a list of messages, such as [{"role": "user", "content": "Hello"}].')
    items = list(islice(history, MAX_HISTORY + 1))
    if len(items) > MAX_HISTORY:
        raise UsageError(f"A history may have {MAX_HISTORY:,} messages. Give the latest ones.")
    messages: list[Message] = []
    agent = None
    unanswered: dict[str, ToolCall] = {}
    for number, item in enumerate(items, 1):
        try:
            given = item if isinstance(item, HistoryMessage | Message) else _from_mapping(item)
            message = _to_model_message(given, unanswered) if isinstance(given, HistoryMessage) else given
            _pair_calls(message, unanswered)
        except (msgspec.MsgspecError, UsageError) as error:
            raise UsageError(f"Message {number} of the history cannot be used: {error}.") from None
        agent = getattr(given, "agent", None) or agent
        if message.text.strip() or message.files or unanswered:  # Providers refuse an empty turn.
            messages.append(message)
    if unanswered:
        raise UsageError(f"The history ends before the result of the call {min(unanswered)!r:.60}. Leave the call out.")
    if (length := sum(len(message.text) for message in messages)) > MAX_TEXT:
        raise UsageError(f"The history has {length:,} characters, and the limit is {MAX_TEXT:,}. Give the latest part.")
    return messages, agent


def _from_mapping(item: object) -> HistoryMessage:
    given = msgspec.convert(item, _ChatCompletionsMessage, from_attributes=True)
    if given.role in ("system", "developer"):
        raise UsageError("a system prompt goes in instructions")
    content = given.text if given.content is None else given.content
    if content is None and not given.tool_calls:
        raise UsageError("it has no content")
    text = "\n".join(part.text for part in content) if isinstance(content, list) else content or ""
    calls = tuple(ToolCall(call.function.name, _arguments(call.function), call.id) for call in given.tool_calls or ())
    return HistoryMessage(given.role, text, given.agent, (), calls, given.tool_call_id)


def _arguments(call: _FunctionCall) -> dict[str, Any]:
    given = call.arguments or {}
    arguments = msgspec.json.decode(given, type=dict[str, Any]) if isinstance(given, str) else given
    checked: dict[str, Any] = checked_json_value(arguments, "its call's arguments")
    return checked


def _encoded(call: ToolCall) -> str:
    return msgspec.json.encode(call.arguments).decode()


def _to_model_message(given: HistoryMessage, unanswered: Mapping[str, ToolCall]) -> Message:
    text = replace_surrogates(given.text).strip()
    if given.role == "user":
        return UserMessage(never_blank(text) if given.files else text, given.files)
    if given.role == "assistant":
        return Reply(text, tool_calls=given.tool_calls)
    call = unanswered.get(given.tool_call_id or "", ToolCall(""))
    return ToolMessage(given.tool_call_id or "", call.name, never_blank(text), files=given.files)


def _pair_calls(message: Message, unanswered: dict[str, ToolCall]) -> None:
    """Providers refuse a call that its result does not follow, and a result without its call."""
    if isinstance(message, ToolMessage):
        if not unanswered.pop(message.call_id, None):
            raise UsageError("its tool_call_id names no open call of the assistant's message before it")
    elif unanswered:
        raise UsageError(f"the result of the call {min(unanswered)!r:.60} has to come first")
    elif isinstance(message, Reply):
        unanswered.update({call.id: call for call in message.tool_calls})
