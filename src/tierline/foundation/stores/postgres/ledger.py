"""The usage ledger in Postgres. Processes take turns at an account, and a retried reservation counts once.

The statements follow `ledger_rules`. The schema's function `book`, which deletes what has left the span, is kept
only for processes of the first release. It takes the same lock.
"""

import uuid
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import psycopg

from tierline.core.errors import StoreError
from tierline.core.ledger import PENDING_SECONDS, LedgerEntry, Reservation
from tierline.foundation.stores.ledger_rules import (
    ABANDONED_AGE,
    CLOCK_SLACK,
    DAY,
    KEPT_DAYS,
    LARGEST_VALID_VALUE,
    MERGE_AFTER,
    MERGE_AGE,
    salvage_ledger_entry,
    warn_corrupt_ledger,
)
from tierline.foundation.stores.postgres.pool import (
    PostgresConnection,
    PostgresPool,
    PostgresRow,
    connection_timeout,
    decode_text,
    encode_text,
    fetch_rows,
)

INSERT_BATCH_SIZE = 1000
_IMPORT_ENTRIES = """
    INSERT INTO tierline.ledger (key, account, at, amount, settled)
    SELECT %(key)s, * FROM unnest(%(account)b::bytea[], %(at)s::float8[], %(amount)s::float8[], %(settled)s::bool[])
    WHERE NOT (%(again)s AND EXISTS (SELECT FROM tierline.ledger WHERE key = %(key)s))"""
_LOCK = "SELECT pg_advisory_xact_lock(hashtext('tierline.ledger'), hashtext(encode(%(account)s, 'hex')))"
# An entry without a key is the sum of several bookings. NaN is greater than any number, so it is out of range too.
_SAME_ACCOUNT = "sha256(account) = sha256(%(account)s)"
_LAST_EXPIRED = f"(SELECT coalesce(max(number + 0), 0) FROM tierline.ledger WHERE {_SAME_ACCOUNT} AND at < %(since)s)"
_FUTURE = f"at > %(at)s + {CLOCK_SLACK}"
_AMOUNT = f"CASE WHEN amount BETWEEN 0 AND {LARGEST_VALID_VALUE} THEN amount ELSE 0 END"
_MERGEABLE = f"""CASE WHEN {_FUTURE} THEN at > %(at)s + {MERGE_AGE} AND number <= last_expired
    ELSE at < %(at)s - {MERGE_AGE} AND (settled OR at < greatest(%(since)s, %(at)s - {ABANDONED_AGE})) END"""
_ENTRIES = f"tierline.ledger, (SELECT {_LAST_EXPIRED} OFFSET 0) span (last_expired) WHERE {_SAME_ACCOUNT}"
_RESERVE = f"""
    WITH totals AS (
        SELECT max(number) FILTER (WHERE key = %(key)s) AS booked,
            coalesce(sum({_AMOUNT}) FILTER (WHERE counts), 0) AS used,
            min(least(at, {LARGEST_VALID_VALUE})) FILTER (WHERE counts) AS oldest,
            bool_or(counts AND NOT settled AND abs(at - %(at)s) < {PENDING_SECONDS}) AS pending,
            max(number) FILTER (WHERE {_FUTURE}) = max(number) AS ends_in_future,
            count(*) FILTER (WHERE key NOTNULL AND {_MERGEABLE}) AS mergeable,
            bool_or(counts AND (amount NOT BETWEEN 0 AND {LARGEST_VALID_VALUE} OR at > {LARGEST_VALID_VALUE}))
                AS damaged
        FROM (
            SELECT *, key IS DISTINCT FROM %(key)s
                AND CASE WHEN {_FUTURE} THEN number > last_expired ELSE at >= %(since)s END AS counts
            FROM {_ENTRIES}) entries),
    added AS (
        INSERT INTO tierline.ledger (key, account, at, amount, settled)
        SELECT CASE WHEN fits THEN %(key)s ELSE gen_random_uuid() END, %(account)s, %(at)s,
            CASE WHEN fits THEN %(amount)s ELSE 0 END, NOT fits
        FROM (SELECT *, used + %(amount)s <= %(limit)s AS fits FROM totals) verdict
        WHERE booked ISNULL AND (fits OR ends_in_future) RETURNING number, settled)
    SELECT coalesce(booked, (SELECT number FROM added WHERE NOT settled)), used, oldest, pending, mergeable, damaged
    FROM totals"""
