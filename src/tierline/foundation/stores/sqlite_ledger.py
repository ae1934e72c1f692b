"""The ledger in a table beside the journal. A booking is one write transaction, so processes take turns at it."""

from dataclasses import dataclass

from tierline.core.ledger import PENDING, Booking
from tierline.foundation.stores.sqlite_notes import Access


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
