"""The default store: one SQLite file, which the processes of one machine may share.

A commit takes microseconds, so it runs on the event loop. A sync takes milliseconds, so it runs on a thread, and one
serves every session that is waiting. Each append checks its lease in the transaction that makes it.
"""

import asyncio
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, closing, suppress
from datetime import datetime
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import ClassVar, NamedTuple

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
    lease_lost_error,
    page_length,
    session_busy_error,
)
from tierline.foundation.stores import summary_repair
from tierline.foundation.stores.corruption import coerce_to_text, warn_once
from tierline.foundation.stores.sqlite import database_file, summaries
from tierline.foundation.stores.sqlite.connection import SqliteConnection, vacuum_in_thread
from tierline.foundation.stores.sqlite.ledger import SqliteLedger
from tierline.foundation.stores.sqlite.liveness import LivenessFile, is_holder_alive
from tierline.foundation.stores.sqlite.memory import SqliteMemoryStore
from tierline.foundation.stores.summary_repair import SummaryRows
from tierline.foundation.stores.watchers import SessionWatchers
from tierline.foundation.system.concurrency import spawn_thread

RECORDS_PER_INSERT = 16  # Records that one statement inserts.
_SELECT_LEASED_SESSION = "SELECT id FROM sessions WHERE name = ?1 AND epoch = ?2 AND holder NOTNULL"


class SqliteAppend(NamedTuple):
    lease: Lease
    records: Sequence[StoredRecord]
    taken: Sequence[int] = ()
    summary: SessionSummary | None = None


class SqliteAppender:
    def __init__(self, access: SqliteConnection) -> None:
        self._access = access
        self._waiting: dict[asyncio.AbstractEventLoop, list[tuple[SqliteAppend, asyncio.Future[bool]]]] = {}
        # How far a journal got through an append whose caller was cancelled, and will send it again.
        self.unheard: dict[Lease, int] = {}

    def _now(self, append: SqliteAppend) -> None:
        access = self._access
        if append.taken or append.summary or not 0 < len(append.records) <= RECORDS_PER_INSERT:
            with access.transaction() as db:
                write_append(db, append)
        else:
            with access as db, access.guard:
                _insert_records(db, append.lease, append.records)
                access.commits += 1

    def alone(self, append: SqliteAppend) -> Awaitable[None]:
        return self._access.in_turn(partial(self._now, append))

    async def together(self, append: SqliteAppend) -> None:
        """In one commit with the others that this round of the event loop brings."""
        loop = asyncio.get_running_loop()
        if loop not in self._waiting:
            self._waiting[loop] = []
            loop.call_soon(self._commit, loop)
        self._waiting[loop].append((append, stored := loop.create_future()))
        try:
            await stored
        except asyncio.CancelledError:
            if append.records and not stored.cancelled() and stored.result():
                self.unheard[append.lease] = append.records[-1].seq
            raise
        if not stored.result():  # Alone, it waits for a lock, or shows whether the fault is its own.
            await self.alone(append)

    def _commit(self, loop: asyncio.AbstractEventLoop) -> None:
        waiting = [(append, stored) for append, stored in self._waiting.pop(loop) if not stored.cancelled()]
        committed = False
        if not self._access.writes_are_waiting:
            with suppress(Exception):
                with self._access.transaction() as db:
                    for append, _ in waiting:
                        write_append(db, append)
                committed = True
        for _, stored in waiting:
            stored.set_result(committed)


def write_append(db: sqlite3.Connection, append: SqliteAppend) -> None:
    """Inside a transaction."""
    lease, records, taken, summary = append
    for start in range(0, len(records), RECORDS_PER_INSERT):
        _insert_records(db, lease, records[start : start + RECORDS_PER_INSERT])
    if summary or not records:
        key = require_lease(db, lease)
    if summary:
        summaries.write_summary(db, key, summary)
    for number in taken:
        db.execute("DELETE FROM inbox WHERE number = ?", (number,))


def require_lease(db: sqlite3.Connection, lease: Lease) -> int:
    """The session's key, if the lease stands."""
    if not (found := db.execute(_SELECT_LEASED_SESSION, lease).fetchone()):
        raise lease_lost_error(lease.session)
    return int(found[0])