_MERGE = f"""
    WITH old AS (SELECT number, at, amount FROM {_ENTRIES} AND {_MERGEABLE} FOR UPDATE OF ledger),
    days AS (
        SELECT max(number) AS number, max(at) AS at, sum({_AMOUNT}) AS amount,
            row_number() OVER (ORDER BY max(number) DESC) AS rank
        FROM old GROUP BY floor(at / {DAY}), at < %(since)s, {_FUTURE}),
    kept AS (
        UPDATE tierline.ledger SET key = NULL, at = days.at, amount = days.amount, settled = true FROM days
        WHERE ledger.number = days.number
        AND (rank <= {KEPT_DAYS} OR days.at BETWEEN %(since)s AND %(at)s) RETURNING ledger.number)
    DELETE FROM tierline.ledger WHERE number = ANY (ARRAY(SELECT number FROM old EXCEPT SELECT number FROM kept))"""

# They take longer to plan than to run. psycopg prepares only a statement that is sent alone, so they are prepared here.
_TYPES = {"key": "uuid", "account": "bytea", "since": "float8", "at": "float8", "amount": "float8", "limit": "float8"}
_PLACEHOLDERS = {name: f"${place}" for place, name in enumerate(_TYPES, 1)}
_PREPARE = f"""
    PREPARE tierline_book ({", ".join(_TYPES.values())}) AS {_RESERVE % _PLACEHOLDERS};
    PREPARE tierline_merge ({", ".join(_TYPES.values())}) AS {_MERGE % _PLACEHOLDERS}"""
_ARGUMENTS = ", ".join(f"%({name})s" for name in _TYPES)

_prepared_connections = weakref.WeakSet[PostgresConnection]()


@dataclass(frozen=True)
class PostgresLedger:
    _pool: PostgresPool

    async def book(self, account: str, amount: float, *, limit: float, since: float, at: float) -> Reservation:
        values = {
            "key": uuid.uuid4(),
            "account": encode_text(account),
            "since": since,
            "at": at,
            "amount": amount,
            "limit": limit,
        }
        (row,) = await self._execute_locked("tierline_book", values)
        number, used, oldest, pending, mergeable, damaged = row
        if damaged:
            warn_corrupt_ledger(self._pool.address, account)
        if mergeable > MERGE_AFTER:
            with suppress(StoreError):  # The booking stands, and the next one merges.
                await self._execute_locked("tierline_merge", values)
        return Reservation(number, used, oldest, bool(pending))

    async def settle(self, number: int, amount: float) -> None:
        await self._pool.query(
            "UPDATE tierline.ledger SET amount = %(amount)s, settled = true WHERE number = %(number)s AND key NOTNULL",
            amount=amount,
            number=number,
        )

    async def entries(self) -> list[LedgerEntry]:
        rows = await self._pool.query("SELECT number, account, at, amount, settled FROM tierline.ledger ORDER BY 1")
        return [salvage_ledger_entry(number, decode_text(account), *rest) for number, account, *rest in rows]

    async def enter(self, entries: Sequence[LedgerEntry]) -> None:
        for start in range(0, len(entries), INSERT_BATCH_SIZE):
            _, accounts, at, amount, settled = map(list, zip(*entries[start : start + INSERT_BATCH_SIZE], strict=True))
            account = list(map(encode_text, accounts))
            await self._pool.query(
                _IMPORT_ENTRIES, key=uuid.uuid4(), account=account, at=at, amount=amount, settled=settled
            )

    async def _execute_locked(self, statement: str, values: dict[str, object]) -> list[PostgresRow]:
        """Run a prepared statement under the account's lock.

        Both go in one message, so a client that freezes holds no lock. They are two statements, so the second sees
        all that was committed while the first waited.
        """
        query = f"{_LOCK}; EXECUTE {statement} ({_ARGUMENTS})"

        async def attempt(db: PostgresConnection) -> list[PostgresRow]:
            with connection_timeout(db):
                cursor = psycopg.AsyncClientCursor(db)
                if db not in _prepared_connections:
                    await cursor.execute(_PREPARE)
                    _prepared_connections.add(db)
                try:
                    await cursor.execute(query, values)
                except psycopg.errors.InvalidSqlStatementName:  # After a rollback, psycopg deallocates them all.
                    await cursor.execute(_PREPARE)
                    await cursor.execute(query, values)
                cursor.nextset()
                return await fetch_rows(cursor)

        return await self._pool.run(attempt)
