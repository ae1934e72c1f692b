"""A background call gives the model "pending", and its result later as a message."""

import asyncio
from contextlib import aclosing

import pytest
from pydantic import BaseModel

from tests.support.shop import Stall, of_type, results, texts, until
from tierline import Agent, Budget, Caller, Context, Handoff, Hub, ModelError, Plugin, Policy, tool, workflow
from tierline.errors import UsageError
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.testing import Scripted, StrictProvider, call


def clerk(history):
    """Refunds when it is asked to, and otherwise says what it last saw."""
    last = history[-1].text
    return call("refund", cents=5) if last.startswith("Refund") else f"Saw: {last.splitlines()[-1][:15]}"


@pytest.fixture
def desk():
    store = InMemoryStore()

    def refund(ctx: Context, cents: int) -> str:
        build.refunds.append((ctx.user, cents))
        return "Refunded."

    def build(model=None, tools=(), **options):
        build.model = model or Scripted(clerk)
        options.setdefault("policy", Policy(ask=["refund"]))
        return Agent(build.model, tools=[build.refund, *tools], store=store, **options).session("s")

    build.refunds = []
    build.refund = tool(refund, background=True)
    return build


async def test_a_customer_can_talk_while_a_refund_waits(desk):
    first = await desk().run("Refund it", user="customer")
    second = await desk().run("Any news?", user="customer")
    await desk().answer(second.questions[0], approve=True)
    last = await desk().resume()

    assert [(result.status, result.output) for result in (first, second, last)] == [
        ("waiting", "Saw: Status: pending"),
        ("waiting", "Saw: Any news?"),
        ("completed", "Saw: Refunded."),
    ]
    assert (second.questions, desk.refunds, second.steps) == (first.questions, [("customer", 5)], 1)


async def test_a_provider_accepts_the_conversation(desk):
    with StrictProvider(clerk) as server:
        await desk(server.model()).run("Refund it")
        await desk(server.model()).run("Any news?")
        await desk().answer("q1", approve=False, reason="Too late.")
        result = await desk(server.model()).resume()

    assert (result.status, result.output, desk.refunds) == ("completed", "Saw: A person denied", [])


async def test_work_goes_on_beside_the_conversation_and_a_message_is_answered_meanwhile(desk):
    stall = Stall("read", background=True)
    session = desk(Scripted(call("stall"), "Started.", "Not yet.", "Finished."), [stall.tool])
    running = asyncio.create_task(session.run("go"))
    await until(lambda: len(desk.model.requests) == 2)
    await session.send("Any news?")
    await until(lambda: len(desk.model.requests) == 3)
    stall.release.set()

    assert ((await running).output, texts(desk.model)[-1].endswith("\nreleased")) == ("Finished.", True)


async def test_a_slow_model_is_not_interrupted_by_the_wait_of_a_background_call(desk):
    async def slowly(history):
        await asyncio.sleep(0.05)
        return "Asked."

    assert (await desk(Scripted(call("refund", cents=5), slowly)).run("go")).output == "Asked."


@pytest.mark.parametrize(
    ("made", "policy", "error"),
    [(call("refund", cents="x"), Policy(), "do not fit"), (call("refund", cents=5), Policy(deny=["refund"]), "denied")],
)
async def test_a_call_that_is_refused_outright_is_never_pending(desk, made, policy, error):
    result = await desk(Scripted(made, "No."), policy=policy).run("go")

    assert (result.status, error in results(desk.model)[0]) == ("completed", True)


async def test_the_same_call_is_not_made_again_while_it_is_pending(desk):
    await desk().run("Refund it")

    result = await desk().run("Refund it, I said")

    assert (len(result.questions), "still pending" in results(desk.model)[-1]) == (1, True)


async def test_a_cancel_ends_it_and_the_model_is_told(desk):
    await desk().run("Refund it")
    await desk().run("Any news?")
    await desk().cancel()

    result = await desk().run("Hello")

    assert (result.status, result.questions, "Cancelled and not run" in texts(desk.model)[-2]) == (
        "completed",
        [],
        True,
    )


