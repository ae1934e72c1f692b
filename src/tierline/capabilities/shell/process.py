"""A shell command's process, and the buffer that keeps the start and the end of its output in bounded memory.

A command and all that it starts end together, and never outlast Tierline. None of it belongs to an event loop.
"""

import os
import re
import selectors
import signal
import subprocess
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from tierline.foundation.sandboxes.port_forwarding import PortForwarder
from tierline.foundation.sandboxes.spec import SandboxLaunch
from tierline.foundation.system.concurrency import spawn_thread

# Bytes. Together they fit in one page of a result.
HEAD = 8_000
TAIL = 20_000
MAX_KEPT_OUTPUT = 1_000_000  # Bytes, where long output is kept for the model to page through.
GRACE = 2.0  # Seconds between being asked to end and being killed.
DRAIN_SECONDS = 0.2  # For which output is still read once the command has ended.

# It waits for a line, or for the end of its input, which comes however Tierline dies. On Linux it then also finds
# those that left the group, as under setsid or timeout, by the mark that they inherited.
_REAPER_SCRIPT = """\
read -r line
kill -s KILL -- "-$1"
for file in $(grep -lsF "$2" /proc/[0-9]*/environ); do file=${file%/*}; kill -s KILL "${file#/proc/}"; done
"""
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PARTIAL_CHARACTER = re.compile(rb"(?:[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")
_CUT_MARGIN = 200  # Bytes. A cut moves this far to fall between words, since half a key would not be redacted.


class ProcessOutputBuffer:
    """One thread adds, and others take."""

    def __init__(self, head: int, tail: int) -> None:
        self._head = head
        self._tail = tail
        self._buffer = bytearray()
        self._dropped = 0
        self._lock = threading.Lock()

    def add(self, data: bytes) -> None:
        with self._lock:
            self._buffer += data
            if (excess := len(self._buffer) - self._head - self._tail) > 0:
                del self._buffer[self._head : self._head + excess]
                self._dropped += excess

    def take(self, *, whole_lines: bool = False) -> str:
        """All that has come since the last time."""
        with self._lock:
            end = len(self._buffer)
            if whole_lines:
                end = max(self._buffer.rfind(b"\n"), self._buffer.rfind(b"\r")) + 1
            elif partial := _PARTIAL_CHARACTER.search(self._buffer, max(0, end - 3)):
                end = partial.start()
            if self._dropped and end <= self._head:
                return ""
            data = bytes(self._buffer[:end])
            dropped = self._dropped
            del self._buffer[:end]
            self._dropped = 0
        if not dropped:
            return _decode_output(data)
        head = data[: max(data.rfind(b"\n", 0, self._head) + 1, self._head - _CUT_MARGIN, 0)]
        line = data.find(b"\n", self._head, self._head + _CUT_MARGIN)
        tail = data[line + 1 if line >= 0 else self._head + _CUT_MARGIN :]
        gap = f"[{dropped + len(data) - len(head) - len(tail):,} bytes left out]"
        return "\n".join(filter(None, [_decode_output(head).removesuffix("\n"), gap, _decode_output(tail)]))


def _decode_output(data: bytes) -> str:
    return _COLOUR.sub("", data.decode(errors="replace")).replace("\0", "\ufffd")


class ShellProcess:
    """`on_exit` is called once nothing of it is left, and returns what else the model has to be told.

    With the `network_prefix` that enters its private network, the ports that it listens on are forwarded.
    """

    def __init__(
        self,
        launch: SandboxLaunch,
        folder: Path,
        *,
        stdin: bool,
        on_exit: Callable[[], str] | None,
        keeps_output: bool = False,
        network_prefix: tuple[str, ...] = (),
    ) -> None:
        half = MAX_KEPT_OUTPUT // 2
        self.output = ProcessOutputBuffer(half, half) if keeps_output else ProcessOutputBuffer(HEAD, TAIL)
        self.recent = ProcessOutputBuffer(0, 4_000)
        self.exit_code: int | None = None
        self.note = ""
        self.news: list[str] = []  # Of its ports.
        self._forwarder: PortForwarder | None = None
        self._on_exit = on_exit
        self._deadline = float("inf")
        mark = f"TIERLINE_COMMAND_{uuid.uuid4().hex}"
        try:
            # In a session of its own it has no terminal, so nothing in it can wait for a password.
            self._child = subprocess.Popen(
                launch.arguments,
                bufsize=0,
                cwd=folder,
                env={**launch.environment, mark: "1"},
                pass_fds=launch.descriptors,
                stdin=subprocess.PIPE if stdin else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        finally:
            for descriptor in launch.descriptors:
                os.close(descriptor)
        with ExitStack() as undo:
            undo.enter_context(self._child)
            undo.callback(self._signal, signal.SIGKILL)
            self._reaper = _start_reaper(self._child.pid, mark)
            undo.pop_all()
        if self._child.stdin:
            os.set_blocking(self._child.stdin.fileno(), False)
        if network_prefix:
            self._forwarder = PortForwarder(self._child.pid, network_prefix, self.news.append)
        self.ended: Future[None] = spawn_thread(self._watch)

    def stop(self, grace: float = GRACE) -> None:
        """Ask it to end, and have it killed if it does not. This does not wait."""
        self._deadline = min(self._deadline, time.monotonic() + grace)

    @property
    def stopped(self) -> bool:
        return self._deadline < float("inf")

    def check_ports(self) -> None:
        if self._forwarder:
            self._forwarder.refresh()

    def take_note(self) -> str:
        note = self.note
        if note:
            self.note = ""
        return note

    def send(self, data: bytes, *, close: bool) -> int:
        """Returns how many bytes it took. Raises OSError or ValueError if its input is closed."""
        assert self._child.stdin
        sent = self._child.stdin.write(data) or 0
        if close and sent == len(data):
            self._child.stdin.close()
        return sent

    def _watch(self) -> None:
        child = self._child
        assert child.stdout
        with child, selectors.DefaultSelector() as selector:
            try:
                selector.register(child.stdout, selectors.EVENT_READ)
                while child.poll() is None and not self.stopped:
                    if not self._read(selector, child.stdout):
                        with suppress(subprocess.TimeoutExpired):
                            child.wait(0.05)
                if child.returncode is None:
                    self._signal(signal.SIGTERM)
                self._drain(selector, child.stdout, time.monotonic() + (GRACE if self.stopped else DRAIN_SECONDS))
            finally:
                self._reaper.communicate(b"\n")
                child.kill()
                if self._forwarder:
                    self._forwarder.close()
        self.note = self._on_exit() if self._on_exit else ""
        self.exit_code = 128 - child.returncode if child.returncode < 0 else child.returncode

    def _drain(self, selector: selectors.BaseSelector, pipe: IO[bytes], until: float) -> None:
        while time.monotonic() < min(until, self._deadline) and self._read(selector, pipe):
            pass

    def _read(self, selector: selectors.BaseSelector, pipe: IO[bytes]) -> bool:
        """Take what comes in a moment. Returns whether more may come."""
        if not selector.select(0.05):
            return True
        data = pipe.read(65_536)
        self.output.add(data)
        self.recent.add(data)
        return bool(data)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, number)


def _start_reaper(group: int, mark: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        ["/bin/sh", "-c", _REAPER_SCRIPT, "tierline-reaper", str(group), mark],
        cwd="/",
        env={"PATH": os.defpath, "LC_ALL": "C"},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
