"""The default store: one SQLite file, which the processes of one machine may share.

A commit takes microseconds, so it runs on the event loop. A sync takes milliseconds, so it runs on a thread, and one
serves every session that is waiting.
"""

import asyncio
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, closing, suppress
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import ClassVar

from tierline.core.errors import StoreError
from tierline.core.events import Event
from tierline.core.limits import MAX_INBOX
from tierline.core.records import StoredRecord
from tierline.core.store import (
    InboxMessage,
    Lease,
    SessionSummary,
    StoreNotification,
    inbox_full_error,
    page_length,
    session_busy_error,
)
from tierline.foundation.stores import summary_repair
from tierline.foundation.stores.corruption import coerce_to_text, warn_once
from tierline.foundation.stores.sqlite import database_file, summaries
from tierline.foundation.stores.sqlite.appender import SqliteAppend, SqliteAppender, require_lease, write_append
from tierline.foundation.stores.sqlite.connection import SqliteConnection, vacuum_in_thread
from tierline.foundation.stores.sqlite.ledger import SqliteLedger
from tierline.foundation.stores.sqlite.liveness import LivenessFile, is_holder_alive
from tierline.foundation.stores.sqlite.mailbox import SqliteMailbox, forget_session
from tierline.foundation.stores.sqlite.memory import SqliteMemoryStore
from tierline.foundation.stores.summary_repair import SummaryRows
from tierline.foundation.stores.watchers import SessionWatchers
from tierline.foundation.system.concurrency import spawn_thread

GROUP_COMMIT_THRESHOLD = 8  # Sessions running at once, from which it pays for their appends to wait for each other.
POLL_SECONDS = 0.05  # How soon an inbox message or an append from another process is noticed.
SHORT_BUSY_SECONDS = 2.0  # How long a release or a repair waits for a lock. Both are tried again later.
LARGE_STORE_SESSIONS = 2000  # With more, damaged due times are looked for only every `DUE_CHECK_SECONDS`.
DUE_CHECK_SECONDS = 60.0

# The step of two tells this process from one that knows no tenants, which a trigger refuses.
_ACQUIRE = """
    INSERT INTO sessions (name, epoch, holder) VALUES (?, ?, ?)
    ON CONFLICT (name) DO UPDATE SET holder = excluded.holder,
        epoch = CASE WHEN typeof(epoch) = 'integer' AND typeof(epoch + 2) = 'integer' THEN epoch + 2
            ELSE excluded.epoch END
    RETURNING epoch"""
_RELEASE = "UPDATE sessions SET holder = NULL WHERE name = ? AND epoch = ?"
_EVENTS = "FROM events WHERE session = (SELECT id FROM sessions WHERE name = ?) AND seq > ? ORDER BY seq"


