"""The signal mailbox in SQLite. Each change is one write transaction, so processes take turns at it.

Every change to an address also updates its row in `ready_addresses`, so that a poll reads only that table.
"""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from tierline.core.events import EPOCH
from tierline.core.signals import SignalWaiter, StoredSignal, fits_mailbox, mailbox_full_error
from tierline.foundation.stores.sqlite.connection import SqliteConnection

DELETE_BATCH_SIZE = 1000  # Expired signals in one transaction, which other writers wait for.

_MICROSECOND = timedelta(microseconds=1)
_LAST_TIME = (datetime.max.replace(tzinfo=UTC) - EPOCH) // _MICROSECOND
_FIRST_TIME = (datetime.min.replace(tzinfo=UTC) - EPOCH) // _MICROSECOND

# SQLite lets any column hold any type.
_WAITER_COLUMNS = "CAST(session AS TEXT), CAST(nonce AS TEXT), CAST(path AS TEXT)"
_SELECT_SIGNALS = f"""
    SELECT CAST(id AS TEXT), CAST(signals.address AS TEXT), CAST(tenant AS TEXT), CAST(actor AS TEXT),
        CAST(payload AS BLOB), max({_FIRST_TIME}, min(CAST(expires AS INTEGER), {_LAST_TIME})), {_WAITER_COLUMNS}
    FROM signals LEFT JOIN signal_waiters ON signal_waiters.number = waiter"""
_SELECT_ASSIGNED = f"{_SELECT_SIGNALS} WHERE signals.address = ? AND waiter NOTNULL ORDER BY +signals.number"
_IS_FREE_WAITER = """NOT EXISTS (
    SELECT 1 FROM signals WHERE signals.address = signal_waiters.address AND waiter = signal_waiters.number)"""
_IS_THIS_WAITER = "address = ? AND session = ? AND nonce = ? AND path = ?"
_SELECT_FREE_WAITERS = f"SELECT number FROM signal_waiters WHERE address = ? AND {_IS_FREE_WAITER} ORDER BY number"
_SELECT_FREE_SIGNALS = """
    SELECT number FROM signals INDEXED BY free_signals_by_age
    WHERE address = ? AND waiter ISNULL AND payload NOTNULL AND expires > ? ORDER BY number"""
_SELECT_READY_UNTIL = f"""
    SELECT CASE
        WHEN NOT EXISTS (SELECT 1 FROM signal_waiters WHERE address = :address) THEN NULL
        WHEN EXISTS (SELECT 1 FROM signals WHERE address = :address AND waiter NOTNULL) THEN {_LAST_TIME + 1}
        ELSE (SELECT max(expires) FROM signals INDEXED BY free_signals_by_expiry
            WHERE address = :address AND waiter ISNULL AND payload NOTNULL) END"""
_INSERT_WAITER = "INSERT INTO signal_waiters VALUES (NULL, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
_MARK_DELIVERED = "UPDATE signals SET payload = NULL, waiter = NULL WHERE payload NOTNULL AND address = ?"
_DELETE_EXPIRED = """
    DELETE FROM signals WHERE number IN (
        SELECT number FROM signals WHERE waiter ISNULL AND expires <= ? LIMIT ?)
    RETURNING payload NOTNULL"""
_DELETE_EXPIRED_OF_TENANT = """
    DELETE FROM signals INDEXED BY free_signals_by_tenant
    WHERE tenant = ? AND waiter ISNULL AND payload NOTNULL AND expires <= ?"""


