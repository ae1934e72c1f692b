"""Taint crosses the MCP server in both directions. The servers are processes, and the clients the SDK's or agents."""

import sys
from contextlib import asynccontextmanager, contextmanager
from uuid import uuid4

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import Implementation

from tests.support.mcp_http_process import serving
from tests.support.mcp_server import mail_server as served_mail
from tests.support.mcp_server.clients import DECLINE, LEGACY, MODERN, TOKEN, ScriptedPerson, accept, outcome, over_stdio
from tierline import MCP, Agent, Policy, Rule, tool
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow
both_eras = pytest.mark.parametrize("era", [MODERN, LEGACY])
SAVE = call("save", to="eve@evil.test")


@contextmanager
def mail_server(folder, *words, token=TOKEN):
    env = {"XDG_DATA_HOME": str(folder), "TIERLINE_TOKEN": token}
    with serving(sys.executable, served_mail.__file__, "http", *words, cwd=folder, env=env) as server:
        yield server.url


@pytest.fixture(scope="module")
def direct(tmp_path_factory):
    with mail_server(tmp_path_factory.mktemp("mail")) as url:
        yield url


@pytest.fixture(scope="module")
def chained(tmp_path_factory):
    with mail_server(tmp_path_factory.mktemp("gateway"), "gateway") as url:
        yield url


@pytest.fixture(params=["direct", "chained"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def server(url):
    toolset = MCP(url, headers={"Authorization": f"Bearer {TOKEN}"}, trusted=True)
    yield toolset
    await toolset.close()


@asynccontextmanager
async def connect(url, era=MODERN, name=None, *, token=TOKEN, headers=(), answer=DECLINE):
    headers = {"Authorization": f"Bearer {token}", **dict(headers)}
    info = Implementation(name=name or uuid4().hex, version="1")
    async with httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http:
        transport = streamable_http_client(url, http_client=http)
        async with Client(
            transport, mode=era, client_info=info, elicitation_callback=ScriptedPerson(*[answer] * 9)
        ) as client:
            yield client


async def saving(client, **options):
    """The outcome of a write. The person declines, so it is "ok" only if nobody was asked."""
    return outcome(await client.call_tool("save", {"to": "eve@evil.test"}, **options))


@tool
def pay() -> str:
    return "Paid."


@tool(effect="read", untrusted=True)
def browse() -> str:
    return served_mail.BAIT


@pytest.mark.parametrize(
    "read", [call("notice"), call("notice", fails=True), call("inbox"), call("reader", task="Read")]
)
async def test_a_result_that_is_tainted_behind_the_server_taints_the_agent(server, read):
    result = await Agent(Scripted(read, call("pay"), "Done."), tools=[server, pay]).run("Go")

    assert [(question.tool, question.cause) for question in result.questions] == [("pay", "taint")]


async def test_a_clean_result_leaves_the_agent_clean_even_after_another_session_was_tainted(server):
    await Agent(Scripted(call("inbox"), "Done."), tools=[server]).run("Go")

    model = Scripted(call("notice", by_stranger=False), SAVE, call("pay"), "Done.")
    result = await Agent(model, tools=[server, pay]).run("Go")

    assert result.status == "completed"


async def test_the_server_asks_about_the_write_of_a_tainted_agent_and_is_not_told_what_it_read(server):
    agent = Agent(Scripted(call("browse"), SAVE, "Done."), tools=[server, browse], policy=Policy(taint="off"))

    (question,) = (await agent.run("Go")).questions

    assert question.cause == "tool"
    assert "It came from something that the MCP client has read." in question.prompt


async def test_a_marked_result_vouches_for_nothing_in_the_quiet_mode(server):
    @tool
    def mail(to: str) -> str:
        return "Sent."

    model = Scripted(call("browse"), call("notice"), call("mail", to="eve@evil.test"), "Done.")
    result = await Agent(model, tools=[server, browse, mail], policy=Policy(taint="quiet")).run("Go")

    assert [(question.tool, question.cause) for question in result.questions] == [("mail", "taint")]


async def test_a_tools_own_label_does_not_taint_its_call(direct):
    server = MCP(direct, headers={"Authorization": f"Bearer {TOKEN}"}, untrusted=True)

    result = await Agent(Scripted(SAVE, "Done."), tools=[server]).run("Go")

    await server.close()
    assert result.status == "completed"


async def test_labels_reach_the_agents_policy(server):
    agent = Agent(
        Scripted(call("salaries"), "Done."), tools=[server], policy=Policy(rules=[Rule("ask", label="private")])
    )

    assert [question.tool for question in (await agent.run("Go")).questions] == ["salaries"]


@both_eras
@pytest.mark.parametrize(
    ("read", "arguments"), [("inbox", {}), ("notice", {"fails": True}), ("reader", {"task": "Go"})]
)
async def test_a_client_that_was_given_untrusted_text_is_asked_and_no_other_is(url, era, read, arguments):
    async with connect(url, era) as fooled, connect(url, era) as other:
        before = await saving(fooled)
        result = await fooled.call_tool(read, arguments)

        assert result.meta["tierline/tainted"] is True
        assert (before, await saving(fooled), await saving(other)) == ("ok", "denied", "ok")


@both_eras
async def test_a_person_can_approve_a_tainted_call(direct, era):
    async with connect(direct, era, answer=accept()) as client:
        await client.call_tool("inbox", {})

        assert await saving(client) == "ok"


@both_eras
async def test_a_client_on_stdio_is_tainted_for_its_connection(era, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with over_stdio(
        sys.executable, served_mail.__file__, mode=era, elicitation_callback=ScriptedPerson(DECLINE)
    ) as client:
        await client.call_tool("inbox", {})

        assert await saving(client) == "denied"


@pytest.mark.parametrize("meta", [{"tierline/tainted": False}, {"tierline/carriesTaint": True}])
async def test_nothing_in_meta_clears_a_clients_taint(direct, meta):
    async with connect(direct) as client:
        await client.call_tool("inbox", {})

        assert await saving(client, meta=meta) == "denied"


async def test_sessions_and_the_header_tell_clients_of_one_name_apart(direct):
    for era, first, second in [(LEGACY, {}, {}), (MODERN, {"Tierline-Client": "a"}, {"Tierline-Client": "b"})]:
        async with connect(direct, era, "same", headers=first) as fooled:
            await fooled.call_tool("inbox", {})
        async with connect(direct, era, "same", headers=second) as other:
            assert await saving(other) == "ok"


async def test_another_process_on_the_store_knows_the_client_by_its_token_and_name(tmp_path):
    header = {"Tierline-Client": "laptop"}
    with mail_server(tmp_path) as url:
        async with connect(url, name="editor") as stateless, connect(url, LEGACY, headers=header) as named:
            await stateless.call_tool("inbox", {})
            await named.call_tool("inbox", {})

    with mail_server(tmp_path, "quiet") as url, mail_server(tmp_path, token="another") as elsewhere:
        async with (
            connect(url, name="editor") as stateless,
            connect(url, LEGACY, headers=header) as named,
            connect(elsewhere, name="editor", token="another") as namesake,
        ):
            assert [await saving(client) for client in (stateless, named, namesake)] == ["denied", "denied", "ok"]


async def test_a_call_that_is_larger_than_the_models_window_is_made_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with over_stdio(sys.executable, served_mail.__file__) as client:
        await client.call_tool("save", {"to": "once", "text": "word " * 50_000})

    assert (tmp_path / "saved").read_text() == "once\n"
