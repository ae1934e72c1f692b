"""Reads one session's journal a page at a time, and never that of a later session with the same id.

A store reads by id, and an id is free again after a prune. So a reader remembers the hash of one record, and what it
has read counts only if that record is still there afterwards.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from tierline.channels.limits.memory_quota import MemoryClaim
from tierline.core.errors import NotFoundError, StoreError
from tierline.core.events import Event
from tierline.core.records import GENESIS_HASH, StoredRecord, is_chained_to, to_event, verified_records
from tierline.core.store import Store, read_page

PAGE_BYTES = 128 << 10
_COPIES = 2  # As events, and as they are sent.
_EVENT_BYTES = 500  # About what an event takes besides its payload.
_ANCHOR_BYTES = 2000  # The anchor is read again and again, so only a small record becomes it.


class SessionRemovedError(NotFoundError):
    """The session was pruned while it was being read."""


class JournalReader:
    """What it reads is charged to `claim` until `release` is called."""

    def __init__(self, store: Store, session: str, claim: MemoryClaim | None = None) -> None:
        self.session = session
        self.claim = claim or MemoryClaim()
        self.loaded = 0  # Bytes read since the last `release`.
        self._store = store
        self._anchor: StoredRecord | None = None
        self._next_anchor: StoredRecord | None = None

    async def confirm(self) -> None:
        """Raise unless this is still the session that it was at the first call."""
        anchor = self._anchor
        candidate = self._next_anchor
        found = await read_page(self._store, self.session, anchor.seq - 1 if anchor else 0, 1)
        if not found or (anchor and found[0].hash != anchor.hash):
            raise SessionRemovedError(f"You have no session {self.session} any more. It was removed.")
        # A fork shares its first records with its parent, so the anchor keeps up with the reader.
        self._anchor = candidate or found[0]

    async def read_unconfirmed(self, after: int) -> Sequence[StoredRecord]:
        """The next page. Nobody may see it before `confirm` has passed."""
        records = await read_page(self._store, self.session, after, PAGE_BYTES)
        self.loaded += sum(len(record.payload or b"") for record in records)
        if not self.claim.try_hold("pages", _COPIES * self.loaded):
            del records  # Or waiting for room would take the room.
            await self.claim.hold("pages", _COPIES * self.loaded)
            records = await read_page(self._store, self.session, after, PAGE_BYTES)
        if records and len(records[-1].payload or b"") <= _ANCHOR_BYTES:
            self._next_anchor = records[-1]
        return records

    def release(self) -> None:
        self.loaded = 0
        self.claim.try_hold("pages", 0)

    async def replay(self, apply: Callable[[Event], object], after_page: Callable[[], Awaitable[None]]) -> None:
        """Give `apply` each event from the first, checked against the hash chain."""
        seq = 0
        previous = GENESIS_HASH
        try:
            while records := await self.read_unconfirmed(seq):
                await self.confirm()
                for record in records:
                    seq += 1
                    if record.seq != seq or record.payload is None or not is_chained_to(previous, record):
                        await self._raise_integrity_error()
                    apply(to_event(record))
                    previous = record.hash
                del records, record
                await after_page()
                self.release()
                await asyncio.sleep(0)  # SQLite never yields to the event loop.
            await self.confirm()
        finally:
            self.release()

    async def load(self) -> list[Event]:
        """All the events, for a reply that needs them together. They stay charged to the claim."""
        events: list[Event] = []
        size = 0

        async def charge() -> None:
            nonlocal size
            size += self.loaded
            await self.claim.hold("events", _COPIES * size + _EVENT_BYTES * len(events))

        await self.replay(events.append, charge)
        return events

    async def has_more(self, after: int) -> bool:
        found = bool(await read_page(self._store, self.session, after, 1))
        await self.confirm()
        return found

    async def _raise_integrity_error(self) -> None:
        """Only the whole journal tells what happened to it."""
        deque(verified_records(await self._store.read(self.session)), maxlen=0)
        raise StoreError(f"Session {self.session} changed while it was being read. Try again.")
