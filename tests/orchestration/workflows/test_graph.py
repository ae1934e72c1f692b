import asyncio
import operator
import time
import uuid
from dataclasses import dataclass, field
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from tests.support.shop import results
from tierline import Agent, Graph
from tierline.testing import Scripted, call


@dataclass
class Data:
    topic: str
    log: Annotated[list[str], operator.add] = field(default_factory=list)
    text: str = ""


class Model(BaseModel):
    topic: str
    log: Annotated[list[str], operator.add] = []
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


class Dict(TypedDict, total=False):
    topic: str
    log: Annotated[list[str], operator.add]


def logs(*names):
    return {name: lambda state, name=name: {"log": [name]} for name in names}


async def run(graph, goal="tides"):
    return await Agent(Scripted(), strategy=graph).run(goal)


@pytest.mark.parametrize("state", [Data, Model, Dict])
async def test_branches_of_different_lengths_join_once_and_merge_in_the_order_of_the_nodes(state):
    edges = {"start": ["b", "a"], "a": "c", ("b", "c"): "d", "d": "end"}
    assert (await run(Graph(state, logs(*"abcd"), edges, output="log"))).output == list("abcd")


async def test_the_nodes_of_a_round_run_at_once_on_copies_of_the_state():
    both = asyncio.Barrier(2)

    async def node(state):
        state.log.append("not an update")
        await both.wait()

    graph = Graph(Data, {"a": node, "b": node}, {"start": ["a", "b"], "a": "end", "b": "end"})
    assert (await run(graph)).output == {"topic": "tides", "log": [], "text": ""}


def again(state) -> Literal["write", "end"]:
    return "write" if len(state.log) < 3 else "end"


async def test_a_cycle_ends_by_its_router_or_reports_its_limit_and_goes_on_under_a_larger_one():
    ran = []

    def write(state):
        ran.append(len(state.log))
        return {"log": ["draft"]}

    def session(limit):
        graph = Graph(Data, [write], {"start": "write", "write": again}, output="log", limit=limit)
        return Agent(Scripted(), strategy=graph).session("s")

    result = await session(2).run("tides")
    assert (result.status, "met its limit of 2 rounds, with write to run" in result.error) == ("limit", True)
    assert ((await session(3).resume()).output, ran) == (["draft"] * 3, [0, 1, 2])


async def test_a_router_may_map_its_results_and_choose_several():
    edges = {"start": (lambda state: [1, 3], {1: "a", 2: "b", 3: "c"}), "a": "end", "b": "end", "c": "end"}
    assert (await run(Graph(Data, logs(*"abc"), edges, output="log"))).output == ["a", "c"]


async def test_a_subgraph_shares_fields_by_name_and_can_wait_for_a_person():
    async def ask(ctx, state):
        return {"log": [await ctx.ask("name", f"Who studies {state.topic}?"), str(state.id)]}

    def same(state):
        return {"log": [str(str(state.id) in state.log)]}

    inner = Graph(Model, [ask, same], {"start": "ask", "ask": "same", "same": "end"}, name="inner")
    outer = Graph(Data, logs("a") | {"inner": inner}, {"start": "a", "a": "inner", "inner": "end"}, output="log")
    session = Agent(Scripted(), strategy=outer).session()
    (question,) = (await session.run("tides")).questions
    await session.answer(question.id, value="a sailor")

    log = (await session.resume()).output
    assert (question.path, log[:2], log[3:]) == ("run1/turn1/2.inner/1.ask/name", ["a", "a sailor"], ["True"])


async def test_a_graph_is_a_tool_whose_arguments_are_its_state():
    graph = Graph(Data, logs("a"), {"start": "a", "a": "end"}, name="study", output="log")
    model = Scripted([call("study", topic="x", log=["z"]), call("study", topc="x")], "ok")
    await Agent(model, tools=[graph]).run("go")
    assert results(model)[0] == '["z","a"]'
    assert "no field 'topc'" in results(model)[1]


@pytest.mark.parametrize(
    ("nodes", "edges", "error"),
    [
        ({"a": lambda state: {"txet": "x"}}, {}, "The node a failed. The state has no field 'txet'"),
        ({"a": lambda state: {"log": "x"}}, {}, "The value of log does not fit"),
        ({"a": lambda state: "x"}, {}, "must return a dict"),
        ({"a": lambda state: 1 / 0}, {}, "The node a failed. ZeroDivisionError"),
        (dict.fromkeys("ab", lambda state: {"text": "x"}), {}, "a and b both set text in one round"),
        ({}, {"a": (lambda state: "?", {"!": "end"})}, "The router after a chose '?'"),
    ],
)
async def test_a_fault_in_a_run_names_its_node(nodes, edges, error):
    graph = Graph(Data, logs(*"ab") | nodes, {"start": ["a", "b"], "a": "end", "b": "end"} | edges)
    assert error in (await run(graph)).error


