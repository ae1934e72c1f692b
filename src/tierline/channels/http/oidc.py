"""Checks a JWT against its issuer's published keys. The algorithm is the key's own, and never the token's choice."""

import asyncio
import logging
import time
from collections import Counter
from typing import Any

import aiohttp
import jwt
import msgspec
from yarl import URL

from tierline.channels.http.access_file import Oidc, checked_url
from tierline.channels.http.oidc_claims import TokenRefusedError, caller_for, quoted
from tierline.channels.http.open_issuers import GOOGLE, GOOGLE_WITHOUT_SCHEME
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
LOG_SECONDS = 60.0
log = logging.getLogger("tierline.warnings")


class RefusalLog:
    """One line a minute for each kind of refusal, so that junk tokens neither flood the log nor hide a real fault."""

    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}
        self._left_out: Counter[str] = Counter()

    def write(self, refusal: TokenRefusedError) -> None:
        now = time.monotonic()
        if now - self._logged_at.get(refusal.kind, -float("inf")) < LOG_SECONDS:
            self._left_out[refusal.kind] += 1
            return
        self._logged_at[refusal.kind] = now
        left_out = self._left_out.pop(refusal.kind, 0)
        others = f" Refusals like it that were not logged: {left_out:,}." if left_out else ""
        log.warning("A token was refused. %s%s", str(refusal), others)


class Issuer:
    def __init__(self, settings: Oidc) -> None:
        self.settings = settings
        self._keys: list[jwt.PyJWK] = []
        self._fetched = -float("inf")
        self._tried = -float("inf")
        self._lock = asyncio.Lock()
        self._refusals = RefusalLog()

    async def identify(self, token: str) -> Caller | None:
        try:
            return caller_for(await self._verified_claims(token), self.settings)
        except TokenRefusedError as refusal:
            self._refusals.write(refusal)
            return None

    async def _verified_claims(self, token: str) -> dict[str, Any]:
        key_id = _key_id(token)
        if not (key := await self._key(key_id)):
            raise TokenRefusedError("key", f"The issuer publishes no signing key with the id {quoted(key_id)}.")
        issuers = [self.settings.issuer]
        if self.settings.issuer == GOOGLE:
            issuers.append(GOOGLE_WITHOUT_SCHEME)
        try:
            return jwt.decode(
                token, key, audience=self.settings.audience, issuer=issuers, leeway=LEEWAY, options={"require": ["exp"]}
            )
        except jwt.PyJWTError as error:
            raise TokenRefusedError(type(error).__name__, self._explain(error, token)) from None

    def _explain(self, error: jwt.PyJWTError, token: str) -> str:
        """PyJWT checks claims after the signature, so those that are quoted here are the issuer's words."""
        match error:
            case jwt.InvalidAudienceError():
                return f"Its aud is {_quoted_claim(token, 'aud')}, and audience is set to {self.settings.audience!r}."
            case jwt.InvalidIssuerError():
                return f"Its iss is {_quoted_claim(token, 'iss')}, and issuer is set to {self.settings.issuer!r}."
            case jwt.MissingRequiredClaimError():
                return f"It has no {error.claim} claim."
            case jwt.ExpiredSignatureError():
                return "It has expired."
            case jwt.ImmatureSignatureError():
                return "It is not valid yet. Check this machine's clock."
            case jwt.InvalidSignatureError() | jwt.InvalidAlgorithmError():
                return "Its signature is not the issuer's."
            case _:
                return f"It is malformed: {quoted(str(error))}."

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


def _key_id(token: str) -> str | None:
    if len(token) > MAX_TOKEN:
        raise TokenRefusedError("size", f"It has more than {MAX_TOKEN:,} characters.")
    try:
        return jwt.get_unverified_header(token).get("kid")
    except jwt.PyJWTError:
        raise TokenRefusedError("format", "It is neither a token of the access file nor a JWT.") from None


def _quoted_claim(token: str, name: str) -> str:
    return quoted(jwt.decode(token, options={"verify_signature": False}).get(name))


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
