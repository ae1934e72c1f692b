import asyncio
import sqlite3
from contextlib import aclosing, closing
from datetime import timedelta

import pytest
import time_machine

from tests.support.http_service import CALLERS
from tests.support.shop import Stall, results, until
from tierline import Agent, AskUser, Budget, Caller, Context, Hub, Policy, Rule, tool, workflow
from tierline.channels.hub import engine, state_cache, subscription
from tierline.channels.hub.hosted_session import scoped_idempotency_key
from tierline.core.errors import ConflictError, ForbiddenError, NotFoundError, UsageError
from tierline.core.events import CancelRequested, InputReceived
from tierline.core.limits import MAX_CRASHES
from tierline.core.messages import FREE, Reply
from tierline.foundation.stores import archive, open_store
from tierline.foundation.text.redaction import SecretRedactor
from tierline.orchestration import runner, session_client
from tierline.orchestration.journal import Journal, to_inbox_message
from tierline.orchestration.kernel import supervisor
from tierline.testing import Scripted, call, replay

CLERK, OTHER, MANAGER, ROOT = CALLERS.values()


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(engine, "SWEEP_SECONDS", 0.02)


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path / "runs.db")


@pytest.fixture
def buyer(shop, store):
    model = Scripted(call("order", sku="A-17", units=3), "Ordered.", "Anything else?")
    return Agent(model, tools=[shop.order], policy=Policy(ask=["order"]), store=store)


async def settled(hub, session="s", caller=CLERK):
    _ = [event async for event in hub.follow(caller, session)]
    return await hub.result(caller, session)


async def ended(hub, session="s"):
    _ = [event async for event in hub.follow(CLERK, session, until="end")]
    return await hub.result(CLERK, session)


async def test_a_user_asks_an_approver_approves_and_the_journal_names_both(buyer, shop):
    async with Hub(buyer) as hub:
        await hub.send(CLERK, "s", "Order 3")
        assert (await hub.result(CLERK, "s")).status == "running"
        assert (await settled(hub)).status == "waiting"
        with pytest.raises(ForbiddenError, match="role approver"):
            await hub.answer(CLERK, "s", "q1", True)
        with pytest.raises(NotFoundError):
            await hub.answer(OTHER, "s", "q1", False)
        assert [[q.id for _, q in await hub.inbox(who)] for who in (CLERK, OTHER, MANAGER)] == [["q1"], [], ["q1"]]

        await hub.answer(MANAGER, "s", "q1", True)

        assert ((await settled(hub)).output, shop.orders, await hub.inbox(MANAGER)) == ("Ordered.", [("A-17", 3)], [])
        people = [(event.type, event.actor) for event in await hub.events(CLERK, "s") if event.actor in CALLERS]
        assert people == [("input.received", "clerk"), ("question.answered", "manager")]
        with pytest.raises(NotFoundError):
            await hub.events(MANAGER, "s")


async def test_an_owner_may_deny_and_give_input_and_an_approver_sees_no_request_for_input(shop, store):
    model = Scripted([call("order", sku="A-17"), call("ask_user", question="Which depot?")], "Done.")
    async with Hub(Agent(model, tools=[shop.order, AskUser()], policy=Policy(ask=["order"]), store=store)) as hub:
        await hub.send(CLERK, "s", "Order")
        await hub.answer(CLERK, "s", (await settled(hub)).questions[0].id, False, reason="No.")
        (asked,) = (await settled(hub)).questions
        assert (asked.kind, await hub.inbox(MANAGER)) == ("input", [])
        with pytest.raises(NotFoundError):
            await hub.answer(MANAGER, "s", asked.id, value="Basel")
        await hub.answer(CLERK, "s", asked.id, value="Bern")

        assert ((await settled(hub)).status, shop.orders, "Bern" in results(model)[1]) == ("completed", [], True)


async def test_a_run_has_its_senders_name_and_roles_and_an_approval_can_demand_a_role(shop, store):
    @tool(effect="read")
    async def whoami(ctx: Context) -> str:
        return ctx.user

    rules = [Rule("deny", tool="whoami", role="intern"), Rule("ask", tool="order", approver="finance")]
    model = Scripted([call("whoami"), call("order", sku="A-17")], "Done.")
    async with Hub(Agent(model, tools=[whoami, shop.order], policy=Policy(rules=rules), store=store)) as hub:
        for caller in (Caller("user"), Caller("new", ["user", "intern"])):
            await hub.send(caller, caller.name, "Go")
            await settled(hub, caller.name, caller)
        with pytest.raises(ForbiddenError, match="role finance"):
            await hub.answer(ROOT, "user", "q1", True)
        await hub.answer(Caller("treasurer", ["approver", "finance"]), "user", "q1", True)
        await settled(hub, "user", ROOT)

        first = [next(e for e in await hub.events(ROOT, id) if e.type == "tool.finished") for id in ("user", "new")]
        assert (first[0].value, first[1].outcome, shop.orders) == ("user", "denied", [("A-17", 1)])