@dataclass(frozen=True)
class SqliteMailbox:
    _get_connection: Callable[[], SqliteConnection]
    _sync: Callable[[], Awaitable[None]]

    async def add(self, signal: StoredSignal, now: datetime) -> bool:
        added = await self._get_connection().write(lambda db: _add_signal(db, signal, _microseconds(now)))
        if added is None:
            raise mailbox_full_error()
        await self._sync()  # For a repeat too, since the first sender may not have got this far.
        return added

    async def add_waiter(self, address: str, waiter: SignalWaiter) -> None:
        def add(db: sqlite3.Connection) -> None:
            db.execute(_INSERT_WAITER, (address, *waiter))
            _refresh_address(db, address)

        await self._get_connection().write(add)
        await self._sync()

    async def remove_waiter(self, address: str, waiter: SignalWaiter) -> None:
        def remove(db: sqlite3.Connection) -> None:
            delete = f"DELETE FROM signal_waiters WHERE {_IS_THIS_WAITER} RETURNING address, number"
            removed = db.execute(delete, (address, *waiter)).fetchall()
            db.executemany("UPDATE signals SET waiter = NULL WHERE address = ? AND waiter = ?", removed)
            _refresh_address(db, address)

        await self._get_connection().write(remove)

    async def assign(self, address: str, now: datetime) -> Sequence[StoredSignal]:
        def assign(db: sqlite3.Connection) -> list[Any]:
            db.executemany("UPDATE signals SET waiter = ? WHERE number = ?", _free_pairs(db, address, now))
            db.execute("DELETE FROM ready_addresses WHERE address = ?", (address,))
            if rows := db.execute(_SELECT_ASSIGNED, (address,)).fetchall():
                _refresh_address(db, address)  # It goes to the end of the queue.
            return rows

        return [_signal_from_row(*row) for row in await self._get_connection().write(assign)]

    async def mark_delivered(self, address: str, id: str) -> None:
        def mark(db: sqlite3.Connection) -> None:
            db.execute(f"{_MARK_DELIVERED} AND id = ?", (address, id))
            _refresh_address(db, address)

        await self._get_connection().write(mark)

    async def remove(self, address: str, id: str) -> None:
        def remove(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM signals WHERE address = ? AND id = ? AND payload NOTNULL", (address, id))
            _refresh_address(db, address)

        await self._get_connection().write(remove)

    async def deliverable(self, now: datetime, limit: int) -> Sequence[str]:
        query = "SELECT CAST(address AS TEXT) FROM ready_addresses WHERE until > ? ORDER BY number LIMIT ?"
        return [address for (address,) in await self._rows(query, _microseconds(now), limit)]

    async def remove_expired(self, now: datetime) -> int:
        def remove_batch(db: sqlite3.Connection) -> list[int]:
            rows = db.execute(_DELETE_EXPIRED, (_microseconds(now), DELETE_BATCH_SIZE))
            removed = [is_undelivered for (is_undelivered,) in rows]
            if len(removed) < DELETE_BATCH_SIZE:
                db.execute("DELETE FROM ready_addresses WHERE until <= ?", (_microseconds(now),))
            return removed

        undelivered = 0
        while True:
            removed = await self._get_connection().write(remove_batch)
            undelivered += sum(removed)
            if len(removed) < DELETE_BATCH_SIZE:
                return undelivered
            await asyncio.sleep(0)

    async def entries(self) -> Sequence[StoredSignal]:
        return [_signal_from_row(*row) for row in await self._rows(f"{_SELECT_SIGNALS} ORDER BY signals.number")]

    async def waiters(self) -> Sequence[tuple[str, SignalWaiter]]:
        query = f"SELECT CAST(address AS TEXT), {_WAITER_COLUMNS} FROM signal_waiters ORDER BY number"
        return [(address, SignalWaiter(*waiter)) for address, *waiter in await self._rows(query)]

    async def _rows(self, query: str, *values: object) -> list[Any]:
        return await self._get_connection().read(lambda db: db.execute(query, values).fetchall())


def forget_session(db: sqlite3.Connection, session: str) -> None:
    """Inside a transaction, remove a session's waiters and mark the signals that are assigned to them as delivered."""
    removed = db.execute(
        "DELETE FROM signal_waiters WHERE session = ? RETURNING address, number", (session,)
    ).fetchall()
    db.executemany(f"{_MARK_DELIVERED} AND waiter = ?", removed)
    for address, _ in removed:
        _refresh_address(db, address)


def _add_signal(db: sqlite3.Connection, signal: StoredSignal, now: int) -> bool | None:
    """None if the tenant has no room for it."""
    key = (signal.address, signal.id)
    tenant = signal.tenant or ""
    db.execute("DELETE FROM signals WHERE address = ? AND id = ? AND waiter ISNULL AND expires <= ?", (*key, now))
    if db.execute("SELECT 1 FROM signals WHERE address = ? AND id = ?", key).fetchall():
        return False
    waiter = None
    if signal.payload is not None:
        if not _has_room(db, tenant, len(signal.payload)):
            db.execute(_DELETE_EXPIRED_OF_TENANT, (tenant, now))
            if not _has_room(db, tenant, len(signal.payload)):
                return None
        if signal.waiter:
            db.execute(_INSERT_WAITER, (signal.address, *signal.waiter))
            select = f"SELECT max(number) FROM signal_waiters WHERE {_IS_THIS_WAITER} AND {_IS_FREE_WAITER}"
            (waiter,) = db.execute(select, (signal.address, *signal.waiter)).fetchone()
    row = (*key, tenant, signal.actor, _microseconds(signal.expires), waiter, signal.payload)
    db.execute("INSERT INTO signals VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row)
    _refresh_address(db, signal.address)
    return True


def _has_room(db: sqlite3.Connection, tenant: str, payload_size: int) -> bool:
    query = "SELECT total(signals), total(bytes) FROM signal_totals WHERE tenant = ?"
    count, size = db.execute(query, (tenant,)).fetchone()
    return fits_mailbox(count + 1, size + payload_size)


def _free_pairs(db: sqlite3.Connection, address: str, now: datetime) -> list[tuple[int, int]]:
    """The numbers of waiters and signals. The longer queue is read only as far as the shorter one goes."""
    with (
        closing(db.execute(_SELECT_FREE_WAITERS, (address,))) as waiters,
        closing(db.execute(_SELECT_FREE_SIGNALS, (address, _microseconds(now)))) as signals,
    ):
        return [(waiter, signal) for (waiter,), (signal,) in zip(waiters, signals, strict=False)]


def _refresh_address(db: sqlite3.Connection, address: str) -> None:
    (until,) = db.execute(_SELECT_READY_UNTIL, {"address": address}).fetchone()
    if until is None:
        db.execute("DELETE FROM ready_addresses WHERE address = ?", (address,))
    else:
        upsert = "INSERT INTO ready_addresses VALUES (NULL, ?, ?) ON CONFLICT (address) DO UPDATE SET until = ?"
        db.execute(upsert, (address, until, until))


def _microseconds(time: datetime) -> int:
    return (time - EPOCH) // _MICROSECOND


def _signal_from_row(
    id: str, address: str, tenant: str, actor: str, payload: bytes | None, expires: int, *waiter: Any
) -> StoredSignal:
    assigned_to = None if waiter[0] is None else SignalWaiter(*waiter)
    return StoredSignal(id, address, tenant or None, actor, payload, EPOCH + expires * _MICROSECOND, assigned_to)
