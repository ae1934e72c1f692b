"""`KeyedStep`: one step as a workflow's code makes it, held to what the journal has under its key.

A record that stands for the step is returned, or gone on from. One that differs is set aside if it had no effects, and
otherwise the run stops.
"""

from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from typing import Any, NoReturn

import msgspec

from tierline.core import events as e
from tierline.core.errors import UsageError
from tierline.core.event_path import EventPath
from tierline.core.json_values import (
    to_json_value,
)
from tierline.core.limits import MAX_STEP_CHANGES
from tierline.core.output import OutputSchema
from tierline.core.workflow_settings import is_listed
from tierline.orchestration.journal import encode_event
from tierline.orchestration.kernel.scope import RunScope
from tierline.orchestration.state.session_state import StepRecord
from tierline.orchestration.workflows import steps
from tierline.orchestration.workflows.code_changes import (
    CodeMismatch,
    changed_step,
    is_same_step,
    is_same_tool,
)
from tierline.orchestration.workflows.replay import WorkflowReplay

StepWork = Callable[[RunScope], Awaitable[e.Event]]


class KeyedStep:
    """`scope` is the workflow's, and `key` has its prefixes."""

    def __init__(self, scope: RunScope, replay: WorkflowReplay, key: str, warn: Callable[[str], None]) -> None:
        self._scope = scope
        self._replay = replay
        self._key = key
        self._warn = warn
        self._path = replay.use_key(key)

    async def run(self, first: e.Event, work: StepWork, subject: object, *, is_task: bool = False) -> e.Event:
        """Returns its last event. `first` is the one that it begins with, and `subject` what acts in it.

        With `is_task`, that event has a model's task, whose wording is compared with the record and may differ.
        """
        supervisor = self._scope.supervisor
        replay = self._replay
        mismatch = self._compare(first, is_task)
        path = self._path
        scope = self._scope.at(path, deeper=1)
        supervisor.note_step(path, scope, subject)

        async def run_or_replay() -> e.Event:
            if mismatch:
                await self._halt(mismatch)
            if (step := supervisor.state.step_record(path)) and step.last:
                return step.last
            scope.preconditions += replay.guard.precondition(path)
            if scope.preconditions and not step and isinstance(first, e.WaitStarted | e.NodeStarted):
                with supervisor.branch(path):
                    await scope.check_preconditions(first)
            return await supervisor.run_step(path, lambda: work(scope))

        return await replay.step(path, run_or_replay)

    async def wait(self, start: e.WaitStarted, schema: OutputSchema | None) -> Any:
        """Returns a signal's value, or None. After one that does not fit, the step's next version waits on."""
        while isinstance(last := await self.run(start, partial(steps.wait, start=start), schema), e.SignalReceived):
            try:
                return schema.load(last.value) if schema else to_json_value(last.value)
            except UsageError as error:
                problem = str(error)
            if self._replay.has_steps_after(self._path):  # It went on with this signal, under an earlier type.
                what = f"the signal that its step {self._key!r} took no longer fits its type ({problem:.500})"
                await self._halt(CodeMismatch(what, advice="Let the type take that value."))
            self._warn(f"The signal {last.name} of event {last.seq} is ignored, and the wait goes on. {problem}")
            step = self._scope.state.step_record(self._path)
            assert step
            assert isinstance(step.first, e.WaitStarted)
            start = msgspec.structs.replace(start, until=step.first.until)
            self._path = EventPath(self._path).next_version()
        return None

    def _compare(self, first: e.Event, is_task: bool) -> CodeMismatch | None:
        """Returns why the run cannot go on, if it cannot."""
        if not (recorded := self._scope.state.step_record(self._path)):
            return None
        now = encode_event(first, self._scope.journal.redactor)[0]
        if self._is_same(recorded, now, is_task):
            return None
        is_declared = is_listed(self._key, self._replay.settings.changed)
        if is_declared and _can_stand_for(recorded, now):
            return None
        mismatch = changed_step(now, recorded.first)
        # A call that only waits for approval is asked about again, once the change has been declared.
        is_kept = recorded.has_effects if is_declared else self._replay.guard.is_binding(self._path)
        is_kept = is_kept or recorded.has_signal or recorded.is_finished_child
        if is_kept or EventPath(self._path).version > MAX_STEP_CHANGES:
            self._replay.note_mismatch(mismatch)
            return mismatch
        self._warn(f"The workflow at {self._scope.path} makes a step again: {mismatch.what}.")
        self._replay.changes.append(mismatch.what)
        self._path = self._replay.replace(self._path)
        return None

    def _is_same(self, recorded: StepRecord, now: e.Event, is_task: bool) -> bool:
        first = recorded.first
        if isinstance(now, e.InputReceived) and isinstance(first, e.InputReceived):
            return now.text == first.text or (
                not self._is_stale(recorded) and (not is_task or self._accept_rewording(first))
            )
        if is_same_step(now, first):
            return True
        if not (isinstance(now, e.ToolRequested) and isinstance(first, e.ToolRequested)):
            return False
        return is_task and is_same_tool(now, first) and not self._is_stale(recorded) and self._accept_rewording(first)

    def _is_stale(self, recorded: StepRecord) -> bool:
        """Whether a model step began after a failure that has been tried again since, and so was told old results."""
        return not recorded.has_effects and self._replay.follows_retried_step(self._path)

    def _accept_rewording(self, recorded: e.Event) -> bool:
        """For a model step whose task differs. If a map has another item in its place, the old answer is wrong."""
        scope = self._scope
        inner = scope.state.step_records.get(recorded.path, {}).values()
        task = next((step.first for step in inner), recorded)
        item = task.item if isinstance(task, e.InputReceived) else None
        if item and scope.map_item and item != scope.map_item:
            return False
        self._warn(f"The workflow at {scope.path} has reworded a model step since it was recorded. The record stands.")
        self._replay.changes.append(f"the task of its step {self._key!r} is another one now")
        return True

    async def _halt(self, mismatch: CodeMismatch) -> NoReturn:
        with self._scope.supervisor.branch(self._path):
            await self._replay.halt_on_mismatch(self._path, mismatch)


def _can_stand_for(recorded: StepRecord, now: e.Event) -> bool:
    """For a step that was declared as changed. What is left of a call must not be done by another tool."""
    first = recorded.first
    if recorded.last:
        return type(now) is type(first)
    is_under_way = recorded.has_effects or recorded.has_signal
    return (
        is_under_way
        and isinstance(now, e.ToolRequested)
        and isinstance(first, e.ToolRequested)
        and is_same_tool(now, first)
    )


def signal_schema(output: Any) -> OutputSchema:
    """That of a class is kept, since a workflow comes to its waits again at every resume."""
    return _schema_of_class(output) if isinstance(output, type) else OutputSchema(output, subject="value")


@lru_cache(maxsize=256)
def _schema_of_class(output: type) -> OutputSchema:
    return OutputSchema(output, subject="value")
