"""`ctx.wait` and `session.signal`."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace
from pydantic import BaseModel

from tests.support.shop import of_type, results
from tierline import Agent, Answer, Context, Plugin, Policy, Rule, drive, tool, workflow
from tierline.core import limits
from tierline.errors import UsageError
from tierline.orchestration import session_client
from tierline.orchestration.kernel import supervisor
from tierline.orchestration.session_client import SessionClient
from tierline.testing import Scripted, call


class Payment(BaseModel):
    cents: int
    at: datetime | None = None


def session(function, store=":memory:", **options):
    return Agent(Scripted(), strategy=workflow(function, name="flow"), store=store, **options).session("s")


async def sell(ctx: Context, order: str):
    paid = await ctx.wait("payment", f"paid:{order}", output=Payment, timeout=timedelta(days=3))
    return paid and paid.cents


async def test_a_signal_ends_a_wait_in_another_process(tmp_path):
    waiting = await session(sell, tmp_path / "runs.db").run("A-17")

    await session(sell, tmp_path / "runs.db").signal("paid:A-17", Payment(cents=500), by="bank")

    assert (waiting.status, waiting.questions, waiting.waiting_for) == ("waiting", [], ("paid:A-17",))
    assert waiting.wake_at > datetime.now(UTC) + timedelta(days=2)
    assert (await session(sell, tmp_path / "runs.db").resume()).output == 500


async def test_a_signal_may_come_before_its_session():
    await (early := session(sell)).signal("paid:A-17", {"cents": 500})

    assert (await early.run("A-17")).output == 500


async def test_an_early_signal_is_kept_only_for_the_stated_time(monkeypatch):
    monkeypatch.setattr(limits, "SIGNAL_RETENTION_DAYS", 0)
    await (early := session(sell)).signal("paid:A-17", {"cents": 500})

    assert (await early.run("A-17")).status == "waiting"


async def test_a_run_that_is_still_going_takes_a_signal_at_once():
    async def flow(ctx: Context, goal: str):
        return await ctx.wait("go", "go", timeout=4)

    async for event in (live := session(flow)).stream("go"):
        if event.type == "wait.started":
            await live.signal("go")

    assert (event.result.output, len(await of_type(live, "run.started"))) == (True, 1)


async def test_each_signal_ends_one_wait_and_one_key_counts_once():
    async def flow(ctx: Context, goal: str):
        return [await ctx.wait(f"part-{number}", "part") for number in range(3)]

    await (parts := session(flow)).run("go")
    for value, key in [("a", "1"), ("again", "1"), ("b", 2), ("again", "2")]:
        await parts.signal("part", value, key=key)

    assert (await parts.resume()).status == "waiting"
    await parts.signal("part")
    assert (await parts.resume()).output == ["a", "b", True]


async def test_a_value_of_the_wrong_type_is_refused_and_spends_no_key():
    await (order := session(sell)).run("A-17")

    with pytest.raises(UsageError, match=r"was not stored.*cents: Input should be a valid integer"):
        await order.signal("paid:A-17", {"cents": "lots"}, key="event")
    await order.signal("paid:A-17", {"cents": "500", "at": 1_700_000_000, "other": 1}, key="event")

    assert (await order.resume()).output == 500


async def test_a_wrong_value_that_nobody_could_check_is_ignored_with_a_warning(caplog):
    await (order := session(sell)).signal("paid:A-17", {"cents": "lots"})
    first = await order.run("A-17")
    await SessionClient(order._store, "s").signal("paid:A-17", "paid")
    second = await order.resume()
    await order.signal("paid:A-17", {"cents": 500})

    assert (second.status, second.wake_at) == ("waiting", first.wake_at)
    assert caplog.text.count("is ignored, and the wait goes on") == 2
    assert (await order.resume()).output == 500


async def test_a_sender_is_held_to_the_type_of_todays_code(tmp_path):
    async def later(ctx: Context, order: str):
        return await ctx.wait("payment", f"paid:{order}", output=list[int])

    await session(sell, tmp_path / "runs.db").run("A-17")
    await (new := session(later, tmp_path / "runs.db")).signal("paid:A-17", [5])

    assert (await new.resume()).output == [5]


async def test_a_signal_that_was_acted_on_and_no_longer_fits_stops_the_run(tmp_path):
    def release(kind):
        async def flow(ctx: Context, goal: str):
            await ctx.wait("payment", "paid", output=kind)
            await ctx.confirm("ok", "Ship?")

        return session(flow, tmp_path / "runs.db")

    await release(str).signal("paid", "yes")
    await release(str).run("go")
    result = await release(int).resume()

    assert (result.cause, "no longer fits its type" in result.error) == ("code", True)


@pytest.mark.parametrize(("delay", "output"), [(0, 500), (0.3, None)])
async def test_the_deadline_is_judged_by_when_the_signal_came_and_not_by_the_resume(monkeypatch, delay, output):
    async def flow(ctx: Context, goal: str):
        return await ctx.wait("payment", "paid", timeout=0.25)

    monkeypatch.setattr("tierline.orchestration.kernel.supervisor.IN_PROCESS_SLEEP_SECONDS", 0)
    now = datetime.now(UTC)
    await (order := session(flow)).run("go")
    (wait,) = await of_type(order, "wait.started")
    signal = session_client.new_signal("paid", 500, None)
    sent = wait.until + timedelta(seconds=delay) if delay else now
    await order._send_signal(replace(signal, sent=sent), "bank")
    await asyncio.sleep(0.25)

    assert (await order.resume()).output == output


@pytest.mark.parametrize(("trusted", "causes"), [(False, ["taint"]), (True, [])])
async def test_its_value_taints_unless_it_is_trusted(shop, trusted, causes):
    async def flow(ctx: Context, goal: str):
        return await ctx.call("buy", shop.order, sku=await ctx.wait("sku", "sku", trusted=trusted))

    await (order := session(flow)).signal("sku", "A-17")

    assert [question.cause for question in (await order.run("go")).questions] == causes


async def test_a_plain_agent_waits_through_a_tool():
    model = Scripted(call("sell", order="A-17"), "Paid.")
    chat = Agent(model, tools=[workflow(sell)]).session()
    await chat.run("Sell A-17")
    await chat.signal("paid:A-17", {"cents": 500})

    assert ((await chat.resume()).output, results(model)) == ("Paid.", ["500"])


async def test_a_cancelled_wait_leaves_its_signal_to_a_later_one():
    await (order := session(sell)).run("A-17")
    await order.cancel()
    await order.signal("paid:A-17", {"cents": 500})

    assert ((await order.result()).waiting_for, (await order.run("A-17")).output) == ((), 500)


async def test_the_loser_of_a_race_takes_no_signal_also_after_a_resume():
    async def flow(ctx: Context, goal: str):
        waits = [asyncio.create_task(ctx.wait(name, name)) for name in ("paid", "cancelled")]
        done, lost = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        lost.pop().cancel()
        await ctx.confirm("ok", "Go on?")
        return [done.pop().result(), await ctx.wait("late", "paid")]

    await (order := session(flow)).run("go")
    await order.signal("cancelled", "first")
    assert (await order.resume()).waiting_for == ()
    await order.signal("paid", "second")
    await order.answer("q1", approve=True)

    assert (await order.resume()).output == ["first", "second"]


async def test_a_waiting_run_leaves_no_task_and_drive_returns():
    before = asyncio.all_tasks()

    async def flow(ctx: Context, goal: str):
        await ctx.wait("go", "go")

    result = await drive(session(flow), "go", on_question=lambda question: Answer(approve=True))

    assert (result.status, asyncio.all_tasks()) == ("waiting", before)


async def test_signals_have_limits(monkeypatch):
    monkeypatch.setattr(session_client, "MAX_QUEUED_SIGNALS", 1)
    await (order := session(sell)).signal("one")

    with pytest.raises(UsageError, match="signals that nothing has waited for"):
        await order.signal("two")
    with pytest.raises(UsageError, match="may have 1,000,000 characters"):
        await order.signal("one", "x" * 1_000_001)


async def test_names_that_are_redacted_alike_stay_apart():
    async def flow(ctx: Context, goal: str):
        return await ctx.wait("reply", "reply:north@example.com")

    await (mail := session(flow, policy=Policy(redact=[r"\w+@example\.com"]))).run("go")
    await mail.signal("reply:south@example.com", "wrong")
    await mail.signal("reply:north@example.com", "right")

    assert (await mail.resume()).output == "right"


@pytest.mark.parametrize("early", [True, False])
async def test_a_race_loses_neither_of_two_signals_that_come_together(early):
    async def flow(ctx: Context, goal: str):
        got = []
        for number in range(2):
            waits = [asyncio.create_task(ctx.wait(f"{name}{number}", name)) for name in ("note", "paid")]
            done, lost = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            lost.pop().cancel()
            got.append(done.pop().result())
        await ctx.confirm("ok", "Go on?")
        return got

    order = session(flow)
    if not early:
        await order.run("go")
    await order.signal("note", "note")
    await order.signal("paid", "paid")
    (question,) = (await order.run_or_resume("go")).questions
    await order.answer(question, approve=True)

    assert (await order.resume()).output == ["note", "paid"]


async def test_a_null_is_no_yes():
    async def flow(ctx: Context, goal: str):
        return await ctx.wait("verdict", "verdict", output=bool)

    await (loan := session(flow)).run("go")

    with pytest.raises(UsageError, match="valid boolean"):
        await loan.signal("verdict", None)


async def test_a_timeout_of_asyncios_around_a_wait_gives_a_warning(caplog):
    async def careless(ctx: Context, goal: str):
        await asyncio.wait_for(ctx.wait("paid", "paid"), 3600)

    await session(sell).run("A-17")
    assert caplog.text == ""
    await session(careless).run("go")

    assert "Give ctx.wait a timeout=" in caplog.text


@pytest.mark.parametrize("delay", ["plugin", "rate"])
async def test_a_pause_for_a_signal_waits_for_the_call_that_brings_it_about(delay, monkeypatch):
    monkeypatch.setattr(supervisor, "PAUSE_GRACE_SECONDS", 0.001)
    charges = []

    async def charge(number: int) -> None:
        charges.append(number)

    class Review(Plugin):
        async def around_tool(self, ctx, call, proceed):
            await asyncio.sleep(0.05 if delay == "plugin" else 0)
            return await proceed(call)

    async def flow(ctx: Context, order: str):
        await asyncio.gather(ctx.wait("payment", "paid"), ctx.call("charge", charge, number=1))

    async def hold(number: int) -> None:
        holding.set()
        await asyncio.sleep(0.1)

    holding = asyncio.Event()
    policy = Policy(rules=[Rule("limit", tool="charge", at_once=1)] if delay == "rate" else [])
    other = Agent(Scripted(call("charge", number=0), "Done."), tools=[tool(hold, name="charge")], policy=policy)
    elsewhere = asyncio.create_task(other.run("Charge"))
    await holding.wait()

    result = await session(flow, plugins=[Review()], policy=policy).run("A-17")
    await elsewhere

    assert (result.waiting_for, charges) == (("paid",), [1])
