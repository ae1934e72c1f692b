"""Renders tasks and their changes as A2A objects.

Streamed text is a draft of one artifact, and only a recorded answer outlasts it.
"""

from collections.abc import Iterator
from datetime import datetime

from a2a import types

from tierline.capabilities.a2a.parts import data_part
from tierline.channels.a2a.questions import question_parts
from tierline.channels.a2a.tasks import A2ATask
from tierline.channels.common.format import format_signals
from tierline.core import events as e
from tierline.core.json_values import as_text, digest
from tierline.orchestration.views.items import MessageChanged, NoticeAdded, ToolCallChanged, ViewChange

A2ATaskUpdate = types.TaskStatusUpdateEvent | types.TaskArtifactUpdateEvent
ANSWER_ARTIFACT_ID = "answer"


def task_state(task: A2ATask) -> types.TaskState:
    return getattr(types.TaskState, f"TASK_STATE_{task.phase.upper()}")  # type: ignore[no-any-return]


def render_task(task: A2ATask, problem: str | None = None) -> types.Task:
    history = [
        _build_message(task, [types.Part(text=message.text)], message.seq, types.Role.ROLE_USER)
        for message in task.messages
    ]
    artifacts = [_answer_artifact(task)] if task.phase == "completed" else []
    return types.Task(
        id=task.id, context_id=task.session, status=_task_status(task, problem), artifacts=artifacts, history=history
    )


class A2AUpdateRenderer:
    """Turns a session's changes into the updates of one task's stream."""

    def __init__(self, task: A2ATask) -> None:
        self._task = task
        self._phase = task.phase
        self._has_draft = False  # Whether the client's artifact holds one.
        self._is_appending = False  # Whether that is of the attempt under way.

    def render(self, event: e.Event, changes: list[ViewChange]) -> Iterator[A2ATaskUpdate]:
        """Call it after the task has taken the event in."""
        task = self._task
        for change in changes:
            match change:
                case MessageChanged(message=message) if message.is_root and message.author == "model":
                    yield from self._update_draft(change)
                case ToolCallChanged("started", call):
                    yield self._note(f"Calling {call.tool}.", event)
                case ToolCallChanged("deferred", call):
                    yield self._note(f"The call of {call.tool} goes on in the background.", event)
                case ToolCallChanged("retrying", call):
                    yield self._note(f"The call of {call.tool} failed, and is tried again.", event)
                case NoticeAdded("signal" | "undo", text) if not task.is_at_rest:
                    yield self._note(text, event)
        is_paused = event is task.ending and (task.has_replied or bool(task.waiting_for))
        if self._phase != task.phase or is_paused:
            self._phase = task.phase
            if task.phase == "completed":
                yield self._artifact_update(_answer_artifact(task), last=True)
            elif task.is_at_rest or is_paused:
                yield from self._retract_draft()
            yield self._status_update(_task_status(task))

    def _note(self, text: str, event: e.Event) -> A2ATaskUpdate:
        message = _build_message(self._task, [types.Part(text=text)], event.seq)
        return self._status_update(types.TaskStatus(state=task_state(self._task), message=message, timestamp=event.at))

    def _update_draft(self, change: MessageChanged) -> Iterator[A2ATaskUpdate]:
        match change.what:
            case "started":
                self._is_appending = False
            case "text":
                yield self._artifact_update(_draft_artifact(change.delta), append=self._is_appending)
                self._has_draft = True
                self._is_appending = True
            case "retracted":
                yield from self._retract_draft()

    def _retract_draft(self) -> Iterator[A2ATaskUpdate]:
        if self._has_draft:
            self._has_draft = False
            self._is_appending = False
            yield self._artifact_update(_draft_artifact(""))

    def _artifact_update(self, artifact: types.Artifact, *, append: bool = False, last: bool = False) -> A2ATaskUpdate:
        return types.TaskArtifactUpdateEvent(
            task_id=self._task.id, context_id=self._task.session, artifact=artifact, append=append, last_chunk=last
        )

    def _status_update(self, status: types.TaskStatus) -> A2ATaskUpdate:
        return types.TaskStatusUpdateEvent(task_id=self._task.id, context_id=self._task.session, status=status)


def _task_status(task: A2ATask, problem: str | None = None) -> types.TaskStatus:
    parts = []
    ending = task.ending
    if task.phase == "input_required":
        parts = question_parts(task, problem)
        if task.waiting_for:
            parts[0].text += f"\nThe task also waits for {format_signals(task.waiting_for)}."
    elif ending and ending.error:
        parts = [types.Part(text=ending.error)]
    elif ending and not task.is_final:
        reply = as_text(ending.output) if task.has_replied else ""
        parts = [types.Part(text=text) for text in (reply, _describe_wait(task.waiting_for, ending.wake_at)) if text]
    message = _build_message(task, parts, (task.updated, problem)) if parts else None
    return types.TaskStatus(state=task_state(task), message=message, timestamp=task.updated)


def _describe_wait(signals: tuple[str, ...], wake_at: datetime | None) -> str:
    if not signals:
        return f"Sleeping until {wake_at.isoformat()}." if wake_at else ""
    return f"Waiting for {format_signals(signals)}{f', or until {wake_at.isoformat()}' if wake_at else ''}."


def _build_message(
    task: A2ATask, parts: list[types.Part], identity: object, role: types.Role | None = None
) -> types.Message:
    id = digest((task.id, identity))
    role = role or types.Role.ROLE_AGENT
    return types.Message(message_id=id, task_id=task.id, context_id=task.session, role=role, parts=parts)


def _draft_artifact(text: str) -> types.Artifact:
    return types.Artifact(artifact_id=ANSWER_ARTIFACT_ID, parts=[types.Part(text=text)])


def _answer_artifact(task: A2ATask) -> types.Artifact:
    output = task.ending.output if task.ending else None
    part = types.Part(text=output) if isinstance(output, str) else data_part(output)
    return types.Artifact(artifact_id=ANSWER_ARTIFACT_ID, name=ANSWER_ARTIFACT_ID, parts=[part])
