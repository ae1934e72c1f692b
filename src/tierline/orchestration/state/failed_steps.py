"""Which failed steps a resume can try again.

A failure that the workflow has acted on stays, since a success in its place would lead past a write that was made, as
when a second provider was paid after the first had failed.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tierline.core import events as e
from tierline.core.event_path import EventPath
from tierline.orchestration.state.session_state import SessionState, StepRecord
from tierline.orchestration.state.step_index import StepIndex

DROPPED = "its workflow went on without it"  # The `reason` of a withdrawn question that lost a race.


class _LaterSteps(NamedTuple):
    """The steps of one workflow, as seen from the one at `path`."""

    path: str
    steps: dict[str, StepRecord]
    writes: StepIndex
    values: StepIndex

    def after(self, seq: int, among: StepIndex) -> Iterator[str]:
        return (other for other in among.related_to(self.path) if self.steps[other].first.seq > seq)


class FailedSteps:
    """Of the latest run. With `only_cancelled`, just those that a cancel has closed.

    Attributes:
        acted_on: The paths of the failed steps that have to stay as they are.
    """

    def __init__(self, state: SessionState, *, only_cancelled: bool = False) -> None:
        self._state = state
        self._only_cancelled = only_cancelled
        self._found: dict[str, None] = {}
        self.acted_on: list[str] = []
        if state.root.workflow_result and state.status == "completed":
            turn = state.workflow_turns[state.root.workflow_result.path].start.path
            if state.root.messages[-1] is state.root.answer:  # Unless a compaction has taken it in.
                self._search(turn)
                self._found = {turn: None} | self._found if self._found else {}
            return
        for path in self._open_workflows():
            self._search(path, with_cancelled=state.status == "cancelled")

    @property
    def retryable(self) -> list[str]:
        """Their paths, each before those inside it."""
        return list(self._found)

    def _open_workflows(self) -> Iterator[str]:
        """Those that a conversation waits for. The search finds those that are steps of others."""
        state = self._state
        yield from (each.workflow.path for each in (state.root, *state.conversations.values()) if each.workflow)
        yield from (call.path for call in state.open_calls() if call.conversation and call.effect == "composite")

    def _search(self, workflow: str, *, with_cancelled: bool = False, outer: tuple[_LaterSteps, ...] = ()) -> None:
        """`outer` has the steps around this workflow in each of those above it."""
        steps = self._state.step_records.get(workflow)
        if not steps or workflow in self._state.undos:
            return
        current = {path: step for path, step in steps.items() if EventPath(path).next_version() not in steps}
        asked = self._state.places_awaiting_approval(workflow)
        acts = (
            at for at, step in reversed(current.items()) if step.has_effects or step.is_finished_child or at in asked
        )
        writes = StepIndex(acts)
        values = StepIndex(at for at, step in current.items() if isinstance(step.first, e.ValueRecorded))
        for path, step in current.items():
            levels = (*outer, _LaterSteps(path, current, writes, values))
            if not step.last:
                self._search(path, with_cancelled=with_cancelled, outer=levels)
            elif self._has_failed(step, with_cancelled) and path not in self._state.undos:
                if any(any(level.after(step.last.seq, level.writes)) for level in levels):
                    self.acted_on.append(path)
                    continue
                self._found[path] = None
                self._search(path, with_cancelled=True, outer=levels)
                for level in levels:  # What was computed from the failure is computed again.
                    self._found |= dict.fromkeys(level.after(step.last.seq, level.values))

    def _has_failed(self, step: StepRecord, with_cancelled: bool) -> bool:
        """A denial or an unknown outcome is for a person to settle."""
        call = self._state.calls.get(step.first.path)
        answer = call.answer if call else step.last
        if isinstance(answer, e.QuestionAnswered) and answer.withdrawn and answer.reason == DROPPED:
            return False
        match step.last:
            case e.ToolFinished(outcome="cancelled") | e.QuestionAnswered(withdrawn=True):
                return with_cancelled
            case e.ToolFinished(outcome="error") as result:
                return not (self._only_cancelled or (result.is_result_lost and step.has_effects))
            case e.ValueRecorded(failed=True):
                return not self._only_cancelled
        return False
