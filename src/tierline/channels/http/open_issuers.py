"""The OIDC issuers that are known to sign tokens for anyone. Their signature proves an identity, and no membership."""

from urllib.parse import urlsplit

GOOGLE = "https://accounts.google.com"
GOOGLE_WITHOUT_SCHEME = "accounts.google.com"  # Some of Google's tokens spell it so.

_NAMES = 'allowed_names = ["THE-SUB-OF-A-USER"]'
_PERSONAL_ACCOUNTS = "9188040d-6c67-4c5b-b112-36a304b66dad"  # The Entra tenant of all personal Microsoft accounts.

# The path counts: at several hosts, a longer one is the issuer of a single customer.
_SUGGESTED_REQUIREMENT = {
    # Sign-in for the public.
    "accounts.google.com": 'allowed_domains = ["example.com"]',
    "slack.com": 'required_claims = { "https://slack.com/team_id" = "YOUR-WORKSPACE-ID" }',
    f"login.microsoftonline.com/{_PERSONAL_ACCOUNTS}/v2.0": _NAMES,
    f"sts.windows.net/{_PERSONAL_ACCOUNTS}": _NAMES,
    "account.apple.com": _NAMES,
    "api.login.yahoo.com": _NAMES,
    "appleid.apple.com": _NAMES,
    "facebook.com": _NAMES,
    "id.twitch.tv/oauth2": _NAMES,
    "issuer.hello.coop": _NAMES,
    "kauth.kakao.com": _NAMES,
    "limited.facebook.com": _NAMES,
    "linkedin.com": _NAMES,
    "linkedin.com/oauth": _NAMES,
    "dropbox.com": _NAMES,
    "login.live.com": _NAMES,
    "login.salesforce.com": _NAMES,
    "oauth2.sigstore.dev/auth": _NAMES,
    # Services whose customers all share one issuer, and at most of which a job chooses its token's audience.
    "token.actions.githubusercontent.com": 'required_claims = { repository_owner_id = "YOUR-OWNER-ID" }',
    "gitlab.com": 'required_claims = { namespace_id = "YOUR-GROUP-ID" }',
    "agent.buildkite.com": 'required_claims = { organization_slug = "YOUR-ORGANIZATION" }',
    "api.pulumi.com/oidc": _NAMES,
    "app.terraform.io": _NAMES,
    "cognito-identity.amazonaws.com": _NAMES,
    "issuer.enforce.dev": _NAMES,
    "oidc.circleci.com": _NAMES,
    "oidc.codefresh.io": _NAMES,
    "oidc.modal.com": _NAMES,
    "oidc.vercel.com": _NAMES,
    "scalr.io": _NAMES,
    "vstoken.actions.githubusercontent.com": _NAMES,
}
_ENTRA_HOSTS = ("login.microsoftonline.com", "login.microsoftonline.us", "login.windows.net", "sts.windows.net")
_ENTRA_ALIASES = ("common", "organizations", "consumers")


def suggested_requirement(issuer: str) -> str | None:
    """A line of settings that would narrow an open issuer. None if the issuer is not known to be open."""
    return _SUGGESTED_REQUIREMENT.get(_location(issuer))


def is_entra_alias(issuer: str) -> bool:
    """Whether it stands for many tenants. Such an address is for signing in, and no token has it as its issuer."""
    host, _, path = _location(issuer).partition("/")
    return host in _ENTRA_HOSTS and path.partition("/")[0] in _ENTRA_ALIASES


def is_google(issuer: str) -> bool:
    return _location(issuer) == GOOGLE_WITHOUT_SCHEME


def _location(issuer: str) -> str:
    parts = urlsplit(issuer.lower())
    host = (parts.hostname or "").rstrip(".").removeprefix("www.")
    return host + parts.path.rstrip("/")
