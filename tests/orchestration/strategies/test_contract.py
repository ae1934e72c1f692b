"""The same model, tools, policy and store, with one word changed."""

import asyncio
from collections import Counter

import pytest

from tests.support.crashes import CrashingStore, nth
from tests.support.shop import Shop, Stall, of_type
from tests.support.strategy_cases import ANSWER, GOAL, WAYS, brain
from tierline import Agent, Budget, ModelError, Plugin, Policy, TierlineError, tool
from tierline.testing import Scripted, StrictProvider, call, crash_test

pytestmark = pytest.mark.parametrize("way", WAYS)
ORDER = [("A-17", 3)]


def agent(way, shop, model=None, **options):
    options = {"tools": [shop.stock, shop.order]} | options
    return Agent(model or Scripted(brain(way)), strategy=WAYS[way], **options)


async def test_the_job_is_done_with_the_same_events_for_each_call_and_the_answer_streamed(way, shop):
    events = [event async for event in agent(way, shop).stream(GOAL)]

    result = events[-1].result
    (path,) = [event.path for event in events if event.type == "tool.started" and event.tool == "order"]
    own = [event for event in events if event.type == "text.delta" and event.path.count("/") == 1]
    assert (result.status, result.output.startswith(ANSWER), shop.orders) == ("completed", True, ORDER)
    assert [e.type for e in events if e.path == path] == [
        "tool.requested",
        "tool.decided",
        "tool.started",
        "tool.finished",
    ]
    assert "".join(event.text for event in own) == result.output
    assert (result.steps, result.usage.input_tokens) == (n := Counter(e.type for e in events)["model.started"], 10 * n)


@pytest.mark.parametrize("protocol", ["chat", "responses", "anthropic", "gemini"])
@pytest.mark.slow
async def test_every_request_is_valid_also_when_the_next_run_has_another_strategy(way, shop, protocol):
    with StrictProvider(brain(way), protocol=protocol) as server:
        first = agent(way, shop, server.model())
        assert (await first.run(GOAL, session="s")).status == "completed"
        assert (
            await agent("react", shop, server.model(), store=first.store).run("Sum up", session="s")
        ).output == ANSWER
    assert server.rejections == []
    assert GOAL in str(server.requests[-1])


async def test_an_approval_waits_and_is_answered_with_other_arguments_through_another_agent_object(way, shop, tmp_path):
    def session():
        return agent(way, shop, policy=Policy(ask=["order"]), store=tmp_path / "runs.db").session("s")

    (question,) = (await session().run(GOAL)).questions
    assert (question.tool, question.arguments, shop.orders) == ("order", {"sku": "A-17", "units": 3}, [])
    assert (await session().resume()).questions == [question]

    await session().answer(question.id, approve=True, arguments={"sku": "A-17", "units": 1})

    assert ((await session().resume()).status, shop.orders, shop.lookups) == ("completed", [("A-17", 1)], ["A-17"])


async def test_a_denied_call_does_not_run_and_the_run_goes_on(way, shop):
    result = await agent(way, shop, policy=Policy(deny=["order"])).run(GOAL)
    assert (result.status, shop.orders) == ("completed", [])


async def test_no_request_passes_the_budget_and_a_larger_one_repeats_nothing(way, shop):
    session = agent(way, shop, budget=Budget(steps=1)).session()
    result = await session.run(GOAL)
    assert (result.steps, result.status) == (1, "completed" if way == "research" else "limit")
    if way != "research":  # That reports what it has.
        result = await session.resume(budget=Budget(steps=20))
        assert (result.status, shop.orders, shop.lookups) == ("completed", ORDER, ["A-17"])


async def test_an_outage_fails_the_run_which_then_goes_on_from_there(way, shop):
    down = True

    def flaky(history):
        return ModelError("down", kind="transport") if down and shop.orders else brain(way)(history)

    session = agent(way, shop, Scripted(flaky)).session()
    result = await session.run(GOAL)
    assert (result.status, result.error) == ("failed", "down")
    down = False
    assert ((await session.resume()).status, shop.orders) == ("completed", ORDER)


