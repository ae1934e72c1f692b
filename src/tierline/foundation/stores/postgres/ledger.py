"""The ledger in a table beside the journal. Processes take turns at an account, and a booking tried twice is one."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from tierline.core.ledger import PENDING, Booking, Entry
from tierline.foundation.stores.postgres.database import Database, raw, text

BATCH = 1000
_ENTER = """
    INSERT INTO tierline.ledger (key, account, at, amount, settled)
    SELECT %(key)s, * FROM unnest(%(account)b::bytea[], %(at)s::float8[], %(amount)s::float8[], %(settled)s::bool[])
    WHERE NOT (%(again)s AND EXISTS (SELECT FROM tierline.ledger WHERE key = %(key)s))"""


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

    async def entries(self) -> list[Entry]:
        rows = await self._database.query("SELECT number, account, at, amount, settled FROM tierline.ledger ORDER BY 1")
        return [Entry(number, text(account), *rest) for number, account, *rest in rows]

    async def enter(self, entries: Sequence[Entry]) -> None:
        """Add another store's entries, under new numbers and whatever the limits."""
        for start in range(0, len(entries), BATCH):
            _, accounts, at, amount, settled = map(list, zip(*entries[start : start + BATCH], strict=True))
            account = list(map(raw, accounts))
            await self._database.query(_ENTER, key=uuid.uuid4(), account=account, at=at, amount=amount, settled=settled)
