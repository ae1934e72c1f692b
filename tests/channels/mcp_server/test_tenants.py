"""The MCP servers of several tenants share a store, and nothing in it."""

import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from mcp.shared.exceptions import MCPError

from tests.channels.mcp_server.test_client_taint import connect, saving
from tests.support.installed_command import tierline
from tests.support.mcp_http_process import serving
from tests.support.mcp_server import tenant_server
from tests.support.mcp_server.clients import TOKEN, send, text
from tests.support.tenants import stored
from tierline import Agent, serve_mcp
from tierline.core.errors import UsageError
from tierline.foundation.stores import open_store
from tierline.testing import Scripted

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("tenants")


@pytest.fixture(scope="module")
def urls(home):
    env = {"XDG_DATA_HOME": str(home), "TIERLINE_TOKEN": TOKEN, "PYTHONPATH": str(Path(__file__).parents[3])}
    with ExitStack() as stack:
        command = (sys.executable, tenant_server.__file__)
        tenants = ("north", "south", "")
        yield {tenant: stack.enter_context(serving(*command, tenant, cwd=home, env=env)).url for tenant in tenants}


async def test_a_call_belongs_to_the_servers_tenant_which_alone_is_offered_its_agent(urls):
    found = []
    for url in urls.values():
        async with connect(url) as client:
            names = [tool.name for tool in (await client.list_tools()).tools]
            refused = (await client.call_tool("private", {"task": "Hi"})).is_error
            found.append((text(await client.call_tool("whose", {})), "private" in names, refused))

    assert found == [("north", True, False), ("south", False, True), ("None", False, True)]


async def test_the_state_of_a_waiting_call_counts_only_at_its_tenants_server(urls, home):
    store = open_store(home / "journal.db")
    async with connect(urls["north"], name="desk") as owner:
        asked = await send(owner, "order", "A-17")
        (waiting,) = await store.sessions(9, asking=True)
        before = await stored(store, waiting.session)

        for neighbour in ("south", ""):
            async with connect(urls[neighbour], name="desk") as client:
                with pytest.raises(MCPError):
                    await send(client, "order", "A-17", asked)

        assert await stored(store, waiting.session) == before
        assert text(await send(owner, "order", "A-17", asked)) == "Ordered for north."


async def test_a_client_does_not_taint_its_namesake_in_another_tenant(urls):
    async with connect(urls["north"], name="mailer") as client:
        await client.call_tool("inbox", {})

    outcomes = []
    for url in urls.values():
        async with connect(url, name="mailer") as client:
            outcomes.append(await saving(client))
    assert outcomes == ["denied", "ok", "ok"]


def test_an_agent_is_not_served_to_a_tenant_that_it_leaves_out(folder):
    with pytest.raises(UsageError, match="does not serve the tenant south"):
        serve_mcp(Agent(Scripted(), tenants=["north"], store=":memory:"), tenant="south")

    source = "from tierline import Agent\nfrom tierline.testing import Scripted\n"
    (folder / "desk.py").write_text(f"{source}agent = Agent(Scripted(), tenants=['north'])\n")
    assert "does not serve the tenant south" in tierline("mcp", "--agent", "desk:agent", "--tenant", "south").stderr
