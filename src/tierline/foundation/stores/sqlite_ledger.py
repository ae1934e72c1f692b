"""The ledger in a table beside the journal. A booking is one write transaction, so processes take turns at it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tierline.core.ledger import MERGE_AGE, MERGE_EVERY, PENDING, Booking, Entry
from tierline.foundation.stores.sqlite_notes import Access

_TAKE_OLD = """
    DELETE FROM ledger WHERE settled AND account = (SELECT account FROM ledger WHERE number = ?1)
    AND at < (SELECT at FROM ledger WHERE number = ?1) - ?2 RETURNING account, at, amount"""


@dataclass(frozen=True)
class SqliteLedger:
    _writing: Access

    async def book(self, account: str, amount: float, *, limit: float, since: float, at: float) -> Booking:
        with self._writing() as db:
            db.execute("DELETE FROM ledger WHERE account = ? AND at < ?", (account, since))
            query = "SELECT total(amount), min(at), total(NOT settled AND at > ?) FROM ledger WHERE account = ?"
            used, oldest, pending = db.execute(query, (at - PENDING, account)).fetchone()
            if used + amount > limit:
                return Booking(None, used, oldest, bool(pending))
            added = db.execute("INSERT INTO ledger (account, at, amount) VALUES (?, ?, ?)", (account, at, amount))
            return Booking(added.lastrowid, used, oldest, bool(pending))

    async def settle(self, number: int, amount: float) -> None:
        with self._writing() as db:
            db.execute("UPDATE ledger SET amount = ?, settled = 1 WHERE number = ?", (amount, number))
            if number % MERGE_EVERY == 0 and (old := db.execute(_TAKE_OLD, (number, MERGE_AGE)).fetchall()):
                accounts, times, amounts = zip(*old, strict=True)
                db.execute("INSERT INTO ledger VALUES (NULL, ?, ?, ?, 1)", (accounts[0], max(times), sum(amounts)))

    async def entries(self) -> list[Entry]:
        with self._writing() as db:
            rows = db.execute("SELECT number, account, at, amount, settled FROM ledger ORDER BY number")
            return [Entry._make((*row[:4], bool(row[4]))) for row in rows]

    async def enter(self, entries: Sequence[Entry]) -> None:
        """Add another store's entries, under new numbers and whatever the limits."""
        with self._writing() as db:
            db.executemany("INSERT INTO ledger VALUES (NULL, ?, ?, ?, ?)", [entry[1:] for entry in entries])
