"""The ledger in a table beside the journal. A booking is one write transaction, so processes take turns at it."""

from dataclasses import dataclass

from tierline.core.ledger import Booking
from tierline.foundation.stores.sqlite_notes import Access


@dataclass(frozen=True)
class SqliteLedger:
    _writing: Access

    async def book(self, account: str, amount: float, *, limit: float, since: float, at: float) -> Booking:
        with self._writing() as db:
            db.execute("DELETE FROM ledger WHERE account = ? AND at < ?", (account, since))
            query = "SELECT total(amount), min(at) FROM ledger WHERE account = ?"
            used, oldest = db.execute(query, (account,)).fetchone()
            if used + amount > limit:
                return Booking(None, used, oldest)
            added = db.execute("INSERT INTO ledger (account, at, amount) VALUES (?, ?, ?)", (account, at, amount))
            return Booking(added.lastrowid, used, oldest)

    async def settle(self, number: int, amount: float) -> None:
        with self._writing() as db:
            db.execute("UPDATE ledger SET amount = ? WHERE number = ?", (amount, number))
