"""`ModelEndpoint`, which sends one POST. Any failure becomes a `ModelError` that has advice and holds no key."""

import asyncio
import io
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from urllib.parse import quote

import aiohttp
from yarl import URL

from tierline.core.errors import ModelError, UsageError
from tierline.core.json_values import replace_surrogates
from tierline.foundation.models.transport.connection_pool import get_http_session
from tierline.foundation.models.transport.failures import (
    DEFAULT_ADVICE,
    MAX_ERROR,
    ProviderFailure,
    parse_provider_error,
)
from tierline.foundation.models.transport.network import default_ssl_context, proxy_for
from tierline.foundation.models.transport.request_credential import RequestCredential
from tierline.foundation.models.transport.response_body import JsonDocumentHandler, ResponseBodyParser
from tierline.foundation.models.transport.wire_log import WireLog
from tierline.foundation.text.redaction import REDACTION_MARK, SecretRedactor

CLOSE_TIMEOUT = 0.2  # Seconds to wait for a response to close after its last event, so that its connection is reused.
TRAILING_USAGE_TIMEOUT = 3.0  # Seconds to wait, once a reply is whole, for the usage that may follow it.
MIN_KEY_LENGTH = 8  # Shorter ones are placeholders.
_VALID_HEADER = re.compile(r"[!#-'*+\-.0-9A-Z^-z|~]+:[ -~]*")
_DEFAULT_HEADERS = {"content-type": "application/json", "user-agent": "tierline"}
_PATH_CHARACTERS = "/%:@!$&'()*+,;="  # With the percent sign, so that what is encoded already is sent as it was given.