async def test_a_command_that_is_sent_again_counts_once_also_at_the_same_time_and_after_a_restart(buyer, shop):
    async with Hub(buyer) as hub:
        await asyncio.gather(*(hub.send(CLERK, "s", "Order 3", key="k") for _ in range(5)))
        await settled(hub)
        await asyncio.gather(*(hub.answer(MANAGER, "s", "q1", True) for _ in range(3)))
        await settled(hub)
    async with Hub(buyer) as hub:
        assert await hub.send(CLERK, "s", "Order 3", key="k") == 1
        assert len({await hub.fork(CLERK, "s", key="f") for _ in range(2)}) == 1
        for conflicting in (hub.send(CLERK, "s", "Order 4", key="k"), hub.answer(MANAGER, "s", "q1", False)):
            with pytest.raises(ConflictError):
                await conflicting

        assert ((await settled(hub)).output, shop.orders) == ("Ordered.", [("A-17", 3)])
        assert sum(event.type == "input.received" for event in await hub.events(CLERK, "s")) == 1


async def test_a_cancel_that_is_sent_again_spares_the_next_run(store):
    stall = Stall("read")
    async with Hub(Agent(Scripted(lambda _: call("stall")), tools=[stall.tool], store=store), drain=0) as hub:
        await hub.send(CLERK, "s", "One")
        await hub.cancel(CLERK, "s", key="c")  # Before the run has even begun.
        assert (await settled(hub)).status == "cancelled"
        await hub.send(CLERK, "s", "Two")
        await stall.entered.wait()
        await hub.cancel(CLERK, "s", key="c")
        assert (await hub.result(CLERK, "s")).status == "running"

        await hub.cancel(CLERK, "s")
        await hub.resume(CLERK, "s")
        await until(lambda: stall.runs == 2)


async def test_of_two_users_who_take_one_id_at_once_only_one_has_it(buyer):
    async with Hub(buyer) as hub:
        sent = await asyncio.gather(*(hub.send(who, "s", "Mine") for who in (CLERK, OTHER)), return_exceptions=True)
        assert [type(outcome) for outcome in sent] == [int, NotFoundError]
        assert [len(await hub.sessions(who)) for who in (CLERK, OTHER, MANAGER, ROOT)] == [1, 0, 0, 1]


async def test_an_answer_from_another_channel_lets_a_hosted_run_go_on_and_the_other_way_round(buyer, shop):
    await buyer.run("Order 3", session="library", user="clerk")
    async with Hub(buyer) as hub:
        await hub.send(CLERK, "s", "Order 3")
        await settled(hub)

        await buyer.session("s").answer("q1", approve=True)
        await hub.answer(MANAGER, "library", "q1", True)

        assert [(await ended(hub, id)).output for id in ("s", "library")] == ["Ordered."] * 2
        assert len(shop.orders) == 2


async def test_a_hub_leaves_alone_a_fork_and_the_sessions_that_it_was_never_given(buyer, shop):
    await buyer.run("Order 3", session="library", user="clerk")
    await buyer.session("library").answer("q1", approve=True)
    async with Hub(buyer) as hub:
        await hub.send(CLERK, "s", "Order 3")
        await settled(hub)
        fork = await hub.fork(CLERK, "s", 3)
        await asyncio.sleep(0.1)
        assert ([one.status for one in await hub.sessions(CLERK)], shop.orders) == (
            ["interrupted", "waiting", "waiting"],
            [],
        )

        await hub.resume(CLERK, fork)
        assert (await settled(hub, fork)).status == "waiting"


async def test_closing_lets_a_write_end_and_the_next_hub_goes_on_from_there(store):
    write, read = Stall("write", "write"), Stall("read", "read")
    agent = Agent(Scripted(call("write"), call("read"), "Done."), tools=[write.tool, read.tool], store=store)
    hub = await Hub(agent, drain=30).__aenter__()
    await hub.send(CLERK, "s", "Go")
    await write.entered.wait()
    hub.runner._wait = lambda seconds, wait=hub.runner._wait: wait(seconds if seconds > 15 else 0)  # No grace.
    leaving = asyncio.create_task(hub.__aexit__())
    await asyncio.sleep(0.05)
    assert not leaving.done()
    write.release.set()
    await leaving
    assert (await agent.session("s").result()).status == "interrupted"

    read.release.set()
    async with Hub(agent) as hub:
        assert ((await ended(hub)).output, write.runs, results(agent.spec.model)) == ("Done.", 1, ["released"] * 2)


