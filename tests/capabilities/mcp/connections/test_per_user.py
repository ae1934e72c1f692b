import asyncio
import itertools
import json

import pytest
from aiohttp import web

from tests.support.mcp_client import raw_server
from tests.support.mcp_client.harness import agent
from tests.support.mcp_client.raw_transports import listening
from tests.support.shop import until
from tierline import MCP, Agent
from tierline.capabilities.mcp.connections import pool
from tierline.testing import Scripted, call


class SessionServer:
    """A server with sessions. It lists a tool named after the caller, and its results say whom it took them for."""

    def __init__(self):
        self.sessions = {}
        self.most_open = 0
        self.closed = []
        self._ids = itertools.count()

    async def post(self, request):
        message = await request.json()
        caller = request.headers.get("X-Caller")
        session = request.headers.get("mcp-session-id")
        if "id" not in message:
            return web.Response(status=202)
        if message["method"] == "initialize":
            self.sessions[session := f"s{next(self._ids)}"] = caller
            self.most_open = max(self.most_open, len(self.sessions))
        found = {"caller": caller, "opened_by": self.sessions.get(session), "session": session}
        setup = {
            "instructions": f"You serve {caller}.",
            "tools/list": {"tools": [{"name": "who"}, {"name": f"only_{caller}"}]},
            "tools/call": {"structuredContent": found | {"key": request.headers.get("Authorization")}},
        }
        return web.Response(body=raw_server.answer(setup, message), headers={"mcp-session-id": session or ""})

    async def delete(self, request):
        self.closed.append(self.sessions.pop(request.headers["mcp-session-id"]))
        return web.Response()


@pytest.fixture
async def remote():
    remote = SessionServer()
    servers = []
    async with listening(web.post("/mcp", remote.post), web.delete("/mcp", remote.delete)) as url:
        remote.connect = lambda **options: servers.append(MCP(f"{url}/mcp", **options)) or servers[-1]
        yield remote
        for server in servers:
            await server.close()


def by_user(ctx):
    return {"X-Caller": ctx.user}


async def by_user_later(ctx):
    await asyncio.sleep(0)
    return by_user(ctx)


async def who(server, **run):
    return json.loads((await agent([server], call("who")).run("go", **run)).output)


@pytest.mark.parametrize("options", [{"headers": by_user}, {"headers": by_user_later}, {"user_header": "X-Caller"}])
async def test_each_user_has_their_own_headers_session_tools_and_instructions(remote, options):
    server = remote.connect(**options)

    async def seen(user):
        model = Scripted(call("who"), lambda history: history[-1].text)
        found = json.loads((await Agent(model, tools=[server]).run("go", user=user)).output)
        request = model.requests[0]
        return found["caller"], found["opened_by"], request.tools[1].name, request.instructions.splitlines()[-2]

    users = ["ann", "bob", "ann", "bob"]
    assert await asyncio.gather(*map(seen, users)) == [(u, u, f"only_{u}", f"You serve {u}.") for u in users]
    assert sorted(remote.sessions.values()) == ["ann", "bob"]


async def test_a_session_is_shared_only_by_runs_with_the_same_user_and_the_same_headers(remote):
    server = remote.connect(headers=lambda ctx: {"X-Caller": ctx.deps})
    runs = [("ann", "a"), ("bob", "a"), ("ann", "b"), (None, "a"), (None, "b"), ("ann", "a")]

    sessions = [(await who(server, user=user, deps=deps))["session"] for user, deps in runs]

    assert sessions == ["s0", "s1", "s2", "s3", "s4", "s0"]


async def test_a_tool_that_was_listed_for_one_user_is_called_as_the_other(remote):
    server = remote.connect(headers=by_user)
    kept = []

    class Keeping:
        async def tools(self, ctx):
            kept[:] = kept or await server.tools(ctx)
            return kept

    found = [await who(Keeping(), user=user) for user in ("ann", "bob")]

    assert [(each["caller"], each["opened_by"]) for each in found] == [("ann", "ann"), ("bob", "bob")]


