import base64
import socket
import urllib.request
import webbrowser

import pytest
from aiohttp import web

from tests.support.mcp_client.harness import offered, values
from tests.support.mcp_client.raw_transports import listening, streamable
from tests.support.project_files import write
from tierline import MCP
from tierline.coding.inspection import inspect_folder
from tierline.testing import call


class Provider:
    """An MCP server and its authorization server, which has no dynamic registration."""

    def __init__(self):
        self.url = ""
        self.authorizations = []
        self.grants = []
        self.token = None
        self.refuses = False

    async def mcp(self, request):
        if request.headers.get("Authorization") == f"Bearer {self.token}":
            return await streamable({})(request)
        return web.Response(status=401, headers={"WWW-Authenticate": f'Bearer resource_metadata="{self.url}/about"'})

    async def about(self, request):
        return web.json_response({"resource": f"{self.url}/mcp", "authorization_servers": [self.url]})

    async def metadata(self, request):
        endpoints = {"authorization_endpoint": f"{self.url}/authorize", "token_endpoint": f"{self.url}/token"}
        supported = {"response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
        return web.json_response({"issuer": self.url, **endpoints, **supported})

    async def authorize(self, request):
        query = request.query
        self.authorizations.append((query["client_id"], query["redirect_uri"], query.get("scope")))
        raise web.HTTPFound(f"{query['redirect_uri']}?code=c&state={query['state']}")

    async def issue(self, request):
        if self.refuses:
            return web.json_response({"error": "invalid_client"}, status=401)
        form = await request.post()
        basic = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        self.grants.append((form["grant_type"], form.get("client_secret") or basic.partition(":")[2]))
        self.token = f"token{len(self.grants)}"
        return web.json_response({"access_token": self.token, "token_type": "Bearer", "refresh_token": "again"})


@pytest.fixture
async def provider(monkeypatch, tmp_path):
    def consent(url):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).close()

    monkeypatch.setattr(webbrowser, "open", consent)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    monkeypatch.chdir(tmp_path)
    provider = Provider()
    routes = [
        web.post("/mcp", provider.mcp),
        web.get("/about", provider.about),
        web.get("/.well-known/oauth-authorization-server", provider.metadata),
        web.get("/authorize", provider.authorize),
        web.post("/token", provider.issue),
    ]
    async with listening(*routes) as provider.url:
        yield provider


async def names(**options):
    server = MCP(**options)
    specs, warnings = await offered([server])
    await server.close()
    return list(specs) or warnings


async def test_a_client_from_a_file_signs_in_at_its_port_and_later_refreshes_its_token(provider, monkeypatch, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("DESK_SECRET", "hunter2")
    oauth = {"clientId": "ours", "clientSecret": "${DESK_SECRET}", "callbackPort": port, "scopes": "read write"}
    write(".mcp.json", {"mcpServers": {"desk": {"url": f"{provider.url}/mcp", "oauth": oauth}}})
    arguments = inspect_folder(None, named=False).folder.servers[0].arguments(tmp_path)

    assert await names(**arguments) == ["desk__say"]
    provider.token = "revoked"
    assert await names(**arguments) == ["desk__say"]

    assert provider.authorizations == [("ours", f"http://localhost:{port}/callback", "read write")]
    assert provider.grants == [("authorization_code", "hunter2"), ("refresh_token", "hunter2")]


async def test_a_client_needs_no_secret_or_port_and_never_gets_the_tokens_of_another(provider):
    for client in ("one", "two"):
        assert await names(url=f"{provider.url}/mcp", oauth={"client_id": client}) == ["say"]

    assert [client for client, *_ in provider.authorizations] == ["one", "two"]


async def test_an_issuer_and_a_secret_with_no_callback_are_client_credentials(provider):
    oauth = {"issuer": provider.url, "client_id": "ours", "client_secret": "hunter2"}

    assert await names(url=f"{provider.url}/mcp", oauth=oauth) == ["say"]

    assert (provider.authorizations, provider.grants) == ([], [("client_credentials", "hunter2")])


async def test_with_an_issuer_the_secret_goes_to_no_other(provider):
    oauth = {"issuer": f"{provider.url}/other", "client_id": "ours", "client_secret": "hunter2"}

    (warning,) = await names(url=f"{provider.url}/mcp", oauth=oauth | {"redirect_uri": "http://127.0.0.1:0/back"})

    assert ("signing in failed" in warning, provider.grants) == (True, [])


async def test_a_write_for_which_signing_in_fails_is_a_plain_failure(provider):
    server = MCP(f"{provider.url}/mcp", oauth={"issuer": provider.url, "client_id": "ours", "client_secret": "hunter2"})
    await offered([server])
    provider.token = "revoked"
    provider.refuses = True

    (value,) = await values([server], call("say"))

    await server.close()
    assert ("invalid_client" in value, "Outcome unknown" in value) == (True, False)
