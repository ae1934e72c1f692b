"""The signal mailbox in Postgres. Each change is one call of a function of schema_3.sql, under its address's lock."""

import hashlib
import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from tierline.core import signals
from tierline.core.signals import SignalWaiter, StoredSignal, mailbox_full_error
from tierline.foundation.stores.postgres.pool import PostgresPool, PostgresRow, decode_text, encode_text

DELETE_BATCH_SIZE = 1000  # Expired signals in one transaction, which their tenants' senders wait for.

_ADD = """SELECT tierline.add_signal(
    %(request)s, %(address)s, %(id)s, %(tenant)s, %(actor)s, %(payload)s, %(expires)s,
    %(key)s, %(session)s, %(nonce)s, %(path)s, %(now)s, %(most_signals)s, %(most_bytes)s)"""
_ASSIGN = """
    SELECT _id, %(address)s, _tenant, _actor, _payload, _expires AT TIME ZONE 'UTC', _session, _nonce, _path
    FROM tierline.assign_signals(%(address)s, %(now)s)"""
_ENTRIES = """
    SELECT id, signals.address, tenant, actor, payload, expires AT TIME ZONE 'UTC', session, nonce, path
    FROM tierline.signals LEFT JOIN tierline.signal_waiters ON signal_waiters.number = waiter ORDER BY signals.number"""


@dataclass(frozen=True)
class PostgresMailbox:
    _get_pool: Callable[[], PostgresPool]  # It keeps the store alive, whose end would close the pool.

    async def add(self, signal: StoredSignal, now: datetime) -> bool:
        ((added,),) = await self._get_pool().query(
            _ADD,
            request=uuid.uuid4(),
            id=encode_text(signal.id),
            tenant=encode_text(signal.tenant or ""),
            actor=encode_text(signal.actor),
            payload=signal.payload,
            expires=signal.expires,
            now=now,
            most_signals=signals.MAX_MAILBOX_SIGNALS,
            most_bytes=signals.MAX_MAILBOX_BYTES,
            **_waiter_parameters(signal.address, signal.waiter),
        )
        if added is None:
            raise mailbox_full_error()
        return bool(added)

    async def add_waiter(self, address: str, waiter: SignalWaiter) -> None:
        query = "SELECT tierline.add_waiter(%(address)s, %(key)s, %(session)s, %(nonce)s, %(path)s)"
        await self._get_pool().query(query, **_waiter_parameters(address, waiter))

    async def remove_waiter(self, address: str, waiter: SignalWaiter) -> None:
        query = "SELECT tierline.remove_waiter(%(address)s, %(key)s)"
        await self._get_pool().query(query, **_waiter_parameters(address, waiter))

    async def assign(self, address: str, now: datetime) -> Sequence[StoredSignal]:
        return list(map(_signal_from_row, await self._get_pool().query(_ASSIGN, address=encode_text(address), now=now)))

    async def mark_delivered(self, address: str, id: str) -> None:
        query = "SELECT tierline.mark_delivered(%(address)s, %(id)s)"
        await self._get_pool().query(query, address=encode_text(address), id=encode_text(id))

    async def remove(self, address: str, id: str) -> None:
        query = "SELECT tierline.remove_signal(%(address)s, %(id)s)"
        await self._get_pool().query(query, address=encode_text(address), id=encode_text(id))

    async def deliverable(self, now: datetime, limit: int) -> Sequence[str]:
        query = "SELECT address FROM tierline.ready_addresses WHERE until > %(now)s ORDER BY number LIMIT %(limit)s"
        return [decode_text(address) for (address,) in await self._get_pool().query(query, now=now, limit=limit)]

    async def remove_expired(self, now: datetime) -> int:
        query = "SELECT * FROM tierline.remove_expired_signals(%(now)s, %(most)s)"
        total = 0
        while True:
            ((removed, undelivered),) = await self._get_pool().query(query, now=now, most=DELETE_BATCH_SIZE)
            total += int(undelivered)
            if removed < DELETE_BATCH_SIZE:
                return total

    async def entries(self) -> Sequence[StoredSignal]:
        return list(map(_signal_from_row, await self._get_pool().query(_ENTRIES)))

    async def waiters(self) -> Sequence[tuple[str, SignalWaiter]]:
        query = "SELECT address, session, nonce, path FROM tierline.signal_waiters ORDER BY number"
        rows = await self._get_pool().query(query)
        return [(decode_text(address), SignalWaiter(*map(decode_text, waiter))) for address, *waiter in rows]


def _waiter_parameters(address: str, waiter: SignalWaiter | None) -> dict[str, bytes | None]:
    if not waiter:
        return {"address": encode_text(address), "key": None, **dict.fromkeys(SignalWaiter._fields)}
    key = hashlib.sha256(json.dumps([address, *waiter]).encode()).digest()
    fields = {name: encode_text(value) for name, value in waiter._asdict().items()}
    return {"address": encode_text(address), "key": key, **fields}


def _signal_from_row(row: PostgresRow) -> StoredSignal:
    id, address, tenant, actor, payload, expires, *waiter = row
    return StoredSignal(
        decode_text(id),
        decode_text(address),
        decode_text(tenant) or None,
        decode_text(actor),
        payload,
        expires.replace(tzinfo=UTC),
        None if waiter[0] is None else SignalWaiter(*map(decode_text, waiter)),
    )
