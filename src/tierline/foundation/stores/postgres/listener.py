"""A process's one connection for heartbeats and LISTEN. The next heartbeat finds what a notification missed.

Many sessions' inboxes are read in one statement. It starts after its callers have asked, so none misses a message.
"""

import asyncio
import hashlib
import logging
import math
import secrets
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import aclosing, suppress
from threading import Lock

import psycopg

from tierline.core.errors import StoreError, describe_error
from tierline.core.store import InboxMessage, Lease, StoreNotification
from tierline.foundation.stores.postgres import notifications
from tierline.foundation.stores.postgres.binary_arrays import bytea_array
from tierline.foundation.stores.postgres.pool import (
    RETRY_DELAY,
    PostgresConnection,
    PostgresPool,
    PostgresRow,
    connection_timeout,
    decode_text,
    encode_text,
    is_writable,
)
from tierline.foundation.stores.watchers import SessionWatchers

_MessagesBySession = dict[bytes, dict[int, InboxMessage]]
_SELECT = """
    SELECT session, number, type, version, actor, payload FROM tierline.inbox
    WHERE session = ANY (%(names)b::bytea[]) ORDER BY number"""


class PostgresInboxReader:
    """Each run looks twice in every step, and nearly always finds nothing."""

    def __init__(self, pool: PostgresPool) -> None:
        self._pool = pool
        self._reading = asyncio.Lock()
        self._lock = threading.Lock()
        self._next: tuple[set[bytes], Future[_MessagesBySession]] | None = None  # The statement that has not begun.

    async def read(self, session: str) -> dict[int, InboxMessage]:
        name = encode_text(session)
        with self._lock:
            if not self._next or self._next[1].done():  # Closing the pool ends one that has not begun.
                names: set[bytes] = set()
                self._next = (names, self._pool.submit(self._read(names)))
            names, statement = self._next
            names.add(name)
        inboxes = await asyncio.wrap_future(statement)
        return dict(inboxes.get(name, {}))

    async def _read(self, names: set[bytes]) -> _MessagesBySession:
        async with self._reading:
            with self._lock:
                self._next = None
            rows = await self._pool.rows(_SELECT, {"names": bytea_array(list(names))})
        found: _MessagesBySession = {}
        for name, number, type, version, actor, payload in rows:
            found.setdefault(name, {})[number] = InboxMessage(type, version, decode_text(actor), payload)
        return found


HEARTBEAT_SECONDS = 1.0  # After six seconds without one, the schema's `alive` gives the process up.
HEARTBEAT_TIMEOUT = 6.0  # Seconds without an answer to a heartbeat, after which the listener reconnects.
INBOX_CHANNEL = "tierline_letters"

log = logging.getLogger("tierline")

# A lost heartbeat costs nothing, so none waits for the disk.
_OPEN = f"""
    SET synchronous_commit = off; SET idle_session_timeout = '30s';
    LISTEN {INBOX_CHANNEL}; LISTEN {notifications.CHANNEL};
    DELETE FROM tierline.holders WHERE token IN (
        SELECT token FROM tierline.holders WHERE beat < now() - interval '1 hour' FOR UPDATE SKIP LOCKED)"""
_HEARTBEAT = """
    WITH beaten AS (
        INSERT INTO tierline.holders VALUES (%s, pg_backend_pid(), clock_timestamp())
        ON CONFLICT (token) DO UPDATE SET backend = excluded.backend, beat = excluded.beat)
    SELECT DISTINCT session, NULL::bigint FROM tierline.inbox WHERE session = ANY (%s::bytea[])
    UNION ALL
    SELECT name, coalesce((SELECT max(seq) FROM tierline.events WHERE session = id), 0)
    FROM tierline.sessions WHERE name = ANY (%s::bytea[])"""

_RELEASE = "UPDATE tierline.sessions SET holder = NULL, claim = NULL WHERE name = %(name)s AND claim = %(claim)s"
# A promoted standby has none of the old primary's connections, so `alive` would give every holder up at once. Those
# that were alive at the end get one more heartbeat, in the name of a process of the server's own.
_FAILOVER_GRACE = """
    UPDATE tierline.holders SET beat = clock_timestamp(),
        backend = coalesce((SELECT min(pid) FROM pg_stat_activity WHERE datid ISNULL), pg_backend_pid())
    WHERE beat BETWEEN pg_last_xact_replay_timestamp() - interval '6 s' AND pg_last_xact_replay_timestamp()
    AND beat > pg_postmaster_start_time()"""


async def keep_leases_through_failover(db: PostgresConnection) -> None:
    """For each new connection, before it can take a session."""
    replayed = await (await db.execute("SELECT pg_last_xact_replay_timestamp() NOTNULL")).fetchall()
    if replayed == [(True,)] and await is_writable(db):
        with suppress(psycopg.errors.InsufficientPrivilege):  # A role that only reads takes no session.
            await db.execute(_FAILOVER_GRACE)


