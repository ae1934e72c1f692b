"""The access file, of tokens and OIDC settings. A mistake in it is an error, and never widens access."""

from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import msgspec

from tierline.channels.http.auth import open_issuers
from tierline.channels.hub import Caller
from tierline.config.toml_parser import parse_toml
from tierline.core.errors import UsageError
from tierline.foundation.files.user_files import UnusableFileError, read_text
from tierline.foundation.system.dirs import user_data_dir
from tierline.foundation.system.hosts import is_loopback

MAX_BYTES = 8 << 20
NonEmptyText = Annotated[str, msgspec.Meta(min_length=1)]
DomainName = Annotated[str, msgspec.Meta(pattern=r"^[\w-]+(\.[\w-]+)*$")]
ClaimValue = NonEmptyText | bool | int
_NOT_EMPTY = msgspec.Meta(min_length=1)  # An empty list could be read as nobody, or as everybody.
# Anyone's token can have the value that is asked of these.
_COMMON_CLAIMS = frozenset({"iss", "aud", "azp", "email_verified", "ver"})


class AccessTokenEntry(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-fA-F]{64}$")]
    roles: tuple[str, ...] = ("user",)
    tenant: str | None = None

    def __post_init__(self) -> None:
        Caller(self.name, self.roles, self.tenant)


class OIDCSettings(msgspec.Struct, forbid_unknown_fields=True):
    issuer: str
    audience: NonEmptyText
    name_claim: NonEmptyText = "sub"
    roles_claim: NonEmptyText = "roles"
    roles: tuple[str, ...] = ("user",)  # Those of everyone who gets in.
    tenant_claim: NonEmptyText | None = None
    tenant: str | None = None  # That of everyone who gets in.
    # A token has to meet every requirement that is set.
    allowed_domains: Annotated[tuple[DomainName, ...], _NOT_EMPTY] = ()
    allowed_names: Annotated[tuple[NonEmptyText, ...], _NOT_EMPTY] = ()
    required_claims: dict[NonEmptyText, ClaimValue | Annotated[tuple[ClaimValue, ...], _NOT_EMPTY]] = {}

    def __post_init__(self) -> None:
        Caller("anyone", self.roles, self.tenant)
        if self.tenant and self.tenant_claim:
            raise UsageError(
                "[oidc] has both tenant and tenant_claim. Keep tenant if all of the issuer's users belong to one, "
                "and otherwise tenant_claim."
            )
        if self.issuer == open_issuers.GOOGLE_WITHOUT_SCHEME:
            self.issuer = open_issuers.GOOGLE
        require_https_url(self.issuer)
        if open_issuers.is_entra_alias(self.issuer):
            raise UsageError(
                f"{self.issuer} stands for any Microsoft account, and is the issuer of no token. "
                'Name your own tenant: issuer = "https://login.microsoftonline.com/YOUR-TENANT-ID/v2.0"'
            )
        is_narrowed = self.allowed_domains or self.allowed_names or self.required_claims.keys() - _COMMON_CLAIMS
        if not is_narrowed and (suggestion := open_issuers.suggested_requirement(self.issuer)):
            raise UsageError(
                f"Anyone can get a token from {self.issuer}, so [oidc] has to say who gets in, with allowed_domains, "
                f"allowed_names or required_claims. For example, add: {suggestion}"
            )


class AccessFile(msgspec.Struct, forbid_unknown_fields=True):
    token: tuple[AccessTokenEntry, ...] = ()
    oidc: OIDCSettings | None = None

    def __post_init__(self) -> None:
        if len({token.sha256.lower() for token in self.token}) < len(self.token):
            raise UsageError("Two tokens have the same sha256")


def default_access_file() -> Path:
    """Among the user's data, which no workspace tool and no sandboxed command can reach."""
    return user_data_dir() / "access.toml"


def read_access_file(path: Path) -> AccessFile:
    try:
        return msgspec.convert(parse_toml(read_text(path, MAX_BYTES)), AccessFile)
    except UnusableFileError as error:
        raise UsageError(str(error)) from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except (msgspec.ValidationError, RecursionError) as error:
        raise UsageError(f"{path}: {error}. Put that right.") from None


def require_https_url(url: str) -> str:
    """Keys that came over plain HTTP could be anyone's."""
    parts = urlsplit(url)
    if not (parts.hostname and (parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname)))):
        raise UsageError(f"{url!r:.100} must be an https URL")
    return url
