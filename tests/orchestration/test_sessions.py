import asyncio
import sqlite3
from contextlib import aclosing, closing

import pytest

from tests.support.shop import Stall, of_type, results, texts
from tierline import Agent, Context, Policy, SessionBusyError, TierlineError
from tierline.testing import Scripted, StrictProvider, call


@pytest.mark.parametrize("how", ["command", "task"])
@pytest.mark.parametrize(("effect", "told"), [("read", "Cancelled part-way"), ("write", "Outcome unknown")])
async def test_a_cancel_keeps_finished_results_closes_the_rest_and_leaves_a_valid_conversation(shop, how, effect, told):
    stall = Stall(effect)
    with StrictProvider([call("order", sku="A"), call("stall"), call("order", sku="B")], "Fine.") as server:
        session = Agent(server.model(), tools=[shop.order, stall.tool]).session()
        running = asyncio.create_task(session.run("go"))
        await stall.entered.wait()

        if how == "command":
            await session.cancel(by="operator")
            assert (await running).status == "cancelled"
        else:
            running.cancel()
            with pytest.raises(asyncio.CancelledError):
                await running

        assert (await session.result()).status == "cancelled"
        assert ((await session.run("Next")).output, server.rejections, shop.orders) == ("Fine.", [], [("A", 1)])
    kept, cut, dropped = [
        message["content"] for message in server.requests[-1]["messages"] if message["role"] == "tool"
    ]
    assert (kept, told in cut, "not run" in dropped) == ("ordered 1 of A", True, True)


async def test_a_cancel_inside_a_subagents_write_tells_the_parent_what_is_unknown():
    stall = Stall()
    child = Agent(Scripted(call("stall")), name="child", tools=[stall.tool])
    session = Agent(model := Scripted(call("child", task="x"), "I see."), tools=[child]).session()
    running = asyncio.create_task(session.run("go"))
    await stall.entered.wait()
    await session.cancel()
    await running

    assert (await session.resume()).output == "I see."
    assert "Outcome unknown: stall was still running when the run was cancelled" in results(model)[0]


async def test_a_tool_that_swallows_the_cancel_cannot_keep_the_run_going(shop):
    entered = asyncio.Event()

    async def stubborn():
        entered.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "done anyway"

    session = Agent(Scripted([call("stubborn"), call("order", sku="A")]), tools=[stubborn, shop.order]).session()
    running = asyncio.create_task(session.run("go"))
    await entered.wait()
    await session.cancel()
    assert ((await running).status, shop.orders) == ("cancelled", [])


async def test_cancelling_a_waiting_session_withdraws_its_question_and_does_not_harm_the_next_run(shop):
    session = Agent(Scripted(call("order", sku="A"), "Hi."), tools=[shop.order], policy=Policy(ask=["*"])).session()
    await session.run("go")
    await session.cancel()
    await session.cancel()
    result = await session.result()
    assert (result.status, result.questions) == ("cancelled", [])
    assert ((await session.run("Hello")).output, shop.orders) == ("Hi.", [])


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
async def test_leaving_a_stream_cancels_the_run_before_it_does_more(shop, closed):
    agent = Agent(Scripted(call("order", sku="A"), "Next."), tools=[shop.order])

    async def leave(events):
        async for event in events:
            if event.type == "model.finished":
                await asyncio.sleep(0.01)
                break

    if closed:
        async with aclosing(agent.stream("go", session="s")) as events:
            await leave(events)
    else:
        await leave(agent.stream("go", session="s"))

    assert ((await agent.run("again", session="s")).output, shop.orders) == ("Next.", [])
    assert [event.status for event in await of_type(agent.session("s"), "run.finished")] == ["cancelled", "completed"]


async def test_a_second_run_on_a_busy_session_is_refused_and_leaves_no_trace():
    stall = Stall()
    session = Agent(model := Scripted(call("stall"), "ok"), tools=[stall.tool]).session()
    running = asyncio.create_task(session.run("first"))
    await stall.entered.wait()
    with pytest.raises(SessionBusyError):
        await session.run("second")
    stall.release.set()
    assert ((await running).status, "second" in texts(model)) == ("completed", False)


