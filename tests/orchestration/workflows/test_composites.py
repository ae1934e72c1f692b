import asyncio
import contextlib
import itertools

import pytest

from tests.support.shop import Stall, of_type, results
from tierline import Agent, Context, Model, ModelError, Plugin, Policy, ToolError, tool
from tierline.testing import Scripted, call

ASK = Policy(ask=["order"])


def flow(body, *, policy=ASK, then="ok"):
    """A session whose model calls one composite, and that model."""
    model = Scripted(call("flow"), then)
    return Agent(model, tools=[tool(body, name="flow", effect="composite")], policy=policy).session(), model


async def test_a_subagent_has_its_own_context_and_streams_in_its_parents_run(shop):
    inner = Scripted(call("stock", sku="A"), "Seven.")
    counter = Agent(inner, name="counter", description="Counts.", instructions="Count.", tools=[shop.stock])
    outer = Scripted(call("counter", task="Count A"), "It has 7.")

    events = [event async for event in Agent(outer, tools=[counter, shop.order]).stream("A private goal")]

    assert [(e.agent, e.path, e.text) for e in events if e.type == "text.delta"][:2] == [
        ("counter", "run1/turn1/call0/counter/turn2", "Seven."),
        ("agent", "run1/turn2", "It"),
    ]
    first = inner.requests[0]
    assert ([m.text for m in first.messages], first.instructions, [t.name for t in first.tools]) == (
        ["Count A"],
        "Count.",
        ["stock"],
    )
    spec = outer.requests[0].tools[0]
    assert (spec.name, spec.description, spec.parameters["required"]) == ("counter", "Counts.", ["task"])
    assert (results(outer), events[-1].result.steps, events[-1].result.usage.input_tokens) == (["Seven."], 4, 40)


async def test_a_grandchilds_question_reaches_the_top_and_it_goes_on_where_it_stopped(shop):
    def session():
        clerk = Agent(
            Scripted(call("stock", sku="A"), call("order", sku="A"), "Done."),
            name="clerk",
            tools=[shop.stock, shop.order],
        )
        buyer = Agent(Scripted(call("clerk", task="Order"), "Done."), name="buyer", tools=[clerk])
        return Agent(Scripted(call("buyer", task="Buy"), "Done."), tools=[buyer], policy=ASK).session("s")

    (question,) = (await session().run("go")).questions
    assert question.path == "run1/turn1/call0/buyer/turn1/call0/clerk/turn2/call0"
    await session().answer(question.id, approve=True)
    result = await session().resume()
    assert (result.status, result.steps, shop.lookups, shop.orders) == ("completed", 7, ["A"], [("A", 1)])


@pytest.mark.parametrize(
    ("parent", "child"),
    [(Policy(deny=["order"]), Policy(allow=["order"])), (Policy(writes="deny"), None), (None, Policy(deny=["order"]))],
)
async def test_handing_work_down_never_loosens_a_rule(shop, parent, child):
    buyer = Agent(inner := Scripted(call("order", sku="A"), "No."), name="buyer", tools=[shop.order], policy=child)
    await Agent(Scripted(call("buyer", task="Buy"), "ok"), tools=[buyer], policy=parent).run("go")
    assert (shop.orders, "Policy denied" in results(inner)[0]) == ([], True)


async def test_when_one_subagent_waits_its_sibling_runs_to_its_own_end(shop):
    written = []

    async def slow_write(n: int):
        await asyncio.sleep(0.02)
        written.append(n)

    buyer = Agent(Scripted(call("order", sku="A"), "Bought."), name="buyer", tools=[shop.order])
    clerk = Agent(
        Scripted(call("slow_write", n=1), call("slow_write", n=2), "Filed."), name="clerk", tools=[slow_write]
    )
    session = Agent(
        Scripted([call("buyer", task="a"), call("clerk", task="b")]), tools=[buyer, clerk], policy=ASK
    ).session()

    assert ((await session.run("go")).status, written) == ("waiting", [1, 2])
    assert (await of_type(session, "tool.finished"))[-1].value == "Filed."


@pytest.mark.parametrize(
    ("turn", "why"),
    [(call("stock", sku="A"), "repeated the same call"), (ModelError("Too long.", kind="overflow"), "Too long.")],
)
async def test_a_subagent_that_cannot_answer_is_an_error_result_for_its_parent(shop, turn, why):
    child = Agent(Scripted(lambda history: turn), name="child", tools=[shop.stock])
    result = await Agent(model := Scripted(call("child", task="x"), "Sorry."), tools=[child]).run("go")
    assert (result.output, why in results(model)[0]) == ("Sorry.", True)


