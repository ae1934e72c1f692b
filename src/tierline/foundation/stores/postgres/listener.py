"""A process's one connection for heartbeats and LISTEN. The next heartbeat finds what a notification missed."""

import asyncio
import hashlib
import logging
import math
import secrets
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import aclosing, suppress
from threading import Lock

import psycopg

from tierline.core.errors import StoreError, describe_error
from tierline.core.store import Lease, StoreNotification
from tierline.foundation.stores.postgres import notifications
from tierline.foundation.stores.postgres.inbox_reader import PostgresInboxReader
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

HEARTBEAT_SECONDS = 1.0  # Seconds. After six without one, the schema's `alive` gives the process up.
HEARTBEAT_TIMEOUT = 6.0  # Seconds without an answer to a beat, after which the line is made again.
INBOX_CHANNEL = "tierline_letters"

log = logging.getLogger("tierline")

# A lost beat costs nothing, so none waits for the disk.
_OPEN = f"""
    SET synchronous_commit = off; SET idle_session_timeout = '30s'; LISTEN {INBOX_CHANNEL};
        LISTEN {notifications.CHANNEL};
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
# who were beating at the end get one beat more, in the name of a process of the server's own.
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
    def __init__(self, database: PostgresPool) -> None:
        self.database = database
        self.token = secrets.randbits(63)
        self.watchers = SessionWatchers()
        self.sender = notifications.NotificationSender(database, self.token, self.watchers)
        self.inboxes = PostgresInboxReader(database)
        self.holders: dict[Lease, Callable[[], None]] = {}
        self.claims: set[uuid.UUID] = set()  # Of the leases that are held or being asked for.
        self._receiver = notifications.NotificationReceiver(self.token, self.watchers, self._tell)
        self._heads: dict[str, int] = {}  # At the last beat.
        self._told: dict[str, int] = {}
        self._opening: Future[None] | None = None
        self._lock = Lock()

    async def open(self) -> None:
        """From its first success on, the line is kept up."""
        with self._lock:
            opening = self._opening
            if not opening or (opening.done() and opening.exception()):
                opening = self._opening = self.database.submit(self._open())
        await asyncio.wrap_future(opening)

    def let_go(self, name: bytes, claim: uuid.UUID) -> Future[list[PostgresRow]]:
        """End a claim on a session. That is tried until it is written."""
        self.claims.discard(claim)
        return self.database.submit(self.database.rows(_RELEASE, {"name": name, "claim": claim}, patience=math.inf))

    async def _open(self) -> None:
        self.database.submit(self._keep(await self.database.patiently(self._connect)))

    async def _connect(self) -> PostgresConnection:
        db = await self.database.connect()
        try:
            with connection_timeout(db):
                await db.execute(_OPEN)
            await self._beat(db)
        except BaseException:
            await db.close()
            raise
        return db

    async def _keep(self, db: PostgresConnection) -> None:
        try:
            while True:
                with suppress(psycopg.Error, StoreError):  # The holders will meet the error themselves.
                    if db.closed:
                        db = await self._connect()
                        self._catch_up()
                        await self.database.retire_connections()  # They may still lead to a former primary.
                        self.database.submit(self._repeat_lost_releases())
                    await self._listen(db)
                await db.close()
                await asyncio.sleep(RETRY_DELAY)
        finally:
            self._opening = None
            await db.close()

    async def _repeat_lost_releases(self) -> None:
        """A standby that was behind when it was promoted has leases which this process has ended."""
        query = "SELECT name, claim FROM tierline.sessions WHERE holder = %(us)s"
        for name, claim in await self.database.rows(query, {"us": self.token}, patience=math.inf):
            if claim not in self.claims:
                self.let_go(name, claim)

    async def _listen(self, db: PostgresConnection) -> None:
        while True:
            async with aclosing(db.notifies(timeout=HEARTBEAT_SECONDS)) as notices:
                async for notice in notices:
                    if notice.channel == INBOX_CHANNEL:
                        self._ring({notice.payload})
                    else:
                        self._receiver.hear(notice.payload)
            self._catch_up()  # A beat late, so that a `seq` does not overtake the text that came before it.
            await self._beat(db)

    async def _beat(self, db: PostgresConnection) -> None:
        held = [encode_text(lease.session) for lease in list(self.holders)]
        followed = list(map(encode_text, self.watchers.sessions))
        with connection_timeout(db, HEARTBEAT_TIMEOUT):
            rows = await (await db.execute(_HEARTBEAT, [self.token, held, followed])).fetchall()
        self._ring({_digest(name) for name, head in rows if head is None})
        self._heads = {decode_text(name): head for name, head in rows if head is not None}
        self._told = {name: min(head, self._told.get(name, 0)) for name, head in self._heads.items()}

    def _catch_up(self) -> None:
        for session, head in self._heads.items():
            if head > self._told.get(session, 0):
                self._tell(session, head)

    def _tell(self, session: str, heard: StoreNotification) -> None:
        if isinstance(heard, int):
            self._told[session] = heard
        _call_safely(lambda: self.watchers.tell(session, heard))

    def _ring(self, digests: set[str]) -> None:
        for lease, on_letter in self.holders.copy().items() if digests else ():
            if _digest(encode_text(lease.session)) in digests:
                _call_safely(on_letter)


def _digest(name: bytes) -> str:
    return hashlib.sha256(name).hexdigest()


def _call_safely(callback: Callable[[], None]) -> None:
    """Every lease of the process hangs on this line, so no listener may break it."""
    try:
        callback()
    except Exception as error:
        log.warning("A listener to the store failed: %s", describe_error(error))
