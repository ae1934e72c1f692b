"""A server's listening socket. It is bound before anything is announced, so a port in use is a plain error."""

import asyncio
import logging
import os
import socket

from tierline.core.errors import UsageError

LOOPBACK = "127.0.0.1"
UNREAD_SECONDS = 120


def bind_server_socket(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise UsageError(f"A port is from 1 to 65535, or 0 for any that is free, and not {port}.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UsageError(f"Cannot listen on port {port} of {host} ({reason}). Name another port or host.") from None
    # Connections inherit this. Without it, a reply's body waits for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Otherwise a closed connection stays until its client has read the rest.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
    return listener


def cancellation_log_filter(record: logging.LogRecord) -> bool:
    """Uvicorn reports each request that it cancels on its way out as a crash."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
