"""Duplicates SQLite's file locks, which a process loses when any of its code opens and closes the store's files.

Without those locks, another process believes that it is alone. It deletes the log that this one still writes to, or
writes at the same moment. So on Linux each connection holds locks of the same meaning, which no `close` elsewhere
drops.
"""

import os
import sys
from contextlib import suppress
from io import FileIO
from pathlib import Path

from tierline.foundation.stores.sqlite.file_locks import (
    WHOLE_FILE,
    ByteRangeLock,
    is_unsupported_error,
    open_for_locking,
)

# SQLite's file formats fix the first two. It has no use for the third.
_DATABASE_IN_USE = ByteRangeLock(0x4000_0002, 510)
_LOG_INDEX_IN_USE = ByteRangeLock(128, 1)
_WRITER_LOCK = ByteRangeLock(1024, 1)

# Closing a file here would drop the locks of the process's other connections. So it waits, with its store, for reuse.
_spare_files: dict[FileIO, Path] = {}


class SqliteLockGuard:
    """For a connection that has its log open. Entered, it shuts out other writers, or raises `BlockingIOError`."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._files: list[FileIO] = []
        self._log_index: FileIO | None = None
        if sys.platform != "linux":
            return
        try:
            real = store.resolve()
            _DATABASE_IN_USE.share(self._open(real))
            log_index = self._open(Path(f"{real}-shm"))
            _LOG_INDEX_IN_USE.share(log_index)
            self._log_index = log_index
        except OSError as error:
            self.unlock()
            if not (is_unsupported_error(error) or _is_read_only(store)):
                raise

    def __enter__(self) -> None:
        if self._log_index:
            _WRITER_LOCK.lock(self._log_index)

    def __exit__(self, *_: object) -> None:
        if self._log_index:
            _WRITER_LOCK.unlock(self._log_index)

    def unlock(self) -> None:
        """Before the connection closes, so that the last one can still move the log into the file."""
        self._log_index = None
        while self._files:
            file = self._files.pop()
            with suppress(OSError):
                WHOLE_FILE.unlock(file)
            _spare_files[file] = self._store.resolve()

    def _open(self, path: Path) -> FileIO:
        file = _take_spare_file(path) or open_for_locking(path)
        self._files.append(file)
        return file


def close_spare_files() -> None:
    """Close those that no connection can have a lock on: a store without a log has no connection."""
    for file, store in _spare_files.copy().items():
        status = _file_status(file)
        with suppress(OSError):
            if status and status.st_nlink and Path(f"{store}-wal").exists():
                continue
        if _spare_files.pop(file, None):
            file.close()


def _take_spare_file(path: Path) -> FileIO | None:
    wanted = path.stat()
    for file in _spare_files.copy():
        status = _file_status(file)
        if status and os.path.samestat(status, wanted) and _spare_files.pop(file, None):
            return file
    return None


def _file_status(file: FileIO) -> os.stat_result | None:
    try:
        return os.fstat(file.fileno())
    except (OSError, ValueError):  # A fork or another thread has closed it.
        return None


def _is_read_only(store: Path) -> bool:
    return store.exists() and not os.access(store, os.W_OK)
