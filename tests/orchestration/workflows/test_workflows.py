import asyncio
import uuid
from datetime import UTC, datetime, timedelta
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.support.shop import Stall, results
from tierline import Agent, Context, Policy, ToolError, workflow
from tierline.orchestration.kernel import supervisor
from tierline.testing import Scripted, call

ECHO = Scripted(lambda history: f"<{history[-1].text}>")


class Verdict(BaseModel):
    team: Literal["billing", "support"]


def session(function, model=ECHO, store=None, **options):
    return Agent(model, strategy=workflow(function, name="flow"), store=store, **options).session("s")


async def test_a_chain_gets_the_goal_and_its_value_is_the_output():
    async def chain(ctx: Context, topic: str):
        outline = await ctx.complete("outline", f"Outline {topic}")
        return {"text": await ctx.complete("draft", f"Expand {outline}", instructions="Be brief.")}

    assert (await session(chain).run("tides")).output == {"text": "<Expand <Outline tides>>"}


async def test_a_router_hands_to_an_agent_whose_answer_is_typed_and_whom_policy_can_deny():
    billing = Agent(Scripted('{"team": "billing"}'), name="billing", output=Verdict)

    async def route(ctx: Context, goal: str):
        verdict = await ctx.complete("route", goal, output=Verdict, model=Scripted('{"team": "billing"}'))
        return (await ctx.run_agent("work", goal, agent={"billing": billing}[verdict.team])).team

    assert (await session(route, store=":memory:").run("Refund")).output == "billing"
    assert "Policy denied" in (await session(route, policy=Policy(deny=["billing"])).run("Refund")).error


async def test_the_agent_itself_does_a_step_with_its_own_tools(shop):
    async def flow(ctx: Context, goal: str):
        return await ctx.run_agent("count", goal, output=int) + 1

    model = Scripted(call("stock", sku="A"), lambda history: history[-1].text)
    assert (await session(flow, model, tools=[shop.stock]).run("Count")).output == 8


async def test_a_long_prompt_reaches_the_model_whole():
    async def flow(ctx: Context, goal: str):
        return await ctx.complete("read", "x" * 100_000)

    assert (await session(flow, Scripted(lambda history: str(len(history[0].text)))).run("go")).output == "100000"


async def test_a_workflow_with_several_parameters_takes_its_goal_as_json():
    async def add(ctx: Context, a: int, b: int):
        return a + b

    assert (await session(add).run('{"a": 1, "b": 2}')).output == 3
    assert "must be a JSON object with: a, b" in (await session(add).run("one and two")).error
    assert "does not fit the schema" in (await session(add, output=Verdict).run('{"a": 1, "b": 2}')).error


async def test_a_workflow_is_a_tool_of_a_model_and_a_step_of_another(shop):
    @workflow
    async def inner(ctx: Context, sku: str) -> str:
        return await ctx.call("buy", "order", sku=sku)

    @workflow(description="Restock.")
    async def outer(ctx: Context) -> list[str]:
        return [await ctx.call("one", inner, sku="A"), await inner(ctx, "B")]

    await Agent(model := Scripted(call("outer"), "ok"), tools=[outer, shop.order]).run("go")
    assert results(model) == ['["ordered 1 of A","ordered 1 of B"]']


async def test_time_and_chance_are_the_same_after_a_pause():
    seen = []

    async def flow(ctx: Context, goal: str):
        seen.append((await ctx.now("began"), (await ctx.random("dice")).random()))
        return await ctx.confirm("sure", "Go on?")

    (question,) = (await (paused := session(flow)).run("go")).questions
    await paused.answer(question.id, approve=False)

    assert (question.kind, question.tool, (await paused.resume()).output) == ("approval", "flow", False)
    assert seen[0] == seen[1]
    assert seen[0][0].utcoffset() == timedelta(0)


