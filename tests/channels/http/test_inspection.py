import re
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pytest

from tests.support.http_service import identify, serving_http
from tierline import Agent, Caller, Graph, Plugin, Policy, Rule, tool
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]
STATIC = ROOT / "src/tierline/channels/http/lab/static"


@dataclass
class Count:
    number: int = 0


def add(state):
    return {"number": state.number + 1}


async def test_an_agent_is_described_with_what_its_policy_says_of_each_tool(shop):
    class Extra(Plugin):
        async def tools(self, ctx):
            return [refund]

    @tool(sends=True)
    def refund() -> str:
        """Pay back."""

    policy = Policy(ask=["order"], rules=[Rule("deny", tool="stock", when="sku == 'B-2'")], deny=["refund"])
    options = {"tools": [shop.stock, shop.order], "plugins": [Extra()], "policy": policy, "store": ":memory:"}
    async with serving_http(Agent(Scripted(), name="shop/buyer", description="Buys.", **options)) as service:
        _, listed = await service.get("/v1/agents")
        _, agent = await service.get("/v1/agents/shop%2Fbuyer")
        assert (await service.get("/v1/agents/seller"))[0] == 404

    assert listed["agents"] == [
        {"name": "shop/buyer", "description": "Buys.", "model": "scripted", "strategy": "react"}
    ]
    assert [(one["name"], one["effect"], one["labels"], one["verdict"], one["rule"]) for one in agent["tools"]] == [
        ("stock", "read", [], "allow", "default"),
        ("order", "write", [], "ask", "ask order"),
        ("refund", "write", ["sends"], "deny", "deny refund"),
    ]
    assert agent["tools"][1]["parameters"] == shop.order.as_tool().spec.parameters


async def test_a_toolset_that_fails_is_named_without_its_key_and_hides_no_other(shop):
    class Ledger:
        secrets = ("key-of-the-ledger",)

        async def tools(self, ctx):
            raise ConnectionError("key-of-the-ledger was refused")

    async with serving_http(Agent(Scripted(), tools=[Ledger(), shop.stock], store=":memory:")) as service:
        _, agent = await service.get("/v1/agents/agent")

    (warning,) = agent["warnings"]
    assert [one["name"] for one in agent["tools"]] == ["stock"]
    assert ("Ledger" in warning, "was refused" in warning, "key-of" in warning) == (True, True, False)


@pytest.mark.parametrize("use", ["strategy", "tools"])
async def test_a_graph_is_described_by_its_nodes_and_edges(use):
    graph = Graph(Count, [add], {"start": "add", "add": (lambda state: state.number > 1, {True: "end", False: "add"})})
    agent = Agent(Scripted(), **{use: graph if use == "strategy" else [graph]}, store=":memory:")
    async with serving_http(agent) as service:
        (described,) = (await service.get("/v1/agents/agent"))[1]["graphs"]

    ways = [{"node": "end", "label": "True"}, {"node": "add", "label": "False"}]
    assert described["nodes"] == [{"name": "add", "graph": None}]
    assert described["edges"] == [
        {"sources": ["start"], "targets": [{"node": "add", "label": None}], "routed": False},
        {"sources": ["add"], "targets": ways, "routed": True},
    ]


async def test_a_token_with_no_role_sees_no_agent():
    async def with_guest(token):
        return await identify(token) or Caller("guest", [])

    async with serving_http(Agent(Scripted(), store=":memory:"), with_guest) as service:
        for path in ("/v1/agents", "/v1/agents/agent"):
            assert [(await service.get(path, by=name))[0] for name in ("guest", "manager", None)] == [403, 200, 401]


async def test_a_steps_request_is_what_the_model_got_and_only_its_owner_reads_it(shop):
    model = Scripted(call("stock", sku="A-17"), "Seven.")
    async with serving_http(Agent(model, instructions="Count.", tools=[shop.stock], store=":memory:")) as service:
        await service.post("/v1/sessions/s/messages", {"text": "How many?"})
        steps = [event async for event in service.stream("s") if event["type"] == "model.started"]
        for step, sent in zip(steps, model.requests, strict=True):
            exact = {"model": "scripted", "path": step["path"], **msgspec.json.decode(msgspec.json.encode(sent))}
            assert await service.get(f"/v1/sessions/s/requests/{step['seq']}") == (200, exact)
        for name, seq in [("other", steps[0]["seq"]), ("manager", steps[0]["seq"]), ("clerk", 1), ("clerk", 999)]:
            assert (await service.get(f"/v1/sessions/s/requests/{seq}", by=name))[0] == 404


async def test_the_labs_files_need_no_token_and_no_other_file_is_served():
    async with serving_http(Agent(Scripted(), store=":memory:")) as service:
        async with service.http.get(f"{service.url}/") as page:
            assert (page.status, page.content_type) == (200, "text/html")
            assert "default-src 'none'; script-src 'self';" in page.headers["Content-Security-Policy"]
        for name in ("__init__.py", "..%2F__init__.py", "missing.js"):
            assert (await service.get(f"/lab/{name}", by=None))[0] == 404


def test_the_labs_files_are_in_the_wheel_and_name_no_other_site(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {Path(name).name: wheel.read(name).decode() for name in wheel.namelist() if "/lab/static/" in name}

    assert shipped.keys() == {file.name for file in STATIC.iterdir()}
    assert set(re.findall(r"https?://[\w./]+", "".join(shipped.values()))) == {"http://www.w3.org/2000/svg"}
