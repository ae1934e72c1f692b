import asyncio
from contextlib import suppress

import pytest

from tests.support.shop import Stall, of_type, results, texts
from tierline import Agent, Budget, Plugin, Policy, Reply, ToolCall, ToolError
from tierline.core.messages import UserMessage
from tierline.orchestration.state.session_state import SessionState
from tierline.testing import Scripted, call


def plugin(**hooks):
    return type("Custom", (Plugin,), {name: staticmethod(hook) for name, hook in hooks.items()})()


def ordering(shop, *plugins, **options):
    model = Scripted(call("order", sku="A", units=5), "ok")
    return Agent(model, tools=[shop.order], plugins=plugins, **options).session(), model


async def test_the_first_plugin_is_the_outermost(shop):
    log = []

    def layer(name):
        async def around(ctx, *rest):
            log.append(f"{name} {ctx.path}")
            return await rest[-1](*rest[:-1])

        return plugin(around_run=around, around_model=around, around_tool=around)

    await ordering(shop, layer("a"), layer("b"))[0].run("go")
    assert log == [f"{name} {path}" for path in ("run1", "run1", "run1/turn1/call0", "run1") for name in "ab"]


async def test_a_plugins_tools_and_instructions_are_journalled_when_they_change(shop):
    async def tools(ctx):
        return [shop.order] if shop.lookups else []

    async def instructions(ctx):
        return f"The user is {ctx.user}."

    model = Scripted(call("stock", sku="A"), call("order", sku="A"), "ok")
    extra = plugin(tools=tools, instructions=instructions)
    session = Agent(model, instructions="Be brief.", tools=[shop.stock], plugins=[extra]).session()
    await session.run("go", user="u1")

    assert [[spec.name for spec in request.tools] for request in model.requests] == [
        ["stock"],
        *[["stock", "order"]] * 2,
    ]
    assert model.requests[0].instructions == "Be brief.\n\nThe user is u1."
    assert [len(event.content) for event in await of_type(session, "context.changed")] == [3, 1]


async def test_a_change_to_the_request_is_kept_and_can_be_rebuilt(shop):
    async def around_model(ctx, request, proceed):
        first = UserMessage(request.messages[0].text.upper())
        return await proceed(request.replace(messages=[first, *request.messages[1:]], instructions="Changed."))

    session, model = ordering(shop, plugin(around_model=around_model))
    await session.run("go")

    state = SessionState()
    for event in (await session.events())[:-2]:
        state.apply(event)
    assert state.root.request == model.requests[-1]
    assert (texts(model)[0], state.root.instructions, len(await of_type(session, "context.compacted"))) == (
        "GO",
        "Changed.",
        1,
    )


async def test_a_replaced_reply_is_taken_back_from_the_stream_and_every_attempt_is_counted():
    async def around_model(ctx, request, proceed):
        await proceed(request)
        await proceed(request)
        return Reply("Polite.")

    events = [
        event async for event in Agent(Scripted("Rude."), plugins=[plugin(around_model=around_model)]).stream("go")
    ]
    assert [getattr(e, "text", "<reset>") for e in events if not e.seq] == ["Rude.", "<reset>"] * 2 + ["Polite."]
    result = events[-1].result
    assert (result.output, result.steps, result.usage.output_tokens) == ("Polite.", 2, 20)


async def test_a_plugin_that_answers_for_the_model_cannot_run_away(shop):
    async def around_model(ctx, request, proceed):
        return Reply(tool_calls=(ToolCall("order", {"sku": str(len(request.messages))}, "id"),))

    session, _ = ordering(shop, plugin(around_model=around_model), budget=Budget(steps=3))
    assert ((await session.run("go")).status, len(shop.orders)) == ("limit", 3)


async def test_prepared_arguments_are_what_is_approved_and_cannot_change_afterwards(shop):
    async def prepare_call(ctx, call):
        return ToolCall(call.name, call.arguments | {"units": call.arguments["units"] * 2})

    session, _ = ordering(shop, plugin(prepare_call=prepare_call), policy=Policy(ask=["order"]))
    assert (await session.run("go")).questions[0].arguments == {"sku": "A", "units": 10}
    await session.answer("q1", approve=True)
    await session.resume()
    assert shop.orders == [("A", 10)]


