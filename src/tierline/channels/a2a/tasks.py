"""A session's journal, folded into A2A tasks. Nothing else is kept, so every process and channel sees the same.

A task is named by the event that opened it, because a client needs the id before its run has a number.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import msgspec

from tierline.core import events as e
from tierline.orchestration.views.items import MessageChanged, MessageView, QuestionChanged, RunChanged, ViewChange
from tierline.orchestration.views.question_view import QuestionView
from tierline.orchestration.views.session_view import SessionView

A2ATaskPhase = Literal["submitted", "working", "input_required", "completed", "failed", "canceled"]
_FINAL_PHASES: dict[str, A2ATaskPhase] = {
    "completed": "completed",
    "cancelled": "canceled",
    "failed": "failed",
    "limit": "failed",
}
_CONTENT_EVENTS = (e.InputReceived, e.QuestionAsked, e.QuestionAnswered, e.RunFinished)
_TASK_BYTES = 100


@dataclass(eq=False)
class A2ATask:
    session: str
    opened: int  # The `seq` of an event.
    updated: datetime
    phase: A2ATaskPhase = "submitted"
    messages: list[MessageView] = field(default_factory=list)  # The user's.
    questions: dict[str, QuestionView] = field(default_factory=dict)  # The open ones, oldest first.
    answers: list[e.QuestionAnswered] = field(default_factory=list)
    ending: e.RunFinished | None = None
    waiting_for: tuple[str, ...] = ()  # The signals, as of its `ending`.
    is_cancelling: bool = False
    size: int = 0  # About the bytes of its content. It stays when that is forgotten.

    @property
    def id(self) -> str:
        return f"{self.session}:{self.opened}"

    @property
    def is_final(self) -> bool:
        return self.phase in _FINAL_PHASES.values()

    @property
    def is_at_rest(self) -> bool:
        return self.is_final or self.phase == "input_required"

    @property
    def has_replied(self) -> bool:
        """Whether it waits only for background calls. The next message then ends it, and its task takes them over."""
        return bool(self.ending and self.ending.has_replied)

    def has_key(self, key: str | None) -> bool:
        """Whether it took the message or answer that has this idempotency key."""
        return any(message.key == key for message in self.messages) or any(answer.key == key for answer in self.answers)

    def set_phase(self, phase: A2ATaskPhase, at: datetime) -> None:
        self.phase = phase
        self.updated = at

    def forget_content(self) -> None:
        self.messages = []
        self.answers = []
        self.questions = {}
        self.ending = None


class A2AContext:
    """The tasks of one session, oldest first. Only the latest and those that are `wanted` keep their content."""

    def __init__(self, session: str, wanted: Callable[[A2ATask], bool]) -> None:
        self.session = session
        self.tasks: list[A2ATask] = []
        self._wanted = wanted
        self._kept_size = 0  # Of the earlier tasks that were wanted.
        self._view = SessionView(keep_finished=False)
        self._reply: MessageView | None = None  # The root agent's latest.
        self._run = 0

    @property
    def seq(self) -> int:
        return self._view.seq

    @property
    def follow_after(self) -> int:
        """A subscription gets a reply's streamed text only if it begins before that reply."""
        return self._reply.seq - 1 if self._reply and self._reply.status == "streaming" else self.seq

    @property
    def weight(self) -> int:
        """About the bytes that it holds."""
        return self._kept_size + sum(task.size for task in self.tasks[-1:]) + _TASK_BYTES * len(self.tasks)

    @property
    def unfinished_task(self) -> A2ATask | None:
        return self.tasks[-1] if self.tasks and not self.tasks[-1].is_final else None

    def task_with_key(self, key: str | None) -> A2ATask | None:
        return next((task for task in reversed(self.tasks) if task.has_key(key)), None)

    def apply(self, event: e.Event) -> list[ViewChange]:
        changes = self._view.apply(event)
        for change in changes:
            self._apply_change(change, event)
        if self.tasks and isinstance(event, _CONTENT_EVENTS):
            self.tasks[-1].size += len(msgspec.json.encode(event))
        return changes

    def _apply_change(self, change: ViewChange, event: e.Event) -> None:
        task = self.unfinished_task
        match change:
            case MessageChanged("queued", message):
                if task and task.has_replied:
                    task.set_phase("completed", event.at)
                    task = None
                (task or self._open_task(event)).messages.append(message)
            case MessageChanged("started", message) if message.is_root:
                self._reply = message
            case QuestionChanged("opened", view) if task:
                task.questions[view.question.id] = view
            case QuestionChanged("closed", view) if self.tasks and view.answer:
                self.tasks[-1].questions.pop(view.question.id, None)
                self.tasks[-1].answers.append(view.answer)
                if task and task.phase == "input_required":
                    task.set_phase("working", event.at)
            case RunChanged(e.RunStarted(run=run)):
                if not task and run != self._run:  # For messages that came too late for the last run.
                    self._open_task(event).messages += self._view.queued
                self._run = run
                self.tasks[-1].ending = None
                self.tasks[-1].set_phase("working", event.at)
            case RunChanged(e.CancelRequested()) if task:
                task.is_cancelling = True
            # Before a task has started, what ends is the run that it replaces.
            case RunChanged(e.RunFinished() as ending) if task and (task.phase != "submitted" or task.is_cancelling):
                task.ending = ending
                task.waiting_for = self._view.waiting_for
                paused: A2ATaskPhase = "input_required" if task.questions else "working"
                task.set_phase(_FINAL_PHASES.get(ending.status, paused), event.at)

    def _open_task(self, event: e.Event) -> A2ATask:
        for previous in self.tasks[-1:]:
            if self._wanted(previous):
                self._kept_size += previous.size
            else:
                previous.forget_content()
        self.tasks.append(A2ATask(self.session, event.seq, event.at, questions=dict(self._view.questions)))
        return self.tasks[-1]
