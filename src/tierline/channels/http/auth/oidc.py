"""OIDC authentication: verifies a JWT against its issuer's published keys, and turns its claims into a caller.

The algorithm is the key's own, and never the token's choice. The claims must meet every requirement of the access
file.
"""

import asyncio
import logging
import time
from collections import Counter
from typing import Any

import aiohttp
import jwt
import msgspec
from yarl import URL

from tierline.channels.http.auth.access_file import ClaimValue, OIDCSettings, require_https_url
from tierline.channels.http.auth.open_issuers import GOOGLE, GOOGLE_WITHOUT_SCHEME, is_google
from tierline.channels.hub import Caller
from tierline.core.errors import TierlineError, UsageError, describe_error
from tierline.core.json_values import checked_name
from tierline.foundation.models.transport.connection_pool import get_http_session
from tierline.foundation.models.transport.network import default_ssl_context, proxy_for

MAX_QUOTED = 200
MAX_TOKEN = 16_384
MAX_DOCUMENT = 1 << 20
FRESH_SECONDS = 600.0
RETRY_SECONDS = 10.0  # So that tokens with invented key ids cannot make us flood the issuer.
STALE_SECONDS = 3600.0  # For so long, keys outlast an issuer that does not answer.
LEEWAY_SECONDS = 30
LOG_SECONDS = 60.0
log = logging.getLogger("tierline.warnings")


class TokenRefusedError(Exception):
    """Why a token does not get in. It is for the operator's log: the client learns nothing of it."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind  # The log keeps a count for each, so it is never text from a token.


def caller_from_claims(claims: dict[str, Any], settings: OIDCSettings) -> Caller:
    if "email" in (settings.name_claim, settings.tenant_claim, *settings.required_claims):
        _check_email_is_verified(claims)
    caller = _build_caller(claims, settings)
    who = f"The token of {quote_for_log(caller.name)}"
    if settings.allowed_names and caller.name not in settings.allowed_names:
        raise TokenRefusedError("allowed_names", f"{quote_for_log(caller.name)} is not in allowed_names.")
    if settings.allowed_domains:
        source, domain = _account_domain(claims, settings.issuer)
        if domain is None or domain.lower() not in map(str.lower, settings.allowed_domains):
            reason = f"{who} has the {source} {quote_for_log(domain)}, which is not in allowed_domains."
            raise TokenRefusedError("allowed_domains", reason)
    for name, wanted in settings.required_claims.items():
        if not _claim_matches(found := _get_claim(claims, name), wanted):
            reason = f"{who} has {name} = {quote_for_log(found)}, and required_claims asks for {quote_for_log(wanted)}."
            raise TokenRefusedError(f"required_claims.{name}", reason)
    return caller


def quote_for_log(value: object) -> str:
    """A value from a token, short and with nothing in it that a terminal or a log would act on."""
    return f"{value!a:.{MAX_QUOTED}}"


def _build_caller(claims: dict[str, Any], settings: OIDCSettings) -> Caller:
    name = _get_claim(claims, settings.name_claim)
    if name is None:
        raise TokenRefusedError("name_claim", f"It has no {settings.name_claim} claim. Check name_claim.")
    roles = _get_claim(claims, settings.roles_claim) or []
    if isinstance(roles, str):
        roles = roles.split()
    if not isinstance(roles, list):
        raise TokenRefusedError("roles_claim", f"Its {settings.roles_claim} claim is no list. Check roles_claim.")
    try:
        return Caller(name, [*settings.roles, *roles], _tenant_of(claims, settings))
    except UsageError as error:
        raise TokenRefusedError("caller", str(error)) from None


def _tenant_of(claims: dict[str, Any], settings: OIDCSettings) -> str | None:
    """A token without the claim is refused. Taken to have no tenant, a customer's admin would be the operator."""
    if settings.tenant_claim is None:
        return settings.tenant
    tenant = _get_claim(claims, settings.tenant_claim)
    try:
        return checked_name(tenant, "A tenant")
    except UsageError:
        reason = f"Its {settings.tenant_claim} claim is {quote_for_log(tenant)}, and has to be the name of one tenant."
        raise TokenRefusedError("tenant_claim", f"{reason} Check tenant_claim.") from None


def _check_email_is_verified(claims: dict[str, Any]) -> None:
    """At many issuers, anyone can type in any address."""
    if (verified := claims.get("email_verified")) is not True:
        raise TokenRefusedError(
            "email_verified",
            f"Its email {quote_for_log(claims.get('email'))} does not count, "
            f"since email_verified is {quote_for_log(verified)}. "
            "If the issuer never sets that to true, rely on another claim.",
        )


