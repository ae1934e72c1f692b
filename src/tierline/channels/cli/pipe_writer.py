"""Tells a shell's pipeline from a pipe that was merely left open by the program that started this one."""

import os
import sys
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc")


def is_in_pipeline(descriptor: int) -> bool:
    """Whether another command of this job holds the pipe open for writing. The programs that started it do not count.

    Only Linux can tell. Elsewhere a pipe is taken for a pipeline if a person is watching.
    """
    if sys.platform != "linux":
        return sys.stderr.isatty()
    pipe = os.fstat(descriptor)
    callers = _ancestors()
    for process in _PROC.glob("[0-9]*"):
        with suppress(OSError):
            pid = int(process.name)
            if pid not in callers and os.getsid(pid) == os.getsid(0) and _writes_to(process, pipe):
                return True
    return False


def is_inherited(descriptor: int) -> bool:
    """Whether it is the parent's standard input too, and so was not set up for this command."""
    try:
        return os.path.samestat(os.fstat(descriptor), (_PROC / str(os.getppid()) / "fd/0").stat())
    except OSError:
        return False


def _writes_to(process: Path, pipe: os.stat_result) -> bool:
    for link in (process / "fd").iterdir():
        with suppress(OSError):
            if link.lstat().st_mode & 0o200 and os.path.samestat(link.stat(), pipe):  # A link has its file's open mode.
                return True
    return False


def _ancestors() -> set[int]:
    """With this process itself."""
    found = set()
    pid = os.getpid()
    with suppress(OSError):
        while pid and pid not in found:
            found.add(pid)
            pid = int((_PROC / str(pid) / "stat").read_bytes().rpartition(b")")[2].split()[1])
    return found
