"""The MCP server's stdio and HTTP transports.

Standard output carries only the protocol, and only loopback is served without a token.
"""

import asyncio
import hmac
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace
from typing import Any

import anyio
import mcp_types as types
import uvicorn
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings
from mcp.shared.message import SessionMessage
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tierline.channels.common.server_socket import bind_server_socket, cancellation_log_filter
from tierline.channels.limits.asgi import RequestRefusedError, dropped_reply_log_filter, enforce_request_limits
from tierline.channels.limits.memory_quota import QUOTA_BYTES, MemoryClaim, MemoryQuota
from tierline.channels.limits.stdio import read_lines_within_limits
from tierline.channels.mcp_server.server import build_mcp_server
from tierline.channels.mcp_server.service import MCPToolService
from tierline.core.errors import UsageError
from tierline.foundation.system.hosts import is_loopback

MAX_REQUEST = 4 * 2**20  # Bytes in the body of one HTTP request.
SERVER_QUOTA = 2 * QUOTA_BYTES
SHUTDOWN_GRACE_SECONDS = 3  # That the calls under way get when the server is told to stop.


def serve_over_stdio(service: MCPToolService) -> None:
    server = build_mcp_server(service)

    async def serve() -> None:
        async def reply(refusal: dict[str, Any]) -> None:
            await writer.send(SessionMessage(types.JSONRPCError.model_validate(refusal)))

        lines: Any = (line.decode(errors="replace") async for line in read_lines_within_limits(stdin.read1, reply))
        async with stdio_server(lines) as (reader, writer):  # From here, descriptor 1 leads to standard error.
            real_stdout = sys.stdout
            try:
                with redirect_stdout(sys.stderr):
                    await server.run(reader, writer, server.create_initialization_options())
            finally:
                real_stdout.flush()  # Or what it holds would go out once the descriptor is put back.

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A cancellation would wait for the next line of input.
    with _private_stdin() as stdin:
        asyncio.run(serve())


@contextmanager
def _private_stdin() -> Iterator[anyio.AsyncFile[bytes]]:
    """Move the pipe to a descriptor of its own, so that no tool or child process can read the protocol."""
    private = os.dup(0)
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    try:
        yield anyio.wrap_file(os.fdopen(private, "rb", closefd=False))  # A thread may still be blocked on it.
    finally:
        os.dup2(private, 0)


def serve_over_http(service: MCPToolService, host: str, port: int, token: str | None) -> None:
    token = _resolve_token(token)
    if not (token or is_loopback(host)):
        raise UsageError(f"Other machines could reach {host or 'every address'}. Set $TIERLINE_TOKEN, or use loopback.")
    server = build_mcp_server(replace(service, token=token))
    url_host = f"[{host}]" if ":" in host else host
    app = server.streamable_http_app(
        transport_security=_transport_security(host, url_host), max_request_body_size=MAX_REQUEST
    )
    guarded: ASGIApp = _RequestLimitsMiddleware(app)
    if token:
        guarded = _BearerTokenMiddleware(guarded, token)
    config = uvicorn.Config(
        guarded, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS
    )
    logging.getLogger("uvicorn.error").addFilter(cancellation_log_filter)
    logging.getLogger("uvicorn.error").addFilter(dropped_reply_log_filter)
    with bind_server_socket(host, port) as listener:
        url = f"http://{url_host}:{listener.getsockname()[1]}/mcp"
        access = "Clients need the token." if token else "It is open to all on this machine: set $TIERLINE_TOKEN."
        print(f"Serving {service.agent.name} at {url}\n{access}", file=sys.stderr, flush=True)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


class _BearerTokenMiddleware:
    """Turns a request away before any of its body is read."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan":
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            if not (hmac.compare_digest(given.strip().encode(), self._token) and scheme.lower() == "bearer"):
                message = "Send this server's token as `Authorization: Bearer TOKEN`."
                app = PlainTextResponse(message, 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)


class _RequestLimitsMiddleware:
    """The server has one token, so its clients are one user, and share one quota."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._quota = MemoryQuota(SERVER_QUOTA)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        claim = MemoryClaim(self._quota)
        try:
            async with enforce_request_limits(scope, receive, send, claim, MAX_REQUEST) as (body, reply):
                await self._app(scope, body, reply)
        except RequestRefusedError as refusal:
            await refusal.response(scope, receive, send)


def _resolve_token(given: str | None) -> str | None:
    token = (os.environ.get("TIERLINE_TOKEN") or None) if given is None else given
    if token is None:
        return None
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise UsageError("The token must be printable ASCII, and not empty. `openssl rand -hex 32` makes a good one.")
    return token


def _transport_security(host: str, url_host: str) -> TransportSecuritySettings:
    """No page from another site gets in. Off loopback our names are unknown, and the token is what stops rebinding."""
    names = [name + port for name in {"localhost", "127.0.0.1", "[::1]", url_host} for port in ("", ":*")]
    origins = [f"http://{name}" for name in names]
    return TransportSecuritySettings(allowed_hosts=names, allowed_origins=origins, validate_host=is_loopback(host))
