"""One POST. Whatever goes wrong comes out as a `ModelError` that says what to do, and holds no key."""

import asyncio
import io
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import aiohttp
from yarl import URL

from tierline.core.errors import ModelError, UsageError
from tierline.core.values import well_formed
from tierline.foundation.models.transport.body import Body, Take
from tierline.foundation.models.transport.connections import pool
from tierline.foundation.models.transport.faults import ADVICE, MAX_ERROR, Fault, reported
from tierline.foundation.models.transport.network import certificates, proxy_for
from tierline.foundation.models.transport.wirelog import WireLog
from tierline.foundation.redaction import MARK, Redactor

LINGER = 0.2  # Seconds to wait for a response to close after its last event, so that its connection can be used again.
TRAILER = 3.0  # Seconds to wait, once a reply is whole, for the usage that may follow it.
SHORTEST_KEY = 8  # Shorter ones are placeholders.
_HEADER = re.compile(r"[!#-'*+\-.0-9A-Z^-z|~]+:[ -~]*")


class Endpoint:
    """A URL that takes JSON. `timeout` bounds silence, not the whole reply. `secrets` stay out of errors and logs."""

    def __init__(
        self,
        base_url: str,
        path: str,
        *,
        headers: Mapping[str, str],
        secrets: Sequence[str],
        timeout: float | None,
        wire_log: str | None = None,
    ) -> None:
        base, (path, _, query) = _checked(base_url), path.partition("?")
        self._url = base.with_path(f"{base.path.rstrip('/')}/{path}", keep_query=True).update_query(query)
        self.where = str(self._url.with_query(None))
        for name, value in headers.items():
            if not _HEADER.fullmatch(f"{name}:{value}") or ":" in name:
                raise UsageError(f"The API key or header {name!r} has a character that HTTP forbids. Copy it again.")
        self._headers = {"content-type": "application/json", "user-agent": "tierline"}
        self._headers |= {name.lower(): value for name, value in headers.items()}
        self._secrets = [secret for secret in secrets if len(secret) >= SHORTEST_KEY]
        self._timeout = aiohttp.ClientTimeout(sock_connect=min(30, timeout or 30), sock_read=timeout)
        self._proxy = proxy_for(base)
        self._tls = certificates() if base.scheme == "https" else None
        self._log = None
        if wire_log:
            redactor = Redactor()
            redactor.learn(secrets, SHORTEST_KEY)
            self._log = WireLog(wire_log, redactor)

    async def post(self, request: bytes, take: Take, whole: Callable[[], object] = lambda: False) -> None:
        """Give `take` the data of each event, or the whole body if the server answers with plain JSON.

        Once `whole` is true, little more is waited for.
        """
        try:
            await self._exchange(request, Body(take), whole)
        except TimeoutError:
            advice = "Try again, or raise the model's timeout."
            raise Fault("transport", "did not answer in time", advice, of_the_line=True) from None
        except aiohttp.ClientConnectorCertificateError as error:
            advice = "If your network has a certificate authority of its own, name its file in SSL_CERT_FILE."
            what = f"has a certificate that is not trusted ({error.certificate_error})"
            raise Fault("transport", what, advice, retry=False) from None
        except (aiohttp.ClientProxyConnectionError, aiohttp.ClientHttpProxyError, aiohttp.InvalidURL):
            advice = "Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY."
            raise Fault("transport", "could not be reached through the proxy", advice) from None
        except aiohttp.ClientConnectorError as error:
            advice = "Start the server, or check the base URL."
            raise Fault("transport", f"could not be reached ({error.os_error})", advice) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise Fault("transport", f"broke off ({type(error).__name__})", of_the_line=True) from None

    def explain(self, fault: Fault) -> ModelError:
        what = well_formed(fault.what)
        for secret in self._secrets:  # Servers quote the key that they refuse.
            what = what.replace(secret, MARK)
        what = " ".join(what[:600].split()).rstrip(".:")
        if fault.retry_after and fault.retry_after >= 1:
            what += f". It asks for a wait of {fault.retry_after:,.0f} seconds"
        message = f"{self.where} {what}. {fault.advice or ADVICE[fault.kind]}"
        error = ModelError(
            message, kind=fault.kind, retry_after=fault.retry_after, status=fault.status, code=fault.code
        )
        if fault.retry is not None:
            error.transient = fault.retry
        return error

    async def _exchange(self, request: bytes, body: Body, whole: Callable[[], object]) -> None:
        exchange, received = "", bytearray()
        if self._log:
            exchange = os.urandom(4).hex()
            self._log.write(exchange, self._headers, request, url=self.where)
        posting = (await pool()).post(
            self._url,
            data=request if len(request) < 2**20 else io.BytesIO(request),  # aiohttp sends that in pieces.
            headers=self._headers,
            timeout=self._timeout,
            proxy=self._proxy,
            ssl=self._tls or True,
            allow_redirects=False,  # The key would follow.
        )
        async with asyncio.timeout(self._timeout.sock_read) as deadline, posting as response:
            deadline.reschedule(None)  # It was for a server that does not even read the request.
            try:
                await self._read(response, body, whole, received)
            finally:
                if self._log:
                    self._log.write(exchange, response.headers, bytes(received), status=response.status)

    async def _read(
        self, response: aiohttp.ClientResponse, body: Body, whole: Callable[[], object], received: bytearray
    ) -> None:
        content = response.content
        protocol = response.connection.protocol if response.connection else None
        if response.headers.get("Server") == "llama.cpp" and protocol is not None:
            protocol.force_close()  # It offers to keep the connection, then drops it under the next request.
        if response.status != 200:
            while len(received) < MAX_ERROR and (chunk := await content.readany()):
                received += chunk
            raise reported(bytes(received), response.status, response.headers)
        while not (body.done or content.at_eof()):
            chunk = await (asyncio.wait_for(content.readany(), TRAILER) if whole() else content.readany())
            if self._log:
                received += chunk
            body.feed(chunk)
        if not body.done:
            body.end()
        elif not content.is_eof():
            with suppress(TimeoutError, aiohttp.ClientError):
                await asyncio.wait_for(content.wait_eof(), LINGER)


def _checked(base_url: str) -> URL:
    try:
        base = URL(base_url.strip())
    except ValueError:
        base = URL()
    if base.scheme not in ("http", "https") or not base.host:
        raise UsageError("The base URL must start with http:// or https://, as in http://127.0.0.1:8080/v1.")
    if base.user or base.password:
        raise UsageError("The base URL holds a user name or password. Pass the key as the API key instead.")
    return base
