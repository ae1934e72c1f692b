"""An `on_question` that posts each notification to a URL, signed as the Standard Webhooks specification says.

A URL may hold a key in its user, path or query, so no message here names more of it than the host.
"""

import base64
import hmac
import os
import time
from contextlib import suppress

import aiohttp
import msgspec
from yarl import URL

from tierline.channels.hub.notification import QuestionNotification
from tierline.channels.hub.notifier import NotificationError
from tierline.core.errors import UsageError
from tierline.foundation.models.transport.connection_pool import get_http_session
from tierline.foundation.models.transport.network import default_ssl_context, proxy_for
from tierline.foundation.text.redaction import register_secrets

SECRET_VARIABLE = "TIERLINE_WEBHOOK_SECRET"
SECRET_PREFIX = "whsec_"
KEY_BYTES = range(24, 65)  # As the specification has it.
_MAKE_A_SECRET = f"Make one with: export {SECRET_VARIABLE}={SECRET_PREFIX}$(openssl rand -base64 32)"


class QuestionWebhook:
    def __init__(self, url: str, secret: str) -> None:
        address = _parse_url(url)
        self._key = _parse_secret(secret.strip())
        self._url = address.with_user(None)
        self._name = f"The webhook at {address.origin()}"
        self._headers = {"content-type": "application/json"}
        if address.user or address.password:
            credentials = f"{address.user or ''}:{address.password or ''}".encode()
            self._headers["authorization"] = f"Basic {base64.b64encode(credentials).decode()}"
        self._proxy = proxy_for(self._url)
        self._ssl = default_ssl_context()
        register_secrets([secret.strip().removeprefix(SECRET_PREFIX), address.password or ""])

    async def post(self, notification: QuestionNotification) -> None:
        """Raises `NotificationError` unless the reply has a status of 2xx. Its body is never read."""
        payload = {"type": "question.asked", "timestamp": notification.asked_at, "data": notification.to_dict()}
        body = msgspec.json.encode(payload)
        headers = self._headers | self._signature_headers(notification.id, body)
        session = await get_http_session()
        try:
            async with session.post(
                self._url, data=body, headers=headers, allow_redirects=False, proxy=self._proxy, ssl=self._ssl
            ) as response:
                status = response.status
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise NotificationError(f"{self._name} did not answer ({_describe_without_url(error)}).") from None
        if 300 <= status < 400:
            raise NotificationError(f"{self._name} answered {status}. Redirects are not followed: name the final URL.")
        if not 200 <= status < 300:
            raise NotificationError(f"{self._name} answered {status}.")

    def _signature_headers(self, id: str, body: bytes) -> dict[str, str]:
        timestamp = str(int(time.time()))
        signature = hmac.digest(self._key, f"{id}.{timestamp}.".encode() + body, "sha256")
        return {
            "webhook-id": id,
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }


def _parse_url(url: str) -> URL:
    with suppress(ValueError):
        address = URL(url)
        if address.scheme in ("http", "https") and address.host and address.port:
            return address
    raise UsageError("--webhook needs a URL that starts with https:// or http://, such as https://app.example/hook.")


def _parse_secret(secret: str) -> bytes:
    if not secret:
        raise UsageError(f"--webhook needs a secret to sign with, in ${SECRET_VARIABLE}. {_MAKE_A_SECRET}")
    encoded = secret.removeprefix(SECRET_PREFIX).rstrip("=")
    with suppress(ValueError):
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        if len(key) in KEY_BYTES:
            return key
    raise UsageError(
        f"${SECRET_VARIABLE} must be {SECRET_PREFIX} and then {KEY_BYTES[0]} to {KEY_BYTES[-1]} bytes in base64. "
        f"{_MAKE_A_SECRET}"
    )


def _describe_without_url(error: Exception) -> str:
    """aiohttp's own messages may quote the URL, the proxy's password or what the server sent."""
    if isinstance(error, aiohttp.ClientSSLError):
        return "its certificate or its TLS was not accepted"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name was not found"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return type(error).__name__
