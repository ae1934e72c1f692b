"""What a folder may make the command do, and agents written in Python."""

import json
import sys

import pytest

from tests.support.installed_command import at_terminal, tierline, using
from tests.support.project_files import agent, skill, write
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

SHOP = '''
from pathlib import Path
Path(__file__).with_name("imported").touch()
print("loading")

def order(sku: str) -> str:
    """Order one."""
    print("ordering")
    with open("orders.txt", "a") as orders:
        orders.write(sku)
    return "ordered"
'''
CONFIG = """
model = "openai-chat:strict"
instructions = "Buy things."
tools = ["shop:order"]
[policy]
allow = ["write_file"]
deny = ["calculate"]
[budget]
steps = 2
"""


@pytest.fixture
def project(folder):
    (folder / "shop.py").write_text(SHOP)
    (folder / "tierline.toml").write_text(CONFIG)
    return folder


def test_a_folder_that_is_not_trusted_runs_no_code_and_loosens_nothing_but_still_tightens(project):
    with StrictProvider([call("calculate", expression="1"), call("write_file", path="a", content="a")]) as server:
        done = tierline("run", "go", "--base-url", server.base_url)

    assert (done.returncode, (project / "imported").exists()) == (3, False)
    assert (
        "not trusted, so these settings are left out: tools (runs shop:order); policy.allow (write_file)" in done.stderr
    )
    assert "Policy denied" in done.stderr
    assert server.requests[0]["messages"][0]["content"] == "Buy things."


def test_a_folder_that_is_not_trusted_cannot_choose_the_server(folder):
    with StrictProvider("ok") as server:
        (folder / "tierline.toml").write_text(f'model = "openai-chat:m"\nbase_url = "{server.base_url}"')
        assert (tierline("run", "go").returncode, server.requests) == (2, [])
        tierline("trust")
        assert tierline("run", "go").stdout == "ok\n"
        tierline("trust", "--revoke")
        assert tierline("run", "go").returncode == 2


def test_naming_the_file_trusts_it_for_that_session_and_its_budget_holds(project, tmp_path):
    store = ("--store", tmp_path / "s.db")
    with StrictProvider(call("order", sku="A"), call("write_file", path="a", content="a"), "Done.") as server:
        tierline("run", "go", "--config", "tierline.toml", "--base-url", server.base_url, "--session", "s", *store)
        done = tierline("approve", "s", "q1", "--resume", "--json", *store, cwd=tmp_path)
        assert "not trusted" in tierline("run", "go", "--base-url", server.base_url).stderr

    assert (done.returncode, json.loads(done.stdout)["status"]) == (4, "limit")
    assert ((project / "orders.txt").read_text(), (project / "a").read_text()) == ("A", "a")


def test_a_store_from_elsewhere_cannot_make_the_command_import_code(project, tmp_path, monkeypatch):
    with StrictProvider(call("order", sku="A"), "Done.") as server:
        tierline(
            "run", "go", "--config", "tierline.toml", "--base-url", server.base_url, "--session", "s", "--store", "s.db"
        )
        (project / "imported").unlink()
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
        done = tierline("approve", "s", "q1", "--resume", "--store", "s.db")

    assert (done.returncode, "not trusted" in done.stderr, (project / "imported").exists()) == (2, True, False)
    assert tierline("approve", "s", "q1", "--store", "s.db").returncode == 0  # The question was still open.


def test_at_a_terminal_trust_is_asked_for_once(project):
    with StrictProvider("ok") as server, at_terminal("run", "go", "--base-url", server.base_url) as terminal:
        terminal.expect(r"(?s)not trusted yet.*runs shop:order.*\[y/N\]")
        terminal.sendline("y")
        terminal.expect("completed")
        assert "not trusted" not in tierline("run", "go", "--base-url", server.base_url).stderr
    assert (project / "imported").exists()


SERVER = """
import os
from pathlib import Path
from mcp.server.mcpserver import MCPServer

Path("started").touch()
server = MCPServer("stock", log_level="CRITICAL")

@server.tool()
def order(sku: str) -> str:
    Path("orders.txt").write_text(f"{sku} from {os.environ['DEPOT']}")
    return "ordered"

@server.tool()
def drop() -> str:
    return "dropped"

server.run()
"""