async def test_a_sleeping_workflow_and_an_approval_that_expires_wake_by_themselves(shop, store, monkeypatch):
    monkeypatch.setattr(supervisor, "IN_PROCESS_SLEEP_SECONDS", 0.01)

    @workflow
    async def nap(ctx: Context, goal: str) -> str:
        await ctx.sleep("nap", timedelta(seconds=0.3))
        return "Awake."

    policy = Policy(rules=[Rule("ask", tool="order", expires=0.3)])
    buyer = Agent(Scripted(call("order", sku="A-17"), "Too late."), name="buyer", tools=[shop.order], policy=policy)
    async with Hub([Agent(Scripted(), strategy=nap), buyer], store=store) as hub:
        await hub.send(CLERK, "s", "Sleep")
        await hub.send(CLERK, "t", "Order", agent="buyer")
        assert ([(await ended(hub, id)).output for id in "st"], shop.orders) == (["Awake.", "Too late."], [])


async def test_after_a_limit_a_message_is_a_new_goal_and_only_an_admin_raises_the_budget(shop, store):
    model = Scripted(lambda history: "Hello." if history[-1].text == "Hi" else call("stock", sku=str(len(history))))
    async with Hub(Agent(model, tools=[shop.stock], budget=Budget(steps=1), store=store)) as hub:
        await hub.send(CLERK, "s", "Count")
        assert (await settled(hub)).status == "limit"
        with pytest.raises(ForbiddenError):
            await hub.resume(CLERK, "s", budget=Budget(steps=3))
        await hub.resume(ROOT, "s", budget=Budget(steps=3))
        assert (await settled(hub)).steps == 3

        await hub.send(CLERK, "s", "Hi")
        assert (await settled(hub)).output == "Hello."


async def test_a_tool_that_is_switched_off_is_gone_at_any_depth_for_one_run_and_that_replays(shop, store, tmp_path):
    def brain(history):
        return call("stock", sku="A-17") if not hasattr(history[-1], "call_id") else "Looked."

    helper = Agent(Scripted(brain), name="helper", tools=[shop.stock])
    model = Scripted(call("helper", task="Look"), "One.", call("helper", task="Look"), "Two.")
    agent = Agent(model, tools=[helper], store=store)
    async with Hub(agent) as hub:
        await hub.send(CLERK, "s", "Look", without=["stock"], key="k")
        assert ((await settled(hub)).output, shop.lookups) == ("One.", [])
        await hub.send(CLERK, "s", "Again")
        assert ((await settled(hub)).output, shop.lookups) == ("Two.", ["A-17"])

    with (tmp_path / "s.jsonl").open("wb") as file:
        archive.write_archive("s", await store.read("s"), file)
    await asyncio.to_thread(replay, tmp_path / "s.jsonl", agent)


class Dictated(Scripted):
    """Streams each word when it is given it."""

    def __init__(self):
        super().__init__()
        self.words, self.said = asyncio.Queue(), []

    async def reply(self, request, listener):
        await listener.attempt(self.name, FREE)
        while word := await self.words.get():
            listener.text(word)
            self.said.append(word)
        return Reply("".join(self.said))


async def test_a_late_reader_gets_the_text_so_far_and_one_who_comes_back_gets_none_of_it_twice(store):
    model = Dictated()
    async with Hub(Agent(model, store=store)) as hub:
        await hub.send(CLERK, "s", "Talk")
        model.words.put_nowait("One")
        await until(lambda: model.said)
        async with aclosing(hub.follow(CLERK, "s")) as late:
            seen = [await anext(late)]
            while seen[-1].seq:
                seen.append(await anext(late))
            back = asyncio.create_task(anext(again := hub.follow(CLERK, "s", seen[-2].seq)))
            await asyncio.sleep(0.01)
            model.words.put_nowait(" two"), model.words.put_nowait("")
            seen += [event async for event in late]

        assert [event.text for event in seen if not event.seq] == ["One", " two"]
        assert [event.type for event in [await back, *[e async for e in again]]] == ["model.finished", "run.finished"]


