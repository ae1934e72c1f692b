"""A mock model that returns the recorded replies. It raises recorded failures, so the run takes the same path."""

from itertools import islice

from tierline.core import events as e
from tierline.core import legacy
from tierline.core.errors import BudgetShareError, ModelError
from tierline.core.event_path import EventPath
from tierline.core.messages import ModelBackend, ModelStreamHandler, Reply, Request
from tierline.orchestration.kernel.budget_reservation import SHARE_SPENT
from tierline.orchestration.state.conversation import Conversation
from tierline.testing.replay.diff import normalize_path
from tierline.testing.replay.sequencer import ReplaySequencer


class ReplayModelBackend:
    """For the conversation at one path. Its window is that of the agent's model, and it has no price and no rate."""

    def __init__(self, model: ModelBackend, sequencer: ReplaySequencer, path: str, conversation: Conversation) -> None:
        self._sequencer = sequencer
        self._path = path
        self._conversation = conversation
        self.name = model.name
        self.window = model.window
        self.secrets = model.secrets

    async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
        sequencer = self._sequencer
        turn = EventPath(self._path).turn(self._conversation.turns + 1)
        while True:
            if sequencer.next_at(turn):
                await sequencer.wait_until_due(turn)
            elif isinstance(end := sequencer.next_at(self._path), e.ValueRecorded) and legacy.was_over_budget(end):
                raise BudgetShareError(SHARE_SPENT)  # It may have been a share of time or of money.
            elif sequencer.attempt.ending and sequencer.attempt.ending.status == "limit":
                # Other branches got the last steps.
                await sequencer.wait_for_index(len(sequencer.events))
            await listener.attempt(self.name)
            ended = await sequencer.release_result(turn)
            if isinstance(ended, e.ModelFinished) and ended.error is None:
                return ended.reply
            error = ModelError(getattr(ended, "error", ""), kind=getattr(ended, "failure", None) or "transport")
            if not self._was_retried(turn):
                raise error
            await listener.failed(error)

    def _was_retried(self, turn: str) -> bool:
        path = normalize_path(self._path)
        pending = self._sequencer.pending_events
        own = (event for event in pending if EventPath(normalize_path(event.path)).is_within(path))
        own = (event for event in own if not self._is_in_background(event.path))
        after = next(islice(own, 1, None), None)
        return isinstance(after, e.ModelStarted) and normalize_path(after.path) == normalize_path(turn)

    def _is_in_background(self, path: str) -> bool:
        """Whether it is part of a call that goes on beside this conversation."""
        calls = self._sequencer.recording.background_calls.intersection((path, *EventPath(path).ancestors()))
        return any(not EventPath(self._path).is_within(call) for call in calls)
