"""Spans and log lines for signals, background calls, retries and undo."""

import logging

import pytest

from tierline import Agent, Context, Policy, ToolError, tool, workflow
from tierline.core import limits
from tierline.testing import Scripted, call


def agent_of(function, **settings):
    return Agent(Scripted(), strategy=workflow(function, name="flow", **settings), store=":memory:")


async def sell(ctx: Context, goal: str):
    await ctx.wait("early", "packed")
    await ctx.wait("late", "paid")
    await ctx.wait("never", "returned", timeout=0)


async def sold():
    session = agent_of(sell).session("s")
    await session.signal("packed", "private", by="depot")
    await session.run("Go")
    await session.signal("paid", "private", by="bank")
    await session.resume()


async def test_a_wait_has_a_span_that_names_its_signal_and_who_sent_it(seen):
    await sold()

    names = ("tierline.signal", "tierline.sender", "tierline.outcome")
    assert [tuple(map(span.attributes.get, names)) for span in seen.named("wait")] == [
        ("packed", "depot", "ok"),
        ("paid", None, "waiting"),
        ("paid", "bank", "ok"),
        ("returned", None, "timeout"),
    ]
    assert seen.tree()[:3] == ["invoke_agent agent (waiting)", "  invoke_workflow flow (waiting)", "    wait"]
    assert "private" not in seen.everything()


async def test_the_log_names_each_sender_once(caplog):
    caplog.set_level(logging.INFO, "tierline.runs")

    await sold()

    assert [line for line in caplog.messages if line.startswith(("signal", "wait"))] == [
        "wait.started session=s path=run1/turn1/early name=packed",
        "signal.received session=s path=run1/turn1/early name=packed by=depot",
        "wait.started session=s path=run1/turn1/late name=paid",
        "signal.received session=s path=run1/turn1/late name=paid by=bank",
        "wait.started session=s path=run1/turn1/never name=returned",
    ]


async def test_a_background_call_outlasts_its_step_and_goes_on_under_the_next_run(seen, shop):
    buyer = Agent(Scripted(call("order", sku="A"), "Ordered."), name="buyer", tools=[shop.order])
    model = Scripted(call("buyer", task="Buy"), "Asked.", "Not yet.", "Done.")
    tools = [buyer.as_tool(background=True)]
    session = Agent(model, tools=tools, policy=Policy(ask=["order"]), store=":memory:").session()

    await session.run("Go")
    await session.run("Any news?")
    await session.answer("q1", True)
    await session.resume()

    by_id = {span.context.span_id: span for span in seen.spans}
    calls = [
        (by_id[span.parent.span_id].name, span.attributes["tierline.outcome"])
        for span in seen.named("execute_tool buyer")
    ]
    assert calls == [("step", "waiting"), ("invoke_agent agent", "waiting"), ("invoke_agent agent", "ok")]
    assert all(span.attributes["tierline.background"] for span in seen.named("execute_tool buyer"))
    assert not [line for line in seen.tree() if "cancelled" in line or "!" in line]
    assert [point.count for point in seen.points("gen_ai.execute_tool.duration")] == [1, 1]


async def test_retries_share_a_span_and_a_reopened_step_gets_another(seen, monkeypatch):
    monkeypatch.setattr(limits, "RETRY_DELAY", 0)
    errors = [OSError("private")] * 3

    @tool(effect="read", retries=1)
    async def count() -> int:
        if errors:
            raise errors.pop()
        return 7

    async def flow(ctx: Context, goal: str):
        return await ctx.call("count", count)

    session = agent_of(flow).session()
    await session.run("Go")
    await session.resume(retry_failed=True)

    spans = seen.named("execute_tool count")
    assert [(span.attributes["tierline.outcome"], span.attributes["tierline.retries"]) for span in spans] == [
        ("error", 1),
        ("ok", 1),
    ]
    assert [event.name for span in spans for event in span.events] == ["tool.retrying"] * 2
    assert (len(seen.tree()), "private" in seen.everything()) == (6, False)


@pytest.mark.parametrize("by_itself", [False, True])
async def test_an_undo_has_a_span_and_each_of_its_calls_names_the_write(seen, shop, by_itself):
    def cancel() -> None: ...

    async def flow(ctx: Context, goal: str):
        await ctx.call("buy", tool(shop.order, undo=cancel), sku="A")
        raise ToolError("The carrier refused.")

    session = agent_of(flow, undo_on_failure=by_itself).session()
    await session.run("Go")
    if not by_itself:
        await session.undo()

    indent = "    " if by_itself else "  "
    assert seen.tree()[-2:] == [f"{indent}undo", f"{indent}  execute_tool cancel"]
    assert seen.named("execute_tool cancel")[0].attributes["tierline.undoes"] == "run1/turn1/buy"