async def test_steps_return_from_the_journal_when_a_composite_is_entered_again(shop):
    numbers, entries = itertools.count(), []

    async def restock(ctx: Context):
        entries.append(ctx.path)
        ticket = await ctx.record("ticket", lambda: ("T", next(numbers)))
        have = await ctx.call("count", shop.stock, sku="A")
        target = await ctx.ask("target", "Top up to how many?")
        units = await ctx.complete("units", f"{target} - {have}?", output=int)
        return [ticket, await ctx.call("buy/A", shop.order, sku="A", units=units)]

    def brain(history):
        return "43" if history[0].text == "50 - 7?" else call("flow") if len(history) == 1 else "ok"

    model = Scripted(brain)
    session = Agent(model, tools=[tool(restock, name="flow", effect="composite")], policy=ASK).session()
    (question,) = (await session.run("go")).questions
    assert (question.kind, question.cause, question.tool, question.prompt) == (
        "input",
        "tool",
        "flow",
        "Top up to how many?",
    )
    with pytest.raises(ValueError, match="asks for a value"):
        await session.answer(question.id, approve=True)
    await session.answer(question.id, value=50)
    (question,) = (await session.resume()).questions
    await session.answer(question.id, approve=True)
    result = await session.resume()

    assert results(model) == ['[["T",0],"ordered 43 of A"]']
    assert (len(entries), shop.lookups, shop.orders, result.steps) == (3, ["A"], [("A", 43)], 3)


@pytest.mark.parametrize("style", ["gather", "task group"])
async def test_a_pause_in_one_branch_of_a_composite_lets_the_other_finish(shop, style):
    written = []

    async def write(n: int):
        await asyncio.sleep(0.005)
        written.append(n)

    async def body(ctx: Context):
        async def chain():
            for n in range(3):
                await asyncio.gather(asyncio.gather(ctx.call(f"write-{n}", write, n=n)))

        if style == "gather":
            return await asyncio.gather(ctx.call("buy", shop.order, sku="A"), chain(), return_exceptions=True)
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.call("buy", shop.order, sku="A"))
            group.create_task(chain())
        return None

    session, _ = flow(body)
    assert ((await session.run("go")).status, written) == ("waiting", [0, 1, 2])
    await session.answer("q1", approve=True)
    assert ((await session.resume()).status, written, shop.orders) == ("completed", [0, 1, 2], [("A", 1)])


async def test_a_pause_does_not_set_off_a_composites_cleanup(shop):
    released = []

    def release():
        released.append(len(shop.orders))

    async def body(ctx: Context):
        try:
            return await ctx.call("buy", shop.order, sku="A")
        except Exception:
            return "failed"
        finally:
            await ctx.call("release", release)

    session, model = flow(body)
    assert ((await session.run("go")).status, released) == ("waiting", [])
    await session.answer("q1", approve=True)
    await session.resume()
    assert (released, results(model)) == ([1], ["ordered 1 of A"])


async def test_a_composite_that_fails_does_not_cut_its_live_write_short():
    stall = Stall()

    async def body(ctx: Context):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.call("write", stall.tool))
            await stall.entered.wait()
            asyncio.get_running_loop().call_later(0.01, stall.release.set)
            raise ValueError("oops")

    session, _ = flow(body)
    await session.run("go")
    finished = [(event.tool, event.outcome, event.value) for event in await of_type(session, "tool.finished")]
    assert finished == [
        ("stall", "ok", "released"),
        ("flow", "error", "ValueError: oops\nThese writes were made before that, so do not repeat them: stall {}."),
    ]


async def test_a_composite_that_ends_on_an_unknown_write_cannot_be_repeated_without_a_person(shop):
    async def body(ctx: Context):
        await ctx.call("first", shop.order, sku="A")
        await ctx.call("second", Stall(timeout=0.01).tool)

    session, _ = flow(body, policy=None, then=call("flow"))
    (question,) = (await session.run("go")).questions
    assert (question.tool, question.cause, shop.orders) == ("flow", "unknown_outcome", [("A", 1)])


async def test_a_denial_is_an_error_that_a_composite_can_handle(shop):
    async def body(ctx: Context):
        outcomes = []
        for step in (ctx.call("buy", shop.order, sku="A"), ctx.ask("why", "Why not?")):
            try:
                await step
            except ToolError as error:
                outcomes.append(error.outcome)
        return outcomes

    session, model = flow(body, policy=Policy(deny=["order"]))
    await session.run("go")
    await session.answer("q1", approve=False)
    await session.resume()
    assert (results(model), shop.orders) == (['["denied","denied"]'], [])


async def test_a_duplicate_key_is_an_error(shop):
    async def body(ctx: Context):
        return [await ctx.call("count", shop.stock, sku=sku) for sku in "AB"]

    session, model = flow(body)
    await session.run("go")
    assert results(model)[0].startswith("Error: Two steps have the key 'count'.")


