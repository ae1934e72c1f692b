"""Renders a session as ACP updates. A live run and a replayed journal take the same path."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from acp import schema

from tierline.capabilities.workspace.edit.write_plan import FileChange
from tierline.channels.acp.editor import ACPUpdate, info_notice, message_chunk, warning_notice
from tierline.channels.acp.tool_calls import ACPToolCall
from tierline.channels.common.mentions import COMMAND_HEADING
from tierline.core.events import Event
from tierline.core.json_values import as_text
from tierline.core.messages import Attachment
from tierline.core.results import Question
from tierline.foundation.text.escaping import escape_controls
from tierline.orchestration.views.items import (
    MessageChanged,
    MessageView,
    NoticeAdded,
    StepView,
    TodoItem,
    TodosChanged,
    ToolCallChanged,
)
from tierline.orchestration.views.session_view import SessionView

MAX_LIVE = 4000  # The last characters of a running call's output. Each update repeats them all.
_PLAN_STATUSES: Mapping[str, schema.PlanEntryStatus] = {
    "pending": "pending",
    "doing": "in_progress",
    "done": "completed",
}


class ACPRenderer:
    def __init__(self, folder: Path, context_window: int | None) -> None:
        self._folder = folder
        self.context_window = context_window
        self.view = SessionView(keep_finished=False)
        self.open_calls: dict[str, ACPToolCall] = {}  # By path.
        self.previews: dict[str, Sequence[FileChange]] = {}  # For calls that are about to be requested.
        self.is_reply_truncated = False  # Whether the root agent's last met the model's limit of output.

    def render(self, event: Event, *, replay: bool = False) -> list[ACPUpdate]:
        """A replay has no warnings, but has the person's own messages, which an editor otherwise has already."""
        updates: list[ACPUpdate] = []
        for change in self.view.apply(event):
            match change:
                case MessageChanged(what="queued") if replay:
                    updates += _user_message_chunks(change.message)
                case MessageChanged() if change.message.author != "user":
                    updates += self._on_reply(change)
                case ToolCallChanged():
                    updates += self._on_call(change)
                case TodosChanged():
                    updates.append(schema.AgentPlanUpdate(entries=list(map(_plan_entry, change.todos))))
                case NoticeAdded(kind="warning") if not replay:
                    updates.append(warning_notice(change.text))
                case NoticeAdded(kind="signal" | "retry" | "undo"):
                    updates.append(info_notice(escape_controls(change.text)))
        return updates

    def call_for(self, question: Question) -> ACPToolCall:
        """The call that a question is about or, for a workflow's own question, the call that it is part of."""
        owner = self.view.owner_of(question.path)
        call = owner.parent_call if isinstance(owner, StepView) else owner
        if call and call.path in self.open_calls:
            return self.open_calls[call.path]
        return ACPToolCall(question.path, question.tool, question.arguments, self._folder)

    def _on_reply(self, change: MessageChanged) -> Iterator[ACPUpdate]:
        message = change.message
        if message.is_root:
            self.is_reply_truncated = bool(message.reply and message.reply.stop == "length")
            match change.what:
                case "text":
                    yield message_chunk(change.delta, message.path)
                case "reasoning":
                    content = schema.TextContentBlock(text=change.delta)
                    yield schema.AgentThoughtChunk(content=content, message_id=f"{message.path}/thought")
                case "retracted" if not self.view.ending:  # The protocol has no way to remove a chunk.
                    yield message_chunk("\n\n*(The text above is taken back.)*\n\n", message.path)
        if change.what != "completed" or message.author != "model":
            return
        if self.context_window and self.view.context_tokens:
            usd = self.view.usage.usd
            cost = None if usd is None else schema.Cost(amount=usd, currency="USD")
            yield schema.UsageUpdate(used=self.view.context_tokens, size=self.context_window, cost=cost)
        if message.text and message.parent_call and (caller := self.open_calls.get(message.parent_call.path)):
            caller.output = message.text[-MAX_LIVE:]  # A subagent's words stay inside its call.
            yield caller.running()

    def _on_call(self, change: ToolCallChanged) -> Iterator[ACPUpdate]:
        view = change.call
        call = self.open_calls.get(view.path)
        match change.what:
            case "requested" | "reopened":
                caller = view.parent_call
                agent = as_text(caller.arguments.get("agent", caller.tool)) if caller else ""
                changes = self.previews.pop(view.path, ())
                call = ACPToolCall(view.path, view.tool, view.arguments, self._folder, agent[:64], changes)
                self.open_calls[view.path] = call
                yield call.requested() if change.what == "requested" else call.pending("It is tried again.")
            case "deferred" if call:
                yield call.pending("It goes on in the background.")
            case "retrying" if call:
                call.output = f"Retry {view.retries}, after: {view.value}\n"[:MAX_LIVE]
                yield call.running()
            case "edited" if call and call.arguments != view.arguments:
                call.arguments = view.arguments
                call.changes = ()  # The preview was of the other arguments.
                yield call.edited()
            case "started" if call:
                yield call.running()
            case "progress" if call and change.progress:
                call.output = (call.output + change.progress.text.removesuffix("\n") + "\n")[-MAX_LIVE:]
                yield call.running()
            case "finished" if call:
                del self.open_calls[view.path]
                yield call.finished(view.value, ok=view.status == "ok")


def _user_message_chunks(message: MessageView) -> list[ACPUpdate]:
    blocks: list[schema.TextContentBlock | schema.ImageContentBlock]
    blocks = [
        schema.TextContentBlock(text=message.text.partition(COMMAND_HEADING)[0]),
        *map(_attachment_block, message.files),
    ]
    return [schema.UserMessageChunk(content=block, message_id=f"input{message.seq}") for block in blocks]


def _attachment_block(file: Attachment) -> schema.TextContentBlock | schema.ImageContentBlock:
    if not file.media_type.startswith("image/"):
        return schema.TextContentBlock(text=f" [{file.name}]")
    return schema.ImageContentBlock(data=base64.b64encode(file.data).decode(), mime_type=file.media_type)


def _plan_entry(todo: TodoItem) -> schema.PlanEntry:
    return schema.PlanEntry(content=todo.text, status=_PLAN_STATUSES[todo.status], priority="medium")
