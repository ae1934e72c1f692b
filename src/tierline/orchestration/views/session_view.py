"""`SessionView`, the one fold of events into what people see: messages, tool calls, subagents and questions.

A stored journal and a live run give the same items. The model's work on a compaction's summary is left out of them.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal

import msgspec

from tierline.capabilities.builtin.todos import TODOS
from tierline.core import events as e
from tierline.core import legacy
from tierline.core.errors import UsageError
from tierline.core.event_path import EventPath
from tierline.core.json_values import as_text
from tierline.core.messages import Usage
from tierline.core.output import parse_json_answer
from tierline.orchestration.state.session_state import to_question
from tierline.orchestration.state.signals import SignalState
from tierline.orchestration.views.items import (
    MessageChanged,
    MessageView,
    NoticeAdded,
    NoticeKind,
    QuestionChanged,
    RunChanged,
    StepChanged,
    StepView,
    TodoItem,
    TodosChanged,
    ToolCallChanged,
    ToolCallView,
    ViewChange,
)
from tierline.orchestration.views.question_view import QuestionView
from tierline.orchestration.workflows.undo import describe_undo

Changes = Iterator[ViewChange]


class SessionView:
    """Turns a session's events into the messages, tool calls, steps and questions that a person sees.

    Give it one session's events in order, and render the changes that `apply` returns.

    It can begin at any event, and ignores a stored one that it has had already.

    Args:
        keep_finished: Whether `messages`, `calls` and `steps` list all that there have been. If not, they stay empty,
            and the view holds only what is under way, and what has failed in this run.

    Attributes:
        seq: The `seq` of the last stored event.
        messages: The messages, without those that were dropped.
        calls: The tool calls, at any depth.
        steps: The subagents and child workflows.
        questions: The open questions, by id.
        queued: The user's messages that the model has not been shown yet.
        todos: The todo list.
        answer: The root agent's latest words in this run.
        ending: The event with which the last run stopped. None while a run is going on.
        workflow: The start of the workflow that has the turn, in the root model's place.
        is_compacting: Whether the model is writing a summary of the conversation.
        usage: What all the model requests that it has seen have used.
        model_requests: How many those were.
        context_tokens: The size of the conversation. After a compaction, it is None until the next reply.

    Example:
        view = SessionView()
        async for event in agent.stream("How many A-17?"):
            for change in view.apply(event):
                print(change)
    """

    def __init__(self, *, keep_finished: bool = True) -> None:
        self.seq: int = 0
        self.messages: list[MessageView] = []
        self.calls: list[ToolCallView] = []
        self.steps: list[StepView] = []
        self.questions: dict[str, QuestionView] = {}
        self.queued: list[MessageView] = []
        self.todos: tuple[TodoItem, ...] = ()
        self.answer: str = ""
        self.ending: e.RunFinished | None = None
        self.workflow: e.StrategyStarted | None = None
        self.is_compacting: bool = False
        self.usage: Usage = Usage()
        self.model_requests: int = 0
        self.context_tokens: int | None = 0
        self._keep_finished = keep_finished
        self._nonce: str | None = None
        self._open: dict[str, ToolCallView | StepView] = {}  # By path.
        self._open_steps: dict[str, list[StepView]] = {}  # By the path of the open call or step that began them.
        self._answered: dict[str, dict[bool, QuestionView]] = {}  # By open call, its latest approval and elicitation.
        self._attempts: dict[str, MessageView] = {}  # By turn, the reply that is on its way.
        self._models: dict[str, str] = {}  # By turn, the model that was last tried, until one replies.
        self._callers: dict[str, str] = {}  # By the path of a call that is yet to be requested, its reply's id.
        self._unedited: dict[str, dict[str, Any]] = {}  # By path, the arguments that a person has changed.
        self._paused_answer = ""
        self._warnings: set[str] = set()
        self._run = 0
        self._background: dict[str, ToolCallView] = {}  # By path, the open ones of the root conversation.
        self._failed: dict[str, ToolCallView | StepView] = {}  # By path, those that a resume may try again.
        self._latest_workflow: e.StrategyStarted | None = None
        self._is_reopening = False
        self._signals = SignalState()

    def apply(self, event: e.Event) -> list[ViewChange]:
        """Take in the next event, and return the changes that it makes."""
        if isinstance(event, e.SessionCreated):
            if self._nonce not in (None, event.nonce):
                raise UsageError(f"This view shows another session. Give {event.session} a SessionView of its own.")
            self._nonce = event.nonce
        if 0 < event.seq <= self.seq:
            return []
        self.seq = event.seq or self.seq
        if isinstance(event, e.ModelFinished):
            self.usage += event.reply.usage
            self.model_requests += 1
        self.is_compacting = EventPath(event.path).is_in_summary
        if self.is_compacting:
            return []
        match event.type.partition(".")[0]:
            case "model" | "text" | "reasoning":
                return list(self._apply_to_reply(event))
            case "tool":
                return list(self._apply_to_call(event))
            case "question":
                return list(self._apply_to_question(event))
            case "input" | "part" | "value":
                return list(self._apply_input_or_step(event))
            case "wait" | "signal":
                return list(self._apply_to_wait(event))
            case "step":
                return list(self._reopen(event.path))
            case "undo":
                return list(self._apply_to_undo(event))
            case _:
                return list(self._apply_to_run(event))

    def load(self, events: Iterable[e.Event]) -> "SessionView":
        """Take in events whose changes need not be shown. Returns the view."""
        for event in events:
            self.apply(event)
        return self

    def owner_of(self, path: str) -> ToolCallView | StepView | None:
        """The call or step under way at a path or, if there is none, the nearest above it."""
        places = (path, *EventPath(path).ancestors())
        return next((self._open[place] for place in places if place in self._open), None)

    def is_in_background(self, path: str) -> bool:
        """Whether a place, such as a question's, is part of an open call that the user can go on talking beside."""
        return any(place in self._background for place in (path, *EventPath(path).ancestors()))

    @property
    def has_replied(self) -> bool:
        """Whether the run has answered, and waits only for background calls. A message then starts the next."""
        return bool(self.ending and self.ending.has_replied)

    @property
    def waiting_for(self) -> tuple[str, ...]:
        """The names of the signals that the session waits for."""
        return self._signals.awaited_names

    def has_open_work(self, now: datetime) -> bool:
        """Whether a later event may concern a question, a background call, a wait or a signal that it has seen."""
        return bool(self.questions or self._background or self._signals.waits or self._signals.count_queued(now))

    def _apply_to_reply(self, event: e.Event) -> Changes:
        attempt = self._attempts.get(event.path)
        match event:
            case e.ModelStarted():
                yield from self._drop_attempt(event.path)  # That of a process which died, or one that a plugin redoes.
                if self._models.get(event.path, event.model) != event.model:
                    yield self._notice("fallback", event.model, event.path)
                self._models[event.path] = event.model
                yield MessageChanged("started", self._start_attempt(event, event.model))
            # A live event may come after the stored one that ends its attempt.
            case e.TextDelta() if attempt:
                attempt.agent = event.agent
                attempt.text_parts.append(event.text)
                yield MessageChanged("text", attempt, event.text)
            case e.ReasoningDelta() if attempt:
                attempt.agent = event.agent
                attempt.reasoning_parts.append(event.text)
                yield MessageChanged("reasoning", attempt, event.text)
            case e.TextReset() if attempt:
                yield from _retract(attempt)
            case e.ModelFinished(error=str(error)):
                if event.failure:  # Otherwise a plugin set an earlier reply aside, and this one still stands.
                    yield from self._drop_attempt(event.path)
                yield self._notice("model_error", error, event.path)
            case e.ModelFinished():
                if not attempt:
                    yield MessageChanged("started", self._start_attempt(event, ""))
                yield from self._complete_attempt(event)

    def _start_attempt(self, event: e.Event, model: str) -> MessageView:
        attempt = self._attempts[event.path] = self._add_message(event, "model", EventPath(event.path).is_root_turn)
        attempt.model = model
        if attempt.is_root:
            self.workflow = None
        return attempt

    def _complete_attempt(self, event: e.ModelFinished) -> Changes:
        reply = event.reply
        message = self._attempts.pop(event.path)
        message.reply = reply
        self._models.pop(event.path, None)
        for position in range(len(reply.tool_calls)):
            self._callers[EventPath(event.path).call(position)] = message.id
        if message.is_root:
            self.answer = self._paused_answer + reply.text
            self._paused_answer = self.answer if reply.stop == "pause" else ""
        if message.is_root or self.workflow:  # Each step of a workflow is a conversation, and the latest counts.
            self.context_tokens = reply.usage.input_tokens + reply.usage.output_tokens
        streamed = message.reasoning
        if reply.reasoning.startswith(streamed) and (rest := reply.reasoning[len(streamed) :]):
            yield MessageChanged("reasoning", message, rest)
        message.reasoning_parts = [reply.reasoning]
        yield from _complete(message, reply.text)
        for warning in reply.warnings:
            yield from self._warn(warning, event.path)

    def _drop_attempt(self, path: str) -> Changes:
        if message := self._attempts.pop(path, None):
            yield from _retract(message)
            message.status = "dropped"
            if self._keep_finished:
                self.messages.remove(message)
            yield MessageChanged("dropped", message)

    def _apply_to_call(self, event: e.Event) -> Changes:
        call = self._call_at(event.path)
        match event:
            case e.ToolRequested():
                call = self._add_call(event, event.tool, event.arguments)
                call.undoes = event.undoes
                yield ToolCallChanged("requested", call)
            case e.ToolDeferred() if call:
                call.is_background = True
                if call.parent is None:
                    self._background[call.path] = call
                yield ToolCallChanged("deferred", call)
            case e.ToolRetrying() if call:
                call.retries = event.retry
                call.value = event.error
                yield ToolCallChanged("retrying", call)
            case e.ToolDecided(arguments=dict(arguments)) if call:
                call.arguments = arguments
                yield ToolCallChanged("edited", call)
            case e.ToolStarted():
                call = call or self._add_call(event, event.tool, None)
                call.status = "running"
                call.effect = event.effect
                call.started_at = event.at
                yield ToolCallChanged("started", call)
            case e.ToolProgress() if call:
                yield ToolCallChanged("progress", call, event)
            case e.ToolFinished():
                call = call or self._add_call(event, event.tool, None)
                yield from self._cancel_steps_below(event.path)
                call.status = event.outcome
                call.value = event.value
                call.result_seq = event.seq
                call.seconds = (event.at - call.started_at).total_seconds() if call.started_at else None
                self._close(call)
                self._unedited.pop(event.path, None)
                self._answered.pop(event.path, None)
                yield ToolCallChanged("finished", call)

    def _apply_to_question(self, event: e.Event) -> Changes:
        call = self._call_at(event.path)
        match event:
            case e.QuestionAsked():
                asked = QuestionView(to_question(event))
                self._answered.get(event.path, {}).pop(asked.is_call_approval, None)
                if asked.is_call_approval:
                    self._unedited.pop(event.path, None)
                yield self._open_question(asked)
            case e.QuestionAnswered() if event.id in self.questions:
                closed = QuestionView(self.questions.pop(event.id).question, event)
                if call:
                    call.status = "pending"
                    call.question = closed
                    self._answered.setdefault(event.path, {})[closed.is_call_approval] = closed
                yield QuestionChanged("closed", closed, self.owner_of(event.path))
                if call and event.arguments is not None:
                    self._unedited[event.path] = call.arguments
                    call.arguments = event.arguments
                    yield ToolCallChanged("edited", call)

    def _open_question(self, view: QuestionView) -> QuestionChanged:
        self.questions[view.question.id] = view
        if call := self._call_at(view.question.path):
            call.status = "waiting"
            call.question = view
        return QuestionChanged("opened", view, self.owner_of(view.question.path))

    def _apply_input_or_step(self, event: e.Event) -> Changes:
        path = EventPath(event.path)
        match event:
            case e.InputReceived(nudge=True, title=""):
                pass
            case e.InputReceived(nudge=True):
                yield self._notice("nudge", event.text.removeprefix("[").removesuffix("]"), event.path)
            case e.InputReceived() if path.is_root:
                message = self._add_message(event, "user", is_root=True)
                message.status = "queued"
                message.text_parts = [event.text]
                message.files = event.files
                message.key = event.key
                self.queued.append(message)
                yield MessageChanged("queued", message)
            case e.InputReceived():
                subagent = self._add_step(event, "subagent", path.key)
                subagent.task = event.text
                subagent.title = legacy.task_title(event)
                yield StepChanged("started", subagent)
            case e.InputDelivered() if path.is_root:
                for message in self.queued:
                    message.status = "completed"
                    yield MessageChanged("completed", message)
                self.queued = []
                self.answer = ""
                self._paused_answer = ""
            case e.NodeStarted():
                yield StepChanged("started", self._add_step(event, "workflow", event.name))
            case e.ValueRecorded(value=[*todos]) if event.name == TODOS:
                self.todos = tuple(filter(None, map(_todo_item, todos)))
                yield TodosChanged(self.todos, self.owner_of(event.path))
            case e.ValueRecorded(name=None) if wait := self._signals.waits.get(event.path):
                self._signals.close(event.path)
                yield self._notice("signal", f"The signal {wait.name} did not come in time.", event.path)
            case e.ValueRecorded(name=None) if isinstance(step := self._open.get(event.path), StepView):
                yield from self._cancel_steps_below(event.path)
                step.value = event.value
                step.seconds = (event.at - step.started_at).total_seconds()
                yield self._finish_step(step, "error" if event.failed else "ok")

    def _apply_to_wait(self, event: e.Event) -> Changes:
        match event:
            case e.WaitStarted():
                if self._signals.open(event):
                    yield self._notice("signal", f"The signal {event.name} had come already.", event.path)
            case e.WaitCancelled():
                self._signals.close(event.path)
            case e.SignalReceived():
                self._signals.receive(msgspec.structs.replace(event, value=None))
                if event.path:
                    yield self._notice("signal", f"The signal {event.name} has come.", event.path)

    def _apply_to_undo(self, event: e.Event) -> Changes:
        match event:
            case e.UndoStarted() if count := sum(item.status == "pending" for item in event.items):
                yield self._notice("undo", f"Undoing {count:,} {'write' if count == 1 else 'writes'}.", event.path)
            case e.UndoFinished():
                yield self._notice("undo", describe_undo(event.items) or "There was nothing to undo.", event.path)

    def _reopen(self, path: str) -> Changes:
        if not self._is_reopening:
            self._is_reopening = True
            yield self._notice("retry", "Trying the failed steps again.", "")
        if self._latest_workflow and self._latest_workflow.path == path:
            self.workflow = self._latest_workflow
        if not (item := self._failed.pop(path, None)):
            return
        self._open[path] = item
        item.value = None
        item.seconds = None
        if isinstance(item, StepView):
            item.status = "running"
            self._open_steps.setdefault(item.parent.path if item.parent else "", []).append(item)
            yield StepChanged("started", item)
        else:
            item.status = "pending"
            item.started_at = None
            item.retries = 0
            item.result_seq = 0
            yield ToolCallChanged("reopened", item)

    def _apply_to_run(self, event: e.Event) -> Changes:
        path = EventPath(event.path)
        match event:
            case e.RunStarted():
                self.ending = None
                self._is_reopening = False
                if event.run != self._run:
                    self._run = event.run
                    self._failed = {path: item for path, item in self._failed.items() if self.is_in_background(path)}
                yield from self._drop_attempts()
                yield RunChanged(event)
            case e.CancelRequested():
                yield RunChanged(event)
            case e.RunFinished():
                yield from self._finish_run(event)
            case e.SessionForked():
                yield from self._drop_attempts()
                yield self._notice("fork", event.parent, event.path)
                yield from self._reopen_approvals()
            case e.StrategyStarted() if path.is_root_turn:
                self.workflow = event
                self._latest_workflow = event
            case e.StrategyFinished():
                yield from self._give_answer(event, "workflow", event.output, is_root=path.is_root_turn)
            case e.ContextCompacted():
                if path.is_root:
                    self.context_tokens = None
                yield self._notice("compaction", event.how, event.path)
            case e.HandoffRequested():
                yield self._notice("handoff", event.agent, path.parent)
            case e.WarningIssued():
                yield from self._warn(event.text, event.path)

    def _finish_run(self, event: e.RunFinished) -> Changes:
        self.ending = event
        yield from self._drop_attempts()
        if event.status in ("completed", "cancelled"):
            self.workflow = None
            self._models.clear()
            yield from self._cancel_foreground()
        has_answer = event.status == "completed" or event.has_replied
        if has_answer and event.output is not None and not _says(self.answer, event.output):
            yield from self._give_answer(event, "plugin", event.output, is_root=True)
        yield RunChanged(event)

    def _cancel_foreground(self) -> Changes:
        """A workflow may have given up on a call. A background call ends only by an event of its own."""
        for item in list(reversed(self._open.values())):
            if not self.is_in_background(item.path):
                item.status = "cancelled"
                self._close(item)
                yield StepChanged("finished", item) if isinstance(item, StepView) else ToolCallChanged("finished", item)
        for by_path in (self._open_steps, self._answered, self._unedited):
            for path in by_path.keys() - self._open.keys():
                del by_path[path]

    def _close(self, item: ToolCallView | StepView) -> None:
        del self._open[item.path]
        self._background.pop(item.path, None)
        is_models_call = isinstance(item, ToolCallView) and item.message_id is not None
        if item.status in ("error", "cancelled") and not is_models_call:
            self._failed[item.path] = item

    def _reopen_approvals(self) -> Changes:
        """In a fork, a call that was approved and has not started is asked about again, without any edit."""
        for path, answered in self._answered.items():
            if not (call := self._call_at(path)) or call.status == "running":
                continue
            if path in self._unedited:
                call.arguments = self._unedited.pop(path)
                yield ToolCallChanged("edited", call)
            for closed in answered.values():
                if closed.answer and closed.answer.approve:
                    yield self._open_question(QuestionView(closed.question))
            answered.clear()

    def _give_answer(
        self, event: e.Event, author: Literal["workflow", "plugin"], output: Any, *, is_root: bool
    ) -> Changes:
        message = self._add_message(event, author, is_root)
        if is_root:
            self.answer = as_text(output)
        yield MessageChanged("started", message)
        yield from _complete(message, as_text(output))

    def _drop_attempts(self) -> Changes:
        for path in list(self._attempts):
            yield from self._drop_attempt(path)

    def _cancel_steps_below(self, path: str) -> Changes:
        """The innermost first."""
        for step in reversed(self._open_steps.pop(path, [])):
            if step.status == "running":
                yield from self._cancel_steps_below(step.path)
                yield self._finish_step(step, "cancelled")

    def _finish_step(self, step: StepView, status: Literal["ok", "error", "cancelled"]) -> StepChanged:
        step.status = status
        self._close(step)
        return StepChanged("finished", step)

    def _add_message(
        self, event: e.Event, author: Literal["user", "model", "workflow", "plugin"], is_root: bool
    ) -> MessageView:
        message = MessageView(event.path, event.seq, self.owner_of(event.path), author, "streaming", is_root)
        if self._keep_finished:
            self.messages.append(message)
        return message

    def _add_call(self, event: e.Event, tool: str, arguments: dict[str, Any] | None) -> ToolCallView:
        call = ToolCallView(event.path, event.seq, self.owner_of(event.path), tool, arguments or {})
        call.message_id = self._callers.pop(event.path, None)
        call.was_requested = arguments is not None
        self._open[event.path] = call
        if self._keep_finished:
            self.calls.append(call)
        return call

    def _add_step(self, event: e.Event, kind: Literal["subagent", "workflow"], name: str) -> StepView:
        step = self._open[event.path] = StepView(event.path, event.seq, self.owner_of(event.path), kind, name, event.at)
        self._open_steps.setdefault(step.parent.path if step.parent else "", []).append(step)
        if self._keep_finished:
            self.steps.append(step)
        return step

    def _call_at(self, path: str) -> ToolCallView | None:
        item = self._open.get(path)
        return item if isinstance(item, ToolCallView) else None

    def _warn(self, text: str, path: str) -> Changes:
        """Each once, although a run meets the same trouble again after every pause."""
        if text not in self._warnings:
            self._warnings.add(text)
            yield self._notice("warning", text, path)

    def _notice(self, kind: NoticeKind, text: str, path: str) -> NoticeAdded:
        return NoticeAdded(kind, text, path, self.owner_of(path))


def _complete(message: MessageView, text: str) -> Changes:
    """Make this the whole of a message's text, whatever was streamed of it."""
    if not text.startswith(message.text):
        yield from _retract(message)
    if rest := text[len(message.text) :]:
        yield MessageChanged("text", message, rest)
    message.text_parts = [text]
    message.status = "completed"
    yield MessageChanged("completed", message)


def _retract(message: MessageView) -> Changes:
    if text := message.text:
        message.text_parts = []
        yield MessageChanged("retracted", message, text)


def _says(text: str, output: Any) -> bool:
    """Whether an answer that was shown is the run's output. It is not if a plugin has had the last word."""
    if text.strip() == as_text(output).strip():
        return True
    with suppress(ValueError):
        return bool(parse_json_answer(text) == output)
    return False


def _todo_item(todo: object) -> TodoItem | None:
    match todo:
        case {"text": str(text), "status": ("pending" | "doing" | "done") as status}:
            return TodoItem(text, status)
        case _:
            return None
