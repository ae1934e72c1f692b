"""The messages that an AG-UI client should hold by now. Each change yields the events for the client."""

from collections.abc import Iterator, Sequence
from typing import Any

from ag_ui import core as ui

from tierline.core.json_values import as_text

AGUIEvents = Iterator[ui.BaseEvent]
AGUITextMessage = ui.AssistantMessage | ui.ReasoningMessage | ui.UserMessage
_MESSAGE_BYTES = 500
_CLIENT_ONLY_ROLES = ("system", "developer")  # They never reach the model, but a snapshot does not take them away.


class AGUIMessageList:
    def __init__(self) -> None:
        self.by_id: dict[str, ui.Message] = {}
        self.size = 0  # About the bytes that those take.
        self._open: dict[str, list[str]] = {}  # The pieces of each message that is still being written.
        self._functions: dict[str, ui.FunctionCall] = {}
        self._is_client_stale = False  # Whether the client has yet to hear of a change.

    def append(self, message: AGUITextMessage, text: str) -> AGUIEvents:
        """Add to a message, and begin it if it is new."""
        if not text:
            return
        ids: dict[str, Any] = {"message_id": message.id, "subagent_run_id": message.subagent_run_id}
        if message.id not in self._open:
            self.by_id[message.id] = message
            self._open[message.id] = []
            self.size += _MESSAGE_BYTES
            if isinstance(message, ui.ReasoningMessage):
                yield ui.ReasoningStartEvent(**ids)
                yield ui.ReasoningMessageStartEvent(role="reasoning", **ids)
            else:
                yield ui.TextMessageStartEvent(role=message.role, **ids)
        self._open[message.id].append(text)
        self.size += len(text)
        kind = ui.ReasoningMessageContentEvent if message.role == "reasoning" else ui.TextMessageContentEvent
        yield kind(delta=text, **ids)

    def complete(self, message: AGUITextMessage, text: str) -> AGUIEvents:
        """Make this the whole of a message, whatever was streamed of it."""
        if not text.startswith(self._text_so_far(message.id)):
            yield from self.retract(message.id)
        yield from self.append(message, text[len(self._text_so_far(message.id)) :])
        yield from self._end(message.id)

    def _text_so_far(self, id: str) -> str:
        return "".join(self._open.get(id, ()))

    def _end(self, id: str) -> AGUIEvents:
        if id not in self._open:
            return
        message = self.by_id[id]
        message.content = "".join(self._open.pop(id))
        ids: dict[str, Any] = {"message_id": id, "subagent_run_id": message.subagent_run_id}
        if message.role == "reasoning":
            yield ui.ReasoningMessageEndEvent(**ids)
            yield ui.ReasoningEndEvent(**ids)
        else:
            yield ui.TextMessageEndEvent(**ids)

    def retract(self, *ids: str) -> AGUIEvents:
        """Take back those that are unfinished. The protocol's only means of that is a snapshot."""
        unfinished = [id for id in ids if id in self._open]
        for id in unfinished:
            yield from self._end(id)
            if isinstance(message := self.by_id[id], ui.ReasoningMessage):
                message.content = ""  # A client keeps its reasoning if a snapshot has none.
            else:
                del self.by_id[id]
        if unfinished:
            yield self._snapshot()

    def flush(self) -> AGUIEvents:
        """Leave the client with just what is finished."""
        yield from self.retract(*self._open)
        if self._is_client_stale:
            yield self._snapshot()

    def add_call(
        self, message_id: str, id: str, tool: str, arguments: dict[str, Any], subagent: str | None
    ) -> AGUIEvents:
        message = self.by_id.setdefault(message_id, ui.AssistantMessage(id=message_id, subagent_run_id=subagent))
        assert isinstance(message, ui.AssistantMessage)
        function = self._functions[id] = ui.FunctionCall(name=tool, arguments=as_text(arguments))
        self.size += _MESSAGE_BYTES + len(function.arguments)
        message.tool_calls = [*(message.tool_calls or ()), ui.ToolCall(id=id, function=function)]
        ids: dict[str, Any] = {"tool_call_id": id, "subagent_run_id": subagent}
        yield ui.ToolCallStartEvent(tool_call_name=tool, parent_message_id=message_id, **ids)
        yield ui.ToolCallArgsEvent(delta=function.arguments, **ids)
        yield ui.ToolCallEndEvent(**ids)

    def change_arguments(self, id: str, arguments: dict[str, Any]) -> None:
        """The client hears of it from `flush`. A plugin may change every call, and a snapshot is the whole history."""
        self._functions[id].arguments = as_text(arguments)
        self._is_client_stale = True

    def add_result(self, call: str, text: str, outcome: str, subagent: str | None) -> AGUIEvents:
        fields: dict[str, Any] = {"tool_call_id": call, "content": text, "subagent_run_id": subagent}
        id = f"{call}#result"
        fields["metadata"] = {"outcome": outcome}
        self.by_id[id] = ui.ToolMessage(id=id, **fields)
        self.size += _MESSAGE_BYTES + len(text)
        yield ui.ToolCallResultEvent(message_id=id, role="tool", **fields)

    def remove_result(self, call: str) -> AGUIEvents:
        """For a call that is tried again. A call has one result."""
        if self.by_id.pop(f"{call}#result", None):
            yield self._snapshot()

    def catch_up(self, theirs: Sequence[ui.Message], new: Sequence[ui.UserMessage]) -> AGUIEvents:
        """Bring a client that holds `theirs` up to date. Of those, `new` are on their way into the journal."""
        self._is_client_stale = False
        own = {message.id: message for message in theirs if message.role in _CLIENT_ONLY_ROLES}
        self.by_id = own | self.by_id | {message.id: message for message in new}
        for message in theirs:  # The journal's copy of one with files only names them.
            if isinstance(message.content, list) and message.role == "user" and message.id in self.by_id:
                self.by_id[message.id] = message
        thoughts = [message for message in theirs if isinstance(message, ui.ReasoningMessage)]
        for thought in thoughts:  # It may have been cut off with the client's last connection.
            self.by_id.setdefault(thought.id, thought.model_copy(update={"content": ""}))
        ours = list(self.by_id.values())
        has_same_reasoning = all(self.by_id[thought.id].content == thought.content for thought in thoughts)
        if has_same_reasoning and _comparison_key(theirs) == _comparison_key(ours):
            return
        # A client puts what is new to it last. So it first has to let go of whatever belongs after that.
        known = {message.id for message in theirs}
        gaps = (at for at, message in enumerate(ours) if message.id not in known and _has_fixed_position(message))
        gap = next(gaps, len(ours))
        if any(message.id in known and _has_fixed_position(message) for message in ours[gap:]):
            yield ui.MessagesSnapshotEvent(messages=ours[:gap])
        yield self._snapshot()

    def _snapshot(self) -> ui.MessagesSnapshotEvent:
        self._is_client_stale = False
        for id in self._open:
            self.by_id[id].content = self._text_so_far(id)
        return ui.MessagesSnapshotEvent(messages=list(self.by_id.values()))


def _has_fixed_position(message: ui.Message) -> bool:
    """Clients move a result next to its call, and many do not send reasoning back."""
    return message.role in ("user", "assistant")


def _comparison_key(messages: Sequence[ui.Message]) -> object:
    def calls(message: ui.Message) -> list[tuple[str, str]]:
        return [(call.id, call.function.arguments) for call in getattr(message, "tool_calls", None) or ()]

    ordered = [(one.id, one.content or "", calls(one)) for one in messages if _has_fixed_position(one)]
    return ordered, {message.id: message.content for message in messages if message.role == "tool"}
