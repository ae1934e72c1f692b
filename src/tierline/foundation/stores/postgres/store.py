"""The Postgres store, which many machines share. Each change is one statement, on disk when it returns."""

import asyncio
import threading
import uuid
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from functools import partial
from typing import ClassVar

from tierline.core.errors import StoreError
from tierline.core.events import Event
from tierline.core.limits import MAX_INBOX
from tierline.core.records import StoredRecord
from tierline.core.store import (
    RECORD_OVERHEAD,
    InboxMessage,
    Lease,
    SessionSummary,
    StoreNotification,
    inbox_full_error,
    lease_lost_error,
    session_busy_error,
)
from tierline.foundation.stores.postgres import notifications, schema, summaries
from tierline.foundation.stores.postgres.binary_arrays import bigint_array, record_columns
from tierline.foundation.stores.postgres.ledger import PostgresLedger
from tierline.foundation.stores.postgres.listener import PostgresListener, keep_leases_through_failover
from tierline.foundation.stores.postgres.mailbox import PostgresMailbox
from tierline.foundation.stores.postgres.memory import PostgresMemoryStore
from tierline.foundation.stores.postgres.pool import (
    PostgresConnection,
    PostgresPool,
    PostgresRow,
    decode_text,
    encode_text,
)
from tierline.foundation.stores.postgres.url import PostgresURL

RELEASE_SECONDS = 5.0  # How long a caller waits for a release. It is tried for as long as the process lives.

_APPEND = """SELECT tierline.append_for_tenant(
    %(name)s, %(epoch)s, %(claim)s, %(erase)s, %(taken)b::bigint[],
    %(seq)b::bigint[], %(type)b::text[], %(version)b::integer[], %(at)b::bigint[], %(path)b::bytea[],
    %(actor)b::bytea[], %(payload)b::bytea[], %(salt)b::bytea[], %(hash)b::bytea[],
    %(agent)s, %(goal)s, %(status)s, %(updated)s, %(owner)s, %(questions)s, %(due)s, %(tenant)s)"""
# It walks the index only as far as the page goes, and `octet_length` does not fetch a long payload.
_PAGE = """
    WITH RECURSIVE page (session, seq, records, bytes) AS (
        SELECT id, %(after)s::bigint, 0, 0::bigint FROM tierline.sessions WHERE name = %(name)s
        UNION ALL
        SELECT page.session, following.seq, records + 1, bytes + size FROM page, LATERAL (
            SELECT seq, coalesce(octet_length(payload), 0) + %(overhead)s AS size FROM tierline.events
            WHERE session = page.session AND seq > page.seq ORDER BY seq LIMIT 1) following
        WHERE records = 0 OR bytes + size <= %(max_bytes)s)
    SELECT seq, type, version, at, path, actor, payload, salt, hash FROM tierline.events
    WHERE session = (SELECT session FROM page LIMIT 1) AND seq > %(after)s AND seq <= (SELECT max(seq) FROM page)
    ORDER BY seq"""