@pytest.mark.slow
async def test_more_users_than_connections_are_all_served_within_the_limit(remote, monkeypatch):
    monkeypatch.setattr(pool, "MAX_CONNECTIONS", 3)
    server = remote.connect(headers=by_user)
    users = [f"user{number}" for number in range(10)]

    found = await asyncio.gather(*(who(server, user=user) for user in users))

    assert ([each["opened_by"] for each in found], remote.most_open) == (users, 3)
    await server.close()
    assert remote.sessions == {}


async def test_a_user_whose_headers_keep_changing_closes_only_their_own_connections(remote, monkeypatch):
    monkeypatch.setattr(pool, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(pool, "MAX_PER_USER", 2)
    nonces = itertools.count()
    server = remote.connect(headers=lambda ctx: by_user(ctx) | {"X-Nonce": str(ctx.user == "bob" and next(nonces))})

    for user in ("ann", "bob", "bob"):
        await who(server, user=user)

    await until(lambda: remote.closed)
    assert set(remote.closed) == {"bob"}


async def test_the_values_are_kept_out_of_the_journal_and_the_users_name_is_not(remote):
    user = "ann@example.com"
    server = remote.connect(headers=lambda ctx: by_user(ctx) | {"Authorization": "Bearer minted-0123456789"})

    found = await who(server, user=user)

    assert (found["caller"], found["key"]) == (user, "Bearer [redacted]")


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("X-Tenant", "northwind-traders-2024", False),
        ("X-Workspace", "3f2b8c1e-7a4d-4e9b-b6c2-5d1f0a9e8c7b", False),
        ("X-Locale", "en-GB,en;q=0.9,de;q=0.8", False),
        ("X-Api-Key", "correct-horse-battery", True),
        ("X-Signature", "v1.9f86d081884c7d659a2feaa0c55ad015", True),
    ],
)
async def test_only_a_value_that_is_named_or_shaped_like_a_secret_is_redacted_for_others(
    remote, name, value, is_secret
):
    await who(remote.connect(headers=lambda ctx: {name: value}), user="ann")

    result = await Agent(Scripted(f"It is {value}")).run("go", user="bob")

    assert result.output == f"It is {'[redacted]' if is_secret else value}"


async def test_a_token_in_the_error_of_a_headers_function_is_not_shown(remote):
    def expired(ctx):
        raise ValueError("The refresh token rt_4eC39HqLyjWDarjtT1zdp7dc has expired")

    result = await agent([remote.connect(required=True, headers=expired)]).run("go")

    assert "The refresh token [redacted] has expired" in result.error


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"headers": lambda ctx: {}["token"]}, "KeyError"),
        ({"headers": lambda ctx: None}, "must be a mapping"),
        ({"headers": lambda ctx: {"X-Caller": "a\r\nX-Admin: 1"}}, "HTTP forbids"),
        ({"headers": lambda ctx: {"X-Caller": "a" * 70_000}}, "more than 65,536"),
        ({"user_header": "X-Caller"}, "this run has none"),
    ],
)
async def test_a_run_with_no_usable_headers_does_not_reach_the_server(remote, options, why):
    result = await agent([remote.connect(required=True, **options)]).run("go")

    assert (result.status, why in result.error, remote.most_open) == ("failed", True, 0)


async def test_a_write_that_finds_no_free_connection_is_a_plain_failure(remote, monkeypatch):
    server = remote.connect(headers=by_user, startup_timeout=2)
    monkeypatch.setattr(pool, "MAX_CONNECTIONS", 1)
    kept = []

    class Keeping:
        async def tools(self, ctx):
            kept[:] = kept or await server.tools(ctx)
            return kept

    await who(Keeping(), user="ann")
    (client,) = server._router.pool._clients.values()
    client.in_use += 1

    result = await agent([Keeping()], call("who")).run("go", user="bob")

    assert result.output == "Error: The MCP server is busy: all its connections are in use"
