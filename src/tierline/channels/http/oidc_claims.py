"""Turns the claims of a verified JWT into a caller, if they meet every requirement of the access file."""

from typing import Any

from tierline.channels.http.access_file import ClaimValue, Oidc
from tierline.channels.http.open_issuers import is_google
from tierline.channels.hub import Caller
from tierline.core.errors import UsageError

MAX_QUOTED = 200


class TokenRefusedError(Exception):
    """Why a token does not get in. It is for the operator's log: the client learns nothing of it."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.kind = kind  # The log keeps a count for each, so it is never text from a token.


def caller_for(claims: dict[str, Any], settings: Oidc) -> Caller:
    if settings.name_claim == "email" or "email" in settings.required_claims:
        _check_email_is_verified(claims)
    caller = _named_caller(claims, settings)
    who = f"The token of {quoted(caller.name)}"
    if settings.allowed_names and caller.name not in settings.allowed_names:
        raise TokenRefusedError("allowed_names", f"{quoted(caller.name)} is not in allowed_names.")
    if settings.allowed_domains:
        source, domain = _domain(claims, settings.issuer)
        if domain is None or domain.lower() not in map(str.lower, settings.allowed_domains):
            reason = f"{who} has the {source} {quoted(domain)}, which is not in allowed_domains."
            raise TokenRefusedError("allowed_domains", reason)
    for name, wanted in settings.required_claims.items():
        if not _has_value(found := _claim(claims, name), wanted):
            reason = f"{who} has {name} = {quoted(found)}, and required_claims asks for {quoted(wanted)}."
            raise TokenRefusedError(f"required_claims.{name}", reason)
    return caller


def quoted(value: object) -> str:
    """A value from a token, short and with nothing in it that a terminal or a log would act on."""
    return f"{value!a:.{MAX_QUOTED}}"


def _named_caller(claims: dict[str, Any], settings: Oidc) -> Caller:
    name = _claim(claims, settings.name_claim)
    if name is None:
        raise TokenRefusedError("name_claim", f"It has no {settings.name_claim} claim. Check name_claim.")
    roles = _claim(claims, settings.roles_claim) or []
    if isinstance(roles, str):
        roles = roles.split()
    if not isinstance(roles, list):
        raise TokenRefusedError("roles_claim", f"Its {settings.roles_claim} claim is no list. Check roles_claim.")
    try:
        return Caller(name, [*settings.roles, *roles])
    except UsageError as error:
        raise TokenRefusedError("caller", str(error)) from None


def _check_email_is_verified(claims: dict[str, Any]) -> None:
    """At many issuers, anyone can type in any address."""
    if (verified := claims.get("email_verified")) is not True:
        raise TokenRefusedError(
            "email_verified",
            f"Its email {quoted(claims.get('email'))} does not count, since email_verified is {quoted(verified)}. "
            "If the issuer never sets that to true, rely on another claim.",
        )


def _domain(claims: dict[str, Any], issuer: str) -> tuple[str, str | None]:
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


def _has_value(claim: Any, wanted: ClaimValue | tuple[ClaimValue, ...]) -> bool:
    values = claim if isinstance(claim, list) else [claim]
    choices = wanted if isinstance(wanted, tuple) else (wanted,)
    # In Python, True == 1.
    return any(type(value) is type(choice) and value == choice for value in values for choice in choices)


def _claim(claims: Any, name: str) -> Any:
    """A claim of that very name, such as a URL, or else one inside others, as in realm_access.roles."""
    if name in claims:
        return claims[name]
    for part in name.split("."):
        claims = claims.get(part) if isinstance(claims, dict) else None
    return claims
