import asyncio
import json
from contextlib import suppress

import pytest

from tests.support.crashes import CrashingStore, nth
from tests.support.flowgram.documents import (
    condition,
    document,
    end,
    given,
    llm,
    loop,
    node,
    ref,
    shape,
    start,
    text,
    use,
    variable,
)
from tierline import Agent, Budget, FlowGram, Knowledge, Policy, TierlineError, tool
from tierline.orchestration.workflows.flowgram import executor, variables
from tierline.testing import Scripted, call

GREETING = document(
    [
        start(name="string", times={"type": "integer", "default": 2}, tags={"type": "map"}),
        llm("say", "hello {{start.name}} {{start.times}}"),
        end(said=ref("say.result")),
    ]
)


@tool(effect="read")
def add(a: int, b: int) -> int:
    return a + b


@tool(effect="read")
async def broken() -> int:
    await asyncio.sleep(0.05)
    raise ValueError("no stock")


@pytest.mark.parametrize(
    ("goal", "said"),
    [("clerk", "HELLO CLERK 2"), ('{"name": "clerk", "times": 3}', "HELLO CLERK 3"), ('{"a":1}', 'HELLO {"A":1} 2')],
)
async def test_a_goal_is_the_one_text_input_or_all_the_inputs_as_json(goal, said):
    agent = Agent(Scripted(lambda messages: messages[-1].text.upper()), strategy=FlowGram(GREETING), store=":memory:")
    assert (await agent.run(goal)).output == {"said": said}


