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
from tierline.core.records import Record
from tierline.core.store import Lease, Letter, News, Summary, busy, inbox_full, page_length
from tierline.foundation.stores import listing, sqlite_file, sqlite_summaries
from tierline.foundation.stores.damage import as_text, warn_once
from tierline.foundation.stores.listing import ListingRows
from tierline.foundation.stores.presence import Presence, alive
from tierline.foundation.stores.sqlite_access import Access, rewrite
from tierline.foundation.stores.sqlite_appends import Append, Appends, leased, write
from tierline.foundation.stores.sqlite_ledger import SqliteLedger
from tierline.foundation.stores.sqlite_notes import SqliteNotes
from tierline.foundation.stores.watchers import Watchers
from tierline.foundation.threads import spawn

CROWD = 8  # Sessions running at once, from which it pays for their appends to wait for each other.
POLL_SECONDS = 0.05  # How soon a letter or an append from another process is heard of.
BRIEF_PATIENCE = 2.0  # Seconds that a release or a repair waits for a lock. Both are tried again later.
LARGE_STORE = 2000  # Sessions, beyond which not every sweep looks for due times that are damaged.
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
    def notes(self) -> SqliteNotes:
        return SqliteNotes(self._own_access)  # Kept on self, it would be a cycle that holds the file open.

    @property
    def ledger(self) -> SqliteLedger:
        return SqliteLedger(self._own_access)

    @property
    def process_id(self) -> str | None:
        return self._presence.token if self._presence else None

    def has_ended(self, process_id: str) -> bool:
        return process_id != self.process_id and not alive(self.path, process_id)

    def _reset(self) -> None:
        self._access = Access(self.path)
        self._appends = Appends(self._access)
        self._presence: Presence | None = None
        self._listeners: dict[Lease, Callable[[], None]] = {}
        self._unreleased: set[Lease] = set()  # Ended here, and not yet in the file. The polling thread tries again.
        self._watchers = Watchers()
        self._polling = False
        self._sync_lock = threading.Lock()
        self._synced = 0
        self._next_due_check = time.monotonic()

    async def acquire(self, session: str, on_letter: Callable[[], None], *, force: bool = False) -> Lease:
        access = self._own_access()

        def attempt() -> Lease:
            with access.lock:  # No other thread may find the lease stored and not yet listened for.
                with access.transaction() as db:
                    self._presence = self._presence or Presence(self.path)
                    self._presence.renew()
                    if not force and self._held(db, session):
                        raise busy(session)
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
            await access.write(lambda db: db.execute(_RELEASE, lease).close(), BRIEF_PATIENCE)
        except BaseException as error:
            with access.lock:
                self._unreleased.add(lease)
                self._start_polling()
            if not isinstance(error, StoreError):
                raise

    async def held(self, session: str) -> bool:
        return await self._own_access().read(lambda db: self._held(db, session))

    async def append(
        self, lease: Lease, records: Sequence[Record], *, taken: Sequence[int] = (), summary: Summary | None = None
    ) -> None:
        self._own_access()
        appends = self._appends
        stored = appends.unheard.get(lease)
        append = Append(lease, [one for one in records if one.seq > stored] if stored else records, taken, summary)
        if len(self._listeners) < CROWD:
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

    async def read(self, session: str, after: int = 0) -> Sequence[Record]:
        return await self._own_access().read(lambda db: _read(db, session, after))

    async def read_page(self, session: str, after: int, max_bytes: int) -> Sequence[Record]:
        def read(db: sqlite3.Connection) -> list[Record]:
            # SQLite knows the length of a blob without reading it.
            with closing(db.execute(f"SELECT coalesce(length(payload), 0) {_EVENTS}", (session, after))) as sizes:
                count = page_length((size for (size,) in sizes), max_bytes)
            return _read(db, session, after, count)

        return await self._own_access().read(read)

    async def post(self, session: str, letter: Letter) -> int:
        def post(db: sqlite3.Connection) -> int:
            if db.execute("SELECT count(*) FROM inbox WHERE session = ?", (session,)).fetchone()[0] >= MAX_INBOX:
                raise inbox_full(session)
            insert = "INSERT INTO inbox VALUES (NULL, ?, ?, ?, ?, ?) RETURNING number"
            number: int = db.execute(insert, (session, *letter)).fetchone()[0]
            self._ring({session})
            return number

        return await self._own_access().write(post)

    async def inbox(self, session: str) -> dict[int, Letter]:
        query = "SELECT number, type, version, actor, payload FROM inbox WHERE session = ? ORDER BY number"
        rows = await self._own_access().read(lambda db: db.execute(query, (session,)).fetchall())
        return {number: self._sound_letter(session, number, *fields) for number, *fields in rows}

    @asynccontextmanager
    async def watch(self, session: str, on_news: Callable[[News], None]) -> AsyncIterator[None]:
        access = self._own_access()
        async with self._watchers.watch(session, on_news):
            await access.read(lambda _: self._start_polling())
            yield

    def announce(self, session: str, event: Event) -> None:
        self._watchers.tell(session, event)

    async def summary(self, session: str) -> Summary | None:
        select = partial(self._own_access().read, lambda db: sqlite_summaries.one(db, session))
        return await listing.sound_row(self.path, select, self._repair)

    async def sessions(
        self, limit: int, *, owner: str | None = None, asking: bool = False, before: tuple[datetime, str] | None = None
    ) -> Sequence[Summary]:
        return await self._listed(
            lambda db, left_out: sqlite_summaries.latest(db, limit, owner, asking, before, left_out)
        )

    async def due(self, agents: Collection[str], until: datetime, limit: int) -> Sequence[Summary]:
        if time.monotonic() >= self._next_due_check:
            await self._listed(sqlite_summaries.unreadable_due)
            if await self._own_access().read(sqlite_summaries.highest_key) > LARGE_STORE:
                self._next_due_check = time.monotonic() + DUE_CHECK_SECONDS
        held = partial(self._holds, cache(partial(alive, self.path)))
        return await self._listed(lambda db, left_out: sqlite_summaries.due(db, agents, until, limit, held, left_out))

    async def ids(self, after: str, limit: int) -> Sequence[str]:
        return await self._own_access().read(lambda db: sqlite_summaries.ids(db, self.path, after, limit))

    async def erase(self, lease: Lease, record: Record, summary: Summary) -> None:
        def erase(db: sqlite3.Connection) -> None:
            key = leased(db, lease)
            digests = [(old.erased().salt, key, old.seq) for old in _read(db, lease.session, 0)]
            db.executemany("UPDATE events SET payload = NULL, salt = ? WHERE session = ? AND seq = ?", digests)
            db.execute("DELETE FROM inbox WHERE session = ?", (lease.session,))
            write(db, Append(lease, [record], (), summary))

        await self._own_access().write(erase)
        self._watchers.tell(lease.session, record.seq)

    async def remove(self, lease: Lease) -> None:
        def remove(db: sqlite3.Connection) -> None:
            key = leased(db, lease)
            db.execute("DELETE FROM events WHERE session = ?", (key,))
            db.execute("DELETE FROM inbox WHERE session = ?", (lease.session,))
            db.execute("DELETE FROM sessions WHERE id = ?", (key,))

        await self._own_access().write(remove)

    async def reclaim(self) -> None:
        await rewrite(self.path)

    async def _listed(self, query: Callable[[sqlite3.Connection, Collection[int]], ListingRows]) -> list[Summary]:
        async def select(left_out: Collection[int]) -> ListingRows:
            return await self._own_access().read(lambda db: query(db, left_out))

        return await listing.sound_rows(self.path, select, self._repair)

    async def _repair(self, key: int) -> None:
        await self._own_access().write(lambda db: sqlite_summaries.repair(db, key), BRIEF_PATIENCE)

    def _sound_letter(self, session: str, number: int, *stored: object) -> Letter:
        """With the right type in each field. Whether it still makes an event is for its reader to find out."""
        kind, version, actor, payload = stored
        letter = Letter(
            as_text(kind),
            version if isinstance(version, int) else 1,
            as_text(actor),
            payload if isinstance(payload, bytes) else as_text(payload).encode(),
        )
        if letter != stored:
            warn_once(f"Message {number} in the inbox of session {session!r} in {self.path} is damaged.")
        return letter

    def _held(self, db: sqlite3.Connection, session: str) -> bool:
        found = db.execute("SELECT epoch, holder FROM sessions WHERE name = ?", (session,)).fetchone()
        return bool(found) and self._holds(partial(alive, self.path), session, *found)

    def _holds(self, lives: Callable[[object], bool], session: str, epoch: int, holder: object) -> bool:
        if self._presence and holder == self._presence.token:
            return Lease(session, epoch) in self._listeners
        return lives(holder)

    def _sync(self, wanted: int) -> None:
        with self._sync_lock:
            if self._synced < wanted:
                covered = self._access.commits
                sqlite_file.sync(self.path)
                self._synced = covered

    def _start_polling(self) -> None:
        if not self._polling:
            self._polling = True
            spawn(self._poll)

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
                        heads = sqlite_summaries.heads(db, self._watchers.sessions)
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

    def _own_access(self) -> Access:
        if self._access.pid != os.getpid():  # SQLite's connections and locks do not survive a fork.
            self._reset()
        return self._access


def _read(db: sqlite3.Connection, session: str, after: int, limit: int = -1) -> list[Record]:
    # SQLite lets any column hold any type, and some bytes are hashed as the text that is their base64.
    rows = db.execute(
        "SELECT seq, CAST(type AS TEXT), version, at, CAST(path AS TEXT), CAST(actor AS TEXT),"
        f" CAST(payload AS BLOB), CAST(salt AS BLOB), hash {_EVENTS} LIMIT ?",
        (session, after, limit),
    )
    return list(map(Record._make, rows))
