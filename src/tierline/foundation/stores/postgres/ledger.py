"""The ledger in a table beside the journal. Processes take turns at an account, and a booking tried twice is one."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from tierline.core.ledger import MERGE_AGE, MERGE_EVERY, PENDING, Booking, Entry
from tierline.foundation.stores.postgres.database import Database, raw, text

BATCH = 1000
_ENTER = """
    INSERT INTO tierline.ledger (key, account, at, amount, settled)
    SELECT %(key)s, * FROM unnest(%(account)b::bytea[], %(at)s::float8[], %(amount)s::float8[], %(settled)s::bool[])
    WHERE NOT (%(again)s AND EXISTS (SELECT FROM tierline.ledger WHERE key = %(key)s))"""
_MERGE = """
    WITH merged AS (
        DELETE FROM tierline.ledger WHERE number IN (
            SELECT early.number FROM tierline.ledger early, tierline.ledger late
            WHERE late.number = %(number)s AND sha256(early.account) = sha256(late.account)
            AND early.settled AND early.at < late.at - %(age)s FOR UPDATE OF early SKIP LOCKED)
        RETURNING account, at, amount)
    INSERT INTO tierline.ledger (account, at, amount, settled)
    SELECT account, max(at), sum(amount), true FROM merged GROUP BY account"""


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
        if number % MERGE_EVERY == 0:
            await self._database.query(_MERGE, number=number, age=MERGE_AGE)

    async def entries(self) -> list[Entry]:
        rows = await self._database.query("SELECT number, account, at, amount, settled FROM tierline.ledger ORDER BY 1")
        return [Entry(number, text(account), *rest) for number, account, *rest in rows]

    async def enter(self, entries: Sequence[Entry]) -> None:
        """Add another store's entries, under new numbers and whatever the limits."""
        for start in range(0, len(entries), BATCH):
            _, accounts, at, amount, settled = map(list, zip(*entries[start : start + BATCH], strict=True))
            account = list(map(raw, accounts))
            await self._database.query(_ENTER, key=uuid.uuid4(), account=account, at=at, amount=amount, settled=settled)
