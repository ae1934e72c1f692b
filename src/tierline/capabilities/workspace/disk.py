"""Safe file reads and atomic writes. Only regular files are opened, and never through a link.

Files are replaced whole, and all of them or none. Paths that come here are already resolved. A background command
could put a link in one after it was checked, so each folder on the way is opened without following links, and the
work is done relative to the last.
"""

import os
import stat
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tierline.core.errors import ToolError
from tierline.core.limits import MAX_TEXT
from tierline.foundation.system.paths import OPEN_NOFOLLOW, OPEN_NONBLOCK

MAX_FILE = MAX_TEXT  # Bytes. No character takes less than one, so the text of any such file fits in a result.

_OPEN_FOLDER_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | getattr(os, "O_DIRECTORY", 0) | OPEN_NOFOLLOW

# Shared by every workspace in the process, since two may overlap. A fixed number needs no cleaning up.
_LOCKS = tuple(threading.Lock() for _ in range(64))


@dataclass(frozen=True, slots=True)
class FileWrite:
    """A file's bytes as they were found and as they are to be. None means that there is no file."""

    before: bytes | None
    after: bytes | None
    mode: int | None = None  # By default an existing file keeps its own, and a new one follows the umask.


class FileWriteError(Exception):
    """Nothing was changed, because of the file `real`. The reason is this error's cause."""

    def __init__(self, real: Path) -> None:
        self.real = real


@contextmanager
def lock_files(reals: Iterable[Path]) -> Iterator[None]:
    """Held from reading files until their new content is in place. One order for all rules out a deadlock."""
    with ExitStack() as held:
        for number in sorted({hash(str(real).casefold()) % len(_LOCKS) for real in reals}):
            held.enter_context(_LOCKS[number])
        yield


def load(real: Path) -> bytes:
    with _FileInOpenFolder(real) as file:
        return file.load()


def check_writable(real: Path, data: bytes | None) -> None:
    _require_within_limit(data or b"")
    with _FileInOpenFolder(real) as file:
        file.stat_if_writable()


def commit(writes: Mapping[Path, FileWrite]) -> None:
    """Whatever can fail for lack of room or rights is done first. Then come the renames, which can be undone."""
    with ExitStack() as stack:
        files = {real: stack.enter_context(_FileInOpenFolder(real)) for real in writes}
        # New names appear before old ones go, so a move that is cut short loses nothing.
        order = sorted(writes, key=lambda real: writes[real].after is None)
        temps = {}
        backups = {}
        done = list[Path]()
        try:
            for real in order:
                temps[real] = files[real].write_temp(writes[real].after, writes[real].mode)
                backups[real] = files[real].write_temp(writes[real].before, None) if real != order[-1] else None
            for real in order:
                files[real].check_unchanged(writes[real].before)
            for real in order:
                files[real].replace_with(temps[real])
                done.append(real)
        except (OSError, ToolError) as error:
            _undo([(files[each], backups[each]) for each in reversed(done)])
            raise FileWriteError(real) from error


def _undo(backups: list[tuple["_FileInOpenFolder", str | None]]) -> None:
    failed = []
    for file, backup in backups:
        try:
            file.replace_with(backup)
        except OSError:
            failed.append(file.real.name)
    if failed:
        raise ToolError(f"A write failed, and {', '.join(failed)} could not be put back. Read them.", outcome="unknown")


