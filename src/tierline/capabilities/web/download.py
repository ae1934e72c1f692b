"""One bounded HTTP GET, with protection against requests to private addresses (SSRF).

Each address is checked as its socket is made, so no spelling or DNS answer gets round the rule. Requests share
nothing: a pooled connection would skip that check, and a cookie would pass between users.
"""

import socket
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from tierline.capabilities.web.address_policy import IPAddressPolicy
from tierline.core.errors import ToolError
from tierline.foundation.models.transport.network import default_ssl_context, proxy_for

MAX_BYTES = 10_000_000  # Of a body, once it is decompressed.
MAX_REDIRECTS = 10
MAX_URL = 8000
REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "tierline", "Accept-Encoding": "gzip, deflate"}


class WebResponse(NamedTuple):
    url: URL
    status: int
    location: str | None  # Where a redirect leads.
    media_type: str
    charset: str | None
    body: bytes  # Empty unless it succeeded.

    @property
    def is_retryable(self) -> bool:
        return self.status == 429 or self.status >= 500


def parse_web_url(text: str, base: URL | None = None) -> URL:
    if len(text) > MAX_URL:
        raise ToolError(f"The URL is longer than {MAX_URL:,} characters. Use a shorter one.")
    try:
        url = base.join(URL(text)) if base else URL(text.strip())
        usable = url.scheme in ("http", "https") and url.host
    except ValueError:
        usable = False
    if not usable:
        what = f"{base} redirects to something that" if base else "That"
        raise ToolError(f"{what} is not a web address. Give a URL that starts with http:// or https://.")
    if url.user is not None or url.password is not None:
        raise ToolError(f"The URL for {url.host} holds a user name or password, and those are never sent. Use another.")
    return url


async def get_with_redirects(url: URL, policy: IPAddressPolicy) -> WebResponse:
    """Get `url`, or what it redirects to."""
    hop = url
    for _ in range(MAX_REDIRECTS + 1):
        response = await get_once(hop, policy)
        if not response.location:
            return response
        hop = parse_web_url(response.location, hop)
    raise ToolError(f"{url} redirects more than {MAX_REDIRECTS} times. Try another page.")


async def get_once(url: URL, policy: IPAddressPolicy | None) -> WebResponse:
    """Get `url` from an address that `policy` allows. None is for a URL that the programmer gave."""
    guard = GuardedSocketFactory(policy) if policy and not policy.allows_host(url.raw_host or "") else None
    try:
        return await _send_get(url, guard)
    except aiohttp.ClientConnectorCertificateError:
        raise ToolError(
            f"The certificate of {url.host} is not trusted. If it comes from your own authority, ask the user to name "
            "that in SSL_CERT_FILE."
        ) from None
    except (aiohttp.ClientProxyConnectionError, aiohttp.ClientHttpProxyError):
        advice = "Ask the user to check HTTPS_PROXY and HTTP_PROXY."
        raise ToolError(f"The proxy gave no way to {url.host}. {advice}") from None
    except aiohttp.ClientConnectorError as error:
        if guard and guard.refused:
            raise ToolError(
                f"Refused: {url.host} is not a public address. Do not try to reach it another way. "
                "The user can allow it with allow_private."
            ) from None
        proxy = " The proxy was not used, as it would hide the address." if guard and proxy_for(url) else ""
        raise ToolError(f"{url.host} could not be reached ({error.os_error}).{proxy} Check the URL.") from None
    except (aiohttp.InvalidURL, UnicodeError):
        raise ToolError(f"{url.host} is not a usable host. Give a name, or an address in its usual form.") from None
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        raise ToolError(f"{url.host} sent a broken response ({type(error).__name__}). Try again later.") from None


class GuardedSocketFactory:
    """Makes the sockets of one request. It notes a refusal, because aiohttp reports only the last failure."""

    def __init__(self, policy: IPAddressPolicy) -> None:
        self._policy = policy
        self.refused = False

    def __call__(self, target: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = target
        if not self._policy.allows_address(str(address[0])):
            self.refused = True
            raise PermissionError("not a public address")
        return socket.socket(family, kind, protocol)


def isolated_session(url: URL, guard: GuardedSocketFactory | None, **options: Any) -> aiohttp.ClientSession:
    """A session for one request to `url`, with no cookies and a connection of its own."""
    proxy = None if guard else proxy_for(url)  # A proxy picks the address itself, where the guard cannot see it.
    tls = default_ssl_context() if url.scheme == "https" else True
    connector = aiohttp.TCPConnector(socket_factory=guard, ssl=tls)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), proxy=proxy, **options)


async def _send_get(url: URL, guard: GuardedSocketFactory | None) -> WebResponse:
    async with (
        isolated_session(url, guard) as session,
        session.get(url, headers=_HEADERS, allow_redirects=False) as response,
    ):
        body = bytearray()
        while response.status < 300 and (chunk := await response.content.readany()):
            body += chunk
            if len(body) > MAX_BYTES:
                raise ToolError(f"{url} has more than {MAX_BYTES:,} bytes, which is the limit. Try a smaller page.")
        location = response.headers.get("Location") if response.status in REDIRECT_STATUSES else None
        return WebResponse(url, response.status, location, response.content_type, response.charset, bytes(body))
