"""A model that only says what the file has. A failure is raised so that the run takes the turn that it took then."""

from itertools import islice

from tierline.core import events as e
from tierline.core.errors import ModelError
from tierline.core.messages import Listener, Provider, Reply, Request
from tierline.orchestration.run import AgentStoppedError
from tierline.orchestration.spending import SHARE_SPENT
from tierline.orchestration.thread import Thread
from tierline.testing.replay.differences import place
from tierline.testing.replay.tape import Tape


class Speaker:
    """For the conversation at one path. Its window is that of today's model, and it has no price and no rate."""

    def __init__(self, model: Provider, tape: Tape, path: str, thread: Thread) -> None:
        self._tape, self._path, self._thread = tape, path, thread
        self.name, self.window, self.secrets = model.name, model.window, model.secrets

    async def reply(self, request: Request, listener: Listener) -> Reply:
        tape, turn = self._tape, f"{self._path}/turn{self._thread.turns + 1}"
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
        own = (event for event in self._tape.ahead if f"{place(event.path)}/".startswith(f"{place(self._path)}/"))
        after = next(islice(own, 1, None), None)
        return isinstance(after, e.ModelStarted) and place(after.path) == place(turn)
