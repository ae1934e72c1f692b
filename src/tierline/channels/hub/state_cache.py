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
        self._entries: dict[str, _CachedSessionState] = {}  # The least recently used come first.

    async def state(self, session: str) -> SessionState:
        """Others share it, so it may have moved on after any `await`."""
        cached = self._entries.get(session)
        anchor = cached.last if cached else None
        records = await self._store.read(session, anchor.seq - 1 if anchor else 0)
        if cached and not (records and records[0] == anchor):  # It was erased, or its id is now another's.
            self._entries.pop(session, None)
            return await self.state(session)
        if not records:
            return SessionState()
        self._entries.pop(session, None)  # It comes back only if all goes well.
        events = map(to_event, records) if cached else verified_events(records)
        cached = cached or _CachedSessionState(records[0])
        for record, event in zip(records, events, strict=True):
            if record.seq > cached.state.seq:
                cached.state.apply(event, len(record.payload or b""))
                cached.last = record
                cached.weight += _EVENT_BYTES + len(record.payload or b"")
        if cached.state.seq >= MIN_EVENTS:
            self._entries[session] = cached
            while sum(entry.weight for entry in self._entries.values()) > MAX_WEIGHT:
                del self._entries[next(iter(self._entries))]
        return cached.state
