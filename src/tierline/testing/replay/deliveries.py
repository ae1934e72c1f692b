"""Makes a conversation that has background calls read its inbox at the same points as in the recording.

Its loop runs beside those calls, and the journal does not say just when it looked at its inbox. So a result is kept
from the loop until the recorded delivery is the next thing that it does, and the loop then waits for all before that.
"""

from collections import defaultdict, deque

from tierline.core import events as e
from tierline.core.event_path import EventPath
from tierline.orchestration.state.conversation import Conversation
from tierline.orchestration.state.session_state import SessionState
from tierline.testing.replay.recording import conversation_key
from tierline.testing.replay.sequencer import ReplaySequencer


class BackgroundDeliveries:
    """A *move* is an event that a loop records on having looked at its inbox. Events are named by their index."""

    def __init__(self, sequencer: ReplaySequencer, state: SessionState) -> None:
        self._sequencer = sequencer
        self._state = state
        calls = sequencer.recording.background_calls
        self._moves: dict[str, deque[int]] = {_caller_of(path): deque() for path in calls}  # By conversation.
        self._last_move_without: dict[str, int] = {}  # By a call's path, the last that did not see its result.
        self._withheld: list[tuple[int, Conversation, e.InputReceived]] = []
        undelivered: dict[str, list[str]] = defaultdict(list)
        for index, event in enumerate(sequencer.events):
            if isinstance(event, e.ToolFinished) and event.path in calls:
                undelivered[_caller_of(event.path)].append(event.path)
            elif (key := _mover_of(event)) is not None and key in self._moves:
                if isinstance(event, e.InputDelivered):
                    self._note_last_move(key, undelivered.pop(key, []))
                self._moves[key].append(index)
        for key, paths in undelivered.items():
            self._note_last_move(key, paths)

    def note(self, event: e.Event) -> bool:
        """The replay has recorded an event. Returns whether a conversation has a new message for that."""
        if isinstance(event, e.ToolFinished) and event.path in self._last_move_without:
            call = self._state.calls[event.path]
            if call.is_deferred and call.conversation:
                message = call.conversation.inbox.pop()
                self._withheld.append((self._last_move_without[event.path], call.conversation, message))
        due = [entry for entry in self._withheld if self._sequencer.has_happened(entry[0])]
        for entry in due:
            self._withheld.remove(entry)
            entry[1].inbox.append(entry[2])
        return bool(due)

    async def wait_for_next(self, path: str) -> None:
        """The loop at this path is about to look at its inbox."""
        moves = self._moves.get(conversation_key(path))
        while moves and self._sequencer.has_happened(moves[0]):
            moves.popleft()
        if moves and isinstance(self._sequencer.events[moves[0]], e.InputDelivered):
            conversation = self._state.conversation(path)
            if not (conversation.calls or conversation.workflow):
                await self._sequencer.wait_for_index(moves[0])

    def _note_last_move(self, key: str, paths: list[str]) -> None:
        if self._moves[key]:
            self._last_move_without |= dict.fromkeys(paths, self._moves[key][-1])


def _caller_of(path: str) -> str:
    return conversation_key(EventPath(path).calling_conversation)


def _mover_of(event: e.Event) -> str | None:
    """The conversation whose move this is, if it is one."""
    path = EventPath(event.path)
    match event:
        case e.InputDelivered() | e.InputReceived(nudge=True) | e.ContextCompacted():
            return conversation_key(path)
        case e.ModelStarted() | e.StrategyStarted():
            return conversation_key(path.parent)
    return None
