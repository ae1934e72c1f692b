"""The root conversation as an application shows it. It is read from the events, so no compaction shortens it.

An answer is the run's output. So one that was sent back, or that a plugin refused or replaced, is never in it.
A background call's result joins the "pending" in its tool message. As a user's message, it would be trusted on import.
"""

from collections.abc import Iterable

import msgspec

from tierline.core import events as e
from tierline.core.event_path import EventPath
from tierline.core.history import HistoryMessage
from tierline.core.json_values import as_text
from tierline.core.messages import Message, Reply, ToolCall, ToolMessage


def conversation_history(events: Iterable[e.Event], *, tools: bool) -> list[HistoryMessage]:
    reader = _HistoryReader()
    for event in events:
        reader.apply(event)
    messages = [*reader.messages, *reader.queued.values()]
    if tools:
        return messages
    spoken = (message for message in messages if message.role != "tool" and (message.text.strip() or message.files))
    return [msgspec.structs.replace(message, tool_calls=()) for message in spoken]


class _HistoryReader:
    def __init__(self) -> None:
        self.messages: list[HistoryMessage] = []
        self.queued: dict[int, HistoryMessage] = {}  # The user's that the model has not been shown, by their events.
        self._agent: str | None = None
        self._run = 0
        self._is_undo = False
        self._calls: dict[str, ToolCall] = {}  # Of the last reply, by path.
        self._unchecked: HistoryMessage | None = None  # An answer that is not the run's output, or not yet.
        self._is_answered = False  # Whether the latest answer is in `messages`. A run may stop with it many times.
        self._pending: dict[str, int] = {}  # By the path of a background call, the position of its tool message.
        self._has_new_result = False  # Whether one has finished that the model has not been shown.

    def apply(self, event: e.Event) -> None:
        path = EventPath(event.path)
        match event:
            case e.SessionCreated():
                self._agent = event.agent
            case e.HistoryImported():
                self._agent = event.agent or self._agent
                self.messages += map(_imported, event.messages)
                self._name_last_speaker(event.agent)
            case e.HandoffRequested() if event.path in self._calls:
                self._agent = event.agent
            case e.InputReceived(nudge=True) if path.is_root:
                self._unchecked = None
            case e.InputReceived() if path.is_root:
                self.queued[event.seq] = HistoryMessage("user", event.text, files=event.files, at=event.at)
            case e.InputDelivered() if path.is_root:
                self._deliver(event)
            case e.ModelFinished(error=None) if path.is_root_turn:
                self._add_reply(event)
            case e.ToolFinished() if call := self._calls.pop(event.path, None):
                text = _result_text(event)
                self.messages.append(HistoryMessage("tool", text, files=event.files, tool_call_id=call.id, at=event.at))
            case e.ToolDeferred() if call := self._calls.pop(event.path, None):
                self._pending[event.path] = len(self.messages)
                self.messages.append(HistoryMessage("tool", event.text, tool_call_id=call.id, at=event.at))
            case e.ToolFinished() if event.path in self._pending:
                self._add_later_result(event)
            case e.StrategyFinished() if path.is_root_turn:
                self._unchecked = self._spoken(as_text(event.output), event)
            case e.StepReopened() if path.is_root_turn and self._is_answered:  # Its workflow will give another answer.
                self.messages.pop()
                self._is_answered = False
            case e.RunStarted() if event.run != self._run:
                self._run = event.run
                self._is_undo = bool(event.undoes)
                self._is_answered = False
            case e.RunFinished():
                self._unchecked = None
                if (event.status == "completed" or event.has_replied) and not (self._is_answered or self._is_undo):
                    self.messages.append(self._spoken(as_text(event.output), event))
                    self._is_answered = True

    def _add_later_result(self, event: e.ToolFinished) -> None:
        position = self._pending.pop(event.path)
        pending = self.messages[position]
        text = f"{pending.text}\n[Later, the call ended with this result.]\n{_result_text(event)}"
        self.messages[position] = msgspec.structs.replace(pending, text=text, files=event.files)
        self._has_new_result = True

    def _name_last_speaker(self, agent: str | None) -> None:
        """So that a history which is exported again still says who holds the conversation."""
        for position, message in reversed(list(enumerate(self.messages))):
            if message.role == "assistant":
                self.messages[position] = msgspec.structs.replace(message, agent=agent)
                return

    def _deliver(self, event: e.InputDelivered) -> None:
        if self._unchecked and (self.queued or self._has_new_result):  # That came meanwhile, so the run went on.
            self.messages.append(self._unchecked)
        self._unchecked = None
        self._has_new_result = False
        self._is_answered = False
        for seq, message in self.queued.items():
            files = () if seq in (event.refused or ()) else message.files
            self.messages.append(
                msgspec.structs.replace(message, text=event.replaced.get(seq, message.text), files=files)
            )
        self.queued = {}

    def _add_reply(self, event: e.ModelFinished) -> None:
        reply = event.reply
        self._calls = {EventPath(event.path).call(number): call for number, call in enumerate(reply.tool_calls)}
        message = self._spoken(reply.text, event)
        if reply.tool_calls:
            self.messages.append(msgspec.structs.replace(message, tool_calls=reply.tool_calls))
        else:
            self._unchecked = message

    def _spoken(self, text: str, event: e.Event) -> HistoryMessage:
        return HistoryMessage("assistant", text, self._agent, at=event.at)


def _result_text(event: e.ToolFinished) -> str:
    return as_text(event.value) if event.outcome == "ok" else f"Error: {as_text(event.value)}"


def _imported(message: Message) -> HistoryMessage:
    if isinstance(message, Reply):
        return HistoryMessage("assistant", message.text, tool_calls=message.tool_calls)
    if isinstance(message, ToolMessage):
        return HistoryMessage("tool", message.text, files=message.files, tool_call_id=message.call_id)
    return HistoryMessage("user", message.text, files=message.files)
