"""Tells whether a lease's holder is alive, at once and without trusting clocks or process ids.

A holder keeps an empty file locked beside the store, and the operating system drops that lock when the process dies.
A holder is dead only if its file is unlocked or gone. If that cannot be found out, it counts as alive.
"""

import glob
import os
import re
import sqlite3
import time
import weakref
from contextlib import closing, suppress
from io import FileIO
from pathlib import Path

from tierline.foundation.stores.corruption import warn_once
from tierline.foundation.stores.sqlite.file_locks import lock_file

_TOKEN = re.compile("[0-9a-f]{16}")


class LivenessFile:
    """The file that this process keeps locked, until it drops the object or ends."""

    def __init__(self, store: Path) -> None:
        _remove_stale_holder_files(store)
        self.token = os.urandom(8).hex()
        self._store = store
        self._path = _holder_path(store, self.token)
        self._unlock = self._lock()

    def renew(self) -> None:
        """Make the file again if something has deleted it, such as a cleaner of temporary files."""
        if _is_missing(self._path) and not _is_missing(self._store):
            self._unlock()
            self._unlock = self._lock()

    def _lock(self) -> "weakref.finalize[..., LivenessFile]":
        self._path.touch(0o600)
        try:
            lock = lock_file(self._path) or _lock_through_sqlite(self._path)
        except BaseException:
            self._path.unlink(missing_ok=True)
            raise
        return weakref.finalize(self, _release_holder_file, lock, self._path, os.getpid())


def is_holder_alive(store: Path, token: object) -> bool:
    """SQLite does the probing, because it sees each kind of lock that a holder of any version takes."""
    if not isinstance(token, str) or not _TOKEN.fullmatch(token):
        return False
    path = _holder_path(store, token)
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, timeout=0)) as probe:
            probe.execute("PRAGMA schema_version")
    except (sqlite3.Error, OSError) as error:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            return True
        if _is_missing(path):
            return False
        warn_once(f"{path} cannot be checked ({error}), so its process counts as alive. If it has ended, delete that.")
        return True
    return False


def _is_missing(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _holder_path(store: Path, token: str) -> Path:
    return store.with_name(f"{store.name}-holder-{token}")


def _lock_through_sqlite(path: Path) -> sqlite3.Connection:
    """On Windows, this lock belongs to its handle, and no child inherits it."""
    lock = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except BaseException:
        lock.close()
        raise
    return lock


def _release_holder_file(lock: FileIO | sqlite3.Connection, path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the object, but the file is still its parent's.
        lock.close()
        with suppress(OSError):  # Windows refuses while another process probes it. A later sweep removes it.
            path.unlink()


def _remove_stale_holder_files(store: Path) -> None:
    """Remove the files of holders that were killed. A young one may be just about to be locked."""
    for path in store.parent.glob(f"{glob.escape(store.name)}-holder-*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > 60 and not is_holder_alive(store, path.name.rpartition("-")[2]):
                path.unlink()
