"""Appends, which are most of what the store does. Each checks its lease in the transaction that makes it."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

from tierline.core.records import Record
from tierline.core.store import Lease, Summary, fenced
from tierline.foundation.stores import sqlite_summaries
from tierline.foundation.stores.sqlite_access import Access

FEW = 16  # Records that one statement inserts.
_LEASED = "SELECT id FROM sessions WHERE name = ?1 AND epoch = ?2 AND holder NOTNULL"


class Append(NamedTuple):
    lease: Lease
    records: Sequence[Record]
    taken: Sequence[int] = ()
    summary: Summary | None = None


class Appends:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._waiting: dict[asyncio.AbstractEventLoop, list[tuple[Append, asyncio.Future[bool]]]] = {}
        # How far a journal got through an append whose caller was cancelled, and will send it again.
        self.unheard: dict[Lease, int] = {}

    def _now(self, append: Append) -> None:
        access = self._access
        if append.taken or append.summary or not 0 < len(append.records) <= FEW:
            with access.transaction() as db:
                write(db, append)
        else:
            with access as db, access.guard:
                _insert(db, append.lease, append.records)
                access.commits += 1

    def alone(self, append: Append) -> Awaitable[None]:
        return self._access.in_turn(partial(self._now, append))

    async def together(self, append: Append) -> None:
        """In one commit with the others that this round of the event loop brings."""
        loop = asyncio.get_running_loop()
        if loop not in self._waiting:
            self._waiting[loop] = []
            loop.call_soon(self._commit, loop)
        self._waiting[loop].append((append, stored := loop.create_future()))
        try:
            await stored
        except asyncio.CancelledError:
            if append.records and not stored.cancelled() and stored.result():
                self.unheard[append.lease] = append.records[-1].seq
            raise
        if not stored.result():  # Alone, it waits for a lock, or shows whether the fault is its own.
            await self.alone(append)

    def _commit(self, loop: asyncio.AbstractEventLoop) -> None:
        waiting = [(append, stored) for append, stored in self._waiting.pop(loop) if not stored.cancelled()]
        committed = False
        if not self._access.writes_are_waiting:
            with suppress(Exception):
                with self._access.transaction() as db:
                    for append, _ in waiting:
                        write(db, append)
                committed = True
        for _, stored in waiting:
            stored.set_result(committed)


def write(db: sqlite3.Connection, append: Append) -> None:
    """Inside a transaction."""
    lease, records, taken, summary = append
    for start in range(0, len(records), FEW):
        _insert(db, lease, records[start : start + FEW])
    if summary or not records:
        key = leased(db, lease)
    if summary:
        sqlite_summaries.write(db, key, summary)
    for number in taken:
        db.execute("DELETE FROM inbox WHERE number = ?", (number,))


def leased(db: sqlite3.Connection, lease: Lease) -> int:
    """The session's key, if the lease stands."""
    if not (found := db.execute(_LEASED, lease).fetchone()):
        raise fenced(lease.session)
    return int(found[0])


def _insert(db: sqlite3.Connection, lease: Lease, records: Sequence[Record]) -> None:
    try:
        db.execute(_statement(len(records)), (*lease, *chain.from_iterable(records)))
    except sqlite3.IntegrityError:
        leased(db, lease)  # With the lease gone, the session's key is null, which the table refuses.
        raise


@cache
def _statement(rows: int) -> str:
    return "INSERT INTO events VALUES " + ", ".join([f"(({_LEASED}), ?, ?, ?, ?, ?, ?, ?, ?, ?)"] * rows)
