"""Makes the ports that a sandboxed process listens on reachable on the user's own 127.0.0.1, for as long as it runs.

Connections go inwards only: nothing in the sandbox gets a way out. This is for Linux.
"""

import functools
import os
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tierline.foundation.system.concurrency import spawn_thread

MAX_PORTS = 20  # Of one process.
MAX_CONNECTIONS = 200  # To one process, at a time.
POLL_SECONDS = 0.2

_LISTENING = "0A"
# A socket stays in the network in which it was made. So this makes them in the sandbox's, and hands them out.
_SOCKET_MAKER = """\
import socket
channel = socket.socket(fileno=0)
while family := channel.recv(1):
    with socket.socket(family[0]) as made:
        socket.send_fds(channel, [family], [made.fileno()])
"""
# Resolved now, because the link in a virtual environment may lie where a command can change it.
_PYTHON = os.path.realpath(sys.executable)


class PortForwarder:
    """`enter` is the command prefix that starts a program in the sandbox's network. `tell` gets each piece of news."""

    def __init__(self, pid: int, enter: tuple[str, ...], tell: Callable[[str], None]) -> None:
        self._pid = pid
        self._enter = enter
        self._tell = tell
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._is_own: dict[str, bool] = {}  # For each listening socket's inode.
        self._hosts: dict[int, str] = {}  # For each port, the address that it has in the sandbox.
        self._servers: dict[int, socket.socket] = {}
        self._connections: set[socket.socket] = set()
        self._told: dict[int, str] = {}
        self._maker: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        spawn_thread(self._watch)

    def refresh(self) -> None:
        """Follow the process's ports as they are now."""
        with self._lock:
            self._hosts = {} if self._closed.is_set() else self._own_ports()
            for port in self._servers.keys() - self._hosts.keys():
                _close(self._servers.pop(port))
            for port in sorted(self._hosts.keys() - self._servers.keys()):
                if (news := self._listen(port)) != self._told.get(port):
                    self._told[port] = news
                    self._tell(news)

    def close(self) -> None:
        self._closed.set()
        self.refresh()
        with self._lock:
            for connection in self._connections.copy():
                _shut_down(connection)
            if self._maker:
                process, channel = self._maker
                self._maker = None
                channel.close()
                process.kill()
                process.wait()

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            self.refresh()

    def _own_ports(self) -> dict[int, str]:
        """The session's other commands listen in the same network."""
        listening = list(_listening_sockets(self._pid))
        if any(inode not in self._is_own for inode, _, _ in listening):
            held = _open_files(self._pid)
            self._is_own = {inode: f"socket:[{inode}]" in held for inode, _, _ in listening}
        ports = {port: host for inode, host, port in listening if self._is_own[inode]}
        return dict(sorted(ports.items())[:MAX_PORTS])

    def _listen(self, port: int) -> str:
        try:
            self._servers[port] = server = socket.create_server(("127.0.0.1", port))
        except OSError:
            return f"Port {port} is taken outside the sandbox, so this server cannot be opened there. Use another port."
        spawn_thread(lambda: self._accept(server, port))
        return f"Port {port} is open outside the sandbox too, at http://127.0.0.1:{port}, while this process runs."

    def _accept(self, server: socket.socket, port: int) -> None:
        with suppress(OSError):
            while True:
                client, _ = server.accept()
                if len(self._connections) >= MAX_CONNECTIONS:
                    client.close()
                    continue
                self._connections.add(client)
                spawn_thread(functools.partial(self._relay, client, port))

    def _relay(self, client: socket.socket, port: int) -> None:
        host = self._hosts.get(port, "127.0.0.1")
        try:
            with (
                suppress(OSError),
                client,
                self._socket_inside(socket.AF_INET6 if ":" in host else socket.AF_INET) as inner,
            ):
                inner.connect((host, port))
                replies = spawn_thread(lambda: _copy(inner, client))
                _copy(client, inner)
                replies.result()
        finally:
            self._connections.discard(client)

    def _socket_inside(self, family: int) -> socket.socket:
        with self._lock:
            if self._closed.is_set():
                raise ConnectionAbortedError
            if not self._maker:
                ours, theirs = socket.socketpair()
                with theirs:
                    command = [*self._enter, _PYTHON, "-I", "-S", "-c", _SOCKET_MAKER]
                    quiet = subprocess.DEVNULL
                    process = subprocess.Popen(
                        command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, cwd="/", start_new_session=True
                    )
                self._maker = (process, ours)
            channel = self._maker[1]
            channel.sendall(bytes([family]))
            if not (descriptors := socket.recv_fds(channel, 1, 1)[1]):
                raise ConnectionAbortedError
            return socket.socket(fileno=descriptors[0])


def _listening_sockets(pid: int) -> Iterator[tuple[str, str, int]]:
    """The inode, the address to connect to and the port of each in a process's network. Those of IPv4 come last."""
    for table, family, loopback in (("tcp6", socket.AF_INET6, "::1"), ("tcp", socket.AF_INET, "127.0.0.1")):
        with suppress(OSError):
            for fields in map(str.split, Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]):
                if fields[3] == _LISTENING:
                    address, _, port = fields[1].partition(":")
                    words = [int(address[at : at + 8], 16) for at in range(0, len(address), 8)]
                    host = socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words)) if any(words) else loopback
                    yield fields[9], host, int(port, 16)


def _open_files(pid: int) -> set[str]:
    """Those of a process and of all its descendants."""
    children: dict[str, list[str]] = {}
    for status in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            parent = (status / "stat").read_bytes().rpartition(b")")[2].split()[1].decode()
            children.setdefault(parent, []).append(status.name)
    family = [str(pid)]
    found = set()
    for member in family:  # It grows.
        family += children.pop(member, [])
        with suppress(OSError):
            for descriptor in Path(f"/proc/{member}/fd").iterdir():
                with suppress(OSError):
                    found.add(str(descriptor.readlink()))
    return found


def _copy(source: socket.socket, target: socket.socket) -> None:
    try:
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65_536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        _shut_down(source)
        _shut_down(target)


def _shut_down(connection: socket.socket) -> None:
    """Unlike closing, this wakes a thread that waits on it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _close(server: socket.socket) -> None:
    _shut_down(server)
    server.close()
