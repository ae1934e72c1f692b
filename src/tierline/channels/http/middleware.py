"""The middleware before every route: host and origin checks, authentication and rate limits.

It applies whatever the route's protocol, and refuses a request before any of its body is read.
"""

import ipaddress
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tierline.channels.http import IdentifyCaller
from tierline.channels.hub import Caller, Hub
from tierline.channels.limits.asgi import RequestRefusedError, enforce_request_limits
from tierline.channels.limits.memory_quota import QUOTA_BYTES, MemoryClaim, MemoryQuota
from tierline.core.errors import TierlineError, UsageError

MAX_BODY = 16 << 20
MAX_OPEN = 100  # Requests and streams of one user at once.
ADMIN_LIMIT_FACTOR = 100  # Not for a tenant's admin, who could use it to crowd the other tenants out.


@dataclass(frozen=True)
class HTTPAccessSettings:
    identify: IdentifyCaller
    hosts: Sequence[str]
    origins: Sequence[str]
    per_minute: int

    def __post_init__(self) -> None:
        if isinstance(self.hosts, str) or isinstance(self.origins, str):
            raise UsageError("hosts and origins must be lists.")
        if self.per_minute < 1:
            raise UsageError(f"The requests a minute must be 1 or more, not {self.per_minute}.")
        for origin in self.origins:
            if (parts := urlsplit(origin)).scheme not in ("http", "https") or parts.path.strip("/") or "*" in origin:
                raise UsageError(f"{origin!r} is not an origin. Write it as https://app.example.com.")
        object.__setattr__(self, "origins", [origin.rstrip("/").lower() for origin in self.origins])
        object.__setattr__(self, "hosts", [_hostname(host) for host in self.hosts])


@dataclass
class _CallerQuota:
    requests_left: float
    refilled_at: float
    memory: MemoryQuota
    open: int = 0


class AccessMiddleware:
    def __init__(self, app: ASGIApp, hub: Hub, settings: HTTPAccessSettings) -> None:
        self._app = app
        self._hub = hub
        self._settings = settings
        self._quotas: dict[str, _CallerQuota] = {}
        self._pruned_at = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            self._hub.start()  # An app that is mounted in another hears of no lifespan.
            try:
                await self._admit(scope, receive, partial(_send_with_default_headers, send))
            except RequestRefusedError as refusal:
                await refusal.response(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_read = scope["method"] in ("GET", "HEAD")
        if not (is_read and path == "/healthz"):  # A load balancer asks under any name.
            self._check_site(headers)
        if is_read and (path in ("/healthz", "/") or path.startswith("/lab/")):
            await self._app(scope, receive, send)
            return
        caller = await self._identify(headers)
        quota = self._charge_request(caller)
        claim = MemoryClaim(quota.memory)
        token_check = partial(self._is_token_valid, headers, caller)
        state = {"hub": self._hub, "caller": caller, "claim": claim, "is_token_valid": token_check}
        try:
            async with enforce_request_limits(scope, receive, send, claim, MAX_BODY) as (body, reply):
                await self._app({**scope, "state": scope.get("state", {}) | state}, body, reply)
        finally:
            quota.open -= 1

    def _check_site(self, headers: Headers) -> None:
        """Against DNS rebinding, and against other sites' pages."""
        host = headers.get("host", "").lower()
        origin = headers.get("origin", "").lower()
        if (name := _hostname(host)) not in ("localhost", *self._settings.hosts) and not _is_ip_address(name):
            raise RequestRefusedError(421, f"This server is not {name!r:.80}. If it is, start it with --allow-host.")
        if origin and origin not in (f"http://{host}", f"https://{host}", *self._settings.origins):
            raise RequestRefusedError(403, f"Pages of {origin!r:.80} may not call this server. See --allow-origin.")

    async def _identify(self, headers: Headers) -> Caller:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        token = token.strip()
        try:
            caller = await self._settings.identify(token) if scheme.lower() == "bearer" and token else None
        except TierlineError as error:
            raise RequestRefusedError(503, str(error)) from None
        if not isinstance(caller, Caller):
            message = "Send a valid token as `Authorization: Bearer TOKEN`."
            raise RequestRefusedError(401, message, {"WWW-Authenticate": "Bearer"})
        return caller

    async def _is_token_valid(self, headers: Headers, caller: Caller) -> bool:
        """Whether the token that opened a stream still stands for the same caller."""
        try:
            return await self._identify(headers) == caller
        except RequestRefusedError:
            return False

    def _charge_request(self, caller: Caller) -> _CallerQuota:
        now = time.monotonic()
        factor = ADMIN_LIMIT_FACTOR if caller.is_operator else 1
        rate = self._settings.per_minute * factor
        if now - self._pruned_at > 60:
            self._quotas = {name: one for name, one in self._quotas.items() if one.open or now - one.refilled_at < 60}
            self._pruned_at = now
        quota = self._quotas.setdefault(caller.scoped_name, _CallerQuota(rate, now, MemoryQuota(QUOTA_BYTES * factor)))
        quota.requests_left = min(rate, quota.requests_left + (now - quota.refilled_at) * rate / 60)
        quota.refilled_at = now
        if quota.requests_left < 1:
            wait = str(math.ceil((1 - quota.requests_left) * 60 / rate))
            raise RequestRefusedError(
                429, f"You may make {rate:,} requests a minute. Wait {wait} s.", {"Retry-After": wait}
            )
        if quota.open >= MAX_OPEN * factor:
            raise RequestRefusedError(
                429, f"You have {quota.open:,} requests open. Close some streams.", {"Retry-After": "1"}
            )
        quota.requests_left -= 1
        quota.open += 1
        return quota


async def _send_with_default_headers(send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        defaults = {b"x-content-type-options": b"nosniff", b"cache-control": b"no-store"}
        own = list(message.get("headers", ()))
        message["headers"] = own + [pair for pair in defaults.items() if pair[0] not in dict(own)]
    await send(message)


def _hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_ip_address(name: str) -> bool:
    try:
        return bool(ipaddress.ip_address(name).version)
    except ValueError:
        return False