def test_a_folder_with_no_tierline_toml_starts_nothing_until_trusted_and_resumes_from_elsewhere(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("NEAREST", "Leeds")
    entry = {"command": sys.executable, "args": ["server.py"], "env": {"DEPOT": "${NEAREST}"}}
    write(".mcp.json", {"mcpServers": {"stock": entry}}), write("server.py", SERVER)
    skill("restock"), agent("buyer", "tools: mcp__stock__order")
    store = ("--store", tmp_path / "s.db")

    def brain(messages):
        first = {"go": call("task", agent="buyer", task="Buy A"), "Buy A": call("stock__order", sku="A")}
        return first.get(messages[-1].text, "Done.")

    with StrictProvider(brain) as server:
        wary = tierline("run", "hello", *using(server))
        assert not (folder / "started").exists()
        assert "server.py, with DEPOT" in tierline("trust").stderr
        asked = tierline("run", "go", *using(server), "--session", "s", *store)
        tierline("trust", "--revoke")
        refused = tierline("approve", "s", "q1", "--resume", *store, cwd=tmp_path)
        tierline("trust")
        done = tierline("approve", "s", "q1", "--resume", *store, cwd=tmp_path)

    untrusted, main, buyer, *resumed = ([tool["function"]["name"] for tool in one["tools"]] for one in server.requests)
    assert "DEPOT); skills (restock); agents (buyer). To use them, run `tierline trust`" in wary.stderr
    assert set(main) - set(untrusted) == {"load_skill", "stock__order", "stock__drop"}
    assert (buyer, resumed) == (["stock__order"], [buyer, main])
    assert [asked.returncode, refused.returncode, done.returncode] == [3, 2, 0]
    assert (folder / "orders.txt").read_text() == "A from Leeds"


def test_a_session_that_began_without_trust_gains_none_from_another_that_named_the_file(project):
    with StrictProvider(call("write_file", path="a", content="a"), "Done.") as server:
        tierline("run", "go", "--config", "tierline.toml", "--base-url", server.base_url)
        (project / "imported").unlink()
        tierline("run", "go", "--base-url", server.base_url, "--session", "s")
        done = tierline("approve", "s", "q1", "--resume")
    assert (done.returncode, (project / "imported").exists()) == (0, False)


def test_an_agent_written_in_python_asks_before_it_writes_and_must_be_named_again(folder):
    code = """
from tierline import Agent, Context, tool
from tierline.testing import Scripted, call

@tool(effect="composite")
async def buy(ctx: Context):
    return await ctx.call("order", order, sku=await ctx.ask("which", "Which one?"))

agent = Agent(Scripted(call("buy"), '{"units": 1}'), tools=[buy], output=dict[str, int], store="own.db")
"""
    (folder / "shop.py").write_text(SHOP + code)
    first = tierline("run", "go", "--agent", "shop:agent", "--session", "s", "--yes")
    (folder / "imported").unlink()
    unnamed = tierline("resume", "s", "--store", "own.db")
    assert (unnamed.returncode, "--agent" in unnamed.stderr, (folder / "imported").exists()) == (2, True, False)

    second = tierline("answer", "s", "q1", "B", "--resume", "--agent", "shop.py:agent")
    last = tierline("approve", "s", "q2", "--resume", "--json", "--agent", "shop:agent")

    assert "tierline answer s q1 VALUE --resume --agent shop:agent" in first.stderr
    assert [first.returncode, second.returncode, last.returncode] == [3, 3, 0]
    assert (json.loads(last.stdout)["output"], (folder / "orders.txt").read_text()) == ({"units": 1}, "B")


def test_a_module_that_fails_is_reported_with_its_line(project):
    (project / "shop.py").write_text("\n1 / 0")
    done = tierline("run", "go", "--config", "tierline.toml", "--model", "local")
    assert (
        done.returncode,
        "ZeroDivisionError: division by zero" in done.stderr,
        "shop.py, line 2" in done.stderr,
    ) == (2, True, True)