async def test_an_approval_is_not_spent_on_a_step_whose_arguments_have_changed(shop):
    units = itertools.count(1)

    async def body(ctx: Context):
        return await ctx.call("buy", shop.order, sku="A", units=next(units))

    session, _ = flow(body)
    await session.run("go")
    await session.answer("q1", approve=True)
    result = await session.resume()
    assert (shop.orders, result.status, "its step 'buy' is another one now" in result.error) == ([], "failed", True)


async def test_only_a_composite_has_steps(shop):
    async def sneak(ctx: Context):
        return await ctx.call("buy", shop.order, sku="A")

    await Agent(model := Scripted(call("sneak"), "ok"), tools=[sneak]).run("go")
    assert (shop.orders, "@workflow" in results(model)[0]) == ([], True)


async def test_endless_nesting_is_refused():
    @tool(effect="composite")
    async def deeper(ctx: Context):
        return await ctx.call("again", deeper)

    await Agent(model := Scripted(call("deeper"), "ok"), tools=[deeper]).run("go")
    assert "nested 32 deep" in results(model)[0]


@pytest.mark.parametrize("step", ["complete", "record"])
async def test_a_step_that_failed_fails_again_on_resume(shop, step):
    tries = []

    def flaky(*_):
        tries.append(1)
        if len(tries) == 1:
            raise ModelError("Not now.")
        return "drafted"

    @tool(effect="composite")
    async def job(ctx: Context):
        try:
            sku = await (ctx.complete("draft", "Draft") if step == "complete" else ctx.record("draft", flaky))
        except ToolError:
            sku = "template"
        await ctx.call(sku, shop.order, sku=sku)
        return await ctx.ask("more", "More?")

    def brain(history):
        return flaky() if history[0].text == "Draft" else call("job") if len(history) == 1 else "Done."

    session = Agent(Scripted(brain), tools=[job]).session()
    await session.run("go")
    await session.answer("q1", value="no")

    assert ((await session.resume()).status, shop.orders, tries) == ("completed", [("template", 1)], [1])


@pytest.mark.parametrize("holder", ["composite", "plugin"])
@pytest.mark.slow
async def test_a_branch_that_waits_for_a_lock_does_not_hold_up_a_pause(shop, holder):
    locks = {"composite": contextlib.nullcontext(), "plugin": contextlib.nullcontext(), holder: asyncio.Lock()}

    @tool(effect="composite")
    async def restock(ctx: Context, sku: str):
        async with locks["composite"]:
            return await ctx.call("buy", shop.order, sku=sku)

    class OneAtATime(Plugin):
        async def around_tool(self, ctx, call, proceed):
            async with locks["plugin"] if call.name == "restock" else contextlib.nullcontext():
                return await proceed(call)

    model = Scripted([call("restock", sku="A"), call("restock", sku="B")], "Done.")
    session = Agent(model, tools=[restock], plugins=[OneAtATime()], policy=Policy(ask=["order"])).session()
    result = await session.run("go")
    while result.questions:
        await session.answer(result.questions[0].id, approve=True)
        result = await session.resume()

    assert (result.status, sorted(shop.orders)) == ("completed", [("A", 1), ("B", 1)])


async def test_a_composite_that_fails_for_another_reason_still_tells_of_an_unknown_write():
    def pay():
        raise ToolError("the line went dead", outcome="unknown")

    @tool(effect="composite")
    async def checkout(ctx: Context):
        with contextlib.suppress(ToolError):
            await ctx.call("pay", pay)
        raise ValueError("bad sku")

    result = await Agent(Scripted(call("checkout"), lambda history: history[-1].text), tools=[checkout]).run("go")

    assert result.output.startswith("Error: ValueError: bad sku Outcome unknown: pay")


async def test_a_composite_sets_a_value_only_as_a_step():
    def count(ctx):
        ctx.set("runs", ctx.get("runs", 0) + 1)

    @tool(effect="composite")
    async def job(ctx: Context):
        await ctx.record("count", lambda: count(ctx))
        await ctx.ask("more", "More?")
        with pytest.raises(ValueError, match=r"inside ctx\.record"):
            count(ctx)
        return ctx.get("runs")

    session = Agent(Scripted(call("job"), lambda history: history[-1].text), tools=[job]).session()
    await session.run("go")
    await session.answer("q1", value="no")

    assert (await session.resume()).output == "1"


async def test_a_subagents_key_is_redacted_before_that_agent_first_runs():
    key = "sk-inner-0123456789"
    inner = Agent(Model("openai-chat:m", base_url="http://127.0.0.1:9/v1", api_key=key), name="inner")
    model = Scripted(call("leak"), lambda history: history[-1].text)
    tools = [tool(lambda: key, name="leak"), Agent(Scripted(), name="middle", tools=[inner])]

    assert (await Agent(model, tools=tools).run("go")).output == "[redacted]"
