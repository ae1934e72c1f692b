"""Renders tasks and events as A2A objects.

Streamed text is a draft of one artifact, and only a recorded answer outlasts it.
"""

from collections.abc import Iterator

from a2a import types

from tierline.capabilities.a2a.parts import data_part
from tierline.channels.a2a.questions import question_parts
from tierline.channels.a2a.tasks import A2ATask
from tierline.core import events as e
from tierline.core.json_values import digest

A2ATaskUpdate = types.TaskStatusUpdateEvent | types.TaskArtifactUpdateEvent
ANSWER_ARTIFACT_ID = "answer"


def task_state(work: A2ATask) -> types.TaskState:
    return getattr(types.TaskState, f"TASK_STATE_{work.phase.upper()}")  # type: ignore[no-any-return]


def render_task(work: A2ATask, problem: str | None = None) -> types.Task:
    history = [
        _build_message(work, [types.Part(text=said.text)], said.seq, types.Role.ROLE_USER) for said in work.messages
    ]
    artifacts = [_answer_artifact(work)] if work.phase == "completed" else []
    return types.Task(
        id=work.id, context_id=work.session, status=_task_status(work, problem), artifacts=artifacts, history=history
    )


class A2AUpdateRenderer:
    """Turns what a reader hears into updates. It is given each event after the task has taken it in."""

    def __init__(self, work: A2ATask) -> None:
        self._work = work
        self._phase = work.phase
        self._drafted = False  # Whether the client's artifact holds a draft,
        self._growing = False  # and whether that is of the attempt under way.

    def of(self, event: e.Event) -> Iterator[A2ATaskUpdate]:
        # A subagent's text is not the answer.
        work = self._work
        main = event.path.count("/") == 1
        match event:
            case e.ModelStarted() if main:
                self._growing = False
            case e.TextDelta() if main:
                yield self._artifact(_draft_artifact(event.text), append=self._growing)
                self._drafted = self._growing = True
            case e.TextReset() if main:
                yield from self._retract()
            case e.ToolStarted():
                note = _build_message(work, [types.Part(text=f"Calling {event.tool}.")], event.seq)
                yield self._update(types.TaskStatus(state=task_state(work), message=note, timestamp=event.at))
        if self._phase != work.phase:
            self._phase = work.phase
            if work.phase == "completed":
                yield self._artifact(_answer_artifact(work), last=True)
            elif work.at_rest:
                yield from self._retract()
            yield self._update(_task_status(work))

    def _retract(self) -> Iterator[A2ATaskUpdate]:
        if self._drafted:
            self._drafted = self._growing = False
            yield self._artifact(_draft_artifact(""))

    def _artifact(self, artifact: types.Artifact, *, append: bool = False, last: bool = False) -> A2ATaskUpdate:
        return types.TaskArtifactUpdateEvent(
            task_id=self._work.id, context_id=self._work.session, artifact=artifact, append=append, last_chunk=last
        )

    def _update(self, status: types.TaskStatus) -> A2ATaskUpdate:
        return types.TaskStatusUpdateEvent(task_id=self._work.id, context_id=self._work.session, status=status)


def _task_status(work: A2ATask, problem: str | None = None) -> types.TaskStatus:
    parts = []
    ending = work.ending
    if work.phase == "input_required":
        parts = question_parts(work, problem)
    elif ending and ending.error:
        parts = [types.Part(text=ending.error)]
    elif ending and ending.wake_at:
        parts = [types.Part(text=f"Sleeping until {ending.wake_at.isoformat()}.")]
    message = _build_message(work, parts, (work.updated, problem)) if parts else None
    return types.TaskStatus(state=task_state(work), message=message, timestamp=work.updated)


def _build_message(
    work: A2ATask, parts: list[types.Part], mark: object, role: types.Role | None = None
) -> types.Message:
    id = digest((work.id, mark))
    role = role or types.Role.ROLE_AGENT
    return types.Message(message_id=id, task_id=work.id, context_id=work.session, role=role, parts=parts)


def _draft_artifact(text: str) -> types.Artifact:
    return types.Artifact(artifact_id=ANSWER_ARTIFACT_ID, parts=[types.Part(text=text)])


def _answer_artifact(work: A2ATask) -> types.Artifact:
    output = work.ending.output if work.ending else None
    part = types.Part(text=output) if isinstance(output, str) else data_part(output)
    return types.Artifact(artifact_id=ANSWER_ARTIFACT_ID, name=ANSWER_ARTIFACT_ID, parts=[part])
