"""A cache of the states of long sessions, so that a request folds only the events since the last one.

The states are only for reading. Whoever holds a session's lease still folds and verifies its whole journal.
"""

from dataclasses import dataclass, field

from tierline.core.records import StoredRecord, to_event
from tierline.core.store import Store
from tierline.orchestration.journal import verified_events
from tierline.orchestration.state.session_state import SessionState

MIN_EVENTS = 200  # A shorter journal is folded in a few milliseconds.
MAX_WEIGHT = 32 << 20
_EVENT_BYTES = 500  # About what an event weighs besides its payload.


@dataclass
class _CachedSessionState:
    last: StoredRecord
    weight: int = 0
    state: SessionState = field(default_factory=SessionState)


class SessionStateCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept: dict[str, _CachedSessionState] = {}  # The longest unused come first.

    async def state(self, session: str) -> SessionState:
        """Others share it, so it may have moved on after any `await`."""
        fold = self._kept.get(session)
        anchor = fold.last if fold else None
        records = await self._store.read(session, anchor.seq - 1 if anchor else 0)
        if fold and not (records and records[0] == anchor):  # It was erased, or its id is now another's.
            self._kept.pop(session, None)
            return await self.state(session)
        if not records:
            return SessionState()
        self._kept.pop(session, None)  # It comes back only if all goes well.
        events = map(to_event, records) if fold else verified_events(records)
        fold = fold or _CachedSessionState(records[0])
        for record, event in zip(records, events, strict=True):
            if record.seq > fold.state.seq:
                fold.state.apply(event, len(record.payload or b""))
                fold.last, fold.weight = record, fold.weight + _EVENT_BYTES + len(record.payload or b"")
        if fold.state.seq >= MIN_EVENTS:
            self._kept[session] = fold
            while sum(kept.weight for kept in self._kept.values()) > MAX_WEIGHT:
                del self._kept[next(iter(self._kept))]
        return fold.state