async def test_a_long_sleep_pauses_until_its_time_and_a_short_one_does_not(shop, monkeypatch):
    later = datetime.now(UTC) + timedelta(days=1)

    async def flow(ctx: Context, goal: str):
        await ctx.sleep("breath", 0.01)
        await ctx.call("first", shop.order, sku="A")
        await ctx.sleep("night", later)
        return await ctx.call("second", shop.order, sku="B")

    result = await (asleep := session(flow)).run("go")
    assert (result.status, result.wake_at, result.questions) == ("waiting", later, [])
    assert result.to_dict()["wake_at"] == later.isoformat()
    assert ((await asleep.resume()).wake_at, (await asleep.result()).wake_at, len(shop.orders)) == (later, later, 1)

    monkeypatch.setattr(supervisor, "datetime", type("Tomorrow", (), {"now": lambda zone: later}))
    result = await asleep.resume()
    assert (result.output, result.wake_at, len(shop.orders)) == ("ordered 1 of B", None, 2)


async def test_a_sleep_ends_in_the_process_while_another_branch_keeps_the_run_going(monkeypatch):
    monkeypatch.setattr(supervisor, "IN_PROCESS_SLEEP_SECONDS", 0)
    stall = Stall("read")

    async def flow(ctx: Context, goal: str):
        other = asyncio.create_task(ctx.call("other", stall.tool))
        await ctx.sleep("nap", 0.05)
        stall.release.set()
        return await other

    assert (await session(flow).run("go")).output == "released"


@pytest.mark.parametrize("answered", [True, False])
async def test_a_question_can_race_a_deadline_and_the_loser_is_dropped(answered, monkeypatch):
    async def flow(ctx: Context, goal: str):
        ask, deadline = map(asyncio.create_task, [ctx.ask("who", "Who?"), ctx.sleep("deadline", 3600)])
        await asyncio.wait([ask, deadline], return_when=asyncio.FIRST_COMPLETED)
        return ask.result() if ask.done() else "nobody"

    result = await (racing := session(flow)).run("go")
    if answered:
        await racing.answer("q1", value="me")
    else:
        monkeypatch.setattr(supervisor, "datetime", type("Later", (), {"now": lambda zone: result.wake_at}))
    result = await racing.resume()
    assert (result.output, result.questions) == ("me" if answered else "nobody", [])


@pytest.mark.parametrize("length", ["soon", float("nan"), 1e30, None])
async def test_a_sleep_of_no_length_is_refused(length):
    async def flow(ctx: Context, goal: str):
        await ctx.sleep("nap", length)

    assert "Sleep for a number of seconds" in (await session(flow).run("go")).error


async def test_a_map_keeps_to_its_limit_and_to_the_order_of_its_items():
    running, most, full = set(), 0, asyncio.Event()

    async def square(number: int):
        nonlocal most
        running.add(number)
        most = max(most, len(running))
        if most == 3:
            full.set()
        await full.wait()
        await asyncio.sleep(0.001 * (number % 3))
        running.remove(number)
        return number**2

    async def flow(ctx: Context, goal: str):
        return await ctx.map("squares", lambda ctx, number: ctx.call("it", square, number=number), range(20), limit=3)

    assert ((await session(flow).run("go")).output, most) == ([number**2 for number in range(20)], 3)


async def test_a_map_asks_its_questions_together_and_a_failed_item_stops_no_other(shop):
    async def flow(ctx: Context, goal: str):
        await ctx.map("orders", lambda ctx, sku: ctx.call("buy", shop.order, sku=sku), "ABCD", limit=3)

    paused = session(flow, policy=Policy(ask=["order"]))
    questions = (await paused.run("go")).questions
    assert [question.path for question in questions] == [f"run1/turn1/orders.{number}.buy" for number in range(3)]
    for question in reversed(questions):
        await paused.answer(question.id, approve=question.arguments["sku"] != "A")
    await paused.answer((await paused.resume()).questions[0].id, approve=True)

    assert ("denied" in (await paused.resume()).error, sorted(shop.orders)) == (True, [("B", 1), ("C", 1), ("D", 1)])