async def test_as_a_tool_it_takes_the_start_nodes_outputs_and_sends_back_those_that_do_not_fit():
    def brain(messages):
        turns = [call("greet", times=1.5), call("greet", name="clerk"), f"{messages[-1].text}"]
        return "Hi." if messages[0].text.startswith("hello") else turns[len(messages) // 2]

    model = Scripted(brain)
    result = await Agent(model, tools=[FlowGram(GREETING, name="greet")], store=":memory:").run("Greet")

    assert result.output == '{"said":"Hi."}'
    assert (
        "Node start (start): The input times must be of the type integer, not 1.5."
        in model.requests[1].messages[-1].text
    )
    types = {"name": {"type": "string"}, "times": {"type": "integer", "default": 2}, "tags": {"type": "object"}}
    assert model.requests[0].tools[0].parameters == {"type": "object", "properties": types}


def test_the_document_that_was_given_is_left_as_it_was():
    drawn = document([start(), llm("a", "?", apiKey="sk-of-the-document"), end()])
    before = json.dumps(drawn)
    FlowGram(drawn)
    assert json.dumps(drawn) == before


@pytest.mark.parametrize(("n", "outputs"), [(1, {"small": True}), (7, {"large": True})])
async def test_the_end_that_is_reached_gives_the_outputs(run, n, outputs):
    nodes = [start(n="integer"), condition("if", low=("start.n", "lt", 5)), end("a", small=True), end("b", large=True)]
    assert (await run(document(nodes, "start if:low a", "if:else b"), {"n": n}))[1].output == outputs


@pytest.mark.parametrize(
    ("test", "error"),
    [
        (("start.n", "eq", True), "No end node was reached: no edge leaves if by else. Add one."),
        (("start.n", "gt", "0"), 'Node if failed. gt cannot compare 1 with "0". Give it values of fitting types.'),
    ],
)
async def test_a_condition_that_leads_nowhere_or_means_nothing_fails_the_run(run, test, error):
    drawn = document([start(n="integer"), condition("if", yes=test), end()], "start if:yes end")
    assert (await run(drawn, {"n": 1}))[1].error == error


SUM = [use("add", "add", a=ref("sum.total"), b=ref("l_locals.item")), variable("set", {"sum.total": ref("add.result")})]


async def test_a_loop_adds_to_variables_outside_it_and_changes_no_other_nodes_copy(run):
    nodes = [
        start(items=["integer"], shop="object"),
        variable("sum", {"total": 0, "shop": ref("start.shop")}),
        loop("l", "start.items", [*SUM, variable("note", {"global.last": ref("l_locals.index"), "sum.shop.n": 1})]),
        end(total=ref("sum.total"), last=ref("global.last"), new=ref("sum.shop"), old=ref("start.shop")),
    ]
    drawn = document(nodes, globalVariable=shape(last="integer"))
    _, result = await run(drawn, {"items": [1, 2, 3], "shop": {"n": 0}}, tools=[add])
    assert result.output == {"total": 6, "last": 2, "new": {"n": 1}, "old": {"n": 0}}


async def test_a_tool_node_waits_for_approval_while_its_sibling_goes_on(run, shop):
    nodes = [start(), use("buy", "order", sku="A-17", units=3), llm("say", "hi"), end(said=ref("say.result"))]
    drawn = document(nodes, "start buy end", "start say end")
    session, result = await run(drawn, tools=[shop.order], policy=Policy(ask=["order"]))
    assert ([one.arguments for one in result.questions], result.steps) == ([{"sku": "A-17", "units": 3}], 1)

    await session.answer(result.questions[0].id, approve=True)
    result = await session.resume()
    assert (result.output, result.steps, len(shop.orders)) == ({"said": "HI"}, 1, 1)


async def test_once_a_node_has_failed_nobody_is_asked_and_nothing_starts(run, shop):
    nodes = [start(), use("buy", "order", sku="A-17", units=3), use("bad", "broken"), llm("say", "hi"), end()]
    drawn = document(nodes, "start buy say end", "start bad end")
    session, result = await run(drawn, tools=[shop.order, broken], policy=Policy(ask=["order"]))
    for ending in (result, await session.resume()):
        assert (ending.error, ending.questions, ending.steps) == ("Node bad failed. ValueError: no stock", [], 0)
    assert shop.orders == []


async def test_the_budget_covers_the_llm_nodes_and_a_larger_one_goes_on(run):
    nodes = [start(items=["string"]), loop("l", "start.items", [llm("a", "{{l_locals.item}}")], all="a.result")]
    drawn = document([*nodes, end(all=ref("l.all"))])
    session, result = await run(drawn, {"items": ["a", "b", "c"]}, budget=Budget(steps=2))
    resumed = await session.resume(budget=Budget(steps=3))
    assert (result.status, resumed.output, resumed.steps) == ("limit", {"all": ["A", "B", "C"]}, 3)


async def test_a_knowledge_node_searches_the_agents_documents(run, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/refunds.md").write_text("Refunds take five days.")
    knowledge = Knowledge(tmp_path / "docs", embedder=None, store=tmp_path / "index.db")
    find = node("find", "knowledge", **given({"query": "refunds"}))
    drawn = document([start(), find, end(text=ref("find.text"), source=ref("find.passages.0.source"))])
    _, result = await run(drawn, tools=[knowledge])
    assert result.output == {"text": "[refunds.md]\nRefunds take five days.", "source": "refunds.md"}


async def test_loops_inside_loops_stop_at_the_limit_of_nodes(run, monkeypatch):
    monkeypatch.setattr(executor, "MAX_RUNS", 50)
    drawn = document([start(items=["integer"]), loop("a", "start.items", [loop("b", "start.items", [])]), end()])
    assert "met its limit of 50 nodes" in (await run(drawn, {"items": [0] * 1000}))[1].error


async def test_a_value_that_doubles_stops_at_the_limit_of_bytes(run, monkeypatch):
    monkeypatch.setattr(variables, "MAX_BYTES", 100_000)
    double = variable("double", {"v.s": text("{{v.s}}{{v.s}}")})
    drawn = document([start(items=["integer"]), variable("v", {"s": "x"}), loop("l", "start.items", [double]), end()])
    assert "more than 100,000 bytes" in (await run(drawn, {"items": [0] * 99}))[1].error


@pytest.mark.slow
async def test_a_run_that_is_killed_at_any_event_repeats_no_finished_node():
    nodes = [
        start(items=["integer"]),
        variable("sum", {"total": 0}),
        loop("l", "start.items", [*SUM, use("log", "log", line=text("{{sum.total}}"))]),
        llm("say", "hi"),
        end(total=ref("sum.total"), said=ref("say.result")),
    ]
    flow, goal = FlowGram(document(nodes, "start sum l end", "start say end")), '{"items": [1, 2]}'

    def world():
        def log(line: str) -> None:
            lines.append(line)

        lines, store = [], CrashingStore()
        return Agent(Scripted("Hi."), tools=[add, log], strategy=flow, store=store).session("s"), store, lines

    whole = world()[0]
    await whole.run(goal)
    places = [(event.type, event.path) for event in await whole.events()]
    for number, place in list(enumerate(places))[3:]:
        session, store, lines = world()
        store.crash_at(nth(place, places[:number].count(place)))
        with suppress(TierlineError):
            await session.run(goal)
        assert store.crashed
        store.restart()
        result = await session.resume()
        if place[0] == "tool.finished" and "/log." in place[1]:
            assert (result.status, "Outcome unknown" in result.error, len(set(lines))) == ("failed", True, len(lines))
        else:
            assert (place, result.output, lines) == (place, {"total": 3, "said": "Hi."}, ["1", "3"])
        ended = [event.path for event in await session.events() if event.type in ("value.recorded", "tool.finished")]
        assert len(ended) == len(set(ended))
