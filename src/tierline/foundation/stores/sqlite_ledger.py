"""The ledger in a table beside the journal. A booking is one write transaction, so processes take turns at it."""

import sqlite3
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tierline.core.ledger import PENDING, Booking, Entry
from tierline.foundation.stores.ledger_rules import (
    CLOCK_SLACK,
    LARGEST,
    MERGE_AFTER,
    MERGE_AGE,
    LedgerSpan,
    report_damage,
    sound_entry,
)
from tierline.foundation.stores.sqlite_access import Access

_MERGED = 2  # In the column `settled`, for an entry that is the sum of several bookings.

# Text and blobs sort after all numbers, so a damaged time is in the future and a damaged amount is out of range.
_OUTSIDE = f"""
    SELECT coalesce(max(CASE WHEN at < :since THEN number END), 0),
        coalesce(max(CASE WHEN at > :horizon THEN number END), 0), total(settled != {_MERGED} AND at < :old)
    FROM (SELECT number, at, settled FROM ledger WHERE account = :account AND at < :since
        UNION ALL SELECT number, at, settled FROM ledger WHERE account = :account AND at > :horizon)"""
_COUNTED = f"""
    SELECT total(CASE WHEN amount BETWEEN 0 AND {LARGEST} THEN amount END), min(min(at), {LARGEST}),
        total(NOT settled AND at > :at - {PENDING} AND at < :at + {PENDING}), total(at < :old AND settled = 1),
        total(amount NOT BETWEEN 0 AND {LARGEST} OR at > {LARGEST})
    FROM ledger WHERE account = :account AND at >= :since AND (at <= :horizon OR number > :last_expired)"""
_STALE_FUTURE = f"""
    SELECT count(*) FROM ledger
    WHERE account = :account AND at > :at + {MERGE_AGE} AND number <= :last_expired AND settled != {_MERGED}"""
_ENTRIES = "SELECT number, account, at, amount, settled FROM ledger"
_INSERT = "INSERT INTO ledger VALUES (?, ?, ?, ?, ?)"


@dataclass(frozen=True)
class SqliteLedger:
    _access: Callable[[], Access]

    async def book(self, account: str, amount: float, *, limit: float, since: float, at: float) -> Booking:
        access = self._access()

        def book(db: sqlite3.Connection) -> Booking:
            given = {"account": account, "since": since, "at": at, "horizon": at + CLOCK_SLACK, "old": at - MERGE_AGE}
            last_expired, last_future, mergeable = db.execute(_OUTSIDE, given).fetchone()
            given["last_expired"] = last_expired
            used, oldest, pending, old_settled, damaged = db.execute(_COUNTED, given).fetchone()
            if damaged:
                report_damage(access.path, account)
            number = None
            if used + amount <= limit:
                number = db.execute(_INSERT, (None, account, at, amount, False)).lastrowid
            elif last_future and last_future == _last_number(db, account):
                db.execute(_INSERT, (None, account, at, 0, True))  # It starts the time for which those count.
            if last_future:
                mergeable += db.execute(_STALE_FUTURE, given).fetchone()[0]
            if mergeable + old_settled > MERGE_AFTER:
                _merge(db, account, LedgerSpan(since, at, last_expired))
            return Booking(number, used, oldest, bool(pending))

        return await access.write(book)

    async def settle(self, number: int, amount: float) -> None:
        correct = f"UPDATE ledger SET amount = ?, settled = 1 WHERE number = ? AND settled != {_MERGED}"
        await self._access().write(lambda db: db.execute(correct, (amount, number)).close())

    async def entries(self) -> list[Entry]:
        rows = await self._access().read(lambda db: db.execute(f"{_ENTRIES} ORDER BY number").fetchall())
        return [sound_entry(*row) for row in rows]

    async def enter(self, entries: Sequence[Entry]) -> None:
        """Add another store's entries, under new numbers and whatever the limits."""
        rows = [(None, *entry[1:]) for entry in entries]
        await self._access().write(lambda db: db.executemany(_INSERT, rows).close())


def _last_number(db: sqlite3.Connection, account: str) -> int:
    return int(db.execute("SELECT max(number) FROM ledger WHERE account = ?", (account,)).fetchone()[0])


def _merge(db: sqlite3.Connection, account: str, span: LedgerSpan) -> None:
    distant = f"{_ENTRIES} WHERE account = ?1 AND at < ?2 - ?3 UNION ALL {_ENTRIES} WHERE account = ?1 AND at > ?2 + ?3"
    entries = (sound_entry(*row) for row in db.execute(distant, (account, span.at, MERGE_AGE)))
    old = list(filter(span.can_merge, entries))
    db.executemany("DELETE FROM ledger WHERE number = ?", [(entry.number,) for entry in old])
    db.executemany(_INSERT, [(*entry[:4], _MERGED) for entry in span.merged(old)])
