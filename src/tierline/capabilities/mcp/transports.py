"""The SDK's three transports, watched: we learn when one ends, and one bad tool does not spoil a whole list."""

import logging
import os
import re
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import anyio
import httpx2
import mcp_types as types
from mcp import StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from pydantic import ValidationError

from tierline.capabilities.mcp.address import GATEWAYS, Address
from tierline.capabilities.mcp.schemas import RETURNS
from tierline.core.errors import UsageError
from tierline.foundation.folders import data_folder
from tierline.foundation.hosts import is_loopback
from tierline.foundation.redaction import Redactor

_LOST = rb"session|not initiali[sz]ed"
MAX_EVENT = 64 << 20  # Bytes of one message in an event stream.

# Or each line of noise from a server is a traceback on the user's terminal.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class Line:
    """One attempt at a connection. `status` is the last HTTP error, and `dropped` names unreadable tools."""

    def __init__(self, address: Address, transport: str, errors: TextIO, on_end: Callable[[], None]) -> None:
        self.status, self.server_errors = 0, 0
        self.dropped: set[str] = set()
        self._address, self.transport, self._errors, self._on_end = address, transport, errors, on_end

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[tuple[Any, Any]]:
        sender, receiver = anyio.create_memory_object_stream[Any](0)

        async def relay(incoming: Any) -> None:
            with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for item in incoming:
                    self._mend(getattr(getattr(item, "message", None), "result", None))
                    self._redact(getattr(getattr(item, "message", None), "error", None))
                    await sender.send(item)
            self._on_end()

        with sender, receiver:
            async with self._open() as (incoming, outgoing), anyio.create_task_group() as group:
                group.start_soon(relay, incoming)
                try:
                    yield receiver, outgoing
                finally:
                    group.cancel_scope.cancel()

    def _open(self) -> AbstractAsyncContextManager[Any]:
        address = self._address
        if address.command:
            keeper = [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")), str(os.getpid())]
            program, *words = [*keeper, *address.command] if os.name == "posix" else address.command
            env = {**address.env, **({GATEWAYS: os.environ[GATEWAYS]} if GATEWAYS in os.environ else {})}
            server = StdioServerParameters(command=program, args=words, env=env, cwd=address.cwd)
            return stdio_client(server, self._errors)
        if self.transport == "sse":
            return sse_client(address.url, httpx_client_factory=self._client, max_sse_event_size=MAX_EVENT)
        return self._streamable()

    @asynccontextmanager
    async def _streamable(self) -> AsyncIterator[Any]:
        async with (
            self._client() as http,
            streamable_http_client(
                self._address.url, http_client=http, max_sse_event_size=MAX_EVENT, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    def _client(self, *_: object, **__: object) -> httpx2.AsyncClient:
        address = self._address
        return httpx2.AsyncClient(
            headers=dict(address.headers),
            auth=_auth(address),
            timeout=httpx2.Timeout(30, read=None),  # A tool has its own timeout, and a person has none.
            trust_env=not is_loopback(httpx2.URL(address.url).host),
            event_hooks={"response": [self._note]},
        )

    async def _note(self, response: httpx2.Response) -> None:
        if response.is_error:
            self.status = response.status_code
            self.server_errors += response.is_server_error
        in_session = response.status_code == 400 and "mcp-session-id" in response.request.headers
        if in_session and (b"jsonrpc" not in (said := (await response.aread()).lower()) or re.search(_LOST, said)):
            response.status_code = 404  # Many servers say 400 for a session that they have forgotten.

    def _redact(self, error: types.ErrorData | None) -> None:
        """A server may quote the key that it refuses, and the SDK puts these words on its span."""
        if error:
            redactor = Redactor()
            redactor.learn(self._address.secrets)
            error.message = redactor.redact(error.message)

    def _mend(self, result: object) -> None:
        if not isinstance(result, dict) or not isinstance(result.get("tools"), list):
            return
        listed, result["tools"] = result["tools"], []
        for tool in (tool for tool in listed if isinstance(tool, dict)):
            # Out of the SDK's sight, which would refuse a result that does not fit it.
            tool["_meta"] = {RETURNS: tool.pop("outputSchema", None)}
            if isinstance(schema := tool.get("inputSchema") or {}, dict):
                tool["inputSchema"] = {"type": "object"} | {key: v for key, v in schema.items() if v is not None}
            try:
                schema = types.Tool.model_validate(tool, by_name=False).input_schema
                readable = schema["type"] == "object" and isinstance(schema.get("properties", {}), dict)
            except ValidationError:
                readable = False
            if readable and isinstance(schema.get("required", []), list):
                result["tools"].append(tool)
            else:
                self.dropped.add(str(tool.get("name")))


def _auth(address: Address) -> httpx2.Auth | None:
    if not address.oauth or isinstance(address.oauth, httpx2.Auth):
        return address.oauth or None
    from mcp.client.oauth import BrowserAuth, ClientCredentialsAuth, FileOAuthStore

    if not isinstance(address.oauth, Mapping):
        return BrowserAuth("Tierline", store=FileOAuthStore(data_folder() / "oauth", encryption_key=None))
    try:
        return ClientCredentialsAuth(address.url, **{"scopes": [], **address.oauth})
    except TypeError:
        raise UsageError("oauth is true, or has an issuer, a client_id, a client_secret and perhaps scopes") from None