async def test_steps_return_after_a_pause_in_the_order_in_which_they_ended(shop):
    async def wait(seconds: float):
        await asyncio.sleep(seconds)
        return seconds

    async def flow(ctx: Context, goal: str):
        racing = [asyncio.create_task(ctx.call(str(time), wait, seconds=time)) for time in (0.06, 0, 0.03)]
        order = [await next_one for next_one in asyncio.as_completed(racing)]
        return await ctx.call("buy", shop.order, sku=str(order))

    paused = session(flow, policy=Policy(ask=["order"]))
    (question,) = (await paused.run("go")).questions
    await paused.answer(question.id, approve=True)
    assert ((await paused.resume()).status, shop.orders) == ("completed", [(question.arguments["sku"], 1)])


async def original(ctx: Context, goal: str):
    await ctx.call("buy", "order", sku="A")
    await ctx.complete("note", "Note it")
    return await ctx.ask("more", "More?")


async def renamed(ctx: Context, goal: str):
    await ctx.call("purchase", "order", sku="A")


async def other_arguments(ctx: Context, goal: str):
    await ctx.call("buy", "order", sku="B")


async def other_kind(ctx: Context, goal: str):
    await ctx.record("buy", lambda: 1)


async def broken(ctx: Context, goal: str):
    raise KeyError("oops")


async def swallowing(ctx: Context, goal: str):
    try:
        await ctx.call("buy", "order", sku="B")
    except Exception:
        await ctx.call("again", "order", sku="B")


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        (renamed, "it no longer makes its step 'buy'"),
        (other_arguments, "its step 'buy' is another one now"),
        (other_kind, "its step 'buy' is another one now"),
        (broken, "it failed (KeyError: 'oops') before its step 'buy'"),
        (swallowing, "its step 'buy' is another one now"),
    ],
)
async def test_code_that_changed_under_a_paused_run_stops_it_and_the_old_code_can_go_on(shop, changed, cause):
    await (old := session(original, tools=[shop.order])).run("go")
    await old.answer("q1", value="no")

    result = await session(changed, tools=[shop.order]).resume()

    assert (result.status, cause in result.error) == ("failed", True), result.error
    assert ((await old.resume()).output, shop.orders) == ("no", [("A", 1)])


async def test_code_may_change_after_the_place_where_the_run_paused(shop):
    async def longer(ctx: Context, goal: str):
        return await ctx.call("next", "order", sku=await original(ctx, goal))

    await (old := session(original, tools=[shop.order])).run("go")
    await old.answer("q1", value="B")
    assert (await session(longer, tools=[shop.order]).resume()).output == "ordered 1 of B"


async def test_a_key_that_varies_does_not_repeat_a_write(shop):
    async def flow(ctx: Context, goal: str):
        await ctx.call(str(uuid.uuid4()), shop.order, sku="A")
        await ctx.ask("more", "More?")

    await (paused := session(flow)).run("go")
    assert ((await paused.resume()).status, shop.orders) == ("failed", [("A", 1)])


async def test_a_duplicate_key_is_an_error_that_names_it(shop):
    async def flow(ctx: Context, goal: str):
        for sku in "AB":
            await ctx.call("buy", shop.order, sku=sku)

    assert ("Two steps have the key 'buy'" in (await session(flow).run("go")).error, shop.orders) == (True, [("A", 1)])


async def test_a_workflow_that_failed_in_its_own_code_goes_on_once_that_is_mended(shop):
    mended = False

    async def flow(ctx: Context, goal: str):
        await ctx.call("buy", shop.order, sku="A")
        return 1 / mended

    assert (await (failed := session(flow)).run("go")).error == "ZeroDivisionError: division by zero"
    mended = True
    assert ((await failed.resume()).output, shop.orders) == (1, [("A", 1)])


async def test_a_tool_that_is_named_and_missing_is_an_error_and_loses_no_approval(shop):
    async def flow(ctx: Context, goal: str):
        try:
            return await ctx.call("buy", "order", sku="A")
        except ToolError as error:
            return str(error)

    assert "no tool named 'order'" in (await session(flow, store=":memory:").run("go")).output
    await (paused := session(flow, tools=[shop.order], policy=Policy(ask=["order"]))).run("go")
    await paused.answer("q1", approve=True)
    assert "that tool is gone" in (await session(flow).resume()).error
    assert (await paused.resume()).output == "ordered 1 of A"


