"""A mock model that returns the recorded replies. It raises recorded failures, so the run takes the same path."""

from itertools import islice

from tierline.core import events as e
from tierline.core.errors import AgentStoppedError, ModelError
from tierline.core.messages import ModelBackend, ModelStreamHandler, Reply, Request
from tierline.orchestration.kernel.budget_reservation import SHARE_SPENT
from tierline.orchestration.state.conversation import Conversation
from tierline.testing.replay.diff import normalize_path
from tierline.testing.replay.sequencer import ReplaySequencer


class ReplayModelBackend:
    """For the conversation at one path. Its window is that of today's model, and it has no price and no rate."""

    def __init__(self, model: ModelBackend, tape: ReplaySequencer, path: str, thread: Conversation) -> None:
        self._tape = tape
        self._path = path
        self._thread = thread
        self.name = model.name
        self.window = model.window
        self.secrets = model.secrets

    async def reply(self, request: Request, listener: ModelStreamHandler) -> Reply:
        tape = self._tape
        turn = f"{self._path}/turn{self._thread.turns + 1}"
        while True:
            if tape.next_at(turn):
                await tape.turn(turn)
            elif isinstance(end := tape.next_at(self._path), e.ValueRecorded) and f"{end.value}".endswith(SHARE_SPENT):
                raise AgentStoppedError(SHARE_SPENT, "limit")  # It may have been a share of time or of money.
            elif (ending := tape.stretch.ending) and ending.status == "limit":  # Other branches got the last steps.
                await tape.until(len(tape.events))
            await listener.attempt(self.name)
            ended = await tape.result(turn)
            if isinstance(ended, e.ModelFinished) and ended.error is None:
                return ended.reply
            error = ModelError(getattr(ended, "error", ""), kind=getattr(ended, "failure", None) or "transport")
            if not self._was_tried_again(turn):
                raise error
            await listener.failed(error)

    def _was_tried_again(self, turn: str) -> bool:
        own = (
            event
            for event in self._tape.ahead
            if f"{normalize_path(event.path)}/".startswith(f"{normalize_path(self._path)}/")
        )
        after = next(islice(own, 1, None), None)
        return isinstance(after, e.ModelStarted) and normalize_path(after.path) == normalize_path(turn)
