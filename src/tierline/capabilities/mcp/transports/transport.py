"""The transport of one connection attempt. It wraps one of the SDK's three, to learn how it fails or ends."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, TextIO

import anyio
import httpx2
import mcp_types as types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from yarl import URL

from tierline.capabilities.mcp.protocol.jsonrpc import MAX_MESSAGE, Json
from tierline.capabilities.mcp.protocol.results import normalize_result
from tierline.capabilities.mcp.settings import MCPAddress
from tierline.capabilities.mcp.transports.http_client import MCPHTTPClient
from tierline.capabilities.mcp.transports.oauth import build_auth
from tierline.capabilities.mcp.transports.stdio import delay_fallbacks, stdio_transport
from tierline.foundation.models.transport.network import bypasses_proxy, default_ssl_context
from tierline.foundation.system.hosts import is_loopback
from tierline.foundation.text.redaction import SecretRedactor

PROBE_SECONDS = 10.0  # The longest wait for an answer to `server/discover`, before `initialize` is sent.
REPEAT_SECONDS = 1.0  # Before the probe is repeated on stdio.

# Or each line of noise from a server is a traceback on the user's terminal.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class MCPTransport:
    """`status` is the last HTTP error. `probe_crashed` is whether an HTTP server broke down at `server/discover`."""

    def __init__(self, address: MCPAddress, kind: str, stderr: TextIO, on_end: Callable[[], None]) -> None:
        self.kind = kind
        self.status = 0
        self.probe_crashed = False
        self._address = address
        self._stderr = stderr
        self._on_end = on_end
        self._error_without_id = asyncio.Event()

    def streams(self) -> AbstractAsyncContextManager[tuple[Any, Any]]:
        return _with_relay(self._open(), self._relay)

    async def _relay(self, incoming: Any, sender: Any) -> None:
        with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for item in incoming:
                if isinstance(message := getattr(item, "message", None), types.JSONRPCError):
                    self._note_error(message)
                await sender.send(item)
        self._on_end()

    async def middleware(self, message: Any, send: Callable[[Any], Awaitable[Json]]) -> Json:
        """Wraps each request of the SDK's client."""
        # With OAuth the probe may wait for a person, and only the SDK's own clock stops for that.
        if message.method == "server/discover" and not self._address.oauth:
            return normalize_result(message.method, await self._probe(lambda: send(message)))
        return normalize_result(message.method, await send(message))

    async def _probe(self, send: Callable[[], Awaitable[Json]]) -> Json:
        """Raises MCPError if no answer is to be expected, upon which the SDK goes on to `initialize`."""
        timeout = min(PROBE_SECONDS, self._address.startup_timeout / 3)

        async def repeat() -> Json:
            # After a method that they do not know, early Python SDKs exit only once another line arrives.
            await asyncio.sleep(REPEAT_SECONDS)
            return await send()

        async def rejected() -> Json:
            await self._error_without_id.wait()
            raise MCPError(types.INVALID_REQUEST, "The server did not understand server/discover")

        waits = [send(), rejected()]
        if self.kind == "stdio":
            waits.append(repeat())
        tasks = [asyncio.ensure_future(wait) for wait in waits]
        try:
            await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if not (first := next((task for task in tasks if task.done()), None)):
                raise MCPError(types.REQUEST_TIMEOUT, "The server did not answer server/discover")
            error = first.exception()
            dropped = isinstance(error, ConnectionClosedError) and isinstance(error.__cause__, httpx2.RequestError)
            self.probe_crashed = self.status == 500 or (dropped and not is_unreachable(error))
            return first.result()
        finally:
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())

    def _open(self) -> AbstractAsyncContextManager[Any]:
        if self.kind == "stdio":
            return _with_relay(stdio_transport(self._address, self._stderr), delay_fallbacks)
        if self.kind == "sse":
            return sse_client(self._address.url, httpx_client_factory=self._client, max_sse_event_size=MAX_MESSAGE)
        return self._streamable()

    @asynccontextmanager
    async def _streamable(self) -> AsyncIterator[Any]:
        async with (
            self._client() as http,
            streamable_http_client(
                self._address.url, http_client=http, max_sse_event_size=MAX_MESSAGE, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    def _client(self, *_: object, **__: object) -> httpx2.AsyncClient:
        address = self._address
        url = URL(address.url)
        return MCPHTTPClient(
            headers=dict(address.headers),
            auth=build_auth(address),
            timeout=httpx2.Timeout(30, read=None),  # A tool has its own timeout, and a person has none.
            trust_env=not is_loopback(url.host or ""),
            # httpx knows no ranges in NO_PROXY. A server's OAuth issuer may still need the proxy.
            mounts={f"all://{url.host_subcomponent}": None} if bypasses_proxy(url) else None,
            verify=default_ssl_context(),
            event_hooks={"response": [self._note_response]},
        )

    async def _note_response(self, response: httpx2.Response) -> None:
        if response.is_error:
            self.status = response.status_code

    def _note_error(self, message: types.JSONRPCError) -> None:
        if message.id is None:
            self._error_without_id.set()
        # A server may quote the key that it refuses, and the SDK puts these words on its span.
        redactor = SecretRedactor()
        redactor.add_secrets(self._address.secrets)
        message.error.message = redactor.redact(message.error.message)


@asynccontextmanager
async def _with_relay(
    streams: AbstractAsyncContextManager[Any], relay: Callable[[Any, Any], Coroutine[Any, Any, None]]
) -> AsyncIterator[tuple[Any, Any]]:
    """The same pair of streams, but what comes in passes through `relay`."""
    sender, receiver = anyio.create_memory_object_stream[Any](0)
    with sender, receiver:
        async with streams as (incoming, outgoing), anyio.create_task_group() as group:
            group.start_soon(relay, incoming, sender)
            try:
                yield receiver, outgoing
            finally:
                group.cancel_scope.cancel()


def is_unreachable(error: BaseException | None) -> bool:
    """Whether a request failed before it was sent. One whose stream cannot be resumed has been sent."""
    cause = error and (error.__cause__ or error)
    if not isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
        return False
    return "last-event-id" not in cause.request.headers
