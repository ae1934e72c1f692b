"""Renders the changes of a `SessionView` as AG-UI's events, with the same ids for every reader.

A stream announces a subagent before any of its events, and ends it once. One that waits is announced again later.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from ag_ui import core as ui

from tierline.capabilities.builtin.todos import TODOS
from tierline.channels.http.agui.interrupts import to_interrupt
from tierline.channels.http.agui.messages import AGUIEvents, AGUIMessageList
from tierline.core.json_values import as_text, to_json_value
from tierline.core.limits import MAX_RESULT_CHARS
from tierline.core.results import Result
from tierline.orchestration.views.items import (
    MessageChanged,
    MessageView,
    NoticeAdded,
    StepChanged,
    StepView,
    TodosChanged,
    ToolCallChanged,
    ToolCallView,
    ViewChange,
)
from tierline.orchestration.views.question_view import QuestionView
from tierline.orchestration.views.session_view import SessionView

MAX_DESCRIPTION = 500


class AGUISubagentTracker:
    """The subagents that one stream has announced."""

    def __init__(self) -> None:
        self._announced: set[str] = set()
        self._active: list[str] = []  # The innermost come last.

    def announce(self, subagent: StepView | None) -> AGUIEvents:
        if not subagent or subagent.path in self._announced:
            return
        yield from self.announce(subagent.subagent)
        self._announced.add(subagent.path)
        self._active.append(subagent.path)
        yield ui.SubagentStartedEvent(
            subagent_run_id=subagent.path,
            name=subagent.name,
            description=subagent.task[:MAX_DESCRIPTION],
            parent_subagent_run_id=id_of(subagent.subagent),
            parent_tool_call_id=id_of(subagent.parent_call),
        )

    def finish(self, subagent: StepView) -> AGUIEvents:
        if subagent.status != "cancelled":
            yield from self.announce(subagent)
        if subagent.path not in self._active:
            return
        self._active.remove(subagent.path)
        if subagent.status == "ok":
            yield ui.SubagentFinishedEvent(subagent_run_id=subagent.path, result=subagent.value)
        else:
            reason = (
                as_text(subagent.value) if subagent.status == "error" else "What it worked for ended before it did."
            )
            yield ui.SubagentErrorEvent(subagent_run_id=subagent.path, message=reason)

    def suspend(self, interrupts: Sequence[ui.Interrupt]) -> AGUIEvents:
        while self._active:
            id = self._active.pop()
            own = [interrupt.id for interrupt in interrupts if interrupt.subagent_run_id == id]
            outcome = ui.SubagentFinishedSuspendedOutcome(interrupt_ids=own or None)
            yield ui.SubagentFinishedEvent(subagent_run_id=id, outcome=outcome)


def id_of(item: ToolCallView | StepView | None) -> str | None:
    return item.path if item else None


def warning_event(text: str) -> ui.CustomEvent:
    return ui.CustomEvent(name="tierline.warning", value={"text": text})


class AGUIRenderer:
    """`client_ids` has the ids that the client gave its messages, by their idempotency keys in the journal."""

    def __init__(self, body: ui.RunAgentInput, client_ids: Mapping[str | None, str], view: SessionView) -> None:
        self.messages = AGUIMessageList()
        self._body = body
        self._client_ids = client_ids
        self._view = view
        self._client_state: dict[str, Any] = body.state if isinstance(body.state, dict) else {}
        self._subagents = AGUISubagentTracker()
        self._todos: list[dict[str, str]] | None = None

    def begin(self, new: Sequence[ui.UserMessage]) -> AGUIEvents:
        """Open the stream. What was rendered before this is the history, which the client gets only if it lacks it."""
        self._subagents = AGUISubagentTracker()
        yield ui.RunStartedEvent(
            thread_id=self._body.thread_id, run_id=self._body.run_id, protocol_version=ui.PROTOCOL_VERSION
        )
        yield from self.messages.catch_up(self._body.messages, new)
        if self._todos is not None and self._todos != self._client_state.get(TODOS):
            yield self._state_snapshot()

    def render(self, change: ViewChange) -> AGUIEvents:
        match change:
            case MessageChanged("queued", message):
                yield from self._render_user_message(message)
            case MessageChanged(message=message) if message.author != "user":
                yield from self._within(message.subagent, self._render_reply(change))
            case ToolCallChanged(call=call) if call.was_requested:
                yield from self._within(call.subagent, self._render_call(change))
            case StepChanged("started", StepView(kind="subagent") as subagent):
                yield from self._subagents.announce(subagent)
            case StepChanged("finished", StepView(kind="subagent") as subagent):
                yield from self._subagents.finish(subagent)
            case TodosChanged(todos):
                self._todos = msgspec.to_builtins(list(todos))
                yield self._state_snapshot()
            case NoticeAdded("warning", text):
                yield warning_event(text)
            case NoticeAdded("signal" | "retry" | "undo" as kind, text):
                yield ui.CustomEvent(name="tierline.notice", value={"kind": kind, "text": text})

    def end(self, result: Result) -> AGUIEvents:
        yield from self.messages.flush()
        interrupts = []
        pending = []  # A client sends no message while it has an interrupt, so a background call's question is none.
        for question in result.questions:
            call, subagent = _call_and_subagent(self._view.owner_of(question.path))
            interrupt = to_interrupt(QuestionView(question), id_of(call), id_of(subagent))
            if self._view.is_in_background(question.path):
                pending.append(interrupt.model_dump(mode="json", by_alias=True, exclude_none=True))
            else:
                yield from self._subagents.announce(subagent)
                interrupts.append(interrupt)
        yield from self._subagents.suspend(interrupts)
        yield self._last_event(result, interrupts, pending)

    def _last_event(self, result: Result, interrupts: list[ui.Interrupt], pending: list[Any]) -> ui.BaseEvent:
        run: dict[str, Any] = {"thread_id": self._body.thread_id, "run_id": self._body.run_id}
        waits = {"waitingFor": list(result.waiting_for), "pendingQuestions": pending}
        metadata: dict[str, Any] = {name: listed for name, listed in waits.items() if listed}
        match result.status:
            case "waiting" if interrupts:
                outcome = ui.RunFinishedInterruptOutcome(interrupts=interrupts)
                return ui.RunFinishedEvent(outcome=outcome, metadata=metadata or None, **run)
            case "waiting":
                metadata["wakeAt"] = result.to_dict().get("wake_at")
                if self._view.has_replied:
                    run |= {"outcome": ui.RunFinishedSuccessOutcome(), "result": to_json_value(result.output)}
                return ui.RunFinishedEvent(metadata=metadata, **run)
            case "completed" | "new":
                output = to_json_value(result.output)
                return ui.RunFinishedEvent(outcome=ui.RunFinishedSuccessOutcome(), result=output, **run)
            case "cancelled":
                return ui.RunFinishedEvent(outcome=ui.RunFinishedCancelledOutcome(), **run)
            case "failed" | "limit":
                return ui.RunErrorEvent(message=result.error or result.status, code=result.status)
            case "running" | "interrupted":
                reason = "The server stopped following the run, which is not over. Run the thread again to follow it."
                return ui.RunErrorEvent(message=reason, code="unfinished")

    def _within(self, subagent: StepView | None, events: AGUIEvents) -> AGUIEvents:
        for event in events:
            yield from self._subagents.announce(subagent)
            yield event

    def _render_user_message(self, message: MessageView) -> AGUIEvents:
        id = self._client_ids.get(message.key, message.id)
        if id not in self.messages.by_id:
            text = message.text + "".join(f" [{file.name}]" for file in message.files)
            yield from self.messages.complete(ui.UserMessage(id=id, content=""), text)

    def _render_reply(self, change: MessageChanged) -> AGUIEvents:
        message = change.message
        subagent = id_of(message.subagent)
        reply = ui.AssistantMessage(id=message.id, subagent_run_id=subagent)
        reasoning = ui.ReasoningMessage(id=f"{message.id}#reasoning", content="", subagent_run_id=subagent)
        match change.what:
            case "completed":
                yield from self.messages.complete(reasoning, message.reasoning)
                yield from self.messages.complete(reply, message.text)
            case "dropped":
                yield from self.messages.retract(reasoning.id, reply.id)
            case _ if message.status != "streaming":
                pass  # Its end comes next, and closes the reasoning before it sends the rest of the text.
            case "reasoning":
                yield from self.messages.append(reasoning, change.delta)
            case "text":
                yield from self.messages.append(reply, change.delta)
            case "retracted":
                yield from self.messages.retract(reply.id)

    def _render_call(self, change: ToolCallChanged) -> AGUIEvents:
        call = change.call
        subagent = id_of(call.subagent)
        if change.what == "requested":
            message_id = call.message_id or f"{call.path}#{call.seq}"
            yield from self.messages.add_call(message_id, call.path, call.tool, call.arguments, subagent)
        elif change.what == "edited":
            self.messages.change_arguments(call.path, call.arguments)
        elif change.what == "finished":
            yield from self.messages.add_result(call.path, _result_preview(call), call.status, subagent)
        elif change.what == "reopened":
            yield from self.messages.remove_result(call.path)
        elif change.what == "deferred":
            yield ui.CustomEvent(name="tierline.pending", value={"toolCallId": call.path}, subagent_run_id=subagent)
        elif change.what == "retrying":
            retry = {"toolCallId": call.path, "retry": call.retries, "error": call.value}
            yield ui.CustomEvent(name="tierline.retry", value=retry, subagent_run_id=subagent)
        elif progress := change.progress:
            value = {"toolCallId": call.path, "text": progress.text, "done": progress.done, "total": progress.total}
            yield ui.CustomEvent(name="tierline.progress", value=value, subagent_run_id=subagent)

    def _state_snapshot(self) -> ui.StateSnapshotEvent:
        return ui.StateSnapshotEvent(snapshot=self._client_state | {TODOS: self._todos})


def _call_and_subagent(owner: ToolCallView | StepView | None) -> tuple[ToolCallView | None, StepView | None]:
    """The nearest of each, at or above a question's owner."""
    match owner:
        case None:
            return None, None
        case ToolCallView():
            return owner, owner.subagent
        case StepView():
            return owner.parent_call, owner if owner.kind == "subagent" else owner.subagent


def _result_preview(call: ToolCallView) -> str:
    """A client sends every result back with every later run, so a whole one could outgrow any request."""
    text = "" if call.value is None else as_text(call.value)
    if len(text) <= MAX_RESULT_CHARS:
        return text
    left_out = len(text) - MAX_RESULT_CHARS
    return f"{text[:MAX_RESULT_CHARS]}\n[{left_out:,} more characters are in event {call.result_seq} of the journal.]"