async def test_a_cancel_inside_a_write_leaves_its_outcome_unknown_and_the_next_one_asks(way, shop):
    stall = Stall()

    @tool
    async def order(sku: str, units: int) -> str:
        return await stall.tool()

    session = agent(way, shop, tools=[shop.stock, order]).session()
    running = asyncio.create_task(session.run(GOAL))
    await stall.entered.wait()
    await session.cancel()

    assert (await running).status == "cancelled"
    assert [e.outcome for e in await of_type(session, "tool.finished") if e.tool == "order"] == ["unknown"]
    assert ([question.cause for question in (await session.run(GOAL + "!")).questions], stall.runs) == (
        ["unknown_outcome"],
        1,
    )


async def test_plugins_wrap_the_run_once_and_see_every_call(way, shop):
    seen = []

    class Watch(Plugin):
        async def around_run(self, ctx, proceed):
            seen.append("run")
            return await proceed()

        async def prepare_call(self, ctx, call):
            seen.append(call.name)

    await agent(way, shop, plugins=[Watch()]).run(GOAL)
    assert [name for name in seen if name in ("run", "stock", "order")] == ["run", "stock", "order"]


async def test_it_works_as_a_subagent_under_its_callers_policy(way, shop):
    inner = agent(way, shop, name="buyer")
    lead = Agent(
        Scripted(call("buyer", task=GOAL), lambda history: history[-1].text),
        tools=[inner],
        policy=Policy(ask=["order"]),
    )
    session = lead.session()
    await session.answer((await session.run("go")).questions[0].id, approve=True)
    assert ((await session.resume()).output.startswith(ANSWER), shop.orders) == (True, ORDER)


async def test_a_paused_run_does_not_go_on_under_another_strategy(way, shop):
    first = agent(way, shop, policy=Policy(ask=["order"]))
    await first.run(GOAL, session="s")
    await first.session("s").answer("q1", approve=True)

    other = agent("react" if way != "react" else "plan", shop, store=first.store)
    assert ((await other.session("s").resume()).status, shop.orders) == ("failed", [])
    assert ((await first.session("s").resume()).status, shop.orders) == ("completed", ORDER)


@pytest.mark.slow
@pytest.mark.parametrize("keep", [True, False], ids=["just after each event", "just before each event"])
async def test_a_crash_at_every_boundary_repeats_no_write(way, keep):
    async def carry_on(store, shop, model):
        session = agent(way, shop, model, policy=Policy(ask=["order"]), store=store).session("s")
        while not store.crashed:
            if not await of_type(session, "input.received"):
                await session.run(GOAL)
            elif questions := await session.questions():
                try:
                    await session.answer(questions[0].id, approve=True)
                except TierlineError:
                    assert store.crashed
            elif (result := await session.resume()).status == "completed":
                break
            else:
                assert store.crashed or result.questions, result
        return session

    whole = await carry_on(CrashingStore(), Shop(), Scripted(brain(way)))
    places, seen = Counter((event.type, event.path) for event in await whole.events()), set()
    with StrictProvider(brain(way)) as server:
        model = server.model()
        for boundary in [(place, number) for place, count in places.items() for number in range(count)]:
            store, shop = CrashingStore(), Shop()
            store.crash_at(nth(*boundary), keep=keep)
            await carry_on(store, shop, model)
            assert store.crashed, boundary
            store.restart()
            session = await carry_on(store, shop, model)
            (outcome,) = [e.outcome for e in await of_type(session, "tool.finished") if e.tool == "order"]
            assert (await session.result()).output.startswith(ANSWER), boundary
            seen.add((outcome, len(shop.orders)))
    assert (seen, server.rejections) == ({("ok", 1), ("unknown", 0 if keep else 1)}, [])


@pytest.mark.slow
async def test_it_passes_the_crash_test(way, shop):
    report = await crash_test(lambda: agent(way, shop, policy=Policy(ask=["order"])), GOAL, effects=lambda: shop.orders)

    assert (report.failures, report.trials > 20) == ([], True)
