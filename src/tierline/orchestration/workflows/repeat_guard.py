"""`RepeatGuard`: holds back what changed code might do a second time, until the recorded step is accounted for.

A write may repeat a recorded write, a child workflow a finished one, and a wait may miss the signal that a recorded one
takes. That holds at any depth of the new step and of the old. If the code never comes to the old step, the run stops.
"""

from collections.abc import Awaitable, Callable, Iterator
from functools import cached_property, partial
from itertools import chain, islice

from tierline.core.event_path import EventPath
from tierline.core.events import Event, NodeStarted, ToolRequested, WaitStarted
from tierline.core.tools import Tool
from tierline.core.workflow_settings import WorkflowSettings, is_listed
from tierline.orchestration.kernel.scope import StepAction
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.state.session_state import StepRecord
from tierline.orchestration.state.step_index import StepIndex
from tierline.orchestration.workflows.code_changes import CodeMismatch, missing_step, possible_repeat

COMPARED_STEPS = 100  # Among which the one that was most likely renamed is looked for.


class RepeatGuard:
    """For the workflow at `path`. `unclaimed` has the recorded steps that its code has yet to come to."""

    def __init__(
        self, supervisor: RunSupervisor, path: str, settings: WorkflowSettings, unclaimed: dict[str, None]
    ) -> None:
        self._supervisor = supervisor
        self._path = path
        self._settings = settings
        self._unclaimed = unclaimed
        self._index: StepIndex | None = None
        self._retried_items: set[str] = set()
        # The steps for which another was held. Without their results the code may take a wrong turn, as in a race.
        self._missed: set[str] = set()
        self.failure: CodeMismatch | None = None  # Once it is known that the run cannot go on.
        self.holds: dict[str, CodeMismatch] = {}  # By the branch that is held.

    def expected(self) -> list[str]:
        """The recorded steps that the code has neither made nor retired."""
        return [path for path in self._unclaimed if not is_listed(EventPath(path).key, self._settings.retired)]

    def is_binding(self, path: str) -> bool:
        """Whether the code has to account for this recorded step. A child workflow's own code may have had effects."""
        return self.is_write(path) or self._record(path).is_finished_child or path in self._missed

    def is_write(self, path: str) -> bool:
        """Whether this recorded step has had effects, or has a call that waits for approval."""
        return self._record(path).has_effects or path in self._awaiting_approval

    def note_claimed(self, path: str, *, matches: bool) -> None:
        if self._index:
            self._index.discard(path)
        if matches and self._record(path).retried is not None:
            self._retried_items.add(_item_of(path))

    def precondition(self, path: str) -> tuple[Callable[[str, StepAction], Awaitable[None]], ...]:
        """For all that is done in the step at `path`."""
        return (partial(self._hold, path),) if self._unclaimed or self.failure else ()

    async def _hold(self, path: str, branch: str, action: StepAction) -> None:
        if isinstance(action, Tool) and not action.changes_things:
            return
        is_declared = is_listed(EventPath(path).key, self._settings.added)
        while not (is_declared or self.failure) and (
            rivals := list(islice(self._rivals(path, action), COMPARED_STEPS))
        ):
            rival, mismatch = self._diagnose(path, action, rivals)
            self.holds[branch] = mismatch
            self._missed.add(rival)
            is_over = partial(self._is_over, rival)
            await self._supervisor.hold_until(branch, is_over, mismatch.failure(self._path))
            del self.holds[branch]
        if self.failure:
            await self._supervisor.halt_with(branch, self.failure.failure(self._path))

    def _rivals(self, path: str, action: StepAction) -> Iterator[str]:
        """A map's other items count too, as its list may have shifted, unless a record shows that this item has not."""
        self._index = self._index or StepIndex(
            other for other in self.expected() if self.is_binding(other) or self._record(other).signal_names
        )
        is_same_item = self._is_recorded_write(path) or _item_of(path) in self._retried_items
        others = chain(self._index.related_to(path), () if is_same_item else self._index)
        if isinstance(action, WaitStarted):
            return (other for other in others if action.name_digest in self._record(other).signal_names)
        if isinstance(action, NodeStarted):
            return (other for other in others if self._record(other).is_finished_child)
        return (other for other in others if self.is_write(other) or other in self._missed)

    def _diagnose(self, path: str, action: StepAction, rivals: list[str]) -> tuple[str, CodeMismatch]:
        own = self._supervisor.state.step_record(path)
        kind = _kind_of(own.first if own else action)
        alike = next((other for other in rivals if _kind_of(self._record(other).first) == kind), None)
        rival = alike or rivals[0]
        if self._is_recorded_write(path) or (isinstance(action, WaitStarted) and not alike):
            return rival, missing_step(rival, f"it no longer makes its step {EventPath(rival).key!r}")
        return rival, possible_repeat(rival, path, is_alike=alike is not None)

    def _is_over(self, rival: str) -> bool:
        return rival not in self._unclaimed or self.failure is not None

    def _is_recorded_write(self, path: str) -> bool:
        return self._supervisor.state.step_record(path) is not None and self.is_write(path)

    @cached_property
    def _awaiting_approval(self) -> set[str]:
        return self._supervisor.state.places_awaiting_approval(self._path)

    def _record(self, path: str) -> StepRecord:
        return self._supervisor.state.step_records[self._path][path]


def _kind_of(step: Event | Tool) -> str:
    if isinstance(step, Tool):
        return step.name
    return step.tool if isinstance(step, ToolRequested) else step.type


def _item_of(path: str) -> str:
    """The start of a step's key, up to the number of its map's item."""
    parts = EventPath(path).key.split(".")[:-1]
    while parts and not parts[-1].isdecimal():
        parts.pop()
    return ".".join(parts)