class _FileInOpenFolder(ExitStack):
    """A file's name in its opened folder. On leaving, unused temporary files and new folders are removed."""

    def __init__(self, real: Path) -> None:
        super().__init__()
        self.real = real
        self._folder: int | None = None  # Windows cannot open one, and goes by whole paths.
        self._name = str(real)

    def load(self) -> bytes:
        self._open(create=False)
        _require_regular(os.stat(self._name, dir_fd=self._folder))
        with open(self._name, "rb", opener=self._opener) as file:
            data = file.read(MAX_FILE + 1) or b""
        if len(data) > MAX_FILE:
            raise ToolError(f"it is larger than the limit of {MAX_FILE:,} bytes. Ask for an extract of it.")
        return data

    def check_unchanged(self, expected: bytes | None) -> None:
        """The locks hold only within this process, so look again at the last moment."""
        if (self.load() if self.stat_if_writable() else None) != expected:
            raise ToolError("another program changed it just now. Read it, and try again.")

    def write_temp(self, data: bytes | None, mode: int | None) -> str | None:
        if data is None:
            return None
        _require_within_limit(data)
        self._open(create=True)
        existing = self.stat_if_writable()
        mode = stat.S_IMODE(existing.st_mode) if existing and mode is None else mode
        name = str(Path(self._name).with_name(f".tierline-{os.urandom(8).hex()}.tmp"))
        self.callback(_remove, name, self._folder)
        # The system applies the umask to a new file. Any other is private until it has its mode.
        initial = 0o666 if mode is None else 0o600
        with open(name, "xb", opener=lambda path, flags: self._opener(path, flags, initial)) as file:
            file.write(data)
            file.flush()
            if sys.platform != "win32" and mode is not None:
                with suppress(OSError):  # Only root may give a file away.
                    os.fchown(file.fileno(), *((existing.st_uid, existing.st_gid) if existing else (-1, -1)))
                os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
        return name

    def replace_with(self, temp: str | None) -> None:
        if temp is None:
            os.unlink(self._name, dir_fd=self._folder)
        else:
            os.replace(temp, self._name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        # Make that survive a power cut, where the system can. It has happened either way.
        with suppress(OSError):
            folder = self._opener(str(Path(self._name).parent), os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def _opener(self, name: str, flags: int, mode: int = 0o666) -> int:
        return os.open(name, flags | OPEN_NOFOLLOW | OPEN_NONBLOCK, mode, dir_fd=self._folder)

    def _open(self, *, create: bool) -> None:
        if sys.platform == "win32":
            if create:
                self.real.parent.mkdir(parents=True, exist_ok=True)
        elif self._folder is None:
            folder = os.open(self.real.anchor, _OPEN_FOLDER_FLAGS)
            self._name = self.real.name
            try:
                for part in self.real.parent.parts[1:]:
                    if create and not os.access(part, os.F_OK, dir_fd=folder):
                        with suppress(FileExistsError):
                            os.mkdir(part, dir_fd=folder)
                            self.callback(_remove_if_empty, part, os.dup(folder))
                    parent = folder
                    folder = os.open(part, _OPEN_FOLDER_FLAGS, dir_fd=parent)
                    os.close(parent)
            finally:
                self.callback(os.close, folder)
            self._folder = folder

    def stat_if_writable(self) -> os.stat_result | None:
        try:
            self._open(create=False)
            status = os.stat(self._name, dir_fd=self._folder, follow_symlinks=False)
        except FileNotFoundError:
            return None
        _require_regular(status)
        # A rename ignores the file's own permissions, and os.access says yes to whatever root asks.
        if not status.st_mode & 0o222 or not os.access(self._name, os.W_OK, dir_fd=self._folder):
            raise ToolError("it is read-only. Use another file, or ask for this one to be made writable.")
        return status


def _require_within_limit(data: bytes) -> None:
    if len(data) > MAX_FILE:
        raise ToolError(f"it would be larger than the limit of {MAX_FILE:,} bytes. Split it into several files.")


def _require_regular(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise ToolError("it is a folder. Name a file in it.")
    if not stat.S_ISREG(status.st_mode):
        raise ToolError("it is a pipe, socket or device. Name a regular file.")


def _remove(name: str, folder: int | None) -> None:
    with suppress(OSError):
        os.unlink(name, dir_fd=folder)


def _remove_if_empty(name: str, folder: int) -> None:
    with suppress(OSError):
        os.rmdir(name, dir_fd=folder)
    os.close(folder)
