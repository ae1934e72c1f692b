"""Checks a JWT against its issuer's published keys. The algorithm is the key's own, and never the token's choice."""

import asyncio
import logging
import time
from typing import Any

import aiohttp
import jwt
import msgspec
from yarl import URL

from tierline.channels.http.access_file import Oidc, checked_url
from tierline.channels.hub import Caller
from tierline.core.errors import TierlineError, UsageError, describe
from tierline.foundation.models.transport.connections import pool
from tierline.foundation.models.transport.network import certificates, proxy_for

MAX_TOKEN = 16_384
MAX_DOCUMENT = 1 << 20
FRESH_SECONDS = 600.0
RETRY_SECONDS = 10.0  # So that tokens with invented key ids cannot make us flood the issuer.
STALE_SECONDS = 3600.0  # For so long, keys outlast an issuer that does not answer.
LEEWAY = 30
log = logging.getLogger("tierline.warnings")


class Issuer:
    def __init__(self, settings: Oidc) -> None:
        self.settings = settings
        self._keys: list[jwt.PyJWK] = []
        self._fetched = self._tried = -float("inf")
        self._lock = asyncio.Lock()

    async def identify(self, token: str) -> Caller | None:
        try:
            if len(token) <= MAX_TOKEN and (key := await self._key(jwt.get_unverified_header(token).get("kid"))):
                checks = {"audience": self.settings.audience, "issuer": self.settings.issuer, "leeway": LEEWAY}
                return self._caller(jwt.decode(token, key, options={"require": ["exp"]}, **checks))  # type: ignore[arg-type]
        except (jwt.PyJWTError, UsageError):
            pass
        return None

    def _caller(self, claims: dict[str, Any]) -> Caller | None:
        settings = self.settings
        if settings.name_claim == "email" and claims.get("email_verified") is not True:
            return None  # At many issuers, anyone can type in any address.
        roles = _claim(claims, settings.roles_claim) or []
        roles = roles.split() if isinstance(roles, str) else roles
        name = _claim(claims, settings.name_claim)
        return Caller(name, [*settings.roles, *roles]) if isinstance(roles, list) else None

    async def _key(self, id: str | None) -> jwt.PyJWK | None:
        if time.monotonic() - self._fetched > FRESH_SECONDS or not self._known(id):
            async with self._lock:
                if time.monotonic() - self._tried > RETRY_SECONDS:
                    await self._refresh()
        if time.monotonic() - self._fetched > STALE_SECONDS:
            raise TierlineError("The keys of the identity provider cannot be had just now. Try again shortly.")
        return self._known(id)

    def _known(self, id: str | None) -> jwt.PyJWK | None:
        only = id is None and len(self._keys) == 1
        return next((key for key in self._keys if only or key.key_id == id), None)

    async def _refresh(self) -> None:
        issuer = self.settings.issuer
        try:
            found = await _document(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
            if found["issuer"] != issuer:
                raise UsageError(f"it calls itself {found['issuer']!r:.100}")
            keys = jwt.PyJWKSet.from_dict(await _document(checked_url(found["jwks_uri"]))).keys
            self._keys = [key for key in keys if key.key_type != "oct" and key.public_key_use in (None, "sig")]
            self._fetched = time.monotonic()
        except Exception as error:
            log.warning("The keys of %s cannot be had: %s", issuer, describe(error))
        self._tried = time.monotonic()


async def _document(url: str) -> dict[str, Any]:
    timeout = aiohttp.ClientTimeout(total=10)
    getting = (await pool()).get(
        url,
        timeout=timeout,
        proxy=proxy_for(URL(url)),
        ssl=certificates(),
        allow_redirects=False,
        raise_for_status=True,
    )
    async with getting as response:
        try:
            await response.content.readexactly(MAX_DOCUMENT + 1)
        except asyncio.IncompleteReadError as end:
            return msgspec.json.decode(end.partial, type=dict[str, Any])
    raise UsageError(f"{url} has more than {MAX_DOCUMENT >> 20} MiB")


def _claim(claims: Any, name: str) -> Any:
    """A claim of that very name, such as a URL, or else one inside others, as in realm_access.roles."""
    if name in claims:
        return claims[name]
    for part in name.split("."):
        claims = claims.get(part) if isinstance(claims, dict) else None
    return claims
