"""Real servers on loopback that fail in each of the ways in which a request can be lost."""

import socket
import ssl
import struct
import threading
from contextlib import ExitStack, contextmanager, suppress

import trustme

GATEWAY_PAGE = b"<html><head><title>Something went wrong</title></head></html>"


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def wait_for_close(connection):
    while connection.recv(65536):
        pass


@contextmanager
def tcp_server(handle):
    """The port of a server that gives each connection to `handle`, and then closes it."""

    def serve(connection):
        with connection, suppress(OSError):
            handle(connection)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


@contextmanager
def refusing_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@contextmanager
def unanswering_port():
    """Its backlog is full, so a connection is neither made nor refused."""
    with socket.create_server(("127.0.0.1", 0), backlog=1) as listener, ExitStack() as waiting:
        for _ in range(4):
            client = waiting.enter_context(socket.socket())
            client.setblocking(False)
            client.connect_ex(listener.getsockname())
        yield listener.getsockname()[1]


def read_request(connection):
    """The path and the body of an HTTP request."""
    with connection.makefile("rb") as request:
        path = request.readline().decode().partition(" ")[2].partition(" ")[0]
        length = 0
        while line := request.readline().strip().lower():
            if line.startswith(b"content-length:"):
                length = int(line.partition(b":")[2])
        return path, request.read(length)


def _fail_http(connection, fault):
    read_request(connection)
    head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
    match fault:
        case "hang":
            wait_for_close(connection)
        case "reset":
            reset(connection)
        case "close":
            pass
        case "garbage":
            connection.sendall(b"garbage\r\n\r\n")
        case "short body":
            connection.sendall(head + b'Content-Length: 100\r\n\r\n{"id":')
        case "short chunk":
            connection.sendall(head + b'Transfer-Encoding: chunked\r\n\r\n64\r\n{"id":')
        case "short body of no length":
            connection.sendall(head + b'\r\n{"id":')
        case "stalled body":
            connection.sendall(head + b'Content-Length: 100\r\n\r\n{"id":')
            wait_for_close(connection)
        case int():
            head = f"HTTP/1.1 {fault} No\r\nContent-Type: text/html\r\nContent-Length: {len(GATEWAY_PAGE)}\r\n"
            connection.sendall(head.encode() + b"Connection: close\r\n\r\n" + GATEWAY_PAGE)
        case _:
            raise ValueError(fault)


def _fail_tls(connection, fault):
    match fault:
        case "tls untrusted":
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
            context.wrap_socket(connection, server_side=True).close()
        case "tls hang":
            wait_for_close(connection)
        case "tls reset":
            connection.recv(65536)
            reset(connection)
        case "tls absent":
            connection.recv(65536)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        case _:
            raise ValueError(fault)


@contextmanager
def redirecting_url(status, target):
    def redirect(connection):
        read_request(connection)
        head = f"HTTP/1.1 {status} Moved\r\nLocation: {target}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
        connection.sendall(head.encode())

    with tcp_server(redirect) as port:
        yield f"http://127.0.0.1:{port}"


@contextmanager
def faulty_url(fault):
    """The URL of a server with this fault. A number is a status, which comes with a page of HTML."""
    tls = str(fault).startswith("tls")
    if fault == "refused":
        server = refusing_port()
    elif fault == "unanswered":
        server = unanswering_port()
    else:
        server = tcp_server(lambda connection: (_fail_tls if tls else _fail_http)(connection, fault))
    with server as port:
        yield f"{'https' if tls else 'http'}://127.0.0.1:{port}"
