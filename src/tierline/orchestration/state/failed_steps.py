"""Which failed steps a resume can try again.

A failure that the workflow has acted on stays, since a success in its place would lead past a write that was made, as
when a second provider was paid after the first had failed.
"""

from collections.abc import Iterator

from tierline.core import events as e
from tierline.core.event_path import EventPath
from tierline.orchestration.state.session_state import SessionState, StepRecord
from tierline.orchestration.state.step_index import StepIndex


class FailedSteps:
    """Of the latest run. With `only_cancelled`, just those that a cancel has closed.

    Attributes:
        retryable: Their paths, each before those inside it.
        acted_on: The paths of the failed steps that have to stay as they are.
    """

    def __init__(self, state: SessionState, *, only_cancelled: bool = False) -> None:
        self._state = state
        self._only_cancelled = only_cancelled
        self.retryable: list[str] = []
        self.acted_on: list[str] = []
        if state.root.workflow_result and state.status == "completed":
            turn = state.workflow_turns[state.root.workflow_result.path].start.path
            if state.root.messages[-1] is state.root.answer:  # Unless a compaction has taken it in.
                self._search(turn)
                self.retryable[:0] = [turn] if self.retryable else []
            return
        for path in self._open_workflows():
            self._search(path, with_cancelled=state.status == "cancelled")

    def _open_workflows(self) -> Iterator[str]:
        """Those that a conversation waits for. The search finds those that are steps of others."""
        state = self._state
        yield from (each.workflow.path for each in (state.root, *state.conversations.values()) if each.workflow)
        yield from (call.path for call in state.open_calls() if call.conversation and call.effect == "composite")

    def _search(self, workflow: str, *, with_cancelled: bool = False) -> None:
        if workflow in self._state.undos:
            return
        if not (steps := self._state.step_records.get(workflow)):
            return
        asked = self._state.places_awaiting_approval(workflow)
        writes = StepIndex(at for at, step in reversed(steps.items()) if step.has_effects or at in asked)
        for path, step in steps.items():
            if EventPath(path).next_version() in steps or path in self._state.undos:
                continue
            if not step.last:
                self._search(path, with_cancelled=with_cancelled)
            elif self._has_failed(step, with_cancelled):
                if any(steps[other].first.seq > step.last.seq for other in writes.related_to(path)):
                    self.acted_on.append(path)
                else:
                    self.retryable.append(path)
                    self._search(path, with_cancelled=True)

    def _has_failed(self, step: StepRecord, with_cancelled: bool) -> bool:
        """A denial or an unknown outcome is for a person to settle."""
        match step.last:
            case e.ToolFinished(outcome="cancelled"):
                return with_cancelled
            case e.ToolFinished(outcome="error") as result:
                return not (self._only_cancelled or (result.is_result_lost and step.has_effects))
            case e.ValueRecorded(failed=True):
                return not self._only_cancelled
        return False
