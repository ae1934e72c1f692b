"""A session's journal, folded into A2A tasks. Nothing else is kept, so every process and channel sees the same.

A task is named by the event that opened it, because a client needs the id before its run has a number.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import msgspec

from tierline.core import events as e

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
    """One task."""

    session: str
    opened: int
    updated: datetime
    phase: A2ATaskPhase = "submitted"
    messages: list[e.InputReceived] = field(default_factory=list)
    questions: dict[str, e.QuestionAsked] = field(default_factory=dict)  # The open ones, oldest first.
    answers: list[e.QuestionAnswered] = field(default_factory=list)
    ending: e.RunFinished | None = None
    cancelling: bool = False
    size: int = 0  # About the bytes of its content. It stays when that is forgotten.

    @property
    def id(self) -> str:
        return f"{self.session}:{self.opened}"

    @property
    def over(self) -> bool:
        return self.phase in _FINAL_PHASES.values()

    @property
    def at_rest(self) -> bool:
        return self.over or self.phase == "input_required"

    def took(self, key: str | None) -> bool:
        return any(said.key == key for said in self.messages) or any(said.key == key for said in self.answers)

    def forget_content(self) -> None:
        self.messages = []
        self.answers = []
        self.questions = {}
        self.ending = None


class A2AContext:
    """The tasks of one session, oldest first. Only the latest and those that are `wanted` keep their content."""

    def __init__(self, session: str, wanted: Callable[[A2ATask], bool]) -> None:
        self.session = session
        self.seq = 0
        self._wanted = wanted
        self._kept = 0  # The size of the earlier tasks that were wanted.
        self.tasks: list[A2ATask] = []
        self.streaming: int | None = None  # The event that began the agent's own request, while that is under way.
        self._run = 0
        self._unread: list[e.InputReceived] = []

    @property
    def weight(self) -> int:
        """About the bytes that it holds."""
        return self._kept + sum(work.size for work in self.tasks[-1:]) + _TASK_BYTES * len(self.tasks)

    @property
    def live(self) -> A2ATask | None:
        return self.tasks[-1] if self.tasks and not self.tasks[-1].over else None

    def having(self, key: str | None) -> A2ATask | None:
        """The task that took the message with this key."""
        return next((work for work in reversed(self.tasks) if work.took(key)), None)

    def apply(self, event: e.Event) -> None:
        self.seq = event.seq
        work = self.live
        match event:
            case e.InputReceived(path="", nudge=False):
                (work or self._open(event)).messages.append(event)
                self._unread.append(event)
            case e.InputDelivered() if "/" not in event.path:
                self._unread = []
            case e.ModelStarted() | e.ModelFinished() if event.path.count("/") == 1:
                self.streaming = event.seq if isinstance(event, e.ModelStarted) else None
            case e.RunStarted():
                if not work and event.run != self._run:  # For messages that came too late for the last run.
                    self._open(event).messages += self._unread
                self._run = event.run
                self.tasks[-1].ending = None
                _set_phase(self.tasks[-1], "working", event)
            case e.CancelRequested() if work:
                work.cancelling = True
            case e.QuestionAsked() if work:
                work.questions[event.id] = event
            case e.QuestionAnswered() if self.tasks:
                self.tasks[-1].questions.pop(event.id, None)
                self.tasks[-1].answers.append(event)
                if work and work.phase == "input_required":
                    _set_phase(work, "working", event)
            # Before a task has started, what ends is the run that it replaces.
            case e.RunFinished() if work and (work.phase != "submitted" or work.cancelling):
                work.ending = event
                _set_phase(
                    work, _FINAL_PHASES.get(event.status, "input_required" if work.questions else "working"), event
                )
        if self.tasks and isinstance(event, _CONTENT_EVENTS):
            self.tasks[-1].size += len(msgspec.json.encode(event))

    def _open(self, event: e.Event) -> A2ATask:
        for previous in self.tasks[-1:]:
            if self._wanted(previous):
                self._kept += previous.size
            else:
                previous.forget_content()
        self.tasks.append(work := A2ATask(self.session, event.seq, event.at))
        return work


def _set_phase(work: A2ATask, phase: A2ATaskPhase, event: e.Event) -> None:
    work.phase = phase
    work.updated = event.at
