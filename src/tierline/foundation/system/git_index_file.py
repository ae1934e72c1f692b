"""Changes the file status that git's index has cached for some entries. Git has no command for that.

The status only spares git from reading a file. Where it differs from the file's own, git compares the content.
The layout is that of gitformat-index(5), in versions 2 to 4.
"""

import hashlib
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from tierline.foundation.system.paths import nofollow_opener

_STATUS = struct.Struct(">10I")  # Two times with their nanoseconds, device, inode, mode, user, group and size.
_INODE = 5
_MODE = 6
_HAS_MORE_FLAGS = 0x40

_CachedStatus = tuple[int, ...]


def cache_status(index: Path, algorithm: str, files: Mapping[str, os.stat_result]) -> None:
    """Have git take the file with each status for the unchanged entry of that name."""

    def change(name: str, old: _CachedStatus) -> _CachedStatus:
        if not (new := files.get(name)):
            return old
        times = (*divmod(new.st_ctime_ns, 10**9), *divmod(new.st_mtime_ns, 10**9))
        fields = (*times, new.st_dev, new.st_ino, old[_MODE], new.st_uid, new.st_gid, new.st_size)
        return tuple(field & 0xFFFFFFFF for field in fields)

    _rewrite(index, algorithm, change)


def forget_status(index: Path, algorithm: str, files: Mapping[str, os.stat_result]) -> None:
    """Where git still has what `cache_status` gave it, have it look into the file again."""

    def change(name: str, old: _CachedStatus) -> _CachedStatus:
        is_ours = name in files and old[_INODE] == files[name].st_ino & 0xFFFFFFFF
        return tuple(field if at == _MODE else 0 for at, field in enumerate(old)) if is_ours else old

    _rewrite(index, algorithm, change)


def _rewrite(index: Path, algorithm: str, change: Callable[[str, _CachedStatus], _CachedStatus]) -> None:
    """Under git's own lock. Nothing changes if git holds that, or if the index cannot be understood."""
    lock = index.with_name(f"{index.name}.lock")
    size = hashlib.new(algorithm).digest_size
    with suppress(OSError, ValueError, IndexError, struct.error), lock.open("xb") as draft:
        try:
            with open(index, "rb", opener=nofollow_opener) as file:
                before = os.fstat(file.fileno())
                whole = file.read() or b""
            data = bytearray(whole[:-size])
            if whole[-size:] not in (bytes(size), hashlib.new(algorithm, data).digest()):
                raise ValueError("The index is damaged.")
            for at, name in _entries(data, size):
                _STATUS.pack_into(data, at, *change(name, _STATUS.unpack_from(data, at)))
            draft.write(data + hashlib.new(algorithm, data).digest())
            draft.flush()
            os.fsync(draft.fileno())
            lock.chmod(before.st_mode)
            # Git looks into the files that are as young as the index, and must go on doing so.
            os.utime(lock, ns=(before.st_atime_ns, before.st_mtime_ns))
            lock.rename(index)
        except BaseException:
            lock.unlink()
            raise


def _entries(data: bytearray, id_size: int) -> Iterator[tuple[int, str]]:
    """Where each begins, and its name."""
    signature, version, count = struct.unpack_from(">4sII", data)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("The index has an unknown format.")
    at = 12
    name = b""
    for _ in range(count):
        flags = at + _STATUS.size + id_size
        start = flags + (4 if data[flags] & _HAS_MORE_FLAGS else 2)
        dropped = len(name)
        if version == 4:  # A name begins as the one before it does, less so many bytes.
            dropped, start = _read_number(data, start)
        end = data.index(0, start)
        name = name[: len(name) - dropped] + data[start:end]
        yield at, os.fsdecode(name)
        at = end + 1 if version == 4 else at + (end - at + 8) // 8 * 8


def _read_number(data: bytearray, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = data[at] & 0x7F
    while data[at] & 0x80:
        at += 1
        value = (value + 1) << 7 | data[at] & 0x7F
    return value, at + 1