class ModelEndpoint:
    """A URL that takes JSON. `timeout` bounds silence, not the whole reply. `secrets` stay out of errors and logs.

    `headers` are the user's, which win over those of the protocol and of the credential.
    """

    def __init__(
        self,
        base_url: str,
        path: str,
        *,
        credential: Callable[[], Awaitable[RequestCredential]],
        headers: Mapping[str, str],
        secrets: Sequence[str],
        timeout: float | None,
        wire_log: str | None = None,
    ) -> None:
        self._base = _parse_base_url(base_url)
        self._path = path
        self._set_path_prefix("")
        self._credential = credential
        self._headers = validate_headers(headers)
        self._secrets = secrets
        self._timeout = aiohttp.ClientTimeout(sock_connect=min(30, timeout or 30), sock_read=timeout)
        self._proxy = proxy_for(self._base)
        self._ssl_context = default_ssl_context() if self._base.scheme == "https" else None
        self._wire_log = None
        if wire_log:
            redactor = SecretRedactor()
            redactor.add_secrets(secrets, MIN_KEY_LENGTH)
            self._wire_log = WireLog(wire_log, redactor)

    async def post(
        self,
        request: bytes,
        on_data: JsonDocumentHandler,
        is_complete: Callable[[], bool] = lambda: False,
        *,
        credential: RequestCredential | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """Give `on_data` the data of each event, or the whole body if the server answers with plain JSON.

        Once `is_complete` is true, little more is waited for. `headers` are the protocol's, for this request. Without a
        `credential`, the account is asked for one.
        """
        credential = credential or await self._credential()
        if credential.path_prefix != self._path_prefix:
            self._set_path_prefix(credential.path_prefix)
        sent: Mapping[str, str] = self._merge_headers(credential, headers or {})
        if credential.sign:
            sent = credential.sign(self._url, sent, request)
        try:
            await self._exchange(request, sent, credential, on_data, is_complete)
        except ProviderFailure as failure:
            failure.description = _redact_secrets(credential.secrets, failure.description)
            if failure.kind == "auth" and credential.on_rejected:
                credential.on_rejected(failure)
            raise
        except TimeoutError as error:
            advice = "Try again, or raise the model's timeout."
            was_sent = not isinstance(error, aiohttp.ConnectionTimeoutError)
            raise ProviderFailure(
                "transport", "did not answer in time", advice, connection_lost=True, timed_out=True, unmetered=was_sent
            ) from None
        except aiohttp.ClientConnectorCertificateError as error:
            advice = "If your network has a certificate authority of its own, name its file in SSL_CERT_FILE."
            description = f"has a certificate that is not trusted ({error.certificate_error})"
            raise ProviderFailure("transport", description, advice, retry=False) from None
        except (aiohttp.ClientProxyConnectionError, aiohttp.ClientHttpProxyError, aiohttp.InvalidURL):
            advice = "Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY."
            raise ProviderFailure("transport", "could not be reached through the proxy", advice) from None
        except aiohttp.ClientConnectorError as error:
            advice = "Start the server, or check the base URL."
            raise ProviderFailure("transport", f"could not be reached ({error.os_error})", advice) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise ProviderFailure("transport", f"broke off ({type(error).__name__})", connection_lost=True) from None

    def explain(self, failure: ProviderFailure) -> ModelError:
        # Servers quote the key that they refuse.
        description = SecretRedactor().redact(_redact_secrets(self._secrets, replace_surrogates(failure.description)))
        description = " ".join(description[:600].split()).rstrip(".:")
        if failure.retry_after and failure.retry_after >= 1:
            description += f". It asks for a wait of {failure.retry_after:,.0f} seconds"
        message = f"{self.label} {description}. {failure.advice or DEFAULT_ADVICE[failure.kind]}"
        error = ModelError(
            message, kind=failure.kind, retry_after=failure.retry_after, status=failure.status, code=failure.code
        )
        error.advice = failure.advice
        error.timed_out = failure.timed_out
        if failure.retry is not None:
            error.transient = failure.retry
        return error

    def _set_path_prefix(self, prefix: str) -> None:
        path, _, query = self._path.partition("?")
        path = f"{self._base.raw_path.rstrip('/')}/{quote(prefix + path, safe=_PATH_CHARACTERS)}"
        self._path_prefix = prefix
        self._url = self._base.with_path(path, encoded=True, keep_query=True).update_query(query)
        self.label = str(self._url.with_query(None))

    def _merge_headers(self, credential: RequestCredential, protocol_headers: Mapping[str, str]) -> dict[str, str]:
        ours = {name.lower(): value for name, value in protocol_headers.items()}
        merged = {**_DEFAULT_HEADERS, **credential.headers, **ours, **self._headers}
        if "anthropic-beta" in ours and "anthropic-beta" in self._headers:
            betas = f"{ours['anthropic-beta']},{self._headers['anthropic-beta']}".replace(" ", "").split(",")
            merged["anthropic-beta"] = ",".join(dict.fromkeys(filter(None, betas)))
        return merged

    async def _exchange(
        self,
        request: bytes,
        headers: Mapping[str, str],
        credential: RequestCredential,
        on_data: JsonDocumentHandler,
        is_complete: Callable[[], bool],
    ) -> None:
        exchange_id = ""
        received = bytearray()
        if self._wire_log:
            exchange_id = os.urandom(4).hex()
            text = _redact_secrets(credential.secrets, request.decode(errors="replace"))
            self._wire_log.write(exchange_id, headers, text, url=self.label)
        pending = (await get_http_session()).post(
            self._url,
            data=request if len(request) < 2**20 else io.BytesIO(request),  # aiohttp sends that in pieces.
            headers=headers,
            timeout=self._timeout,
            proxy=self._proxy,
            ssl=self._ssl_context or True,
            allow_redirects=False,  # The key would follow.
        )
        async with asyncio.timeout(self._timeout.sock_read) as deadline, pending as response:
            deadline.reschedule(None)  # It was for a server that does not even read the request.
            try:
                await self._read(response, ResponseBodyParser(on_data, response.content_type), is_complete, received)
            finally:
                if self._wire_log:
                    text = _redact_secrets(credential.secrets, received.decode(errors="replace"))
                    self._wire_log.write(exchange_id, response.headers, text, status=response.status)

    async def _read(
        self,
        response: aiohttp.ClientResponse,
        body: ResponseBodyParser,
        is_complete: Callable[[], bool],
        received: bytearray,
    ) -> None:
        content = response.content
        protocol = response.connection.protocol if response.connection else None
        if response.headers.get("Server") == "llama.cpp" and protocol is not None:
            protocol.force_close()  # It offers to keep the connection, then drops it under the next request.
        if response.status != 200:
            while len(received) < MAX_ERROR and (chunk := await content.readany()):
                received += chunk
            raise parse_provider_error(bytes(received), response.status, response.headers)
        while not (body.done or content.at_eof()):
            if is_complete():
                chunk = await asyncio.wait_for(content.readany(), TRAILING_USAGE_TIMEOUT)
            else:
                chunk = await content.readany()
            if self._wire_log:
                received += chunk
            body.feed(chunk)
        if not body.done:
            body.end()
        elif not content.is_eof():
            with suppress(TimeoutError, aiohttp.ClientError):
                await asyncio.wait_for(content.wait_eof(), CLOSE_TIMEOUT)


def validate_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """The same headers, with their names in lower case."""
    for name, value in headers.items():
        if not _VALID_HEADER.fullmatch(f"{name}:{value}") or ":" in name:
            raise UsageError(f"The API key or header {name!r} has a character that HTTP forbids. Copy it again.")
    return {name.lower(): value for name, value in headers.items()}


def _redact_secrets(secrets: Sequence[str], text: str) -> str:
    for secret in secrets:
        if len(secret) >= MIN_KEY_LENGTH:
            text = text.replace(secret, REDACTION_MARK)
    return text


def _parse_base_url(base_url: str) -> URL:
    try:
        base = URL(base_url.strip())
    except ValueError:
        base = URL()
    if base.scheme not in ("http", "https") or not base.host:
        raise UsageError("The base URL must start with http:// or https://, as in http://127.0.0.1:8080/v1.")
    if base.user or base.password:
        raise UsageError("The base URL holds a user name or password. Pass the key as the API key instead.")
    return base
