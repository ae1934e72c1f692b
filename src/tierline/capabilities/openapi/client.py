"""Sends an operation's request, and makes a result of the response. A write is sent once at most.

Each request has a connection of its own, since the loss of one that was kept open would look like a lost reply.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from yarl import URL

from tierline.capabilities.openapi.requests import OpenAPIRequest, join_pairs
from tierline.capabilities.remote_json_limits import reply_size_problem
from tierline.capabilities.web.download import MAX_REDIRECTS, REDIRECT_STATUSES, isolated_session, parse_web_url
from tierline.capabilities.web.http_request import MAX_BYTES, decode_body
from tierline.core.errors import Outcome, ToolError
from tierline.core.tools import WithFiles
from tierline.foundation.files.attachments import media_type
from tierline.foundation.models.transport.sse import SSEParser
from tierline.foundation.text.redaction import SecretRedactor
from tierline.governance.ambiguous_errors import ambiguous_cause

MAX_ERROR_CHARS = 4_000  # Of the body of an error.
MAX_STREAM_SECONDS = 10.0  # For which a read listens to a stream of events.
_HEADERS = {"user-agent": "tierline", "accept": "application/json, */*;q=0.8", "accept-encoding": "gzip, deflate"}
_TRANSPORT_ERRORS = (TimeoutError, aiohttp.ClientError, aiohttp.http.HttpProcessingError)


class OpenAPIExchange:
    """One request, with the redirects of a GET inside the same origin. Its errors are `ToolError`s."""

    def __init__(self, base: URL, request: OpenAPIRequest, seconds: float) -> None:
        query = "&".join(filter(None, [base.raw_query_string, join_pairs(request.query)]))
        path = base.raw_path.rstrip("/") + request.path if request.path else base.raw_path
        self._url = URL(f"{base.origin()}{path}{'?' if query else ''}{query}", encoded=True)
        self._host = base.host_port_subcomponent
        self._request = request
        self._seconds = seconds
        self._deadline = asyncio.get_running_loop().time() + seconds

    async def download(self, limit: int) -> bytes:
        """The body, of which little more than `limit` bytes are read."""
        async with self._successful_response(follows_redirects=True) as response, asyncio.timeout_at(self._deadline):
            return bytes(await _read_up_to(response, limit))

    async def result(self, *, is_read: bool) -> object:
        async with self._successful_response(follows_redirects=is_read) as response:
            if response.content_type == "text/event-stream":
                return await self._read_events(response, is_read)
            async with asyncio.timeout_at(self._deadline):
                body = await _read_up_to(response, MAX_BYTES)
        is_json = response.content_type.endswith(("/json", "+json"))
        problem = f"has more than {MAX_BYTES:,} bytes" if len(body) > MAX_BYTES else None
        if problem := problem or (reply_size_problem(bytes(body)) if is_json else None):
            if is_read:
                raise ToolError(f"The response {problem}, which is the limit. Ask for less.")
            return {"status": response.status, "note": f"It succeeded. The response {problem}, so it is left out."}
        if not body:
            names = response.headers if self._request.method in ("HEAD", "OPTIONS") else ["Location"]
            shown = [name for name in names if name in response.headers and name.lower() != "set-cookie"]
            return {"status": response.status} | {name.lower(): response.headers[name] for name in shown}
        summary = {"status": response.status, "content_type": response.content_type, "bytes": len(body)}
        if not (is_json or response.content_type.startswith("text/")):
            if media_type(bytes(body)):
                return WithFiles(summary, [bytes(body)])
            if b"\0" in body:
                return summary | {"note": "The response is not text, so it is left out."}
        text = decode_body(body, response.charset)
        return _parse_json_or_keep(text) if is_json else text

    @asynccontextmanager
    async def _successful_response(self, *, follows_redirects: bool) -> AsyncIterator[aiohttp.ClientResponse]:
        # A connection gets less time than the whole, so that a request which never left is not left in doubt.
        timeout = aiohttp.ClientTimeout(connect=self._seconds / 2, ceil_threshold=self._seconds)
        try:
            async with isolated_session(self._url, None, timeout=timeout, middlewares=[self._send_once]) as session:
                async with asyncio.timeout_at(self._deadline):
                    response = await self._send(session, follows_redirects and self._request.method in ("GET", "HEAD"))
                async with response:
                    if response.status >= 300 and response.status != 304:
                        raise await self._status_error(response)
                    yield response
        except _TRANSPORT_ERRORS as error:
            raise self._transport_error(error) from None

    async def _send(self, session: aiohttp.ClientSession, follows_redirects: bool) -> aiohttp.ClientResponse:
        request = self._request
        headers = _HEADERS | request.headers
        if cookies := "; ".join(filter(None, [headers.get("cookie"), join_pairs(request.cookies, "; ")])):
            headers["cookie"] = cookies
        data = request.body if request.parts is None else aiohttp.FormData(request.parts, default_to_multipart=True)
        url = self._url
        for _ in range(MAX_REDIRECTS + 1):
            response = await session.request(request.method, url, headers=headers, data=data, allow_redirects=False)
            if not (follows_redirects and response.status in REDIRECT_STATUSES and "Location" in response.headers):
                return response
            response.close()
            url = parse_web_url(response.headers["Location"], url)
            if (url.scheme, url.host, url.port) != (self._url.scheme, self._url.host, self._url.port):
                raise ToolError(f"{self._host} redirects to {url.with_query(None)}. Another origin is not followed.")
        raise ToolError(f"{self._host} redirects more than {MAX_REDIRECTS} times.")

    async def _send_once(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """aiohttp would send a PUT or DELETE again if it saw the connection drop."""
        try:
            return await send(request)
        except aiohttp.ClientError as error:
            raise self._transport_error(error) from None

    async def _read_events(self, response: aiohttp.ClientResponse, is_read: bool) -> object:
        """A read returns what has come so far. The work of a write may end with its stream, so that is waited for."""
        parser = SSEParser()
        events = []
        size = 0
        pause = asyncio.get_running_loop().time() + MAX_STREAM_SECONDS
        ended = False
        with suppress(*([TimeoutError] if is_read else [])):
            async with asyncio.timeout_at(min(pause, self._deadline) if is_read else self._deadline):
                while size <= MAX_BYTES and not ended:
                    chunk = await response.content.readany()
                    ended = not chunk
                    size += len(chunk)
                    for name, data in parser.feed(chunk):
                        event = {"event": name.decode(errors="replace")} if name else {}
                        events.append(event | {"data": _parse_json_or_keep(data.decode(errors="replace"))})
        if not (ended or is_read):
            raise ToolError(f"{self._host} sent more than {MAX_BYTES:,} bytes of events", outcome="unknown")
        return {"events": events, "ended": ended}

    async def _status_error(self, response: aiohttp.ClientResponse) -> ToolError:
        body = bytearray()
        with suppress(*_TRANSPORT_ERRORS):  # The status says what happened, also without its body.
            async with asyncio.timeout_at(self._deadline):
                body = await _read_up_to(response, 16 * MAX_ERROR_CHARS)
        details = [
            f"{name}: {response.headers[name]}" for name in ("Location", "Retry-After") if name in response.headers
        ]
        # A key that was cut in two would no longer be found.
        text = SecretRedactor().redact(" ".join([*details, decode_body(body, response.charset)]).strip())
        outcome = _outcome(aiohttp.ClientResponseError(response.request_info, (), status=response.status))
        return ToolError(f"{self._host} answered {response.status}. {text[:MAX_ERROR_CHARS]}".strip(), outcome=outcome)

    def _transport_error(self, error: Exception) -> ToolError:
        """aiohttp's own messages quote the URL, which may hold a key."""
        match error:
            case aiohttp.ClientConnectorCertificateError():
                problem = "has a certificate that is not trusted. Name its authority in SSL_CERT_FILE."
            case aiohttp.ClientConnectorError():
                problem = f"could not be reached ({error.os_error}). Nothing was sent."
            case aiohttp.ConnectionTimeoutError() | aiohttp.ClientHttpProxyError():
                problem = "could not be reached. Nothing was sent."
            case TimeoutError():
                problem = f"did not answer in {self._seconds:g} seconds."
            case _:
                return ToolError(f"{self._host} broke off ({type(error).__name__}).", outcome="unknown")
        return ToolError(f"{self._host} {problem}", outcome=_outcome(error))


def _outcome(error: Exception) -> Outcome:
    """The gateway makes a plain error of an unknown outcome, unless the tool is a write."""
    return "error" if ambiguous_cause(error) is None else "unknown"


async def _read_up_to(response: aiohttp.ClientResponse, limit: int) -> bytearray:
    body = bytearray()
    while len(body) <= limit and (chunk := await response.content.readany()):
        body += chunk
    return body


def _parse_json_or_keep(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
