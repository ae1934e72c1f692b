"""One connection for all of a process's threads, which take turns at it. What goes wrong is a `StoreError`."""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tierline.core.errors import StoreError
from tierline.foundation.stores import sqlite_file


class Access:
    """Entered, it gives the connection. A statement outside `transaction` is a transaction of its own."""

    def __init__(self, path: Path) -> None:
        self.path, self.pid = path, os.getpid()
        self.db: sqlite3.Connection | None = None
        self.lock = threading.RLock()
        self.commits = 0
        self._close: Callable[[], object] = lambda: None
        with _registry_lock:
            _accesses.add(self)

    def __enter__(self) -> sqlite3.Connection:
        self.lock.acquire()
        try:
            if self.db is None:
                self.db = sqlite_file.connect(self.path)
                self._close = weakref.finalize(self, _close, self.db, self.lock, self.pid)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self.db

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.lock.release()
        if error and isinstance(error, sqlite3.Error | OSError):
            raise self.failure(error) from None

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self as db:
            with db:
                db.execute("BEGIN IMMEDIATE")
                yield db
            self.commits += 1

    def disconnect(self) -> None:
        """The next use connects again."""
        self._close()
        self.db = None

    def failure(self, error: Exception) -> StoreError:
        return StoreError(f"The store {self.path} cannot be used: {error}. Put that right, or name another store.")


def _close(db: sqlite3.Connection, lock: "threading.RLock", owner: int) -> None:
    if os.getpid() == owner:
        with lock:
            db.close()


_accesses = weakref.WeakSet[Access]()
_registry_lock = threading.RLock()
_held_for_fork = ExitStack()


def _disconnect_before_fork() -> None:
    """A child would inherit SQLite's record of its locks, but not the locks. Its commits could then be lost."""
    _registry_lock.acquire()
    _held_for_fork.callback(_registry_lock.release)
    for access in list(_accesses):
        _held_for_fork.enter_context(access.lock)
        access.disconnect()


def _release_after_fork() -> None:
    _held_for_fork.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_disconnect_before_fork, after_in_parent=_release_after_fork, after_in_child=_release_after_fork
    )
