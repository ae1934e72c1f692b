import asyncio
import json
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest
import time_machine

from tests.support.minimal_store import MinimalStore
from tests.support.shop import Stall, of_type, until
from tierline import Agent, AskUser, Caller, Context, Hub, Policy, Rule, workflow
from tierline.channels.hub import QuestionNotification, notifier
from tierline.core.errors import StoreError, UsageError
from tierline.core.store import all_session_ids
from tierline.foundation.stores import open_store
from tierline.orchestration.admin.retention import erase_session, prune_sessions
from tierline.orchestration.admin.store_copy import copy_ledger, copy_sessions
from tierline.testing import Scripted, call

CLERK = Caller("clerk", tenant="north")
MANAGER = Caller("manager", ["approver"], tenant="north")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(notifier, "SCAN_SECONDS", 0.005)
    monkeypatch.setattr(notifier, "FIRST_RETRY_SECONDS", 0.01)


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def any_store(request, tmp_path):
    if request.param == "postgres":
        return open_store(request.getfixturevalue("postgres_url"))
    return open_store(":memory:" if request.param == "memory" else tmp_path / "runs.db")


def make_buyer(shop, store=":memory:", orders=1, **options):
    def think(history):
        done = sum(hasattr(message, "call_id") for message in history)
        return call("order", sku=f"A-{done}") if done < orders else "Ordered."

    options = {"name": "buyer", "policy": Policy(ask=["order"])} | options
    return Agent(Scripted(think), tools=[shop.order], store=store, **options)


@pytest.fixture
def buyer(shop):
    return make_buyer(shop)


class Receiver(list):
    async def __call__(self, notification):
        self.append(notification)

    @property
    def sessions(self):
        return sorted(one.session for one in self)


async def notified_by_a_hub(agent):
    """A hub that closes first delivers what waits."""
    async with Hub(agent, on_question=(heard := Receiver())):
        pass
    return heard