class SqliteStore:
    leases_lapse = False
    _shared: ClassVar[weakref.WeakValueDictionary[Path, "SqliteStore"]] = weakref.WeakValueDictionary()

    @classmethod
    def at(cls, path: Path) -> "SqliteStore":
        """The one store of this process for `path`, so that its agents share a connection and its syncs."""
        store = cls._shared.get(path)
        if store is None or (store._connection.db and not path.exists()):
            store = cls(path)
            cls._shared[path] = store
        return store

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reset()

    @property
    def notes(self) -> SqliteMemoryStore:
        return SqliteMemoryStore(self._get_connection)  # Kept on self, it would be a cycle that holds the file open.

    @property
    def ledger(self) -> SqliteLedger:
        return SqliteLedger(self._get_connection)

    @property
    def signals(self) -> SqliteMailbox:
        return SqliteMailbox(self._get_connection, self.sync)

    @property
    def process_id(self) -> str | None:
        return self._liveness.token if self._liveness else None

    def has_ended(self, process_id: str) -> bool:
        return process_id != self.process_id and not is_holder_alive(self.path, process_id)

    def _reset(self) -> None:
        self._connection = SqliteConnection(self.path)
        self._appender = SqliteAppender(self._connection)
        self._liveness: LivenessFile | None = None
        self._leases: dict[Lease, Callable[[], None]] = {}  # Those held here, each with its inbox callback.
        self._unreleased: set[Lease] = set()  # Ended here, and not yet in the file. The polling thread tries again.
        self._watchers = SessionWatchers()
        self._polling = False
        self._sync_lock = threading.Lock()
        self._synced = 0
        self._next_due_check = time.monotonic()

    async def acquire(self, session: str, on_letter: Callable[[], None], *, force: bool = False) -> Lease:
        connection = self._get_connection()

        def attempt() -> Lease:
            with connection.lock:  # No other thread may find the lease in the file and not yet in `_leases`.
                with connection.transaction() as db:
                    self._liveness = self._liveness or LivenessFile(self.path)
                    self._liveness.renew()
                    if not force and self._is_held(db, session):
                        raise session_busy_error(session)
                    # The first epoch is past those of a removed session of the same name.
                    (epoch,) = db.execute(_ACQUIRE, (session, time.time_ns(), self._liveness.token)).fetchone()
                lease = Lease(session, epoch)
                self._leases[lease] = on_letter
                self._start_polling()
                return lease

        return await connection.run_in_order(attempt)

    async def release(self, lease: Lease) -> None:
        connection = self._get_connection()
        with connection.lock:  # The session is free here at once, and for other processes once that is written.
            self._leases.pop(lease, None)
            self._appender.unacknowledged.pop(lease, None)
        try:
            await connection.write(lambda db: db.execute(_RELEASE, lease).close(), SHORT_BUSY_SECONDS)
        except BaseException as error:
            with connection.lock:
                self._unreleased.add(lease)
                self._start_polling()
            if not isinstance(error, StoreError):
                raise

    async def held(self, session: str) -> bool:
        return await self._get_connection().read(lambda db: self._is_held(db, session))

    async def append(
        self,
        lease: Lease,
        records: Sequence[StoredRecord],
        *,
        taken: Sequence[int] = (),
        summary: SessionSummary | None = None,
    ) -> None:
        self._get_connection()  # After a fork, this replaces the appender too.
        append = SqliteAppend(lease, records, taken, summary)
        if last_stored := self._appender.unacknowledged.get(lease):
            append = append._replace(records=[record for record in records if record.seq > last_stored])
        if len(self._leases) < GROUP_COMMIT_THRESHOLD:
            await self._appender.commit_alone(append)
        else:
            await self._appender.commit_in_group(append)
        if records:
            self._watchers.notify(lease.session, records[-1].seq)

    async def sync(self) -> None:
        try:
            await asyncio.to_thread(self._sync, self._connection.commits)
        except OSError as error:
            raise self._connection.failure(error) from None

    async def read(self, session: str, after: int = 0) -> Sequence[StoredRecord]:
        return await self._get_connection().read(lambda db: _read_records(db, session, after))

    async def read_page(self, session: str, after: int, max_bytes: int) -> Sequence[StoredRecord]:
        def read(db: sqlite3.Connection) -> list[StoredRecord]:
            # SQLite knows the length of a blob without reading it.
            with closing(db.execute(f"SELECT coalesce(length(payload), 0) {_EVENTS}", (session, after))) as sizes:
                count = page_length((size for (size,) in sizes), max_bytes)
            return _read_records(db, session, after, count)

        return await self._get_connection().read(read)

    async def post(self, session: str, letter: InboxMessage) -> int:
        def post(db: sqlite3.Connection) -> int:
            if db.execute("SELECT count(*) FROM inbox WHERE session = ?", (session,)).fetchone()[0] >= MAX_INBOX:
                raise inbox_full_error(session)
            insert = "INSERT INTO inbox VALUES (NULL, ?, ?, ?, ?, ?) RETURNING number"
            number: int = db.execute(insert, (session, *letter)).fetchone()[0]
            self._wake_holders({session})
            return number

        return await self._get_connection().write(post)

    async def inbox(self, session: str) -> dict[int, InboxMessage]:
        query = "SELECT number, type, version, actor, payload FROM inbox WHERE session = ? ORDER BY number"
        rows = await self._get_connection().read(lambda db: db.execute(query, (session,)).fetchall())
        return {number: self._salvage_message(session, number, *fields) for number, *fields in rows}

    @asynccontextmanager
    async def watch(self, session: str, on_news: Callable[[StoreNotification], None]) -> AsyncIterator[None]:
        connection = self._get_connection()
        async with self._watchers.watch(session, on_news):
            await connection.read(lambda _: self._start_polling())
            yield

    def announce(self, session: str, event: Event) -> None:
        self._watchers.notify(session, event)

    async def summary(self, session: str) -> SessionSummary | None:
        select = partial(self._get_connection().read, lambda db: summaries.get_summary(db, session))
        return await summary_repair.select_summary(self.path, select, self._repair)

    async def sessions(
        self, limit: int, *, owner: str | None = None, asking: bool = False, before: tuple[datetime, str] | None = None
    ) -> Sequence[SessionSummary]:
        return await self._list(lambda db, excluded: summaries.list_latest(db, limit, owner, asking, before, excluded))

    async def tenant_sessions(
        self,
        tenant: str | None,
        limit: int,
        *,
        owner: str | None = None,
        asking: bool = False,
        before: tuple[datetime, str] | None = None,
    ) -> Sequence[SessionSummary]:
        return await self._list(
            lambda db, excluded: summaries.list_latest(db, limit, owner, asking, before, excluded, tenant or "")
        )

    async def due(self, agents: Collection[str], until: datetime, limit: int) -> Sequence[SessionSummary]:
        if time.monotonic() >= self._next_due_check:
            await self._list(summaries.list_unreadable_due)
            if await self._get_connection().read(summaries.highest_key) > LARGE_STORE_SESSIONS:
                self._next_due_check = time.monotonic() + DUE_CHECK_SECONDS
        held = partial(self._is_holding, cache(partial(is_holder_alive, self.path)))
        return await self._list(lambda db, excluded: summaries.list_due(db, agents, until, limit, held, excluded))

    async def ids(self, after: str, limit: int) -> Sequence[str]:
        return await self._get_connection().read(lambda db: summaries.list_ids(db, self.path, after, limit))

    async def erase(self, lease: Lease, record: StoredRecord, summary: SessionSummary) -> None:
        def erase(db: sqlite3.Connection) -> None:
            key = require_lease(db, lease)
            digests = [(old.erased().salt, key, old.seq) for old in _read_records(db, lease.session, 0)]
            db.executemany("UPDATE events SET payload = NULL, salt = ? WHERE session = ? AND seq = ?", digests)
            db.execute("DELETE FROM inbox WHERE session = ?", (lease.session,))
            forget_session(db, lease.session)
            write_append(db, SqliteAppend(lease, [record], (), summary))

        await self._get_connection().write(erase)
        self._watchers.notify(lease.session, record.seq)

    async def remove(self, lease: Lease) -> None:
        def remove(db: sqlite3.Connection) -> None:
            key = require_lease(db, lease)
            db.execute("DELETE FROM events WHERE session = ?", (key,))
            db.execute("DELETE FROM inbox WHERE session = ?", (lease.session,))
            db.execute("DELETE FROM sessions WHERE id = ?", (key,))
            forget_session(db, lease.session)

        await self._get_connection().write(remove)

    async def reclaim(self) -> None:
        await vacuum_in_thread(self.path)

    async def _list(self, query: Callable[[sqlite3.Connection, Collection[int]], SummaryRows]) -> list[SessionSummary]:
        async def select(excluded: Collection[int]) -> SummaryRows:
            return await self._get_connection().read(lambda db: query(db, excluded))

        return await summary_repair.select_summaries(self.path, select, self._repair)

    async def _repair(self, key: int) -> None:
        await self._get_connection().write(lambda db: summaries.repair_summary(db, key), SHORT_BUSY_SECONDS)

    def _salvage_message(self, session: str, number: int, *stored: object) -> InboxMessage:
        """With the right type in each field. Whether it still makes an event is for its reader to find out."""
        kind, version, actor, payload = stored
        message = InboxMessage(
            coerce_to_text(kind),
            version if isinstance(version, int) else 1,
            coerce_to_text(actor),
            payload if isinstance(payload, bytes) else coerce_to_text(payload).encode(),
        )
        if message != stored:
            warn_once(f"Message {number} in the inbox of session {session!r} in {self.path} is damaged.")
        return message

    def _is_held(self, db: sqlite3.Connection, session: str) -> bool:
        found = db.execute("SELECT epoch, holder FROM sessions WHERE name = ?", (session,)).fetchone()
        return bool(found) and self._is_holding(partial(is_holder_alive, self.path), session, *found)

    def _is_holding(self, is_alive: Callable[[object], bool], session: str, epoch: int, holder: object) -> bool:
        if self._liveness and holder == self._liveness.token:
            return Lease(session, epoch) in self._leases
        return is_alive(holder)

    def _sync(self, wanted: int) -> None:
        with self._sync_lock:
            if self._synced < wanted:
                covered = self._connection.commits
                database_file.sync(self.path)
                self._synced = covered

    def _start_polling(self) -> None:
        if not self._polling:
            self._polling = True
            spawn_thread(self._poll)

    def _poll(self) -> None:
        """One thread polls for all the sessions that are held or watched here, and ends when there are none."""
        version = None
        heads: dict[str, int] = {}
        while True:
            time.sleep(POLL_SECONDS)
            with self._connection.lock:
                if not (self._leases or self._watchers or self._unreleased):
                    self._polling = False
                    return
                with suppress(StoreError):
                    self._finish_releases()
                with suppress(OSError, sqlite3.Error):
                    if self._liveness and self._leases:
                        self._liveness.renew()
                with suppress(StoreError), self._connection as db:  # The holders will meet the error themselves.
                    self._wake_holders({session for (session,) in db.execute("SELECT DISTINCT session FROM inbox")})
                    if not self._watchers:
                        continue
                    # That number changes only when another connection commits.
                    current_version = (db, db.execute("PRAGMA data_version").fetchone())
                    if current_version != version:
                        version = current_version
                        current_heads = summaries.last_sequence_numbers(db, self._watchers.sessions)
                        for session, seq in current_heads.items() - heads.items():
                            self._watchers.notify(session, seq)
                        heads = current_heads

    def _finish_releases(self) -> None:
        if self._unreleased:
            with self._connection.transaction() as db:
                db.executemany(_RELEASE, self._unreleased)
            self._unreleased.clear()

    def _wake_holders(self, sessions: set[str]) -> None:
        if not sessions:
            return
        for lease, on_message in self._leases.items():
            if lease.session in sessions:
                on_message()

    def _get_connection(self) -> SqliteConnection:
        if self._connection.pid != os.getpid():  # SQLite's connections and locks do not survive a fork.
            self._reset()
        return self._connection


def _read_records(db: sqlite3.Connection, session: str, after: int, limit: int = -1) -> list[StoredRecord]:
    # SQLite lets any column hold any type, and some bytes are hashed as the text that is their base64.
    rows = db.execute(
        "SELECT seq, CAST(type AS TEXT), version, at, CAST(path AS TEXT), CAST(actor AS TEXT),"
        f" CAST(payload AS BLOB), CAST(salt AS BLOB), hash {_EVENTS} LIMIT ?",
        (session, after, limit),
    )
    return list(map(StoredRecord._make, rows))
