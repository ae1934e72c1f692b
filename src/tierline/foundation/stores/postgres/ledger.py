"""The ledger in a table beside the journal. Processes take turns at an account, and a booking tried twice is one."""

import uuid
from dataclasses import dataclass

from tierline.core.ledger import PENDING, Booking
from tierline.foundation.stores.postgres.database import Database, raw


@dataclass(frozen=True)
class PostgresLedger:
    _database: Database

    async def book(self, account: str, amount: float, *, limit: float, since: float, at: float) -> Booking:
        (row,) = await self._database.query(
            "SELECT * FROM tierline.book(%(key)s, %(account)s, %(amount)s, %(limit)s, %(since)s, %(at)s, %(recent)s)",
            key=uuid.uuid4(),
            account=raw(account),
            amount=amount,
            limit=limit,
            since=since,
            at=at,
            recent=at - PENDING,
        )
        return Booking(*row)

    async def settle(self, number: int, amount: float) -> None:
        correct = "UPDATE tierline.ledger SET amount = %(amount)s, settled = true WHERE number = %(number)s"
        await self._database.query(correct, amount=amount, number=number)