async def test_a_join_that_can_no_longer_happen_is_reported():
    graph = Graph(Data, logs(*"abc"), {"start": (lambda state: 1, {1: "a", 2: "b"}), ("a", "b"): "c", "c": "end"})
    assert "a join waits for b" in (await run(graph)).error


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"edges": {"start": "write", "write": "ned"}}, "leads to 'ned', which is no node. Did you mean end"),
        ({"edges": {"start": "write", "write": "end", "wrote": "end"}}, "leads from 'wrote'"),
        ({"edges": {"write": "end"}}, "No edge leaves start"),
        ({"edges": {"start": "write"}}, "No edge leaves write"),
        ({"edges": {"start": "end", "write": "end"}}, "No run can reach write"),
        ({"edges": {"start": "write", "write": "write"}}, "No way leads from write"),
        ({"edges": {"start": "write", "write": lambda state: "end"}}, "annotated -> Literal"),
        ({"nodes": {"write": lambda: 1}}, r"a function of \(state\)"),
        ({"nodes": logs("end")}, "The name end is taken"),
        ({"state": dict}, "must be a dataclass"),
        ({"output": "txt"}, "output must be a field"),
        ({"limit": 0}, "limit must be"),
    ],
)
def test_a_graph_that_cannot_work_is_refused_when_it_is_built(changes, error):
    with pytest.raises(ValueError, match=error):
        Graph(**{"state": Data, "nodes": logs("write"), "edges": {"start": "write", "write": "end"}} | changes)


def test_the_drawing_shows_routers_joins_and_subgraphs():
    inner = Graph(Data, logs("x"), {"start": "x", "x": "end"})
    edges = {"start": ["a", "b"], ("a", "b"): (len, {'say "no"': "a", "end": "end"})}
    assert Graph(Data, logs("a") | {"b": inner}, edges).mermaid().split("\n    ") == [
        "flowchart TD",
        'n0(["start"])',
        'n1["a"]',
        'subgraph n2["b"]',
        '    n2_0(["start"])',
        '    n2_1["x"]',
        '    n2_2(["end"])',
        "    n2_0 --> n2_1",
        "    n2_1 --> n2_2",
        "end",
        'n3(["end"])',
        "n0 --> n1",
        "n0 --> n2",
        'n1 & n2 -.->|"say #34;no#34;"| n1',
        "n1 & n2 -.-> n3",
    ]


async def test_a_pause_waits_for_a_plain_node_and_neither_that_nor_a_router_runs_again(monkeypatch):
    monkeypatch.setattr("tierline.orchestration.kernel.supervisor.PAUSE_GRACE_SECONDS", 0)
    ran = []

    def slow(state):
        time.sleep(0.05)
        ran.append("slow")

    async def ask(ctx, state):
        await ctx.confirm("ok", "Go on?")

    def route(state) -> list[Literal["slow", "ask"]]:
        ran.append("route")
        return ["slow", "ask"]

    session = Agent(Scripted(), strategy=Graph(Data, [slow, ask], {"start": route, ("slow", "ask"): "end"})).session()
    await session.answer((await session.run("tides")).questions[0].id, approve=True)
    assert ((await session.resume()).status, ran) == ("completed", ["route", "slow"])


async def test_a_node_that_failed_goes_on_once_it_is_mended_and_repeats_no_write(shop):
    prices = {}

    async def buy(ctx, state):
        return {"text": await ctx.call("buy", shop.order, sku="A") + prices["A"]}

    session = Agent(Scripted(), strategy=Graph(Data, [buy], {"start": "buy", "buy": "end"}, output="text")).session()
    assert (await session.run("tides")).error == "The node buy failed. KeyError: 'A'"
    prices["A"] = " at 3"
    assert ((await session.resume()).output, shop.orders) == ("ordered 1 of A at 3", [("A", 1)])


def test_a_subgraph_must_merge_a_shared_field_as_its_parent_does():
    @dataclass
    class Plain:
        log: list[str]

    inner = Graph(Plain, logs("a"), {"start": "a", "a": "end"}, name="inner")
    with pytest.raises(ValueError, match="log must have a reducer both here and in inner"):
        Graph(Data, [inner], {"start": "inner", "inner": "end"})
