"""OAuth for an MCP server: turns the `oauth` setting into the SDK's authentication for its HTTP client."""

from collections.abc import Mapping, Sequence
from typing import Any

import httpx2
from mcp.client.oauth import (
    BrowserAuth,
    ClientCredentialsAuth,
    Discovery,
    FileOAuthStore,
    OAuthSteps,
    RegisteredClient,
    ServerSettings,
    StepContext,
)

from tierline.capabilities.mcp.settings import MCPAddress, uses_client_credentials
from tierline.core.errors import UsageError
from tierline.core.json_values import digest
from tierline.foundation.system.dirs import user_data_dir


def build_auth(address: MCPAddress) -> httpx2.Auth | None:
    if not address.oauth or isinstance(address.oauth, httpx2.Auth):
        return address.oauth or None
    given = dict(address.oauth) if isinstance(address.oauth, Mapping) else {}
    given = {name: value for name, value in given.items() if value is not None}
    if isinstance(given.get("scopes"), str):
        given["scopes"] = given["scopes"].split()
    try:
        if uses_client_credentials(given):
            return ClientCredentialsAuth(address.url, **{"scopes": [], **given})
        return _browser_auth(address.url, **given)
    except TypeError:
        raise UsageError(
            "oauth is true, or has some of client_id, client_secret, issuer, scopes, callback_port and redirect_uri"
        ) from None


def _browser_auth(
    url: str,
    *,
    client_id: str | None = None,
    client_secret: str | None = None,
    issuer: str | None = None,
    scopes: Sequence[str] = (),
    callback_port: int | None = None,
    redirect_uri: str | None = None,
) -> BrowserAuth:
    folder = user_data_dir() / "oauth"
    options: dict[str, Any] = {}
    if callback_port:  # The form that other clients use, so that one registration serves them all.
        redirect_uri = redirect_uri or f"http://localhost:{callback_port}/callback"
    if client_id:
        redirect_uri = redirect_uri or "http://127.0.0.1:0/callback"
        folder = folder.with_name(f"oauth-{digest((client_id, client_secret))}")  # No client gets another's tokens.
        options["steps"] = _PreRegisteredOAuthSteps(client_id, client_secret)
    settings = ServerSettings(
        issuer=issuer, scopes=scopes or None, redirect_uri=redirect_uri, allow_fixed_redirect_uri=bool(redirect_uri)
    )
    store = FileOAuthStore(folder, encryption_key=None)
    return BrowserAuth("Tierline", store=store, server_settings={url: settings}, **options)


class _PreRegisteredOAuthSteps(OAuthSteps):
    """The SDK's own setting for such a client needs its issuer, which other programs' files do not name."""

    def __init__(self, client_id: str, client_secret: str | None) -> None:
        self._client_id = client_id
        self._client_secret = client_secret or None

    async def get_client(self, ctx: StepContext, discovery: Discovery, scopes: Sequence[str], /) -> RegisteredClient:
        issuer = discovery.authorization_server.issuer
        return RegisteredClient(issuer=issuer, client_id=self._client_id, client_secret=self._client_secret)
