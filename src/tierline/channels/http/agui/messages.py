"""The messages that an AG-UI client should hold by now. Each change yields the events for the client."""

from collections.abc import Iterator, Sequence
from typing import Any

from ag_ui import core as ui

from tierline.core.json_values import as_text

AGUIEvents = Iterator[ui.BaseEvent]
_MESSAGE_BYTES = 500
_CLIENT_ONLY_ROLES = ("system", "developer")  # They never reach the model, but a snapshot does not take them away.


class AGUIMessageList:
    def __init__(self) -> None:
        self.held: dict[str, ui.Message] = {}
        self.weight = 0  # About the bytes that those take.
        self._open: dict[str, list[str]] = {}  # The pieces of each message that is still being written.
        self._functions: dict[str, ui.FunctionCall] = {}
        self._behind = False  # Whether the client has yet to hear of a change.

    def write(self, message: ui.AssistantMessage | ui.ReasoningMessage | ui.UserMessage, text: str) -> AGUIEvents:
        """Add to a message, and begin it if it is new."""
        if not text:
            return
        where: dict[str, Any] = {"message_id": message.id, "subagent_run_id": message.subagent_run_id}
        if message.id not in self._open:
            self.held[message.id] = message
            self._open[message.id] = []
            self.weight += _MESSAGE_BYTES
            if isinstance(message, ui.ReasoningMessage):
                yield from (ui.ReasoningStartEvent(**where), ui.ReasoningMessageStartEvent(role="reasoning", **where))
            else:
                yield ui.TextMessageStartEvent(role=message.role, **where)
        self._open[message.id].append(text)
        self.weight += len(text)
        kind = ui.ReasoningMessageContentEvent if message.role == "reasoning" else ui.TextMessageContentEvent
        yield kind(delta=text, **where)

    def complete(self, message: ui.AssistantMessage | ui.ReasoningMessage | ui.UserMessage, text: str) -> AGUIEvents:
        """Make this the whole of a message, whatever was streamed of it."""
        if not text.startswith(self.written(message.id)):
            yield from self.retract(message.id)
        yield from self.write(message, text[len(self.written(message.id)) :])
        yield from self.end(message.id)

    def written(self, id: str) -> str:
        return "".join(self._open.get(id, ()))

    def end(self, id: str) -> AGUIEvents:
        if id not in self._open:
            return
        message = self.held[id]
        message.content = "".join(self._open.pop(id))
        where: dict[str, Any] = {"message_id": id, "subagent_run_id": message.subagent_run_id}
        if message.role == "reasoning":
            yield from (ui.ReasoningMessageEndEvent(**where), ui.ReasoningEndEvent(**where))
        else:
            yield ui.TextMessageEndEvent(**where)

    def retract(self, *ids: str) -> AGUIEvents:
        """Take back those that are unfinished. The protocol's only means of that is a snapshot."""
        unfinished = [id for id in ids if id in self._open]
        for id in unfinished:
            yield from self.end(id)
            if isinstance(message := self.held[id], ui.ReasoningMessage):
                message.content = ""  # A client keeps its reasoning if a snapshot has none.
            else:
                del self.held[id]
        if unfinished:
            yield self.snapshot()

    def retract_all(self) -> AGUIEvents:
        return self.retract(*self._open)

    def settle(self) -> AGUIEvents:
        yield from self.retract_all()
        if self._behind:
            yield self.snapshot()

    def call(self, holder: str, id: str, tool: str, arguments: dict[str, Any], subagent: str | None) -> AGUIEvents:
        message = self.held.setdefault(holder, ui.AssistantMessage(id=holder, subagent_run_id=subagent))
        assert isinstance(message, ui.AssistantMessage)
        function = self._functions[id] = ui.FunctionCall(name=tool, arguments=as_text(arguments))
        self.weight += _MESSAGE_BYTES + len(function.arguments)
        message.tool_calls = [*(message.tool_calls or ()), ui.ToolCall(id=id, function=function)]
        where: dict[str, Any] = {"tool_call_id": id, "subagent_run_id": subagent}
        yield ui.ToolCallStartEvent(tool_call_name=tool, parent_message_id=holder, **where)
        yield ui.ToolCallArgsEvent(delta=function.arguments, **where)
        yield ui.ToolCallEndEvent(**where)

    def has_call(self, id: str) -> bool:
        return id in self._functions

    def change_arguments(self, id: str, arguments: dict[str, Any]) -> None:
        """The client hears of it from `settle`. A plugin may change every call, and a snapshot is the whole history."""
        self._functions[id].arguments = as_text(arguments)
        self._behind = True

    def result(self, call: str, text: str, outcome: str, subagent: str | None) -> AGUIEvents:
        fields: dict[str, Any] = {"tool_call_id": call, "content": text, "subagent_run_id": subagent}
        id = f"{call}#result"
        fields["metadata"] = {"outcome": outcome}
        self.held[id] = ui.ToolMessage(id=id, **fields)
        self.weight += _MESSAGE_BYTES + len(text)
        yield ui.ToolCallResultEvent(message_id=id, role="tool", **fields)

    def catch_up(self, theirs: Sequence[ui.Message], new: Sequence[ui.UserMessage]) -> AGUIEvents:
        """Bring a client that holds `theirs` up to date. Of those, `new` are on their way into the journal."""
        self._behind = False
        own = {message.id: message for message in theirs if message.role in _CLIENT_ONLY_ROLES}
        self.held = own | self.held | {message.id: message for message in new}
        for message in theirs:  # The journal's copy of one with files only names them.
            if isinstance(message.content, list) and message.role == "user" and message.id in self.held:
                self.held[message.id] = message
        thoughts = [message for message in theirs if isinstance(message, ui.ReasoningMessage)]
        for thought in thoughts:  # It may have been cut off with the client's last connection.
            self.held.setdefault(thought.id, thought.model_copy(update={"content": ""}))
        ours = list(self.held.values())
        if _comparison_key(theirs) == _comparison_key(ours) and all(
            self.held[one.id].content == one.content for one in thoughts
        ):
            return
        # A client puts what is new to it last. So it first has to let go of whatever belongs after that.
        known = {message.id for message in theirs}
        gap = next(
            (at for at, message in enumerate(ours) if message.id not in known and _has_fixed_position(message)), None
        )
        if gap is not None and any(message.id in known and _has_fixed_position(message) for message in ours[gap:]):
            yield ui.MessagesSnapshotEvent(messages=ours[:gap])
        yield self.snapshot()

    def snapshot(self) -> ui.MessagesSnapshotEvent:
        self._behind = False
        for id in self._open:
            self.held[id].content = self.written(id)
        return ui.MessagesSnapshotEvent(messages=list(self.held.values()))


def _has_fixed_position(message: ui.Message) -> bool:
    """Clients move a result next to its call, and many do not send reasoning back."""
    return message.role in ("user", "assistant")


def _comparison_key(messages: Sequence[ui.Message]) -> object:
    def calls(message: ui.Message) -> list[tuple[str, str]]:
        return [(call.id, call.function.arguments) for call in getattr(message, "tool_calls", None) or ()]

    said = [(message.id, message.content or "", calls(message)) for message in messages if _has_fixed_position(message)]
    return said, {message.id for message in messages if message.role == "tool"}