async def test_a_reader_that_stands_still_holds_up_nobody_and_still_gets_each_stored_event(shop, store, monkeypatch):
    monkeypatch.setattr(subscription, "MAX_BEHIND", 20)
    turns = [["many words " * 10, call("stock", sku=str(n))] for n in range(10)]
    async with Hub(Agent(Scripted(*turns, "Done."), tools=[shop.stock], store=store)) as hub:
        await hub.send(CLERK, "s", "Go")
        async with aclosing(hub.follow(CLERK, "s")) as slow:
            seen = [await anext(slow)]
            assert (await settled(hub)).output == "Done."
            assert max(len(follower._notifications) for follower in hub._subscriptions) <= 20
            seen += [event async for event in slow]

        assert [event for event in seen if event.seq] == await hub.events(CLERK, "s")


async def test_sessions_past_the_limit_of_runs_wait_their_turn(store, monkeypatch):
    monkeypatch.setattr(engine, "MAX_RUNS", 2)
    stall = Stall("read")
    async with Hub(Agent(Scripted(call("stall"), "Done."), tools=[stall.tool], store=store)) as hub:
        for id in "abcde":
            await hub.send(CLERK, id, "Go")
        await asyncio.sleep(0.1)
        assert stall.runs <= 2
        stall.release.set()
        assert [(await settled(hub, id)).output for id in "abcde"] == ["Done."] * 5


async def test_a_run_that_an_admin_starts_in_a_users_session_has_the_users_name_and_roles(store):
    async with Hub(Agent(Scripted("One.", "Two."), store=store)) as hub:
        for caller in (CLERK, ROOT):
            await hub.send(caller, "s", "Go")
            await settled(hub)
        events = await hub.events(CLERK, "s")

    assert [(e.user, e.roles) for e in events if e.type == "run.started"] == [("clerk", ("user",))] * 2
    assert [e.actor for e in events if e.type == "input.received"] == ["clerk", "root"]


@pytest.mark.parametrize("asker", ["strategy", "tool", "policy"])
@pytest.mark.slow
async def test_no_fork_lets_a_user_spend_an_approval_twice(shop, store, asker):
    @workflow
    async def buy(ctx: Context, goal: str) -> str:
        """Buy."""
        if asker == "policy" or await ctx.confirm("sure", "Buy?"):
            await ctx.call("order", "order", sku="A-17")
        return "Bought."

    model, policy = Scripted(call("buy", goal="Go"), "Done."), Policy(ask=["buy"] if asker == "policy" else [])
    how = {"strategy": buy, "tools": [shop.order]} if asker == "strategy" else {"tools": [buy, shop.order]}
    async with Hub(Agent(model, policy=policy, store=store, **how)) as hub:
        await hub.send(CLERK, "s", "Buy")
        await settled(hub)
        await hub.answer(MANAGER, "s", "q1", True)
        await settled(hub)
        refused = []
        for event in await hub.events(CLERK, "s"):
            try:
                await hub.resume(CLERK, fork := await hub.fork(CLERK, "s", event.seq))
                await settled(hub, fork)
            except ForbiddenError:
                refused.append(event.seq)

        assert (len(shop.orders), event.seq in refused) == (1, False)
        assert await hub.fork(ROOT, "s", refused[0])


async def test_a_fork_from_just_before_a_run_answers_its_message_when_it_is_resumed(store):
    async with Hub(Agent(Scripted("One.", "Two."), store=store)) as hub:
        for output in ("One.", "Two."):
            after = await hub.send(CLERK, "s", "Go")
            await settled(hub)
            await hub.resume(CLERK, fork := await hub.fork(CLERK, "s", after + 1))
            assert (await settled(hub, fork)).output == output


async def test_a_message_that_is_taken_together_with_the_cancel_before_it_starts_a_run(buyer, store):
    async with Hub(buyer) as hub:
        await hub.send(CLERK, "s", "Order 3")
        await settled(hub)
        await store.post("s", to_inbox_message(CancelRequested(1), "clerk", SecretRedactor()))
        await hub.send(CLERK, "s", "Never mind")
        assert (await settled(hub)).status == "completed"


async def test_a_cancel_that_a_crash_cut_short_is_finished_by_the_next_hub(buyer, store):
    async with Hub(buyer) as hub:
        await hub.send(CLERK, "s", "Order 3")
        await settled(hub)
    async with Journal.open(store, "s") as journal:
        journal.record(CancelRequested(1), actor="clerk")
        await journal.flush()
    async with Hub(buyer) as hub:
        assert (await settled(hub)).status == "cancelled"