async def test_a_workflow_refuses_messages_and_files_that_it_could_not_use(shop):
    await (paused := session(original, tools=[shop.order])).run("go")
    with pytest.raises(ValueError, match="takes no messages"):
        await paused.send("Thanks")
    with pytest.raises(ValueError, match="takes no files"):
        await paused.run("go", files=[b"%PDF-1.4"])


@pytest.mark.parametrize("delay", [0, 0.05])
async def test_a_race_between_branches_of_different_depths_has_the_same_winner_after_a_pause(delay):
    async def quote(name: str, seconds: float):
        await asyncio.sleep(seconds)
        return name

    async def flow(ctx: Context, goal: str):
        deep = ctx.map("a", lambda ctx, name: ctx.call("quote", quote, name=name, seconds=0), "A")
        racing = [asyncio.create_task(branch) for branch in (deep, ctx.call("b", quote, name="B", seconds=delay))]
        winners.append([await next_one for next_one in asyncio.as_completed(racing)])
        await ctx.confirm("ok", "Go on?")

    winners = []
    await (paused := session(flow)).run("go")
    assert ((await paused.resume()).status, winners[1]) == ("waiting", winners[0])


@pytest.mark.parametrize("step", ["call", "confirm"])
async def test_an_approval_that_comes_after_its_deadline_is_too_late_though_nobody_resumed(shop, step, monkeypatch):
    monkeypatch.setattr(supervisor, "IN_PROCESS_SLEEP_SECONDS", -60)

    async def flow(ctx: Context, goal: str):
        asking = ctx.call("buy", shop.order, sku="A") if step == "call" else ctx.confirm("buy", "Buy?")
        buy, deadline = map(asyncio.create_task, [asking, ctx.sleep("deadline", -2)])
        await asyncio.wait([buy, deadline], return_when=asyncio.FIRST_COMPLETED)
        late = deadline.done() and buy.cancel()
        await ctx.ask("more", "More?")
        return late

    await (paused := session(flow, policy=Policy(ask=["order"]))).run("go")
    await paused.answer("q1", approve=True)
    monkeypatch.setattr(supervisor, "IN_PROCESS_SLEEP_SECONDS", 5)
    await paused.resume()
    await paused.answer("q2", value="no")
    assert ((await paused.resume()).output, shop.orders) == (True, [])


async def test_a_branch_that_is_slow_between_its_steps_is_not_taken_for_changed_code(shop):
    async def one(ctx, sku):
        await asyncio.sleep(0.2 * (sku == "A"))
        await ctx.call("count", shop.stock, sku=sku)
        await ctx.record("wait", lambda: asyncio.sleep(0.3 * (sku == "B")))

    async def flow(ctx: Context, goal: str):
        await ctx.map("all", one, "AB")
        await ctx.confirm("ok", "Go on?")

    await (paused := session(flow)).run("go")
    assert (await paused.resume()).status == "waiting"


async def test_a_step_inside_a_record_is_refused(shop):
    async def flow(ctx: Context, goal: str):
        await ctx.record("outer", lambda: ctx.call("buy", shop.order, sku="A"))

    assert ("is inside ctx.record" in (await session(flow).run("go")).error, shop.orders) == (True, [])


async def test_a_workflow_that_fails_as_a_tool_tells_the_model_of_its_writes(shop):
    @workflow
    async def restock(ctx: Context):
        await ctx.call("buy", shop.order, sku="A")
        raise ToolError("Try again.")

    await Agent(model := Scripted(call("restock"), "ok"), tools=[restock]).run("go")
    assert results(model) == [
        'Error: Try again.\nThese writes were made before that, so do not repeat them: order {"sku":"A"}.'
    ]


async def test_a_fork_between_a_cancel_and_the_next_goal_runs_no_workflow_on_an_empty_goal(shop):
    goals = []

    async def flow(ctx: Context, goal: str):
        goals.append(goal)
        await ctx.call("buy", shop.order, sku="A")
        return await ctx.confirm("more", "More?")

    await (first := session(flow)).run("go")
    await first.run("again")
    note = next(event for event in await first.events() if getattr(event, "nudge", False))

    result = await (await first.fork(note.seq)).resume()

    assert (result.status, goals) == ("completed", ["go", "again", "go"])