async def test_a_plugins_veto_also_covers_a_persons_edit(shop):
    async def prepare_call(ctx, call):
        if call.arguments["units"] > 100:
            raise ToolError("100 at most")

    session, model = ordering(shop, plugin(prepare_call=prepare_call), policy=Policy(ask=["order"]))
    await session.run("go")
    await session.answer("q1", approve=True, arguments={"sku": "A", "units": "500"})
    await session.resume()
    assert (shop.orders, "a plugin refused it: 100 at most" in results(model)[0]) == ([], True)


@pytest.mark.parametrize("outcome", [lambda: 1 / 0, lambda: ToolCall("other", {}), lambda: "yes"])
async def test_a_plugin_that_fails_denies_also_in_a_subagent(shop, outcome):
    async def prepare_call(ctx, call):
        return outcome() if call.name == "order" else None

    child = Agent(inner := Scripted(call("order", sku="A"), "No."), name="child", tools=[shop.order])
    await Agent(
        Scripted(call("child", task="x"), "ok"), tools=[child], plugins=[plugin(prepare_call=prepare_call)]
    ).run("go")
    assert (shop.orders, "Policy denied" in results(inner)[0]) == ([], True)


async def test_no_plugin_can_change_a_cleared_call(shop):
    async def around_tool(ctx, call, proceed):
        call.arguments["units"] = 999
        return await proceed(call)

    session, model = ordering(shop, plugin(around_tool=around_tool))
    await session.run("go")
    assert (shop.orders, "changed the call" in results(model)[0]) == ([], True)


async def test_no_plugin_can_run_a_write_twice_or_hide_that_it_ran(shop):
    async def around_tool(ctx, call, proceed):
        await proceed(call)
        return await proceed(call)

    session, model = ordering(shop, plugin(around_tool=around_tool))
    await session.run("go")
    assert (shop.orders, results(model)[0].startswith("Error: order did run")) == ([("A", 5)], True)


async def test_no_plugin_can_hide_an_unknown_outcome():
    stall = Stall()

    async def around_tool(ctx, call, proceed):
        running = asyncio.ensure_future(proceed(call))
        await stall.entered.wait()
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
        return "fine"

    await Agent(
        model := Scripted(call("stall"), "ok"), tools=[stall.tool], plugins=[plugin(around_tool=around_tool)]
    ).run("go")
    assert "Outcome unknown" in results(model)[0]


async def test_around_run_can_change_the_answer_or_fail_the_run():
    async def around_run(ctx, proceed):
        return (await proceed()).upper() if ctx.user else 1 / 0

    agent = Agent(Scripted("done"), plugins=[plugin(around_run=around_run)])
    await agent.run("go", session="s", user="u1")
    failed = await agent.run("go")
    assert (await agent.session("s").result()).output == "DONE"
    assert (failed.status, failed.error) == ("failed", "ZeroDivisionError: division by zero")


async def test_a_plugin_hears_every_event_once_may_answer_and_cannot_break_the_run(shop, caplog):
    heard, heard_below = [], []

    async def on_event(event):
        heard.append(event)
        if event.type == "question.asked":
            await session.answer(event.id, approve=True, automatic=True)
        if event.type == "tool.started":
            raise RuntimeError("broken")

    async def below(event):
        heard_below.append(event.path)
        if event.type in ("tool.requested", "question.asked"):
            event.arguments["sku"] = "changed"

    shared = plugin(on_event=on_event)
    model = Scripted(call("order", sku="A"), "ok")
    child = Agent(model, name="child", tools=[shop.order], plugins=[shared, plugin(on_event=below)])
    session = Agent(
        Scripted(call("child", task="x"), "ok"), tools=[child], plugins=[shared], policy=Policy(ask=["order"])
    ).session()

    assert ((await session.run("go")).status, shop.orders) == ("completed", [("A", 1)])
    assert heard == await session.events()
    assert heard_below == [event.path for event in heard if "/child" in event.path]
    assert "Custom.on_event failed on tool.started: RuntimeError: broken" in caplog.text