def _insert_records(db: sqlite3.Connection, lease: Lease, records: Sequence[StoredRecord]) -> None:
    try:
        db.execute(_insert_statement(len(records)), (*lease, *chain.from_iterable(records)))
    except sqlite3.IntegrityError:
        require_lease(db, lease)  # With the lease gone, the session's key is null, which the table refuses.
        raise


@cache
def _insert_statement(rows: int) -> str:
    return "INSERT INTO events VALUES " + ", ".join([f"(({_SELECT_LEASED_SESSION}), ?, ?, ?, ?, ?, ?, ?, ?, ?)"] * rows)


GROUP_COMMIT_THRESHOLD = 8  # Sessions running at once, from which it pays for their appends to wait for each other.
POLL_SECONDS = 0.05  # How soon a letter or an append from another process is heard of.
SHORT_BUSY_SECONDS = 2.0  # Seconds that a release or a repair waits for a lock. Both are tried again later.
LARGE_STORE_SESSIONS = 2000  # Sessions, beyond which not every sweep looks for due times that are damaged.
DUE_CHECK_SECONDS = 60.0

_ACQUIRE = """
    INSERT INTO sessions (name, epoch, holder) VALUES (?, ?, ?)
    ON CONFLICT (name) DO UPDATE SET holder = excluded.holder,
        epoch = CASE WHEN typeof(epoch) = 'integer' AND typeof(epoch + 1) = 'integer' THEN epoch + 1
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
        if store is None or (store._access.db and not path.exists()):
            store = cls._shared[path] = cls(path)
        return store

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reset()

    @property
    def notes(self) -> SqliteMemoryStore:
        return SqliteMemoryStore(self._own_access)  # Kept on self, it would be a cycle that holds the file open.

    @property
    def ledger(self) -> SqliteLedger:
        return SqliteLedger(self._own_access)

    @property
    def process_id(self) -> str | None:
        return self._presence.token if self._presence else None

    def has_ended(self, process_id: str) -> bool:
        return process_id != self.process_id and not is_holder_alive(self.path, process_id)

    def _reset(self) -> None:
        self._access = SqliteConnection(self.path)
        self._appends = SqliteAppender(self._access)
        self._presence: LivenessFile | None = None
        self._listeners: dict[Lease, Callable[[], None]] = {}
        self._unreleased: set[Lease] = set()  # Ended here, and not yet in the file. The polling thread tries again.
        self._watchers = SessionWatchers()
        self._polling = False
        self._sync_lock = threading.Lock()
        self._synced = 0
        self._next_due_check = time.monotonic()

    async def acquire(self, session: str, on_letter: Callable[[], None], *, force: bool = False) -> Lease:
        access = self._own_access()

        def attempt() -> Lease:
            with access.lock:  # No other thread may find the lease stored and not yet listened for.
                with access.transaction() as db:
                    self._presence = self._presence or LivenessFile(self.path)
                    self._presence.renew()
                    if not force and self._held(db, session):
                        raise session_busy_error(session)
                    # The first epoch is past those of a namesake that was removed.
                    (epoch,) = db.execute(_ACQUIRE, (session, time.time_ns(), self._presence.token)).fetchone()
                lease = Lease(session, epoch)
                self._listeners[lease] = on_letter
                self._start_polling()
                return lease

        return await access.in_turn(attempt)

    async def release(self, lease: Lease) -> None:
        access = self._own_access()
        with access.lock:  # The session is free here at once, and for other processes once that is written.
            self._listeners.pop(lease, None)
            self._appends.unheard.pop(lease, None)
        try:
            await access.write(lambda db: db.execute(_RELEASE, lease).close(), SHORT_BUSY_SECONDS)
        except BaseException as error:
            with access.lock:
                self._unreleased.add(lease)
                self._start_polling()
            if not isinstance(error, StoreError):
                raise

    async def held(self, session: str) -> bool:
        return await self._own_access().read(lambda db: self._held(db, session))

    async def append(
        self,
        lease: Lease,
        records: Sequence[StoredRecord],
        *,
        taken: Sequence[int] = (),
        summary: SessionSummary | None = None,
    ) -> None:
        self._own_access()
        appends = self._appends
        stored = appends.unheard.get(lease)
        append = SqliteAppend(
            lease, [one for one in records if one.seq > stored] if stored else records, taken, summary
        )
        if len(self._listeners) < GROUP_COMMIT_THRESHOLD:
            await appends.alone(append)
        else:
            await appends.together(append)
        if records:
            self._watchers.tell(lease.session, records[-1].seq)

    async def sync(self) -> None:
        try:
            await asyncio.to_thread(self._sync, self._access.commits)
        except OSError as error:
            raise self._access.failure(error) from None

    async def read(self, session: str, after: int = 0) -> Sequence[StoredRecord]:
        return await self._own_access().read(lambda db: _read_records(db, session, after))

    async def read_page(self, session: str, after: int, max_bytes: int) -> Sequence[StoredRecord]:
        def read(db: sqlite3.Connection) -> list[StoredRecord]:
            # SQLite knows the length of a blob without reading it.
            with closing(db.execute(f"SELECT coalesce(length(payload), 0) {_EVENTS}", (session, after))) as sizes:
                count = page_length((size for (size,) in sizes), max_bytes)
            return _read_records(db, session, after, count)

        return await self._own_access().read(read)

    async def post(self, session: str, letter: InboxMessage) -> int:
        def post(db: sqlite3.Connection) -> int:
            if db.execute("SELECT count(*) FROM inbox WHERE session = ?", (session,)).fetchone()[0] >= MAX_INBOX:
                raise inbox_full_error(session)
            insert = "INSERT INTO inbox VALUES (NULL, ?, ?, ?, ?, ?) RETURNING number"
            number: int = db.execute(insert, (session, *letter)).fetchone()[0]
            self._ring({session})
            return number

        return await self._own_access().write(post)

    async def inbox(self, session: str) -> dict[int, InboxMessage]:
        query = "SELECT number, type, version, actor, payload FROM inbox WHERE session = ? ORDER BY number"
        rows = await self._own_access().read(lambda db: db.execute(query, (session,)).fetchall())
        return {number: self._sound_letter(session, number, *fields) for number, *fields in rows}

    @asynccontextmanager
    async def watch(self, session: str, on_news: Callable[[StoreNotification], None]) -> AsyncIterator[None]:
        access = self._own_access()
        async with self._watchers.watch(session, on_news):
            await access.read(lambda _: self._start_polling())
            yield

    def announce(self, session: str, event: Event) -> None:
        self._watchers.tell(session, event)

    async def summary(self, session: str) -> SessionSummary | None:
        select = partial(self._own_access().read, lambda db: summaries.get_summary(db, session))
        return await summary_repair.select_summary(self.path, select, self._repair)

    async def sessions(
        self, limit: int, *, owner: str | None = None, asking: bool = False, before: tuple[datetime, str] | None = None
    ) -> Sequence[SessionSummary]:
        return await self._listed(
            lambda db, left_out: summaries.list_latest(db, limit, owner, asking, before, left_out)
        )

    async def due(self, agents: Collection[str], until: datetime, limit: int) -> Sequence[SessionSummary]:
        if time.monotonic() >= self._next_due_check:
            await self._listed(summaries.list_unreadable_due)
            if await self._own_access().read(summaries.highest_key) > LARGE_STORE_SESSIONS:
                self._next_due_check = time.monotonic() + DUE_CHECK_SECONDS
        held = partial(self._holds, cache(partial(is_holder_alive, self.path)))
        return await self._listed(lambda db, left_out: summaries.list_due(db, agents, until, limit, held, left_out))

    async def ids(self, after: str, limit: int) -> Sequence[str]:
        return await self._own_access().read(lambda db: summaries.list_ids(db, self.path, after, limit))

    async def erase(self, lease: Lease, record: StoredRecord, summary: SessionSummary) -> None:
        def erase(db: sqlite3.Connection) -> None:
            key = require_lease(db, lease)
            digests = [(old.erased().salt, key, old.seq) for old in _read_records(db, lease.session, 0)]
            db.executemany("UPDATE events SET payload = NULL, salt = ? WHERE session = ? AND seq = ?", digests)
            db.execute("DELETE FROM inbox WHERE session = ?", (lease.session,))
            write_append(db, SqliteAppend(lease, [record], (), summary))

        await self._own_access().write(erase)
        self._watchers.tell(lease.session, record.seq)

    async def remove(self, lease: Lease) -> None:
        def remove(db: sqlite3.Connection) -> None:
            key = require_lease(db, lease)
            db.execute("DELETE FROM events WHERE session = ?", (key,))
            db.execute("DELETE FROM inbox WHERE session = ?", (lease.session,))
            db.execute("DELETE FROM sessions WHERE id = ?", (key,))

        await self._own_access().write(remove)

    async def reclaim(self) -> None:
        await vacuum_in_thread(self.path)

    async def _listed(
        self, query: Callable[[sqlite3.Connection, Collection[int]], SummaryRows]
    ) -> list[SessionSummary]:
        async def select(left_out: Collection[int]) -> SummaryRows:
            return await self._own_access().read(lambda db: query(db, left_out))

        return await summary_repair.select_summaries(self.path, select, self._repair)

    async def _repair(self, key: int) -> None:
        await self._own_access().write(lambda db: summaries.repair_summary(db, key), SHORT_BUSY_SECONDS)

    def _sound_letter(self, session: str, number: int, *stored: object) -> InboxMessage:
        """With the right type in each field. Whether it still makes an event is for its reader to find out."""
        kind, version, actor, payload = stored
        letter = InboxMessage(
            coerce_to_text(kind),
            version if isinstance(version, int) else 1,
            coerce_to_text(actor),
            payload if isinstance(payload, bytes) else coerce_to_text(payload).encode(),
        )
        if letter != stored:
            warn_once(f"Message {number} in the inbox of session {session!r} in {self.path} is damaged.")
        return letter

    def _held(self, db: sqlite3.Connection, session: str) -> bool:
        found = db.execute("SELECT epoch, holder FROM sessions WHERE name = ?", (session,)).fetchone()
        return bool(found) and self._holds(partial(is_holder_alive, self.path), session, *found)

    def _holds(self, lives: Callable[[object], bool], session: str, epoch: int, holder: object) -> bool:
        if self._presence and holder == self._presence.token:
            return Lease(session, epoch) in self._listeners
        return lives(holder)

    def _sync(self, wanted: int) -> None:
        with self._sync_lock:
            if self._synced < wanted:
                covered = self._access.commits
                database_file.sync(self.path)
                self._synced = covered

    def _start_polling(self) -> None:
        if not self._polling:
            self._polling = True
            spawn_thread(self._poll)

    def _poll(self) -> None:
        """One thread looks out for all the sessions that are held or watched here, and ends when there are none."""
        version = None
        heads: dict[str, int] = {}
        while True:
            time.sleep(POLL_SECONDS)
            with self._access.lock:
                if not (self._listeners or self._watchers or self._unreleased):
                    self._polling = False
                    return
                with suppress(StoreError):
                    self._finish_releases()
                with suppress(OSError, sqlite3.Error):
                    if self._presence and self._listeners:
                        self._presence.renew()
                with suppress(StoreError), self._access as db:  # The holders will meet the error themselves.
                    self._ring({session for (session,) in db.execute("SELECT DISTINCT session FROM inbox")})
                    # That number changes only when another connection commits.
                    if self._watchers and version != (version := (db, db.execute("PRAGMA data_version").fetchone())):
                        told = heads
                        heads = summaries.last_sequence_numbers(db, self._watchers.sessions)
                        for session, seq in heads.items() - told.items():
                            self._watchers.tell(session, seq)

    def _finish_releases(self) -> None:
        if self._unreleased:
            with self._access.transaction() as db:
                db.executemany(_RELEASE, self._unreleased)
            self._unreleased.clear()

    def _ring(self, sessions: set[str]) -> None:
        for lease, on_letter in self._listeners.items() if sessions else ():
            if lease.session in sessions:
                on_letter()

    def _own_access(self) -> SqliteConnection:
        if self._access.pid != os.getpid():  # SQLite's connections and locks do not survive a fork.
            self._reset()
        return self._access


def _read_records(db: sqlite3.Connection, session: str, after: int, limit: int = -1) -> list[StoredRecord]:
    # SQLite lets any column hold any type, and some bytes are hashed as the text that is their base64.
    rows = db.execute(
        "SELECT seq, CAST(type AS TEXT), version, at, CAST(path AS TEXT), CAST(actor AS TEXT),"
        f" CAST(payload AS BLOB), CAST(salt AS BLOB), hash {_EVENTS} LIMIT ?",
        (session, after, limit),
    )
    return list(map(StoredRecord._make, rows))
