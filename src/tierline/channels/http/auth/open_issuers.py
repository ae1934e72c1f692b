"""The OIDC issuers that are known to sign tokens for anyone. Their signature proves identity, not membership."""

from urllib.parse import urlsplit

GOOGLE = "https://accounts.google.com"
GOOGLE_WITHOUT_SCHEME = "accounts.google.com"  # Some of Google's tokens spell it so.

_ALLOWED_NAMES_EXAMPLE = 'allowed_names = ["THE-SUB-OF-A-USER"]'
_PERSONAL_ACCOUNTS = "9188040d-6c67-4c5b-b112-36a304b66dad"  # The Entra tenant of all personal Microsoft accounts.

# The path counts: at several hosts, a longer one is the issuer of a single customer.
_SUGGESTED_REQUIREMENT = {
    # Sign-in for the public.
    "accounts.google.com": 'allowed_domains = ["example.com"]',
    "slack.com": 'required_claims = { "https://slack.com/team_id" = "YOUR-WORKSPACE-ID" }',
    f"login.microsoftonline.com/{_PERSONAL_ACCOUNTS}/v2.0": _ALLOWED_NAMES_EXAMPLE,
    f"sts.windows.net/{_PERSONAL_ACCOUNTS}": _ALLOWED_NAMES_EXAMPLE,
    "account.apple.com": _ALLOWED_NAMES_EXAMPLE,
    "api.login.yahoo.com": _ALLOWED_NAMES_EXAMPLE,
    "appleid.apple.com": _ALLOWED_NAMES_EXAMPLE,
    "facebook.com": _ALLOWED_NAMES_EXAMPLE,
    "id.twitch.tv/oauth2": _ALLOWED_NAMES_EXAMPLE,
    "issuer.hello.coop": _ALLOWED_NAMES_EXAMPLE,
    "kauth.kakao.com": _ALLOWED_NAMES_EXAMPLE,
    "limited.facebook.com": _ALLOWED_NAMES_EXAMPLE,
    "linkedin.com": _ALLOWED_NAMES_EXAMPLE,
    "linkedin.com/oauth": _ALLOWED_NAMES_EXAMPLE,
    "dropbox.com": _ALLOWED_NAMES_EXAMPLE,
    "login.live.com": _ALLOWED_NAMES_EXAMPLE,
    "login.salesforce.com": _ALLOWED_NAMES_EXAMPLE,
    "oauth2.sigstore.dev/auth": _ALLOWED_NAMES_EXAMPLE,
    # Services whose customers all share one issuer, and at most of which a job chooses its token's audience.
    "token.actions.githubusercontent.com": 'required_claims = { repository_owner_id = "YOUR-OWNER-ID" }',
    "gitlab.com": 'required_claims = { namespace_id = "YOUR-GROUP-ID" }',
    "agent.buildkite.com": 'required_claims = { organization_slug = "YOUR-ORGANIZATION" }',
    "api.pulumi.com/oidc": _ALLOWED_NAMES_EXAMPLE,
    "app.terraform.io": _ALLOWED_NAMES_EXAMPLE,
    "cognito-identity.amazonaws.com": _ALLOWED_NAMES_EXAMPLE,
    "issuer.enforce.dev": _ALLOWED_NAMES_EXAMPLE,
    "oidc.circleci.com": _ALLOWED_NAMES_EXAMPLE,
    "oidc.codefresh.io": _ALLOWED_NAMES_EXAMPLE,
    "oidc.modal.com": _ALLOWED_NAMES_EXAMPLE,
    "oidc.vercel.com": _ALLOWED_NAMES_EXAMPLE,
    "scalr.io": _ALLOWED_NAMES_EXAMPLE,
    "vstoken.actions.githubusercontent.com": _ALLOWED_NAMES_EXAMPLE,
}
_ENTRA_HOSTS = ("login.microsoftonline.com", "login.microsoftonline.us", "login.windows.net", "sts.windows.net")
_ENTRA_ALIASES = ("common", "organizations", "consumers")


def suggested_requirement(issuer: str) -> str | None:
    """A line of settings that would narrow an open issuer. None if the issuer is not known to be open."""
    return _SUGGESTED_REQUIREMENT.get(_host_and_path(issuer))


def is_entra_alias(issuer: str) -> bool:
    """Whether it stands for many tenants. Such an address is for signing in, and no token has it as its issuer."""
    host, _, path = _host_and_path(issuer).partition("/")
    return host in _ENTRA_HOSTS and path.partition("/")[0] in _ENTRA_ALIASES


def is_google(issuer: str) -> bool:
    return _host_and_path(issuer) == GOOGLE_WITHOUT_SCHEME


def _host_and_path(issuer: str) -> str:
    parts = urlsplit(issuer.lower())
    host = (parts.hostname or "").rstrip(".").removeprefix("www.")
    return host + parts.path.rstrip("/")
