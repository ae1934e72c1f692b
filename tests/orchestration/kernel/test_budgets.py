import asyncio
import itertools

import pytest

from tests.support.shop import Stall, of_type
from tierline import Agent, Budget, ModelError, Policy, tool
from tierline.testing import Scripted, StrictProvider, call

ticks = itertools.count()


@tool(effect="read")
async def tick():
    return next(ticks)


def endless(history):
    return call("tick")


async def test_steps_are_limited_by_default():
    result = await Agent(Scripted(endless), tools=[tick]).run("go")
    assert (result.status, result.steps) == ("limit", 50)
    assert result.error == "The run met its limit of 50 steps. Resume it with a larger budget."


async def test_a_limit_holds_on_resume_until_it_is_raised_and_a_new_run_starts_afresh(shop):
    model = Scripted(call("tick"), call("tick"), call("order", sku="A"), "Done.", call("tick"), call("tick"))
    session = Agent(model, tools=[tick, shop.order], budget=Budget(steps=2), policy=Policy(ask=["order"])).session()

    assert [(await session.run("go")).status, (await session.resume()).status] == ["limit", "limit"]
    assert len(model.requests) == 2
    assert (await session.resume(budget=Budget(steps=4))).status == "waiting"
    await session.answer("q1", approve=True)
    assert (await session.resume()).output == "Done."
    result = await session.run("again")
    assert (result.status, result.steps) == ("limit", 2)


async def test_tokens_are_limited():
    result = await Agent(Scripted(endless), tools=[tick], budget=Budget(tokens=50)).run("go")
    assert (result.status, result.steps, "50 tokens" in result.error) == ("limit", 3, True)


async def test_five_subagents_share_one_budget_and_all_go_on_when_it_is_raised():
    child = Agent(inner := Scripted(call("tick"), call("tick"), "Done."), name="child", tools=[tick])
    parent = Scripted([call("child", task=str(n)) for n in range(5)], "All done.")
    session = Agent(parent, tools=[child], budget=Budget(steps=8)).session()

    result = await session.run("go")
    assert (result.status, result.steps, len(inner.requests)) == ("limit", 8, 7)

    result = await session.resume(budget=Budget(steps=17))
    assert (result.output, len(inner.requests), result.usage.output_tokens) == ("All done.", 15, 170)


async def test_retries_are_journalled_and_spend_the_budget():
    with StrictProvider(lambda history: ModelError("Overloaded", kind="transport")) as server:
        session = Agent(server.model(retries=5), budget=Budget(steps=2)).session()
        result = await session.run("go")
    assert (result.status, len(server.requests)) == ("limit", 2)
    assert ["503: Overloaded" in event.error for event in await of_type(session, "model.finished")] == [True, True]


async def test_time_runs_out_even_inside_a_call_and_the_run_can_go_on():
    stall = Stall("read")
    session = Agent(Scripted(call("stall"), "Done."), tools=[stall.tool], budget=Budget(seconds=0.05)).session()

    result = await session.run("go")
    assert (result.status, "0.05 seconds" in result.error) == ("limit", True)
    runs = stall.runs
    assert ((await session.resume()).status, stall.runs) == ("limit", runs)

    stall.release.set()
    assert (await session.resume(budget=Budget(seconds=600))).output == "Done."


@pytest.mark.parametrize("where", ["after a pause", "in the stream"])
async def test_waiting_for_a_person_takes_none_of_the_time(shop, where, monkeypatch):
    loop = asyncio.get_running_loop()
    clock = loop.time
    agent = Agent(
        Scripted(call("order", sku="A"), "Done."),
        tools=[shop.order],
        policy=Policy(ask=["*"]),
        budget=Budget(seconds=600),
    )
    session = agent.session()

    async def answer_an_hour_later():
        await asyncio.sleep(0.01)
        monkeypatch.setattr(loop, "time", lambda: clock() + 3600)
        await asyncio.sleep(0.01)
        await session.answer("q1", approve=True)

    async for event in session.stream("go"):
        if event.type == {"after a pause": "run.finished", "in the stream": "question.asked"}[where]:
            await answer_an_hour_later()
    assert event.result.status == ("waiting" if where == "after a pause" else "completed")
    assert (await session.resume()).output == "Done."


@pytest.mark.parametrize(
    "limits",
    [{"usd": -1}, {"usd_per_day": "1"}, {"steps": 0}, {"steps": "9"}, {"tokens": 1.5}, {"seconds": float("nan")}],
)
def test_a_limit_that_cannot_be_enforced_is_refused(limits):
    with pytest.raises(ValueError, match=next(iter(limits))):
        Budget(**limits)


async def test_a_write_that_the_clock_cut_off_may_still_land_so_a_check_cannot_clear_it():
    stall = Stall(reconcile=lambda: None)
    model = Scripted(call("stall"), lambda history: history[-1].text)
    session = Agent(model, tools=[stall.tool], budget=Budget(seconds=1)).session()
    assert (await session.run("go")).status == "limit"

    assert "Outcome unknown" in (await session.resume(budget=Budget())).output