class PostgresStore:
    leases_lapse = True
    _shared: ClassVar[weakref.WeakValueDictionary[str, "PostgresStore"]] = weakref.WeakValueDictionary()
    _sharing: ClassVar[threading.RLock] = threading.RLock()

    @classmethod
    def at(cls, url: str) -> "PostgresStore":
        """The one store of this process for `url`, so that its agents share a pool and a heartbeat."""
        with cls._sharing:
            store = cls._shared.get(url) or cls(url)
            cls._shared[url] = store
            return store

    def __init__(self, url: str) -> None:
        self.address = PostgresURL(url)
        self._reset()

    def _reset(self) -> None:
        pool = PostgresPool(self.address, partial(_prepare_connection, self.address))
        self._process_listener = PostgresListener(pool)
        self._claims: dict[Lease, uuid.UUID] = {}
        self._epochs: dict[str, int] = {}
        weakref.finalize(self, pool.discard).atexit = False

    @property
    def _listener(self) -> PostgresListener:
        if self._process_listener.pool.inherited:
            self._reset()
        return self._process_listener

    @property
    def _pool(self) -> PostgresPool:
        return self._listener.pool

    @property
    def notes(self) -> PostgresMemoryStore:
        return PostgresMemoryStore(self._pool)

    @property
    def ledger(self) -> PostgresLedger:
        return PostgresLedger(self._pool)

    @property
    def signals(self) -> PostgresMailbox:
        return PostgresMailbox(lambda: self._pool)

    async def acquire(self, session: str, on_letter: Callable[[], None], *, force: bool = False) -> Lease:
        listener = self._listener
        claim = uuid.uuid4()
        await listener.open()
        values = {"name": encode_text(session), "holder": listener.token, "claim": claim, "force": force}
        query = "SELECT tierline.acquire(%(name)s, %(holder)s, %(claim)s, %(force)s)"
        listener.claims.add(claim)
        request = listener.pool.submit(listener.pool.rows(query, values))
        try:
            ((epoch,),) = await asyncio.wrap_future(request)
        except BaseException:  # It may be granted all the same, to a process that lives and would never release it.
            request.add_done_callback(lambda _: listener.release_claim(encode_text(session), claim))
            raise
        if epoch is None:
            listener.claims.discard(claim)
            raise session_busy_error(session)
        lease = Lease(session, epoch)
        self._claims[lease] = claim
        self._epochs[session] = epoch
        listener.holders[lease] = on_letter
        return lease

    async def release(self, lease: Lease) -> None:
        self._listener.holders.pop(lease, None)
        if self._epochs.get(lease.session) == lease.epoch:
            self._epochs.pop(lease.session, None)
        if claim := self._claims.pop(lease, None):
            with suppress(TimeoutError):
                async with asyncio.timeout(RELEASE_SECONDS):
                    await asyncio.wrap_future(self._listener.release_claim(encode_text(lease.session), claim))

    async def held(self, session: str) -> bool:
        query = "SELECT 1 FROM tierline.sessions WHERE name = %(name)s AND (holder = %(us)s OR tierline.alive(holder))"
        return bool(await self._pool.query(query, name=encode_text(session), us=self._listener.token))

    async def append(
        self,
        lease: Lease,
        records: Sequence[StoredRecord],
        *,
        taken: Sequence[int] = (),
        summary: SessionSummary | None = None,
    ) -> None:
        await self._append(lease, records, taken, summary, erase=False)

    async def sync(self) -> None:
        """Every append has waited for the disk already."""

    async def read(self, session: str, after: int = 0) -> Sequence[StoredRecord]:
        rows = await self._pool.query(
            "SELECT seq, type, version, at, path, actor, payload, salt, hash FROM tierline.events "
            "WHERE session = (SELECT id FROM tierline.sessions WHERE name = %(name)s) AND seq > %(after)s ORDER BY seq",
            name=encode_text(session),
            after=after,
        )
        return list(map(_record_from_row, rows))

    async def read_page(self, session: str, after: int, max_bytes: int) -> Sequence[StoredRecord]:
        rows = await self._pool.query(
            _PAGE, name=encode_text(session), after=after, overhead=RECORD_OVERHEAD, max_bytes=max_bytes
        )
        return list(map(_record_from_row, rows))

    async def post(self, session: str, letter: InboxMessage) -> int:
        query = "SELECT tierline.post(%(key)s, %(name)s, %(type)s, %(version)s, %(actor)s, %(payload)s, %(most)s)"
        values = letter._asdict() | {"actor": encode_text(letter.actor)}
        ((number,),) = await self._pool.query(
            query, key=uuid.uuid4(), name=encode_text(session), most=MAX_INBOX, **values
        )
        if number is None:
            raise inbox_full_error(session)
        return int(number)

    async def inbox(self, session: str) -> dict[int, InboxMessage]:
        return await self._listener.inboxes.read(session)

    @asynccontextmanager
    async def watch(self, session: str, on_news: Callable[[StoreNotification], None]) -> AsyncIterator[None]:
        async with self._listener.watchers.watch(session, notifications.drop_after_gap(on_news)):
            await self._listener.open()
            yield

    def announce(self, session: str, event: Event) -> None:
        self._listener.sender.announce(session, self._epochs.get(session, 0), event)

    async def summary(self, session: str) -> SessionSummary | None:
        return await summaries.get_summary(self._pool, session)

    async def sessions(
        self, limit: int, *, owner: str | None = None, asking: bool = False, before: tuple[datetime, str] | None = None
    ) -> Sequence[SessionSummary]:
        return await summaries.list_latest(self._pool, limit, owner, asking, before)

    async def tenant_sessions(
        self,
        tenant: str | None,
        limit: int,
        *,
        owner: str | None = None,
        asking: bool = False,
        before: tuple[datetime, str] | None = None,
    ) -> Sequence[SessionSummary]:
        return await summaries.list_latest(self._pool, limit, owner, asking, before, tenant or "")

    async def due(self, agents: Collection[str], until: datetime, limit: int) -> Sequence[SessionSummary]:
        return await summaries.list_due(self._pool, self._listener.token, agents, until, limit)

    async def ids(self, after: str, limit: int) -> Sequence[str]:
        return await summaries.list_ids(self._pool, after, limit)

    async def erase(self, lease: Lease, record: StoredRecord, summary: SessionSummary) -> None:
        await self._append(lease, [record], (), summary, erase=True)

    async def remove(self, lease: Lease) -> None:
        query = "SELECT tierline.remove(%(name)s, %(epoch)s, %(claim)s, %(again)s)"
        if await self._pool.query(query, **self._lease_parameters(lease)) != [(True,)]:
            raise lease_lost_error(lease.session)

    async def reclaim(self) -> None:
        """Frees the old rows to be overwritten. `VACUUM FULL` would leave no copy, and stop every run meanwhile."""

        async def vacuum(db: PostgresConnection) -> None:
            await db.execute(
                "VACUUM (TRUNCATE false) tierline.events, tierline.inbox, tierline.sessions, tierline.notes, "
                "tierline.signals, tierline.signal_waiters"
            )

        await self._pool.run(vacuum)

    async def _append(
        self,
        lease: Lease,
        records: Sequence[StoredRecord],
        taken: Sequence[int],
        summary: SessionSummary | None,
        *,
        erase: bool,
    ) -> None:
        values = self._lease_parameters(lease) | record_columns(records) | summaries.summary_parameters(summary)
        ((outcome,),) = await self._pool.query(_APPEND, erase=erase, taken=bigint_array(taken), **values)
        if outcome == "fenced":
            raise lease_lost_error(lease.session)
        if outcome == "astray":
            raise StoreError(
                f"The database no longer has all that was written of session {lease.session}, as after a restore or "
                "a failover. Check what its tools did since the last event that is left, before you resume it."
            )
        if records:
            self._listener.sender.announce_seq(lease.session, records[-1].seq)

    def _lease_parameters(self, lease: Lease) -> dict[str, object]:
        return {"name": encode_text(lease.session), "epoch": lease.epoch, "claim": self._claims.get(lease)}


async def _prepare_connection(address: PostgresURL, db: PostgresConnection) -> None:
    await schema.migrate(address, db)
    await keep_leases_through_failover(db)


def _record_from_row(row: PostgresRow) -> StoredRecord:
    return StoredRecord._make((*row[:4], decode_text(row[4]), decode_text(row[5]), *row[6:]))
