"""`tierline mcp --gateway` between a client and a server that know nothing of Tierline."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from mcp import Client

from tests.support.installed_command import TIERLINE
from tests.support.mcp_server.clients import DECLINE, LEGACY, MODERN, ScriptedPerson, accept, outcome, over_stdio
from tierline import Agent, Policy, TierlineError
from tierline.channels.cli import cli
from tierline.channels.mcp_server.server import build_mcp_server
from tierline.channels.mcp_server.service import MCPToolService
from tierline.core.limits import MAX_CORRECTIONS
from tierline.core.policy import PolicyDecision
from tierline.foundation.stores import open_store
from tierline.orchestration.session_client import SessionClient
from tierline.testing import Scripted

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "examples/gateway"


async def test_in_the_example_a_read_runs_a_write_is_approved_a_deletion_is_denied_and_all_are_journalled(tmp_path):
    command = [sys.executable, EXAMPLE / "client.py", "--state", tmp_path]
    said = subprocess.run(command, input="y\n", capture_output=True, text=True, check=True).stdout

    assert "Tools: tickets__list_tickets, tickets__close_ticket, tickets__delete_all_tickets\n" in said
    assert json.loads((tmp_path / "tickets.json").read_text()) == {"T-1": "closed", "T-2": "open"}
    records = []
    for id in re.findall(r"tierline log (\S+)", said):
        events = await SessionClient(open_store(tmp_path / "gateway.db"), id).events()
        assert next(event.origin for event in events if event.type == "run.started") == {
            "client": "mcp:help-desk-agent"
        }
        facts = {"tool.decided": "verdict", "question.answered": "actor", "tool.finished": "outcome"}
        records.append([getattr(event, facts[event.type]) for event in events if event.type in facts])
    assert records == [["allow", "ok"], ["ask", "mcp:help-desk-agent", "ok"], ["deny", "denied"], ["allow", "ok"]]


async def test_a_gateway_that_its_own_folder_lists_serves_each_tool_once_and_a_refusal_stops_a_write(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "desk"))
    monkeypatch.setenv("TICKETS_PYTHON", sys.executable)
    words = ["mcp", "--gateway", "--config", "tierline.toml"]
    itself = {"command": TIERLINE, "args": words, "env": {"XDG_DATA_HOME": str(tmp_path)}}
    Path(".mcp.json").write_text(json.dumps({"mcpServers": {"gateway": itself}}))

    async with over_stdio(
        TIERLINE, *words, mode=LEGACY, elicitation_callback=ScriptedPerson(DECLINE, accept())
    ) as client:
        tools = (await client.list_tools()).tools
        calls = [("tickets__close_ticket", {"ticket": ticket}) for ticket in ("T-1", "T-2", 3)]
        results = [await client.call_tool(*made) for made in [*calls, ("read_file", {"path": "tierline.toml"})]]

    assert [tool.name.partition("__")[0] for tool in tools] == ["tickets"] * 3
    assert [outcome(result) for result in results] == ["denied", "ok", "error", "error"]
    assert json.loads(Path("tickets.json").read_text()) == {"T-1": "open", "T-2": "closed"}


@pytest.mark.parametrize(("words", "advice"), [([], r"Add an \[mcp.NAME\]"), (["--as-agent"], "does not go with")])
def test_a_gateway_with_nothing_behind_it_says_so(tmp_path, monkeypatch, words, advice):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)  # The command's own would outlast the test.
    with pytest.raises(TierlineError, match=advice):
        CliRunner().invoke(cli, ["mcp", "--gateway", *words], catch_exceptions=False)


def guarded(shop, **decision):
    class Demanding(Policy):
        def decide(self, *_):
            return PolicyDecision("ask", "the rule", **decision)

    agent = Agent(Scripted(), tools=[shop.order], policy=Demanding(), store=":memory:")
    return build_mcp_server(MCPToolService(agent.spec, agent.store, agent.budget)), agent.store


@pytest.mark.parametrize("era", [MODERN, LEGACY])
async def test_a_client_cannot_give_an_approval_that_needs_a_role_but_is_told_who_can(shop, era):
    (server, store), asked = guarded(shop, approvers=("finance",)), []

    async def person(context, form):
        asked.append(list(shop.orders))
        if len(asked) == 2:
            question, session = re.search(
                r"role finance must first approve (\w+) of session (\w+)", form.message
            ).groups()
            await SessionClient(store, session).answer(question, approve=True, by="controller", roles=["finance"])
        return accept()

    async with Client(server, mode=era, elicitation_callback=person) as client:
        result = await client.call_tool("order", {"sku": "A"})
    assert (outcome(result), asked, shop.orders) == ("ok", [[], []], [("A", 1)])


@pytest.mark.parametrize("era", [MODERN, LEGACY])
async def test_an_approval_that_comes_too_late_denies_the_call(shop, era):
    async def person(context, form):
        await asyncio.sleep(0.3)
        return accept()

    async with Client(guarded(shop, expires=0.2)[0], mode=era, elicitation_callback=person) as client:
        assert (outcome(await client.call_tool("order", {"sku": "A"})), shop.orders) == ("denied", [])


async def test_an_approval_shows_what_is_hidden_in_its_arguments(shop):
    shown = []

    async def person(context, form):
        shown.append(form.message)
        return DECLINE

    async with Client(guarded(shop)[0], elicitation_callback=person) as client:
        await client.call_tool("order", {"sku": "Größe\u202e71-A\U000e0041"})
    assert r'"sku": "Größe\u202e71-A\udb40\udc41"' in shown[0]


async def test_a_client_whose_answers_never_count_is_not_asked_for_ever(shop):
    server, _ = guarded(shop, approvers=("finance",))
    person = ScriptedPerson(*[accept()] * 10)

    async with Client(server, mode=LEGACY, elicitation_callback=person) as client:
        result = await client.call_tool("order", {"sku": "A"})

    assert (outcome(result), len(person.asked), shop.orders) == ("cancelled", MAX_CORRECTIONS + 1, [])
    assert "must be approved by someone with the role finance" in result.content[0].text
