"""Renders a session's events as ACP updates. A live run and a replayed journal take the same path."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from acp import schema

from tierline.capabilities.builtin import todos as meta
from tierline.capabilities.workspace.edit.write_plan import FileChange
from tierline.channels.acp.editor import ACPUpdate, message_chunk, warning_notice
from tierline.channels.acp.tool_calls import ACPToolCall
from tierline.channels.common.usage_meter import SessionUsageMeter
from tierline.core import events as e
from tierline.core.json_values import as_text
from tierline.core.messages import Attachment, Reply

MAX_LIVE = 4000  # The last characters of a running call's output. Each update repeats them all.
_PLAN_STATUSES: Mapping[str, schema.PlanEntryStatus] = {
    "pending": "pending",
    "doing": "in_progress",
    "done": "completed",
}


class ACPRenderer:
    def __init__(self, folder: Path, window: int | None) -> None:
        self._folder = folder
        self._window = window
        self.seq = 0  # Of the last stored event that it has seen.
        self.cards: dict[str, ACPToolCall] = {}  # The calls that are not finished.
        self.previews: dict[str, Sequence[FileChange]] = {}  # For calls that are about to be requested.
        self.reply = Reply()  # The main agent's last.
        self._paused = ""  # The text of the paused replies that it went on from, which is a part of the answer.
        self._unfinished = ""  # The same for the next reply.
        self._streamed: dict[type[e.Event], int] = {}  # Characters of its next reply that have been shown.
        self._meter = SessionUsageMeter()
        self._warned: set[str] = set()

    def replay(self, event: e.Event) -> list[ACPUpdate]:
        """As `follow`, with the person's own messages, which an editor otherwise has already."""
        if isinstance(event, e.InputReceived) and not event.nudge and _is_root_agent(event.path):
            self.seq = event.seq
            return _user_message_chunks(event)
        return [update for update in self.follow(event) if not isinstance(update, schema.SessionUpdateNotice)]

    def follow(self, event: e.Event) -> list[ACPUpdate]:
        self.seq = max(self.seq, event.seq)
        self._meter.count(event)
        return [*self._of_words(event), *self._of_calls(event)]

    def _of_words(self, event: e.Event) -> Iterator[ACPUpdate]:
        main = _is_root_agent(event.path)
        match event:
            case e.ModelStarted() if main:
                self.reply = Reply()
                self._streamed = {}
            case e.StrategyFinished() if main:
                self.reply = Reply(as_text(event.output))
                yield message_chunk(self.reply.text, event.path)
            case e.TextDelta() | e.ReasoningDelta() if main and not self._meter.workflow:
                self._streamed[type(event)] = self._streamed.get(type(event), 0) + len(event.text)
                yield (message_chunk if isinstance(event, e.TextDelta) else _thought_chunk)(event.text, event.path)
            case e.TextReset() if main:  # The protocol has no way to remove a chunk.
                self._streamed.pop(e.TextDelta, None)
                yield message_chunk("\n\n*(The text above is taken back.)*\n\n", event.path)
            case e.ModelFinished(error=None):
                yield from self._replied(event.reply, event.path) if main else ()
                yield from self._warn(event.reply.warnings)
                if self._window and (used := self._meter.context):
                    cost = None if (usd := self._meter.usage.usd) is None else schema.Cost(amount=usd, currency="USD")
                    yield schema.UsageUpdate(used=used, size=self._window, cost=cost)
            case e.RunFinished(status="completed") if event.output is not None:
                if (answer := as_text(event.output)) != self._paused + self.reply.text:
                    yield message_chunk(answer, event.path)
            case e.ValueRecorded(name=meta.TODOS, value=[*todos]):
                yield schema.AgentPlanUpdate(entries=[entry for todo in todos if (entry := _plan_entry(todo))])
            case e.WarningIssued():
                yield from self._warn([event.text])

    def _replied(self, reply: Reply, path: str) -> Iterator[ACPUpdate]:
        self.reply = reply
        self._paused = self._unfinished
        self._unfinished = self._paused + reply.text if reply.stop == "pause" else ""
        if reply.reasoning and e.ReasoningDelta not in self._streamed:
            yield _thought_chunk(reply.reasoning, path)
        if rest := reply.text[self._streamed.get(e.TextDelta, 0) :]:
            yield message_chunk(rest, path)

    def _warn(self, texts: Sequence[str]) -> list[ACPUpdate]:
        new = [text for text in texts if text not in self._warned]
        self._warned.update(new)
        return [warning_notice(text) for text in new]

    def _of_calls(self, event: e.Event) -> Iterator[ACPUpdate]:
        card = self.cards.get(event.path)
        match event:
            case e.ToolRequested():
                caller = self._caller(event.path)
                agent = as_text(caller.arguments.get("agent", caller.tool)) if caller else ""
                changes = self.previews.pop(event.path, ())
                card = ACPToolCall(event.path, event.tool, event.arguments, self._folder, agent[:64], changes)
                self.cards[event.path] = card
                yield card.start()
            case e.ToolStarted() if card:
                yield card.running()
            case e.ToolProgress() if card:
                card.output = (card.output + event.text.removesuffix("\n") + "\n")[-MAX_LIVE:]
                yield card.running()
            case e.ModelFinished(error=None) if event.reply.text and (caller := self._caller(event.path)):
                caller.output = event.reply.text[-MAX_LIVE:]  # A subagent's words stay inside its call.
                yield caller.running()
            case e.ToolFinished() if card:
                yield self.cards.pop(event.path).finished(event.value, ok=event.outcome == "ok")

    def card_of(self, path: str) -> ACPToolCall | None:
        """The call at a path or, for one of a composite's own steps, the call that it is part of."""
        return self.cards.get(path) or self._caller(path)

    def _caller(self, path: str) -> ACPToolCall | None:
        while (path := path.rpartition("/")[0]) and path not in self.cards:
            pass
        return self.cards.get(path)


def _is_root_agent(path: str) -> bool:
    return path.count("/") < 2


def _thought_chunk(text: str, path: str) -> ACPUpdate:
    return schema.AgentThoughtChunk(content=schema.TextContentBlock(text=text), message_id=f"{path}/thought")


def _user_message_chunks(event: e.InputReceived) -> list[ACPUpdate]:
    blocks: list[schema.TextContentBlock | schema.ImageContentBlock]
    blocks = [schema.TextContentBlock(text=event.text), *map(_attachment_block, event.files)]
    return [schema.UserMessageChunk(content=block, message_id=f"input{event.seq}") for block in blocks]


def _attachment_block(file: Attachment) -> schema.TextContentBlock | schema.ImageContentBlock:
    if not file.media_type.startswith("image/"):
        return schema.TextContentBlock(text=f" [{file.name}]")
    return schema.ImageContentBlock(data=base64.b64encode(file.data).decode(), mime_type=file.media_type)


def _plan_entry(todo: Any) -> schema.PlanEntry | None:
    match todo:
        case {"text": str(text), "status": str(status)} if status in _PLAN_STATUSES:
            return schema.PlanEntry(content=text, status=_PLAN_STATUSES[status], priority="medium")
        case _:
            return None
