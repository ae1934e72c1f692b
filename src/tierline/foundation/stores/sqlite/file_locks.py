"""File locks that belong to one open file, and not to the process.

A process loses its POSIX locks on a file when any of its code closes that file, as a backup or a checksum does. These
locks stay. They still conflict with POSIX locks, which are the kind that SQLite takes and looks for.
"""

import errno
import os
import struct
import sys
import weakref
from functools import cache
from importlib import import_module
from io import FileIO
from pathlib import Path
from types import ModuleType

_F_OFD_SETLK = 37  # Linux's. A Python that was built with old headers has no name for it.
_F_RDLCK = 0
_F_WRLCK = 1
_F_UNLCK = 2
_FLOCK = struct.Struct("hhqqi4x")
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)

_open_files = weakref.WeakSet[FileIO]()


@cache
def _fcntl() -> ModuleType:
    try:
        return import_module("fcntl")
    except ImportError:  # Windows has none.
        raise OSError(errno.ENOSYS, "This system has no fcntl") from None


class ByteRangeLock:
    """Bytes that Linux can lock for one open file. A conflict raises `BlockingIOError`. A length of 0 has no end."""

    def __init__(self, start: int, length: int) -> None:
        self._shared = _FLOCK.pack(_F_RDLCK, os.SEEK_SET, start, length, 0)
        self._exclusive = _FLOCK.pack(_F_WRLCK, os.SEEK_SET, start, length, 0)
        self._unlocked = _FLOCK.pack(_F_UNLCK, os.SEEK_SET, start, length, 0)

    def share(self, file: FileIO) -> None:
        _fcntl().fcntl(file, _F_OFD_SETLK, self._shared)

    def lock(self, file: FileIO) -> None:
        _fcntl().fcntl(file, _F_OFD_SETLK, self._exclusive)

    def unlock(self, file: FileIO) -> None:
        _fcntl().fcntl(file, _F_OFD_SETLK, self._unlocked)


WHOLE_FILE = ByteRangeLock(0, 0)


class _LockableFile(FileIO):
    def __del__(self) -> None:
        """It may have to stay open until the process ends, which deserves no warning."""
        self.close()


def open_for_locking(path: Path) -> FileIO:
    """No child process keeps the file open, so its locks end with this process."""
    file = _LockableFile(path, "r+")
    _open_files.add(file)
    return file


def lock_file(path: Path) -> FileIO | None:
    """Lock a whole file until the result is closed. Returns None where the system has no such lock."""
    if sys.platform == "win32":
        return None
    file = open_for_locking(path)
    try:
        if sys.platform == "linux":  # Its flock does not conflict with POSIX locks. That of macOS and the BSDs does.
            WHOLE_FILE.lock(file)
        else:
            fcntl = _fcntl()
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if is_unsupported_error(error):
            return None
        raise
    return file


def is_unsupported_error(error: OSError) -> bool:
    """Whether the kernel or the file system lacks the operation."""
    return error.errno in _UNSUPPORTED


def _close_in_child() -> None:
    for file in list(_open_files):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
