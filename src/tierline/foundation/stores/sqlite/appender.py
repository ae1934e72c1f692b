"""Appends records to SQLite, alone or in a group commit. Each append checks its lease as it writes."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

from tierline.core.records import StoredRecord
from tierline.core.store import Lease, SessionSummary, lease_lost_error
from tierline.foundation.stores.sqlite import summaries
from tierline.foundation.stores.sqlite.connection import SqliteConnection

RECORDS_PER_INSERT = 16
_SELECT_LEASED_SESSION = "SELECT id FROM sessions WHERE name = ?1 AND epoch = ?2 AND holder NOTNULL"


class SqliteAppend(NamedTuple):
    lease: Lease
    records: Sequence[StoredRecord]
    taken: Sequence[int] = ()
    summary: SessionSummary | None = None


class SqliteAppender:
    def __init__(self, connection: SqliteConnection) -> None:
        self._connection = connection
        self._waiting: dict[asyncio.AbstractEventLoop, list[tuple[SqliteAppend, asyncio.Future[bool]]]] = {}
        # How far a journal got through an append whose caller was cancelled, and will send it again.
        self.unacknowledged: dict[Lease, int] = {}

    def _write(self, append: SqliteAppend) -> None:
        if append.taken or append.summary or not 0 < len(append.records) <= RECORDS_PER_INSERT:
            with self._connection.transaction() as db:
                write_append(db, append)
        else:
            with self._connection as db, self._connection.guard:
                _insert_records(db, append.lease, append.records)
                self._connection.commits += 1

    def commit_alone(self, append: SqliteAppend) -> Awaitable[None]:
        return self._connection.run_in_order(partial(self._write, append))

    async def commit_in_group(self, append: SqliteAppend) -> None:
        """In one commit with the others that this round of the event loop brings."""
        loop = asyncio.get_running_loop()
        if loop not in self._waiting:
            self._waiting[loop] = []
            loop.call_soon(self._commit_group, loop)
        stored = loop.create_future()
        self._waiting[loop].append((append, stored))
        try:
            await stored
        except asyncio.CancelledError:
            if append.records and not stored.cancelled() and stored.result():
                self.unacknowledged[append.lease] = append.records[-1].seq
            raise
        if not stored.result():  # Alone, it waits for a lock, or shows whether the failure is its own.
            await self.commit_alone(append)

    def _commit_group(self, loop: asyncio.AbstractEventLoop) -> None:
        waiting = [(append, stored) for append, stored in self._waiting.pop(loop) if not stored.cancelled()]
        committed = False
        if not self._connection.writes_are_waiting:
            with suppress(Exception):
                with self._connection.transaction() as db:
                    for append, _ in waiting:
                        write_append(db, append)
                committed = True
        for _, stored in waiting:
            stored.set_result(committed)


def write_append(db: sqlite3.Connection, append: SqliteAppend) -> None:
    """Inside a transaction."""
    lease, records, taken, summary = append
    for start in range(0, len(records), RECORDS_PER_INSERT):
        _insert_records(db, lease, records[start : start + RECORDS_PER_INSERT])
    if summary or not records:
        key = require_lease(db, lease)
    if summary:
        summaries.write_summary(db, key, summary)
    for number in taken:
        db.execute("DELETE FROM inbox WHERE number = ?", (number,))


def require_lease(db: sqlite3.Connection, lease: Lease) -> int:
    """The session's key, if the lease stands."""
    if not (found := db.execute(_SELECT_LEASED_SESSION, lease).fetchone()):
        raise lease_lost_error(lease.session)
    return int(found[0])


def _insert_records(db: sqlite3.Connection, lease: Lease, records: Sequence[StoredRecord]) -> None:
    try:
        db.execute(_insert_statement(len(records)), (*lease, *chain.from_iterable(records)))
    except sqlite3.IntegrityError:
        require_lease(db, lease)  # With the lease gone, the session's key is null, which the table refuses.
        raise


@cache
def _insert_statement(rows: int) -> str:
    row = f"(({_SELECT_LEASED_SESSION}), ?, ?, ?, ?, ?, ?, ?, ?, ?)"
    return "INSERT INTO events VALUES " + ", ".join([row] * rows)