async def test_a_session_belongs_to_one_agent():
    await Agent(Scripted("ok"), name="buyer").run("go", session="s")
    other = Agent(Scripted("ok"), name="seller").session("s")
    for attempt in (
        other.run("go"),
        other.resume(),
        other.result(),
        other.send("x"),
        other.cancel(),
        other.questions(),
    ):
        with pytest.raises(ValueError, match="belongs to the agent 'buyer'"):
            await attempt


async def test_a_session_that_does_not_exist_is_an_error():
    session = Agent(Scripted()).session("typo")
    for attempt in (session.resume(), session.result(), session.cancel(), session.fork(), session.answer("q1", True)):
        with pytest.raises(ValueError, match="no session typo"):
            await attempt


async def test_a_fork_goes_its_own_way_with_keys_of_its_own():
    keys = []

    def pay(ctx: Context):
        keys.append(ctx.idempotency_key)

    session = Agent(model := Scripted("One.", call("pay"), "Paid."), tools=[pay]).session()
    await session.run("first")
    at = len(await session.events())
    await session.run("second")
    before = await session.events()

    fork = await session.fork(at=at)
    result = await fork.run("other")

    assert (result.session, texts(model)[:3]) == (fork.id, ["first", "One.", "other"])
    assert (await session.events(), len(set(keys))) == (before, 2)
    with pytest.raises(ValueError, match="events 1 to"):
        await session.fork(at=0)
    with pytest.raises(ValueError, match="already a session"):
        await session.fork(id=fork.id)


async def test_a_fork_at_any_event_goes_on_validly_and_never_spends_its_parents_approval(shop):
    with StrictProvider([call("stock", sku="A"), call("order", sku="A")], "Done.") as server:
        session = Agent(server.model(), tools=[shop.stock, shop.order], policy=Policy(ask=["order"])).session()
        await session.run("go")
        await session.answer("q1", approve=True)
        await session.resume()

        statuses = [
            (await (await session.fork(at=event.seq)).resume()).status for event in await session.events(after=1)
        ]

    assert (set(statuses), shop.orders, server.rejections) == ({"waiting", "completed"}, [("A", 1)], [])


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE events SET payload = replace(payload, 'Two', 'Six') WHERE seq = 13",
        "UPDATE events SET payload = substr(payload, 1, 9) WHERE seq = 13",
        "UPDATE events SET actor = 'other' WHERE seq = 13",
        "DELETE FROM events WHERE seq = 13",
    ],
)
async def test_a_damaged_journal_is_reported_and_what_is_sound_can_go_on(tmp_path, damage):
    await Agent(Scripted("One."), store=tmp_path / "s.db").run("first", session="s")
    session = Agent(Scripted("One.", "Two."), store=tmp_path / "s.db").session("s")
    await session.run("second")
    with closing(sqlite3.connect(tmp_path / "s.db")) as db, db:
        db.execute(damage)

    with pytest.raises(TierlineError, match=r"Event 13 .* fork the session at 12"):
        await session.resume()
    assert (await (await session.fork(at=12)).resume()).output == "Two."


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"strategy": "guess"}, "no strategy 'guess'"),
        ({"strategy": len}, "declared with @workflow"),
        ({"keep_last": 0}, "keep_last must be"),
        ({"store": "mysql://db/runs"}, "no mysql store"),
        ({"tools": [len, "shell"]}, "not a function"),
        ({"tools": [lambda: 1]}, "cannot be the name"),
        ({"policy": {"ask": ["order"]}}, "must be a Policy"),
        ({"plugins": [print]}, "subclass of Plugin"),
        ({"output": asyncio.Lock}, "not a type that JSON can hold"),
    ],
)
def test_an_option_that_cannot_work_raises_at_once(options, error):
    with pytest.raises((ValueError, TypeError), match=error):
        Agent(Scripted(), **options)


def test_two_tools_cannot_share_a_name(shop):
    with pytest.raises(ValueError, match="Two tools are named order"):
        Agent(Scripted(), tools=[shop.order, Agent(Scripted(), name="order")])


async def test_a_message_that_starts_a_run_starts_it_for_its_sender():
    session = Agent(Scripted("One.", "Two.", "Three.")).session()
    await session.run("go", user="first")
    for sender in (None, "second"):
        await session.send("More", by=sender)
        await session.resume()

    assert [event.user for event in await of_type(session, "run.started")] == ["first", "first", "second"]