class PostgresListener:
    def __init__(self, pool: PostgresPool) -> None:
        self.pool = pool
        self.token = secrets.randbits(63)
        self.watchers = SessionWatchers()
        self.sender = notifications.NotificationSender(pool, self.token, self.watchers)
        self.inboxes = PostgresInboxReader(pool)
        self.holders: dict[Lease, Callable[[], None]] = {}
        self.claims: set[uuid.UUID] = set()  # Of the leases that are held or being asked for.
        self._receiver = notifications.NotificationReceiver(self.token, self.watchers, self._notify)
        self._heads: dict[str, int] = {}  # Each watched session's last `seq`, at the last heartbeat.
        self._notified: dict[str, int] = {}  # The last `seq` that its watchers were given.
        self._opening: Future[None] | None = None
        self._lock = Lock()

    async def open(self) -> None:
        """From its first success on, the connection is kept open."""
        with self._lock:
            opening = self._opening
            if not opening or (opening.done() and opening.exception()):
                opening = self.pool.submit(self._open())
                self._opening = opening
        await asyncio.wrap_future(opening)

    def release_claim(self, name: bytes, claim: uuid.UUID) -> Future[list[PostgresRow]]:
        """End a claim on a session. That is tried until it is written."""
        self.claims.discard(claim)
        return self.pool.submit(self.pool.rows(_RELEASE, {"name": name, "claim": claim}, timeout=math.inf))

    async def _open(self) -> None:
        db = await self.pool.with_retries(self._connect)
        self.pool.submit(self._stay_connected(db))

    async def _connect(self) -> PostgresConnection:
        db = await self.pool.connect()
        try:
            with connection_timeout(db):
                await db.execute(_OPEN)
            await self._heartbeat(db)
        except BaseException:
            await db.close()
            raise
        return db

    async def _stay_connected(self, db: PostgresConnection) -> None:
        try:
            while True:
                with suppress(psycopg.Error, StoreError):  # The holders will meet the error themselves.
                    if db.closed:
                        db = await self._connect()
                        self._catch_up()
                        await self.pool.retire_connections()  # They may still lead to a former primary.
                        self.pool.submit(self._repeat_lost_releases())
                    await self._listen(db)
                await db.close()
                await asyncio.sleep(RETRY_DELAY)
        finally:
            self._opening = None
            await db.close()

    async def _repeat_lost_releases(self) -> None:
        """A standby that was behind when it was promoted has leases which this process has ended."""
        query = "SELECT name, claim FROM tierline.sessions WHERE holder = %(us)s"
        for name, claim in await self.pool.rows(query, {"us": self.token}, timeout=math.inf):
            if claim not in self.claims:
                self.release_claim(name, claim)

    async def _listen(self, db: PostgresConnection) -> None:
        while True:
            async with aclosing(db.notifies(timeout=HEARTBEAT_SECONDS)) as notices:
                async for notice in notices:
                    if notice.channel == INBOX_CHANNEL:
                        self._wake_holders({notice.payload})
                    else:
                        self._receiver.receive(notice.payload)
            self._catch_up()  # A heartbeat late, so that a `seq` does not overtake the text that came before it.
            await self._heartbeat(db)

    async def _heartbeat(self, db: PostgresConnection) -> None:
        held = [encode_text(lease.session) for lease in list(self.holders)]
        watched = list(map(encode_text, self.watchers.sessions))
        with connection_timeout(db, HEARTBEAT_TIMEOUT):
            rows = await (await db.execute(_HEARTBEAT, [self.token, held, watched])).fetchall()
        self._wake_holders({_digest(name) for name, head in rows if head is None})
        self._heads = {decode_text(name): head for name, head in rows if head is not None}
        self._notified = {name: min(head, self._notified.get(name, 0)) for name, head in self._heads.items()}

    def _catch_up(self) -> None:
        for session, head in self._heads.items():
            if head > self._notified.get(session, 0):
                self._notify(session, head)

    def _notify(self, session: str, notification: StoreNotification) -> None:
        if isinstance(notification, int):
            self._notified[session] = notification
        _call_safely(lambda: self.watchers.notify(session, notification))

    def _wake_holders(self, digests: set[str]) -> None:
        if not digests:
            return
        for lease, on_message in self.holders.copy().items():
            if _digest(encode_text(lease.session)) in digests:
                _call_safely(on_message)


def _digest(name: bytes) -> str:
    return hashlib.sha256(name).hexdigest()


def _call_safely(callback: Callable[[], None]) -> None:
    """Every lease of the process depends on this connection, so no callback may break it."""
    try:
        callback()
    except Exception as error:
        log.warning("A listener to the store failed: %s", describe_error(error))
