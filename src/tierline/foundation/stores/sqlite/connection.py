"""The one SQLite connection that a process's threads share in turn. Every failure is a `StoreError`.

SQLite never waits for a lock here. An attempt that meets one changes nothing, and its caller sleeps and tries again.
So the event loop goes on, and an operation that is cancelled while it waits has had no effect.
"""

import asyncio
import os
import random
import sqlite3
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from tierline.core.errors import StoreError, TierlineError
from tierline.foundation.stores.sqlite import database_file
from tierline.foundation.stores.sqlite.lock_guard import SqliteLockGuard, close_spare_files
from tierline.foundation.system.concurrency import run_in_thread

T = TypeVar("T")

FIRST_RETRY_DELAY = 0.001
LONGEST_RETRY_DELAY = 0.025

_jitter = random.SystemRandom()  # It leaves the application's seeded generator alone.


class SqliteLockedError(StoreError):
    """Another connection holds a lock that the attempt needs."""


class _SqliteWriterQueue:
    """The writes of one event loop that wait for a lock, in the order of their calls."""

    def __init__(self) -> None:
        self.tickets: deque[object] = deque()
        self.moved = asyncio.Event()

    def leave(self, ticket: object) -> None:
        self.tickets.remove(ticket)
        self.moved.set()  # All wake, so that the whole queue can be served in one round of the loop.
        self.moved = asyncio.Event()


class SqliteConnection:
    """Entered, it gives the connection. A statement outside `transaction` is a transaction of its own."""

    guard: SqliteLockGuard  # Of the connection, while there is one. Every write enters it.

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pid = os.getpid()
        self.db: sqlite3.Connection | None = None
        self.lock = threading.RLock()
        self.commits = 0
        self._close: Callable[[], object] = lambda: None
        self._queues: dict[asyncio.AbstractEventLoop, _SqliteWriterQueue] = {}
        with _registry_lock:
            _connections.add(self)

    def __enter__(self) -> sqlite3.Connection:
        self.lock.acquire()
        try:
            return self.db or self._connect()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.lock.release()
        if error is None or isinstance(error, TierlineError):
            return
        # With a damaged schema, even SQLite's own message may not be UTF-8.
        if isinstance(error, sqlite3.Error | OSError | ValueError | OverflowError):
            raise self.failure(error) from None

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self as db:
            with self.guard, db:
                db.execute("BEGIN IMMEDIATE")
                yield db
            self.commits += 1

    @property
    def writes_are_waiting(self) -> bool:
        """Whether the running event loop has writes that a new one must not overtake."""
        return bool(self._queues) and asyncio.get_running_loop() in self._queues

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return self._read_now(work)
        except SqliteLockedError:
            pass
        return await _retry_while_locked(partial(self._read_now, work), time.monotonic() + database_file.BUSY_SECONDS)

    async def write(self, work: Callable[[sqlite3.Connection], T], timeout: float | None = None) -> T:
        def attempt() -> T:
            with self.transaction() as db:
                return work(db)

        return await self.run_in_order(attempt, timeout)

    async def run_in_order(self, attempt: Callable[[], T], timeout: float | None = None) -> T:
        """Make a write after those that are waiting. With none and no lock in the way, this does not suspend."""
        if not self.writes_are_waiting:
            try:
                return attempt()
            except SqliteLockedError:
                pass
        if timeout is None:
            timeout = database_file.BUSY_SECONDS
        deadline = time.monotonic() + timeout
        loop = asyncio.get_running_loop()
        queue = self._queues.setdefault(loop, _SqliteWriterQueue())
        ticket = object()
        queue.tickets.append(ticket)
        try:
            while queue.tickets[0] is not ticket:
                await queue.moved.wait()
            return await _retry_while_locked(attempt, deadline)
        finally:
            queue.leave(ticket)
            if not queue.tickets:
                del self._queues[loop]

    def disconnect(self) -> None:
        """The next use connects again."""
        with self.lock:
            self._close()
            self.db = None

    def failure(self, error: Exception) -> StoreError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # Without its extended part.
        if code == sqlite3.SQLITE_BUSY or isinstance(error, BlockingIOError):
            return SqliteLockedError(
                f"The store {self.path} cannot be used: database is locked. Let the program that holds it go on, or "
                "end that program."
            )
        return StoreError(f"The store {self.path} cannot be used: {error}. Put that right, or name another store.")

    def _read_now(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self as db:
            return work(db)

    def _connect(self) -> sqlite3.Connection:
        db = database_file.connect(self.path)
        try:
            self.guard = SqliteLockGuard(self.path)
        except BaseException:
            db.close()
            raise
        self.db = db
        self._close = weakref.finalize(self, _close, db, self.guard, self.lock, self.pid)
        return db


async def vacuum_in_thread(path: Path) -> None:
    """Run `database_file.vacuum` off the event loop."""
    connection = SqliteConnection(path)

    def attempt() -> None:
        try:
            with connection as db, connection.guard:
                database_file.vacuum(db, path)
        finally:
            connection.disconnect()

    deadline = time.monotonic() + database_file.BUSY_SECONDS
    while True:
        try:
            return await run_in_thread(attempt)
        except SqliteLockedError:
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(LONGEST_RETRY_DELAY)


async def _retry_while_locked(attempt: Callable[[], T], deadline: float) -> T:
    delay = FIRST_RETRY_DELAY
    while True:
        try:
            return attempt()
        except SqliteLockedError:
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(delay * _jitter.uniform(0.5, 1))  # Or processes that collided once would collide again.
        delay = min(2 * delay, LONGEST_RETRY_DELAY)


def _close(db: sqlite3.Connection, guard: SqliteLockGuard, lock: "threading.RLock", owner: int) -> None:
    if os.getpid() == owner:
        with lock:
            guard.unlock()
            db.close()
            close_spare_files()


_connections = weakref.WeakSet[SqliteConnection]()
_registry_lock = threading.RLock()
_held_for_fork = ExitStack()


def _disconnect_before_fork() -> None:
    """A child would inherit SQLite's record of its locks, but not the locks. Its commits could then be lost."""
    _registry_lock.acquire()
    _held_for_fork.callback(_registry_lock.release)
    for connection in list(_connections):
        _held_for_fork.enter_context(connection.lock)
        connection.disconnect()


def _release_after_fork() -> None:
    _held_for_fork.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_disconnect_before_fork, after_in_parent=_release_after_fork, after_in_child=_release_after_fork
    )
