"""The usage ledger in SQLite. A reservation is one write transaction, so processes take turns at it."""

import sqlite3
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tierline.core.ledger import PENDING_SECONDS, LedgerEntry, Reservation
from tierline.foundation.stores.ledger_rules import (
    ABANDONED_AGE,
    CLOCK_SLACK,
    LARGEST_VALID_VALUE,
    MERGE_AFTER,
    MERGE_AGE,
    LedgerSpan,
    salvage_ledger_entry,
    warn_corrupt_ledger,
)
from tierline.foundation.stores.sqlite.connection import SqliteConnection

_MERGED_MARKER = 2  # In the column `settled`, for an entry that is the sum of several bookings.

# Text and blobs sort after all numbers, so a damaged time is in the future and a damaged amount is out of range.
_SELECT_OUTSIDE_SPAN = f"""
    SELECT coalesce(max(CASE WHEN at < :since THEN number END), 0),
        coalesce(max(CASE WHEN at > :horizon THEN number END), 0), total(settled != {_MERGED_MARKER} AND at < :old)
    FROM (SELECT number, at, settled FROM ledger WHERE account = :account AND at < :since
        UNION ALL SELECT number, at, settled FROM ledger WHERE account = :account AND at > :horizon)"""
_SELECT_COUNTED = f"""
    SELECT total(CASE WHEN amount BETWEEN 0 AND {LARGEST_VALID_VALUE} THEN amount END),
        min(min(at), {LARGEST_VALID_VALUE}),
        total(NOT settled AND at > :at - {PENDING_SECONDS} AND at < :at + {PENDING_SECONDS}),
        total(at < :old AND settled = 1 OR at < :at - {ABANDONED_AGE} AND NOT settled),
        total(amount NOT BETWEEN 0 AND {LARGEST_VALID_VALUE} OR at > {LARGEST_VALID_VALUE})
    FROM ledger WHERE account = :account AND at >= :since AND (at <= :horizon OR number > :last_expired)"""
_STALE_FUTURE = f"""
    SELECT count(*) FROM ledger
    WHERE account = :account AND at > :at + {MERGE_AGE} AND number <= :last_expired AND settled != {_MERGED_MARKER}"""
_ENTRIES = "SELECT number, account, at, amount, settled FROM ledger"
_INSERT = "INSERT INTO ledger VALUES (?, ?, ?, ?, ?)"


@dataclass(frozen=True)
class SqliteLedger:
    _get_connection: Callable[[], SqliteConnection]

    async def book(self, account: str, amount: float, *, limit: float, since: float, at: float) -> Reservation:
        connection = self._get_connection()

        def book(db: sqlite3.Connection) -> Reservation:
            values = {"account": account, "since": since, "at": at, "horizon": at + CLOCK_SLACK, "old": at - MERGE_AGE}
            last_expired, last_future, mergeable = db.execute(_SELECT_OUTSIDE_SPAN, values).fetchone()
            values["last_expired"] = last_expired
            used, oldest, pending, old_in_span, damaged = db.execute(_SELECT_COUNTED, values).fetchone()
            if damaged:
                warn_corrupt_ledger(connection.path, account)
            number = None
            if used + amount <= limit:
                number = db.execute(_INSERT, (None, account, at, amount, False)).lastrowid
            elif last_future and last_future == _last_number(db, account):
                # Entries from the future stop counting when this empty one leaves the span.
                db.execute(_INSERT, (None, account, at, 0, True))
            if last_future:
                mergeable += db.execute(_STALE_FUTURE, values).fetchone()[0]
            if mergeable + old_in_span > MERGE_AFTER:
                _merge_old_entries(db, account, LedgerSpan(since, at, last_expired))
            return Reservation(number, used, oldest, bool(pending))

        return await connection.write(book)

    async def settle(self, number: int, amount: float) -> None:
        correct = f"UPDATE ledger SET amount = ?, settled = 1 WHERE number = ? AND settled != {_MERGED_MARKER}"
        await self._get_connection().write(lambda db: db.execute(correct, (amount, number)).close())

    async def entries(self) -> list[LedgerEntry]:
        rows = await self._get_connection().read(lambda db: db.execute(f"{_ENTRIES} ORDER BY number").fetchall())
        return [salvage_ledger_entry(*row) for row in rows]

    async def enter(self, entries: Sequence[LedgerEntry]) -> None:
        rows = [(None, *entry[1:]) for entry in entries]
        await self._get_connection().write(lambda db: db.executemany(_INSERT, rows).close())


def _last_number(db: sqlite3.Connection, account: str) -> int:
    return int(db.execute("SELECT max(number) FROM ledger WHERE account = ?", (account,)).fetchone()[0])


def _merge_old_entries(db: sqlite3.Connection, account: str, span: LedgerSpan) -> None:
    distant = f"{_ENTRIES} WHERE account = ?1 AND at < ?2 - ?3 UNION ALL {_ENTRIES} WHERE account = ?1 AND at > ?2 + ?3"
    entries = (salvage_ledger_entry(*row) for row in db.execute(distant, (account, span.at, MERGE_AGE)))
    old = list(filter(span.can_merge, entries))
    db.executemany("DELETE FROM ledger WHERE number = ?", [(entry.number,) for entry in old])
    db.executemany(_INSERT, [(*entry[:4], _MERGED_MARKER) for entry in span.merged(old)])