async def test_it_outlasts_a_run_that_failed_or_was_replaced(desk, shop):
    policy = Policy(ask=["refund", "order"])
    outage = ModelError("Down.", kind="auth")
    await desk(Scripted(call("refund", cents=5), outage), policy=policy).run("go")
    await desk(Scripted("", call("order", sku="A")), [shop.order], policy=policy).run("Order A")

    result = await desk(policy=policy).run("Never mind the order")

    assert [(question.id, question.tool) for question in result.questions] == [("q1", "refund")]


async def test_it_never_goes_on_with_another_users_rights(desk):
    await desk().run("Refund it", user="customer")

    with pytest.raises(UsageError, match="pending for the user 'customer'"):
        await desk().run("Any news?", user="manager", roles=["admin"])


async def test_it_keeps_the_policy_of_its_agent_after_a_handoff(desk):
    def build():
        turns = Scripted(call("handoff_to_billing"), [call("pay"), call("handoff_to_sales")], "Hello.", "Hi.", "Bye.")
        sales = Agent(turns, name="sales")
        pay = tool(lambda: "Paid.", name="pay", background=True)
        billing = Agent(turns, name="billing", tools=[pay, Handoff(sales)], policy=Policy(ask=["pay"]))
        return desk(turns, [Handoff(billing)], policy=None)

    await build().run("go")
    assert len((await build().run("Any news?")).questions) == 1
    await build().answer("q1", approve=True)

    assert ((await build().resume()).output, texts(desk.model)[-1].endswith("Paid.")) == ("Bye.", True)


async def test_a_subagent_runs_in_the_background_across_runs_and_within_the_budget(desk, shop):
    def build(steps):
        buyer = Agent(Scripted(call("order", sku="A"), "Bought."), name="buyer", tools=[shop.order])
        model = Scripted(call("buyer", task="Buy"), "Asked.", "Not yet.", "Done.")
        return desk(model, [buyer.as_tool(background=True)], policy=Policy(ask=["order"]), budget=Budget(steps=steps))

    await build(3).run("go")
    await build(3).run("Any news?")
    await build(3).answer("q1", approve=True)
    limited = await build(1).resume()
    result = await build(3).resume()

    assert (limited.status, result.output, result.steps, shop.orders) == ("limit", "Done.", 3, [("A", 1)])


async def test_a_signals_value_taints_the_conversation_that_gets_it(desk, shop):
    @workflow(background=True)
    async def await_mail(ctx: Context):
        return await ctx.wait("mail", "mail")

    session = desk(
        Scripted(call("await_mail"), "Waiting.", "Not yet.", call("order", sku="A")), [await_mail, shop.order]
    )
    await session.run("go")
    assert (await session.run("Any news?")).waiting_for == ("mail",)
    await session.signal("mail", "Order A")

    assert [question.cause for question in (await session.resume()).questions] == ["taint"]


async def test_a_subagent_answers_only_once_its_own_background_calls_have_ended(desk):
    billing = Agent(Scripted(clerk), name="billing", tools=[desk.refund])
    session = desk(Scripted(call("billing", task="Refund it"), "Done."), [billing])
    waiting = await session.run("go")
    await session.answer("q1", approve=True)
    await session.resume()

    assert (waiting.output, results(desk.model)) == (None, ["Saw: Refunded."])


async def test_a_subagent_that_fails_leaves_no_question(desk):
    billing = Agent(Scripted(call("refund", cents=5), ModelError("Bad.")), name="billing", tools=[desk.refund])

    result = await desk(Scripted(call("billing", task="Refund it"), "Sorry."), [billing]).run("go")

    assert (result.status, result.questions, desk.refunds) == ("completed", [], [])


async def test_a_failure_of_the_conversation_does_not_cut_a_write_short(desk):
    stall = Stall(background=True)
    session = desk(Scripted(call("stall"), ModelError("Bad.")), [stall.tool])
    running = asyncio.create_task(session.run("go"))
    await until(lambda: len(desk.model.requests) == 2)
    await asyncio.sleep(0.05)
    stall.release.set()

    assert ((await running).status, (await of_type(session, "tool.finished"))[0].outcome) == ("failed", "ok")