def _account_domain(claims: dict[str, Any], issuer: str) -> tuple[str, str | None]:
    """What the domain is called at this issuer, and its value."""
    if is_google(issuer):
        # A personal Google account can have a verified address in any domain, and keep it after its owner has left.
        hosted = claims.get("hd")
        return "hd", hosted if isinstance(hosted, str) else None
    _check_email_is_verified(claims)
    email = claims.get("email")
    # Only in ASCII, since the lower case of a few other letters is an ASCII letter.
    is_address = isinstance(email, str) and email.count("@") == 1 and email.partition("@")[2].isascii()
    return "email domain", str(email).partition("@")[2] if is_address else None


def _claim_matches(claim: Any, wanted: ClaimValue | tuple[ClaimValue, ...]) -> bool:
    values = claim if isinstance(claim, list) else [claim]
    choices = wanted if isinstance(wanted, tuple) else (wanted,)
    # In Python, True == 1.
    return any(type(value) is type(choice) and value == choice for value in values for choice in choices)


def _get_claim(claims: Any, name: str) -> Any:
    """A claim of that very name, such as a URL, or else one inside others, as in realm_access.roles."""
    if name in claims:
        return claims[name]
    for part in name.split("."):
        claims = claims.get(part) if isinstance(claims, dict) else None
    return claims


class TokenRefusalLog:
    """One line a minute for each kind of refusal, so that junk tokens neither flood the log nor hide a real problem."""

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


class OIDCVerifier:
    def __init__(self, settings: OIDCSettings) -> None:
        self.settings = settings
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = -float("inf")
        self._tried_at = -float("inf")
        self._lock = asyncio.Lock()
        self._refusals = TokenRefusalLog()

    async def identify(self, token: str) -> Caller | None:
        try:
            return caller_from_claims(await self._verified_claims(token), self.settings)
        except TokenRefusedError as refusal:
            self._refusals.write(refusal)
            return None

    async def _verified_claims(self, token: str) -> dict[str, Any]:
        key_id = _key_id(token)
        if not (key := await self._key(key_id)):
            raise TokenRefusedError("key", f"The issuer publishes no signing key with the id {quote_for_log(key_id)}.")
        issuers = [self.settings.issuer]
        if self.settings.issuer == GOOGLE:
            issuers.append(GOOGLE_WITHOUT_SCHEME)
        try:
            return jwt.decode(
                token,
                key,
                audience=self.settings.audience,
                issuer=issuers,
                leeway=LEEWAY_SECONDS,
                options={"require": ["exp"]},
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
                return f"It is malformed: {quote_for_log(str(error))}."

    async def _key(self, id: str | None) -> jwt.PyJWK | None:
        if time.monotonic() - self._fetched_at > FRESH_SECONDS or not self._cached_key(id):
            async with self._lock:
                if time.monotonic() - self._tried_at > RETRY_SECONDS:
                    await self._refresh()
        if time.monotonic() - self._fetched_at > STALE_SECONDS:
            raise TierlineError("The keys of the identity provider cannot be had just now. Try again shortly.")
        return self._cached_key(id)

    def _cached_key(self, id: str | None) -> jwt.PyJWK | None:
        only = id is None and len(self._keys) == 1
        return next((key for key in self._keys if only or key.key_id == id), None)

    async def _refresh(self) -> None:
        issuer = self.settings.issuer
        try:
            found = await _fetch_json(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
            if found["issuer"] != issuer:
                raise UsageError(f"it calls itself {found['issuer']!r:.100}")
            keys = jwt.PyJWKSet.from_dict(await _fetch_json(require_https_url(found["jwks_uri"]))).keys
            self._keys = [key for key in keys if key.key_type != "oct" and key.public_key_use in (None, "sig")]
            self._fetched_at = time.monotonic()
        except Exception as error:
            log.warning("The keys of %s cannot be had: %s", issuer, describe_error(error))
        self._tried_at = time.monotonic()


def _key_id(token: str) -> str | None:
    if len(token) > MAX_TOKEN:
        raise TokenRefusedError("size", f"It has more than {MAX_TOKEN:,} characters.")
    try:
        return jwt.get_unverified_header(token).get("kid")
    except jwt.PyJWTError:
        raise TokenRefusedError("format", "It is neither a token of the access file nor a JWT.") from None


def _quoted_claim(token: str, name: str) -> str:
    return quote_for_log(jwt.decode(token, options={"verify_signature": False}).get(name))


async def _fetch_json(url: str) -> dict[str, Any]:
    timeout = aiohttp.ClientTimeout(total=10)
    getting = (await get_http_session()).get(
        url,
        timeout=timeout,
        proxy=proxy_for(URL(url)),
        ssl=default_ssl_context(),
        allow_redirects=False,
        raise_for_status=True,
    )
    async with getting as response:
        try:
            await response.content.readexactly(MAX_DOCUMENT + 1)
        except asyncio.IncompleteReadError as end:
            return msgspec.json.decode(end.partial, type=dict[str, Any])
    raise UsageError(f"{url} has more than {MAX_DOCUMENT >> 20} MiB")