def count_calls(monkeypatch, owner, name):
    calls = []
    original = getattr(owner, name)

    async def counted(*args, **options):
        calls.append(args)
        return await original(*args, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


async def test_each_question_is_notified_once_with_its_session_owner_and_tenant(shop, any_store):
    buyer = make_buyer(shop, any_store, orders=2)
    async with Hub(buyer, on_question=(heard := Receiver())) as hub:
        await hub.send(CLERK, "s", "Order")
        await until(lambda: heard)
        ((_, question),) = await hub.inbox(MANAGER)
        await hub.answer(MANAGER, "s", "q1", True)
        await until(lambda: len(heard) == 2)

    asked, _ = await of_type(buyer.session("s"), "question.asked")
    assert heard[0] == QuestionNotification(heard[0].id, "s", "clerk", "north", "buyer", question, asked.at)
    assert ([one.question.id for one in heard], len({one.id for one in heard})) == (["q1", "q2"], 2)
    assert await notified_by_a_hub(buyer) == []
    assert [id async for id in all_session_ids(any_store)] == ["s"]


async def test_a_notification_is_frozen_and_turns_into_json(buyer):
    await buyer.run("Order", session="s")
    (one,) = await notified_by_a_hub(buyer)

    fields = json.loads(json.dumps(one.to_dict()))

    assert list(fields) == ["id", "session", "owner", "tenant", "agent", "question", "asked_at"]
    assert (fields["question"]["arguments"]["sku"], fields["question"]["roles"]) == ("A-0", [])
    with pytest.raises(AttributeError):
        one.session = "t"


async def test_questions_of_subagents_and_workflows_are_notified_while_the_run_goes_on():
    @workflow
    async def sign_off(ctx: Context) -> bool:
        return await ctx.confirm("ok", "Sign?")

    stall = Stall("read")
    helper = Agent(Scripted(call("ask_user", question="Which?")), name="helper", tools=[AskUser()], description="Helps")
    model = Scripted([call("stall"), call("helper", task="Find out")])
    lead = Agent(model, name="lead", tools=[stall.tool, helper], store=":memory:")
    signer = Agent(Scripted(call("sign_off")), name="signer", tools=[sign_off])
    async with Hub([lead, signer], on_question=(heard := Receiver())) as hub:
        await hub.send(CLERK, "s", "Go")
        await hub.send(CLERK, "t", "Go", agent="signer")
        await until(lambda: len(heard) == 2)
        assert (await hub.result(CLERK, "s")).status == "running"
        stall.release.set()

    assert sorted((one.agent, one.question.prompt) for one in heard) == [("lead", "Which?"), ("signer", "Sign?")]


async def test_a_fork_and_a_later_session_of_the_same_id_have_other_ids(buyer):
    await buyer.run("Order", session="s")
    heard = await notified_by_a_hub(buyer)
    await buyer.session("s").fork(id="copy")
    _ = [one async for one in prune_sessions(buyer.store, ["s"], ["waiting"], None)]
    await buyer.run("Order", session="s")

    heard += await notified_by_a_hub(buyer)

    assert (heard.sessions, len({one.id for one in heard})) == (["copy", "s", "s"], 3)


async def test_only_the_agents_that_are_served_are_notified_also_one_that_is_added(shop, buyer):
    other = make_buyer(shop, buyer.store, name="other")
    await other.run("Order", session="theirs")
    await buyer.run("Order", session="ours")
    assert (await notified_by_a_hub(buyer)).sessions == ["ours"]

    async with Hub(buyer, on_question=(heard := Receiver())) as hub:
        await buyer.run("Order", session="later")
        await until(lambda: heard)
        hub.add(other)

    assert heard.sessions == ["later", "theirs"]


async def test_an_expired_question_is_not_notified(shop):
    buyer = make_buyer(shop, policy=Policy(rules=[Rule("ask", tool="order", expires=60)]))
    with time_machine.travel(datetime.now(UTC) - timedelta(hours=1)):
        assert (await buyer.run("Order")).questions
    assert await notified_by_a_hub(buyer) == []


@pytest.mark.parametrize("failure", [OSError("The mail is down."), SystemExit(1), asyncio.CancelledError()], ids=repr)
async def test_a_callback_that_raises_is_logged_and_called_again_later_and_later(buyer, caplog, failure):
    heard = []

    async def notify(notification):
        heard.append(notification.to_dict())
        notification.question.arguments.clear()
        if len(heard) < 4:
            raise failure

    await buyer.run("Order", session="s")
    async with Hub(buyer, on_question=notify):
        await until(lambda: len(heard) == 4)

    assert heard == [heard[0]] * 4
    assert [message.partition(" s. ")[0] for message in caplog.messages] == [
        f"Question q1 of session s could not be notified. The next try is within {wait}" for wait in (0.01, 0.02, 0.04)
    ]


async def test_a_key_in_a_callbacks_error_is_not_logged(buyer, caplog, monkeypatch):
    monkeypatch.setenv("MAIL_TOKEN", "hush-hush-hush-hush")
    await buyer.run("Order")
    async with Hub(buyer, on_question=lambda notification: sys.exit("Refused hush-hush-hush-hush")):
        pass
    assert ("Refused" in caplog.text, "hush" in caplog.text) == (True, False)


@pytest.mark.parametrize("ending", ["answer", "erase"])
async def test_the_retries_end_once_the_question_no_longer_waits(buyer, ending):
    heard = []

    async def notify(notification):
        heard.append(notification)
        if ending == "answer":
            await buyer.session("s").answer("q1", False)
        else:
            await erase_session(buyer.store, "s", by="officer", reason="Asked for")
        raise OSError

    await buyer.run("Order", session="s")
    async with Hub(buyer, on_question=notify) as hub:
        await until(lambda: heard and not hub.notifier._tasks)

    assert len(heard) == 1


async def test_a_callback_that_hangs_and_ignores_its_cancellation_is_called_again(buyer, caplog, monkeypatch):
    monkeypatch.setattr(notifier, "CALLBACK_SECONDS", 0.02)
    heard = []
    repeated = asyncio.Event()

    async def notify(notification):
        heard.append(notification.id)
        if len(heard) > 1:
            return repeated.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await repeated.wait()

    await buyer.run("Order")
    async with Hub(buyer, on_question=notify):
        await until(repeated.is_set)

    assert (heard, "did not return within 0.02 seconds" in caplog.text) == ([heard[0]] * 2, True)


@pytest.mark.parametrize(("tenant", "slot_seconds"), [("south", 600), ("north", 0.01)])
async def test_callbacks_that_hang_hold_up_no_run_session_or_tenant(buyer, monkeypatch, tenant, slot_seconds):
    monkeypatch.setattr(notifier, "SLOTS", 2)
    monkeypatch.setattr(notifier, "SLOT_SECONDS", slot_seconds)
    monkeypatch.setattr(notifier, "CALLBACK_SECONDS", 600)
    heard = []
    release = threading.Event()

    def notify(notification):
        heard.append(notification.session)
        if notification.session != "last":
            release.wait()

    async with Hub(buyer, on_question=notify) as hub:
        await asyncio.sleep(0)
        for number in range(4):
            await hub.send(CLERK, f"s{number}", "Order")
        await until(lambda: len(heard) >= 2)
        await hub.send(Caller("clerk", tenant=tenant), "last", "Order")
        await hub.answer(MANAGER, heard[0], "q1", True)
        await until(lambda: "last" in heard)
        assert [event async for event in hub.follow(CLERK, heard[0])][-1].status == "completed"
        release.set()


async def test_a_callback_that_outlasts_the_closing_is_made_again_by_the_next_hub(buyer):
    cut_short = []

    async def notify(notification):
        cut_short.append(notification)
        await asyncio.Event().wait()

    await buyer.run("Order")
    async with Hub(buyer, on_question=notify, drain=0.01):
        await until(lambda: cut_short)

    assert await notified_by_a_hub(buyer) == cut_short


async def test_of_several_hubs_on_one_store_one_delivers(shop, any_store):
    buyer = make_buyer(shop, any_store)
    heard = Receiver()

    async def slowly(notification):
        await asyncio.sleep(0.03)
        await heard(notification)

    for session in "abc":
        await buyer.run("Order", session=session)
    async with Hub(buyer, on_question=slowly), Hub(buyer, on_question=slowly), Hub(buyer, on_question=slowly):
        await until(lambda: len(heard) >= 3)

    assert heard.sessions == ["a", "b", "c"]


async def test_a_copy_of_the_store_knows_what_was_delivered(shop, buyer, tmp_path):
    await buyer.run("Order", session="old")
    await notified_by_a_hub(buyer)
    await buyer.run("Order", session="new")
    target = open_store(tmp_path / "copy.db")
    _ = [one async for one in copy_sessions(buyer.store, target)]
    await copy_ledger(buyer.store, target)

    assert (await notified_by_a_hub(make_buyer(shop, target))).sessions == ["new"]


async def test_without_a_ledger_each_hub_delivers_once(shop):
    buyer = make_buyer(shop, MinimalStore())
    await buyer.run("Order", session="s")
    assert [(await notified_by_a_hub(buyer)).sessions for _ in range(2)] == [["s"], ["s"]]


@pytest.mark.parametrize("method", ["sessions", "summary", "read", "acquire", "remove"])
async def test_a_store_that_fails_for_a_while_only_delays_it(buyer, monkeypatch, method):
    await buyer.run("Order", session="s")
    original = getattr(buyer.store, method)
    failures = [StoreError("The disk failed.")] * 2

    async def failing(*args, **options):
        if failures:
            raise failures.pop()
        return await original(*args, **options)

    monkeypatch.setattr(buyer.store, method, failing)
    async with Hub(buyer, on_question=(heard := Receiver())):
        await until(lambda: heard)

    assert heard.sessions == ["s"]


async def test_a_mark_that_could_not_be_stored_is_made_later_with_no_second_call(buyer, monkeypatch):
    heard = Receiver()
    failures = [StoreError("The disk failed.")]
    book = buyer.store.ledger.book

    async def failing(*args, **options):
        if heard and failures:
            raise failures.pop()
        return await book(*args, **options)

    monkeypatch.setattr(buyer.store.ledger, "book", failing)
    await buyer.run("Order", session="s")
    async with Hub(buyer, on_question=heard) as hub:
        await until(lambda: not failures and not hub.notifier._tasks)

    assert (heard.sessions, await notified_by_a_hub(buyer)) == (["s"], [])


@pytest.mark.slow
async def test_every_one_of_many_sessions_is_notified_and_an_idle_hub_then_reads_no_journal(shop, monkeypatch):
    monkeypatch.setattr(notifier, "FULL_SCAN_EVERY", 3)
    buyer = make_buyer(shop)
    await buyer.run("Order", session="s")
    for number in range(600):
        await buyer.session("s").fork(id=f"s{number}")

    async with Hub(buyer, on_question=(heard := Receiver())) as hub:
        await until(lambda: len(heard) == 601 and not hub.notifier._tasks)
        reads = count_calls(monkeypatch, buyer.store, "read")
        bookings = count_calls(monkeypatch, buyer.store.ledger, "book")
        listings = count_calls(monkeypatch, buyer.store, "sessions")
        await until(lambda: len(listings) > 12)

    assert (len(set(heard.sessions)), len(heard), reads, bookings) == (601, 601, [], [])


async def test_a_question_from_a_machine_with_a_slow_clock_is_found(buyer, monkeypatch):
    monkeypatch.setattr(notifier, "FIRST_PAGE", 1)
    monkeypatch.setattr(notifier, "FULL_SCAN_EVERY", 5)
    await buyer.run("Order", session="first")
    async with Hub(buyer, on_question=(heard := Receiver())):
        await until(lambda: heard)
        with time_machine.travel(datetime.now(UTC) - timedelta(hours=1)):
            await buyer.run("Order", session="slow")
        await until(lambda: len(heard) == 2)


def test_what_is_no_function_is_refused(buyer):
    with pytest.raises(UsageError, match="on_question must be a function"):
        Hub(buyer, on_question="https://app.example/hook")