async def test_a_reply_so_far_has_its_type_and_passes_the_plugins(desk):
    class Words(BaseModel):
        text: str

    class Polite(Plugin):
        async def around_run(self, ctx, proceed):
            return {"text": (await proceed())["text"] + " Thanks."}

    session = desk(Scripted(call("refund", cents=5), '{"text": "Asked."}'), output=Words, plugins=[Polite()])

    assert (await session.run("go")).output == Words(text="Asked. Thanks.")


async def test_a_workflow_waits_for_such_a_tool(desk):
    @workflow
    async def flow(ctx: Context, goal: str):
        return await ctx.call("refund", desk.refund, cents=5)

    assert (await desk(strategy=flow, policy=None).run("go")).output == "Refunded."


async def test_a_hosted_call_keeps_its_deadline_when_its_conversation_fails(desk):
    @workflow(background=True)
    async def hold(ctx: Context):
        await ctx.wait("payment", "paid", timeout=3600)

    session = desk(Scripted(call("hold"), ModelError("Down.", kind="auth")), [hold])
    await session._create("agent", None, hosted=True)
    result = await session.run("go")
    (wait,) = await of_type(session, "wait.started")
    assert (result.status, (await session._store.summary("s")).due) == ("failed", wait.until)

    await session.cancel()
    assert (await session._store.summary("s")).due is None


async def test_to_interrupt_a_later_reply_withdraws_nothing(desk):
    await desk().run("Refund it")
    async with aclosing(desk().stream("Any news?")) as events:
        async for event in events:
            if event.type == "input.delivered":
                break
    stopped = await desk().result()
    await desk().answer("q1", approve=True)
    await desk().resume()

    assert (stopped.status, len(stopped.questions), desk.refunds) == ("cancelled", 1, [(None, 5)])


async def test_the_conversation_goes_on_while_a_deploy_has_broken_the_call(desk):
    await desk().run("Refund it")
    desk.refund = tool(desk.refund, name="pay_back")

    result = await desk().run("Any news?")

    assert (result.cause, result.output, len(result.questions)) == ("code", "Saw: Any news?", 1)


async def test_a_later_message_switches_no_tool_on_for_it(desk, shop):
    @workflow(background=True)
    async def restock(ctx: Context):
        await ctx.wait("go", "go", trusted=True)
        await ctx.call("buy", "order", sku="A")

    model = Scripted(call("restock"), "Started.", "Not yet.", "Failed.")
    async with Hub(Agent(model, tools=[restock, shop.order])) as hub:
        caller = Caller("clerk", roles=["admin"])
        for without in (["order"], []):
            after = await hub.send(caller, "s", "go", without=without)
            events = [event async for event in hub.follow(caller, "s", after)]
        await hub.signal(caller, "go", session="s")
        events = [event async for event in hub.follow(caller, "s", events[-1].seq)]

    assert (events[-1].output, shop.orders) == ("Failed.", [])


async def test_a_run_does_not_pause_while_nothing_outside_could_resume_it(monkeypatch):
    monkeypatch.setattr("tierline.orchestration.kernel.supervisor.PAUSE_GRACE_SECONDS", 0.001)

    @workflow(background=True)
    async def report(ctx: Context) -> str:
        await asyncio.sleep(0.1)
        return "Ready."

    result = await Agent(Scripted(call("report"), "It is pending.", "It is ready."), tools=[report]).run("Report")

    assert (result.status, result.output) == ("completed", "It is ready.")


async def test_the_limit_of_pending_calls_holds_within_one_reply(monkeypatch):
    monkeypatch.setattr("tierline.orchestration.kernel.background.MAX_BACKGROUND_CALLS", 2)

    @tool(background=True)
    def ship(parcel: int) -> str:
        return "Shipped."

    model = Scripted([call("ship", parcel=number) for number in range(3)], "Asked.")

    result = await Agent(model, tools=[ship], policy=Policy(ask=["ship"])).run("Ship them")

    assert [question.arguments["parcel"] for question in result.questions] == [0, 1]
