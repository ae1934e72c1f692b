"""One bounded request of any method, to allowed hosts only. A write is sent once at most.

Requests share nothing, and a header goes only to the origin that it was written for.
"""

import asyncio
import codecs
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from tierline.capabilities.web import download
from tierline.capabilities.web.address_policy import IPAddressPolicy
from tierline.capabilities.web.host_allowlist import HostAllowlist
from tierline.core.errors import ToolError

MAX_BYTES = 4_000_000  # Of a response's body, once it is decompressed.
BACKOFF = 1.0  # Seconds before the first retry. Each later one waits twice as long.
_DEFAULT_HEADERS = {"user-agent": "tierline", "accept-encoding": "gzip, deflate"}
_NAME = re.compile(r"[!#-'*+\-.0-9A-Z^-z|~]+")
_VALUE = re.compile(r"[^\x00-\x08\x0a-\x1f\x7f]*")
# These say which site a request is for, and where it ends.
_FRAMING_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "expect")
# Python has these codecs too. The first two take quadratic time, and the others make text that is not Unicode.
_REFUSED_CHARSETS = ("punycode", "idna", "unicode-escape", "raw-unicode-escape", "utf-7")


class OutgoingHTTPRequest(NamedTuple):
    method: str
    url: URL
    headers: Mapping[str, str]
    body: str | None
    fields: Mapping[str, str] | None  # Of a multipart form, in the body's place.
    seconds: float  # For each attempt.


class _NoHTTPResponseError(Exception):
    """An attempt that got no answer."""

    def __init__(self, problem: str, *, sent: bool) -> None:
        super().__init__(problem)
        self.sent = sent


def check_headers(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if not _NAME.fullmatch(name) or name.lower() in _FRAMING_HEADERS:
            raise ToolError(f"A header named {name!r:.60} cannot be set. Remove it.")
        if not _VALUE.fullmatch(value):
            raise ToolError(f"The header {name:.60} holds a line break or a control character. Remove that.")


async def send_request(request: OutgoingHTTPRequest, hosts: HostAllowlist, retries: int) -> dict[str, Any]:
    """Returns `statusCode`, `headers` and `body`, whatever the status is. Only a GET follows redirects."""
    for _ in range(download.MAX_REDIRECTS + 1):
        if refusal := hosts.refusal(request.url):
            raise ToolError(refusal)
        response = await _send_with_retries(request, hosts, retries)
        location = response["headers"].get("location")
        if not (request.method == "GET" and response["statusCode"] in download.REDIRECT_STATUSES and location):
            return response
        hop = download.parse_web_url(location, request.url)
        request = request._replace(url=hop, headers=request.headers if hop.origin() == request.url.origin() else {})
    raise ToolError(f"{request.url.host} redirects more than {download.MAX_REDIRECTS} times. Use another URL.")


async def _send_with_retries(request: OutgoingHTTPRequest, hosts: HostAllowlist, retries: int) -> dict[str, Any]:
    attempt = 0
    while True:
        try:
            return await _HTTPRequestAttempt(request, hosts).run()
        except _NoHTTPResponseError as error:
            problem = f"{request.url.host_port_subcomponent} {error}"
            if error.sent and request.method != "GET":
                raise ToolError(problem, outcome="unknown") from None
            if attempt == retries:
                raise ToolError(f"{problem}. Check the URL, or try again later.") from None
        await asyncio.sleep(BACKOFF * 2**attempt)
        attempt += 1


class _HTTPRequestAttempt:
    def __init__(self, request: OutgoingHTTPRequest, hosts: HostAllowlist) -> None:
        self._request = request
        self._guard = None if hosts.is_listed(request.url) else download.GuardedSocketFactory(IPAddressPolicy(False))

    async def run(self) -> dict[str, Any]:
        try:
            async with asyncio.timeout(self._request.seconds):
                return await self._exchange()
        except (TimeoutError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, UnicodeError) as error:
            raise self._translate_error(error) from None

    async def _exchange(self) -> dict[str, Any]:
        method, url, headers, body, fields, _ = self._request
        headers = _DEFAULT_HEADERS | {name.lower(): value for name, value in headers.items()}
        encoded = body.encode() if body else None
        data = aiohttp.FormData(fields, default_to_multipart=True) if fields else encoded
        options = {"timeout": aiohttp.ClientTimeout(), "middlewares": [self._send_once]}
        async with (
            download.isolated_session(url, self._guard, **options) as session,
            session.request(method, url, headers=headers, data=data, allow_redirects=False) as response,
        ):
            content = bytearray()
            while chunk := await response.content.readany():
                content += chunk
                if len(content) > MAX_BYTES:
                    raise ToolError(
                        f"{url.host} answered {response.status} with more than {MAX_BYTES:,} bytes, which is the "
                        "limit. Ask for less.",
                        outcome="error" if method == "GET" else "unknown",
                    )
            named = {name.lower(): ", ".join(response.headers.getall(name)) for name in response.headers}
            return {"statusCode": response.status, "headers": named, "body": decode_body(content, response.charset)}

    async def _send_once(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """aiohttp sends a PUT or DELETE again if it sees the connection drop. So it does not get to see that."""
        try:
            return await send(request)
        except aiohttp.ClientError as error:
            raise self._translate_error(error) from None

    def _translate_error(self, error: Exception) -> Exception:
        host = self._request.url.host
        match error:
            case aiohttp.ClientConnectorCertificateError():
                return ToolError(f"The certificate of {host} is not trusted. Name its authority in SSL_CERT_FILE.")
            case aiohttp.ClientConnectorError() if self._guard and self._guard.refused:
                return ToolError(f"Refused: {host} is not a public address. Ask to have it listed by name.")
            case aiohttp.ClientProxyConnectionError() | aiohttp.ClientHttpProxyError():
                return _NoHTTPResponseError("could not be reached through the proxy", sent=False)
            case aiohttp.ClientConnectorError():
                return _NoHTTPResponseError(f"could not be reached ({error.os_error})", sent=False)
            case aiohttp.InvalidURL() | UnicodeError():
                return ToolError(f"{host} is not a usable host. Give a name, or an address in its usual form.")
            case TimeoutError():
                return _NoHTTPResponseError(f"did not answer in {self._request.seconds:g} seconds", sent=True)
        return _NoHTTPResponseError(f"broke off ({type(error).__name__})", sent=True)


def decode_body(content: bytearray, charset: str | None) -> str:
    with suppress(LookupError, ValueError):
        if charset and codecs.lookup(charset).name not in _REFUSED_CHARSETS:
            return content.decode(charset, "replace").removeprefix("\ufeff")
    return content.decode("utf-8-sig", "replace")
