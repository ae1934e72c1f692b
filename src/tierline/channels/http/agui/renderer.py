"""Renders a session's events as AG-UI's. A stored journal and a live run take the same path, with the same ids."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from ag_ui import core as ui

from tierline.capabilities.builtin import todos
from tierline.channels.http.agui.interrupts import to_interrupt
from tierline.channels.http.agui.messages import AGUIEvents, AGUIMessageList
from tierline.channels.http.agui.subagents import AGUISubagentTracker
from tierline.core import events as e
from tierline.core.json_values import as_text, to_json_value
from tierline.core.limits import MAX_RESULT_CHARS
from tierline.core.results import Question, Result

INPUT_ID_PREFIX = "input#"  # Begins the id of a person's message that this client did not name.


def warning_event(text: str) -> ui.CustomEvent:
    return ui.CustomEvent(name="tierline.warning", value={"text": text})


class AGUIRenderer:
    """`names` has the ids that the client gave its messages, by their keys in the journal."""

    def __init__(self, given: ui.RunAgentInput, names: Mapping[str | None, str]) -> None:
        self._given = given
        self._names = names
        self._state: dict[str, Any] = given.state if isinstance(given.state, dict) else {}
        self.seq = 0
        self.messages = AGUIMessageList()
        self._subagents = AGUISubagentTracker()
        self._replies: dict[str, str] = {}  # By turn, the message of its latest attempt.
        self._attempts: set[str] = set()  # The turns whose model is answering.
        self._paused = ""  # The text of a reply that the provider has yet to finish.
        self._answer = ""
        self._todos: Any = None

    def recall(self, event: e.Event) -> None:
        """Take in an event from before this stream."""
        deque(self.follow(event), maxlen=0)

    def begin(self, new: Sequence[ui.UserMessage]) -> AGUIEvents:
        self._subagents.new_stream()
        yield ui.RunStartedEvent(
            thread_id=self._given.thread_id, run_id=self._given.run_id, protocol_version=ui.PROTOCOL_VERSION
        )
        yield from self.messages.catch_up(self._given.messages, new)
        if self._todos is not None and self._todos != self._state.get(todos.TODOS):
            yield ui.StateSnapshotEvent(snapshot=self._state | {todos.TODOS: self._todos})

    def follow(self, event: e.Event) -> AGUIEvents:
        self.seq = max(self.seq, event.seq)
        for translate in (self._of_words, self._of_calls, self._of_subagents):
            for told in translate(event, self._subagents.owner(event.path)):
                if not isinstance(told, ui.SubagentStartedEvent):
                    yield from self._subagents.announce(getattr(told, "subagent_run_id", None))
                yield told

    def end(self, result: Result) -> AGUIEvents:
        yield from self.messages.settle()
        yield from self._subagents.suspend(result.questions)
        run: dict[str, Any] = {"thread_id": self._given.thread_id, "run_id": self._given.run_id}
        match result.status:
            case "waiting" if result.questions:
                asked = [self._interrupt(question) for question in result.questions]
                yield ui.RunFinishedEvent(outcome=ui.RunFinishedInterruptOutcome(interrupts=asked), **run)
            case "waiting":
                yield ui.RunFinishedEvent(metadata={"wakeAt": result.to_dict().get("wake_at")}, **run)
            case "completed" | "new":
                yield ui.RunFinishedEvent(
                    outcome=ui.RunFinishedSuccessOutcome(), result=to_json_value(result.output), **run
                )
            case "cancelled":
                yield ui.RunFinishedEvent(outcome=ui.RunFinishedCancelledOutcome(), **run)
            case "failed" | "limit":
                yield ui.RunErrorEvent(message=result.error or result.status, code=result.status)
            case "running" | "interrupted":
                reason = "The server stopped following the run, which is not over. Run the thread again to follow it."
                yield ui.RunErrorEvent(message=reason, code="unfinished")

    def _interrupt(self, question: Question) -> ui.Interrupt:
        return to_interrupt(question, self._call_at(question.path), self._subagents.owner(question.path))

    def _of_words(self, event: e.Event, owner: str | None) -> AGUIEvents:
        messages = self.messages
        id = self._replies.get(event.path, "")
        match event:
            case e.InputReceived(nudge=False) if "/" not in event.path:
                id = self._names.get(event.key, f"{INPUT_ID_PREFIX}{event.seq}")
                if id not in messages.held:
                    text = event.text + "".join(f" [{file.name}]" for file in event.files)
                    yield from messages.complete(ui.UserMessage(id=id, content=""), text)
            case e.ModelStarted():
                yield from messages.retract(_reasoning_message(id, owner).id, id)  # What a dead process had begun.
                self._replies[event.path] = f"{event.path}#{event.seq}"
                self._attempts.add(event.path)
            case e.ReasoningDelta() if event.path in self._attempts:
                yield from messages.write(_reasoning_message(id, owner), event.text)
            case e.TextDelta() if event.path in self._attempts:
                yield from messages.write(_assistant_message(id, owner), event.text)
            case e.TextReset():
                yield from messages.retract(id)
            case e.ModelFinished(error=None):
                self._attempts.discard(event.path)
                if not owner:
                    self._answer = self._paused + event.reply.text
                    self._paused = self._answer if event.reply.stop == "pause" else ""
                yield from messages.complete(_reasoning_message(id, owner), event.reply.reasoning)
                yield from messages.complete(_assistant_message(id, owner), event.reply.text)
                yield from map(warning_event, event.reply.warnings)
            case e.ModelFinished():
                self._attempts.discard(event.path)
                yield from messages.retract(_reasoning_message(id, owner).id, id)
            case e.StrategyFinished():
                self._answer = self._answer if owner else as_text(event.output)
                yield from messages.complete(
                    _assistant_message(f"{event.path}#{event.seq}", owner), as_text(event.output)
                )
            case e.RunFinished():
                self._attempts.clear()
                yield from messages.retract_all()
                if isinstance(event.output, str) and event.output != self._answer:  # A plugin had the last word.
                    yield from messages.complete(_assistant_message(f"{event.path}#{event.seq}", None), event.output)
            case e.ValueRecorded(name=todos.TODOS):
                self._todos = event.value
                yield ui.StateSnapshotEvent(snapshot=self._state | {todos.TODOS: event.value})
            case e.WarningIssued() if event.path not in self._replies:  # A model's are sent with its reply.
                yield warning_event(event.text)

    def _of_calls(self, event: e.Event, owner: str | None) -> AGUIEvents:
        known = self.messages.has_call(event.path)
        match event:
            case e.ToolRequested():
                holder = self._replies.get(event.path.rpartition("/")[0], f"{event.path}#{event.seq}")
                yield from self.messages.call(holder, event.path, event.tool, event.arguments, owner)
            case e.ToolDecided(arguments=dict(changed)) | e.QuestionAnswered(arguments=dict(changed)) if known:
                self.messages.change_arguments(event.path, changed)
            case e.ToolProgress() if known:
                value = {"toolCallId": event.path, "text": event.text, "done": event.done, "total": event.total}
                yield ui.CustomEvent(name="tierline.progress", value=value, subagent_run_id=owner)
            case e.ToolFinished() if known:
                yield from self._subagents.fail(f"{event.path}/", "Its call ended before it did.")
                yield from self.messages.result(event.path, _result_preview(event), event.outcome, owner)

    def _of_subagents(self, event: e.Event, owner: str | None) -> AGUIEvents:
        match event:
            case e.InputReceived(nudge=False) if "/" in event.path and event.path != owner:
                yield from self._subagents.add(event.path, event.text, self._call_at(event.path))
            case e.ValueRecorded(name=None, failed=False) if event.path == owner:
                yield from self._subagents.finish(event.path, event.value)
            case e.ValueRecorded(name=None) if event.path == owner:
                yield from self._subagents.announce(owner)
                yield from self._subagents.fail(f"{event.path}/", as_text(event.value))
            case e.RunFinished(status="cancelled" | "completed"):
                yield from self._subagents.fail("", "The run ended before it did.")

    def _call_at(self, path: str) -> str | None:
        """The call at a path or, for one of a composite's own steps, the call that it is part of."""
        while path and not self.messages.has_call(path):
            path = path.rpartition("/")[0]
        return path or None


def _assistant_message(id: str, owner: str | None) -> ui.AssistantMessage:
    return ui.AssistantMessage(id=id, subagent_run_id=owner)


def _reasoning_message(id: str, owner: str | None) -> ui.ReasoningMessage:
    return ui.ReasoningMessage(id=f"{id}#reasoning", content="", subagent_run_id=owner)


def _result_preview(result: e.ToolFinished) -> str:
    """A client sends every result back with every later run, so a whole one could outgrow any request."""
    text = "" if result.value is None else as_text(result.value)
    if len(text) <= MAX_RESULT_CHARS:
        return text
    left_out = len(text) - MAX_RESULT_CHARS
    return f"{text[:MAX_RESULT_CHARS]}\n[{left_out:,} more characters are in event {result.seq} of the journal.]"
