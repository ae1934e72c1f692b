"""The A2A SDK's client, restricted to one origin and to responses of a bounded size. It follows no redirect."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import httpx
from a2a.client import Client, ClientConfig, ClientFactory
from a2a.client.card_resolver import parse_agent_card
from a2a.types import AgentCard
from a2a.utils import errors
from yarl import URL

from tierline.capabilities.a2a.address import A2AAddress
from tierline.capabilities.remote_json_limits import json_size_problem, reply_size_problem
from tierline.core.errors import ToolError, describe_error
from tierline.foundation.models.transport.network import default_ssl_context, proxy_for
from tierline.foundation.text.json_size import JsonSize

MAX_CARD = 1 << 20  # Bytes.
MAX_RESPONSE = 64 << 20  # Bytes, also of a whole stream.
CONNECT_SECONDS = 10.0
_BINDINGS = ["JSONRPC", "HTTP+JSON"]
# With these, a server says that it has not taken a message.
_REJECTION_ERRORS = (
    errors.ContentTypeNotSupportedError,
    errors.ExtensionSupportRequiredError,
    errors.InvalidParamsError,
    errors.InvalidRequestError,
    errors.MethodNotFoundError,
    errors.TaskNotFoundError,
    errors.UnsupportedOperationError,
    errors.VersionNotSupportedError,
)


class _A2ALimitedStream(httpx.AsyncByteStream):
    """A response's body, limited in bytes and in JSON values.

    A plain body is measured whole. A stream of events is measured as it comes, with the content of its strings.
    """

    def __init__(self, body: httpx.AsyncByteStream, max_bytes: int, *, is_events: bool) -> None:
        self._body = body
        self._max_bytes = max_bytes
        self._is_events = is_events

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._is_events:
            size = JsonSize()
            async for chunk in self._chunks():
                size = size.plus(chunk)
                _raise_if_too_large(json_size_problem(size))
                yield chunk
        else:
            whole = b"".join([chunk async for chunk in self._chunks()])
            _raise_if_too_large(reply_size_problem(whole))
            yield whole

    async def _chunks(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._body:
            size += len(chunk)
            if size > self._max_bytes:
                raise ToolError(f"its answer is larger than {self._max_bytes >> 20} MiB")
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()


def _raise_if_too_large(problem: str | None) -> None:
    if problem:
        raise ToolError(f"its answer {problem}")


def _http_client(address: A2AAddress, max_bytes: int) -> httpx.AsyncClient:
    async def limit_body(response: httpx.Response) -> None:
        if response.headers.get("content-encoding", "identity") != "identity":  # It could unpack to any size.
            raise ToolError("its answer is compressed, which was not asked for")
        assert isinstance(response.stream, httpx.AsyncByteStream)
        is_events = "text/event-stream" in response.headers.get("content-type", "").lower()
        response.stream = _A2ALimitedStream(response.stream, max_bytes, is_events=is_events)
        response.encoding = "utf-8"  # In another charset, it would not be the text that was measured.

    headers = {"Accept-Encoding": "identity", **{name: value.strip() for name, value in address.headers.items()}}
    with suppress(ImportError):
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    return httpx.AsyncClient(
        headers=headers,
        verify=default_ssl_context(),
        proxy=proxy_for(URL(address.url)),
        trust_env=False,
        timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
        event_hooks={"response": [limit_body]},
    )


async def read_card(address: A2AAddress) -> AgentCard:
    async with _http_client(address, MAX_CARD) as http:
        return parse_agent_card((await http.get(address.card_url)).raise_for_status().json())


@asynccontextmanager
async def connect(address: A2AAddress, card: AgentCard) -> AsyncIterator[Client]:
    """A client for one attempt at one call, so that nothing is left to close, on any event loop."""
    pinned = AgentCard(capabilities=card.capabilities, supported_interfaces=card.supported_interfaces)
    for interface in pinned.supported_interfaces:
        interface.url = address.at_origin(interface.url)
    if not any(interface.protocol_binding in _BINDINGS for interface in pinned.supported_interfaces):
        raise ToolError("its card offers neither JSON-RPC nor HTTP+JSON")
    async with _http_client(address, MAX_RESPONSE) as http:
        yield ClientFactory(ClientConfig(httpx_client=http, supported_protocol_bindings=_BINDINGS)).create(pinned)


def origin_mismatch_hint(address: A2AAddress, card: AgentCard) -> str:
    """A hint for a failure, if the card places the agent only at other origins."""
    with suppress(ValueError):
        origins = ["{}://{}".format(*urlsplit(interface.url)[:2]) for interface in card.supported_interfaces]
        if origins and address.origin not in origins:
            return f" Its card names {origins[0]!r:.200}, but only {address.origin} is called."
    return ""


def had_no_effect(error: BaseException) -> bool:
    """Whether it is certain that the request had no effect."""
    cause = _http_cause(error)
    if isinstance(cause, httpx.HTTPStatusError):
        return cause.response.status_code < 500 and cause.response.status_code != httpx.codes.SEE_OTHER
    return isinstance(error, _REJECTION_ERRORS) or isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)


def is_transient(error: BaseException) -> bool:
    """Whether the same request may succeed in a moment, as when the server is starting again."""
    cause = _http_cause(error)
    if isinstance(cause, httpx.HTTPStatusError):
        return cause.response.status_code in (429, 502, 503, 504)
    return isinstance(cause, httpx.TransportError)


def is_recoverable(error: BaseException) -> bool:
    """Whether it may succeed later, or with another token."""
    cause = _http_cause(error)
    is_unauthorized = isinstance(cause, httpx.HTTPStatusError) and cause.response.status_code in (401, 403)
    return is_unauthorized or is_transient(error)


def failure_reason(error: BaseException) -> str:
    match cause := _http_cause(error):
        case httpx.HTTPStatusError() if (status := cause.response.status_code) in (401, 403):
            return f"HTTP {status}. Check its token"
        case httpx.HTTPStatusError() if cause.response.is_redirect:
            return "it redirects, and that is not followed. Name the final URL"
        case httpx.HTTPStatusError():
            return f"HTTP {cause.response.status_code}"
        case TimeoutError():
            return "it timed out"
        case _:
            return describe_error(cause)[:2000].rstrip(".")


def _http_cause(error: BaseException) -> BaseException:
    return error.__cause__ if isinstance(error.__cause__, httpx.HTTPError) else error