async def test_a_message_that_its_sessions_holder_never_took_is_not_left_lying(store, monkeypatch):
    monkeypatch.setattr(session_client, "RECEIPT_SECONDS", 0)
    monkeypatch.setattr(runner, "LEASE_WAIT_SECONDS", 0)
    model = Scripted("One.", "Two.")
    async with Hub(Agent(model, store=store)) as hub:
        await hub.send(CLERK, "s", "Go")
        await settled(hub)
        async with Journal.open(store, "s"):
            await hub.send(CLERK, "s", "Again")
            await asyncio.sleep(0.05)
        await until(lambda: len(model.requests) == 2)


async def test_of_two_messages_that_come_at_once_with_one_key_the_second_is_refused(buyer, store):
    async with Hub(buyer) as hub:
        await hub.send(CLERK, "s", "Order 3")
        await settled(hub)
        await store.post(
            "s",
            to_inbox_message(InputReceived("One", key=scoped_idempotency_key(CLERK, "k")), "clerk", SecretRedactor()),
        )
        with pytest.raises(ConflictError, match="idempotency key"):
            await hub.send(CLERK, "s", "Two", key="k")


async def test_a_damaged_session_does_not_hide_the_approvals_of_others(buyer, tmp_path, caplog):
    async with Hub(buyer) as hub:
        for id in "st":
            await hub.send(CLERK, id, "Order 3")
            await settled(hub, id)
        with closing(sqlite3.connect(tmp_path / "runs.db")) as db, db:
            db.execute("UPDATE events SET actor = 'x' WHERE session = (SELECT id FROM sessions WHERE name = 's')")

        assert [[one.session for one, _ in await hub.inbox(MANAGER)] for _ in range(2)] == [["t"]] * 2
        assert caplog.text.count("Session s is left out") == 1


async def test_a_look_at_a_long_session_reads_only_what_is_new_and_never_shows_its_namesake(buyer, store, monkeypatch):
    monkeypatch.setattr(state_cache, "MIN_EVENTS", 1)
    read, counts = store.read, []

    async def counting(session, after=0):
        counts.append(len(records := await read(session, after)))
        return records

    async with Hub(buyer) as hub:
        await hub.send(CLERK, "s", "Order 3")
        await settled(hub)
        await hub.answer(MANAGER, "s", "q1", True)
        result = await settled(hub)
        monkeypatch.setattr(store, "read", counting)
        assert (await hub.result(CLERK, "s"), counts) == (result, [1])
        assert result == await buyer.session("s").result()

        await store.remove(await store.acquire("s", lambda: None))
        await hub.send(OTHER, "s", "Order 3")
        assert (await settled(hub, "s", OTHER)).status == "waiting"


async def test_an_edit_that_leaves_out_an_argument_is_refused_and_the_question_stays_open(buyer):
    async with Hub(buyer) as hub:
        await hub.send(CLERK, "s", "Order 3")
        await settled(hub)
        with pytest.raises(UsageError, match="needs 'sku'"):
            await hub.answer(MANAGER, "s", "q1", True, arguments={"units": 2})
        assert len(await hub.inbox(MANAGER)) == 1


def test_what_a_hub_cannot_be_made_of_is_refused(buyer):
    for make, words in [(lambda: Hub([]), "at least one"), (lambda: Hub([buyer, buyer]), "Two agents")]:
        with pytest.raises(UsageError, match=words):
            make()
    with pytest.raises(UsageError, match="stands for Tierline"):
        Caller("runtime")


@pytest.mark.parametrize("woken", ["by the sweep", "by a command"])
async def test_a_run_goes_on_after_the_clock_is_set_back(store, woken):
    stall = Stall("read")
    agent = Agent(Scripted(call("stall"), "Done."), tools=[stall.tool], store=store)
    with time_machine.travel(timedelta(hours=1)):
        async with Hub(agent, drain=0.01) as hub:
            await hub.send(CLERK, "s", "Go")
            await stall.entered.wait()
    stall.release.set()

    async with Hub(agent) as hub:
        if woken == "by a command":
            await hub.resume(CLERK, "s")
        assert (await settled(hub)).output == "Done."


async def test_drains_never_set_a_session_aside(store):
    entered, release = asyncio.Event(), asyncio.Event()

    async def slow(history):
        entered.set()
        await release.wait()
        return "Done."

    for _ in range(MAX_CRASHES + 1):
        entered.clear()
        async with Hub(Agent(Scripted(slow), store=store), drain=0.01) as hub:
            await hub.send(CLERK, "s", "Go", key="once")
            await entered.wait()
    release.set()

    async with Hub(Agent(Scripted(slow), store=store)) as hub:
        assert (await settled(hub)).output == "Done."
