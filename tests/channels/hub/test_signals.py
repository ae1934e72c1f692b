import asyncio
import sqlite3
import sys
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import time_machine

from tests.support.http_service import CALLERS
from tests.support.payments import PAYMENTS, Payment, seller
from tests.support.shop import until
from tests.support.tenants import NORTH, OPERATOR, SOUTH
from tierline import Agent, Caller, Context, Hub, Policy, SignalReceipt, workflow
from tierline.channels.hub import engine, signal_router
from tierline.channels.hub.hosted_session import HostedSession
from tierline.core import limits
from tierline.core.errors import ForbiddenError, NotFoundError, UsageError
from tierline.foundation.stores import open_store
from tierline.orchestration import session_client
from tierline.orchestration.journal import Journal
from tierline.orchestration.kernel import supervisor
from tierline.testing import Scripted

CLERK, _, MANAGER, ROOT = CALLERS.values()
CENTS = {"cents": 500}
on_both_stores = pytest.mark.parametrize(
    "store", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(engine, "SWEEP_SECONDS", 0.02)
    monkeypatch.setattr(signal_router, "SWEEP_SECONDS", 0.02)


@pytest.fixture
def store(request, tmp_path):
    is_postgres = getattr(request, "param", None) == "postgres"
    return request.getfixturevalue("postgres_url") if is_postgres else str(tmp_path / "runs.db")


async def settled(hub, session="s", until="pause"):
    _ = [event async for event in hub.follow(ROOT, session, until=until)]
    return await hub.result(ROOT, session)


async def start_waiting(hub, session="s", order="A-17", caller=CLERK):
    await hub.send(caller, session, order)
    assert (await settled(hub, session)).waiting_for == (f"paid:{order}",)
    await until(lambda: session not in hub.engine._tasks)


async def send_and_die(hub, monkeypatch, order="A-17", key=None):
    """As a process that is killed once the signal is stored."""

    async def die(*_, **__):
        raise asyncio.CancelledError

    with monkeypatch.context() as patch:
        patch.setattr(HostedSession, "check_signal", die)
        with pytest.raises(asyncio.CancelledError):
            await hub.signal(PAYMENTS, f"paid:{order}", CENTS, key=key)


@on_both_stores
async def test_a_signal_wakes_the_session_that_waits_and_the_journal_names_its_sender(store):
    async with Hub(seller(store)) as hub:
        await start_waiting(hub)

        assert await hub.signal(PAYMENTS, "paid:A-17", Payment(cents=500)) == SignalReceipt("delivered", "s")

        assert (await settled(hub)).output == "Paid 500."
        assert [one.actor for one in await hub.events(CLERK, "s") if one.type == "signal.received"] == ["payments"]


@on_both_stores
async def test_an_early_signal_is_kept_and_its_key_counts_once_whoever_sends_it(store):
    async with Hub(seller(store)) as hub:
        assert await hub.signal(PAYMENTS, "paid:A-17", CENTS, key="e1") == SignalReceipt("kept")
        assert await hub.signal(ROOT, "paid:A-17", {"cents": 1}, key="e1") == SignalReceipt("repeat")
        await hub.send(CLERK, "first", "A-17")
        assert (await settled(hub, "first")).output == "Paid 500."
        await start_waiting(hub, "second")

        assert await hub.signal(PAYMENTS, "paid:A-17", CENTS, key="e1") == SignalReceipt("repeat")
        assert (await settled(hub, "second")).status == "waiting"


@on_both_stores
async def test_waiters_are_served_in_order_and_one_that_was_cancelled_is_passed_over(store):
    async with Hub(seller(store)) as hub:
        for session in "abc":
            await start_waiting(hub, session)
        await hub.cancel(CLERK, "a")

        receipts = [await hub.signal(PAYMENTS, "paid:A-17", {"cents": cents}) for cents in (1, 2, 3)]

        assert [receipt.session for receipt in receipts] == ["b", "c", None]
        assert [(await settled(hub, session)).output for session in "abc"] == [None, "Paid 1.", "Paid 2."]


@on_both_stores
async def test_two_hubs_that_get_the_same_signals_at_once_deliver_each_once(store):
    async with Hub(seller(store)) as one, Hub(seller(store)) as other:
        for session in "abcd":
            await start_waiting(one, session)

        sent = [hub.signal(PAYMENTS, "paid:A-17", {"cents": n}, key=f"e{n}") for n in range(3) for hub in (one, other)]
        statuses = [receipt.status for receipt in await asyncio.gather(*sent)]

        assert statuses.count("repeat") == 3
        assert {(await settled(other, id, "end")).output for id in "abc"} == {"Paid 0.", "Paid 1.", "Paid 2."}
        assert (await settled(other, "d")).status == "waiting"


@on_both_stores
@pytest.mark.parametrize("session", [None, "s"])
async def test_a_value_that_does_not_fit_is_refused_and_leaves_its_key_free(store, session):
    async with Hub(seller(store)) as hub:
        await start_waiting(hub)
        with pytest.raises(UsageError, match=r"paid:A-17 was not stored.*cents"):
            await hub.signal(PAYMENTS, "paid:A-17", {"cents": "many"}, key="e1", session=session)

        receipt = await hub.signal(PAYMENTS, "paid:A-17", CENTS, key="e1", session=session)

        assert (receipt.status, (await settled(hub)).output) == ("delivered", "Paid 500.")


async def test_the_type_of_a_wait_is_found_with_the_sessions_deps(store):
    @workflow
    async def sell(ctx: Context, order: str) -> int:
        return await ctx.wait("payment", f"{ctx.deps['event']}:{order}", output=int)

    async with Hub(Agent(Scripted(), strategy=sell, store=store), deps_for=lambda _: {"event": "paid"}) as hub:
        await start_waiting(hub)
        with pytest.raises(UsageError, match="not stored"):
            await hub.signal(PAYMENTS, "paid:A-17", "many")


@on_both_stores
async def test_a_repeat_completes_a_delivery_that_a_crash_cut_short(store, monkeypatch):
    monkeypatch.setattr(signal_router, "SWEEP_SECONDS", 3600)
    async with Hub(seller(store)) as hub:
        await start_waiting(hub)
        await send_and_die(hub, monkeypatch, key="e1")

        assert await hub.signal(PAYMENTS, "paid:A-17", {"cents": 1}, key="e1") == SignalReceipt("repeat", "s")
        assert (await settled(hub)).output == "Paid 500."


@on_both_stores
async def test_a_sweep_completes_it_too(store, monkeypatch):
    async with Hub(seller(store)) as hub:
        await start_waiting(hub)
        await send_and_die(hub, monkeypatch)
    monkeypatch.setattr(signal_router, "SENDER_SECONDS", 0)

    async with Hub(seller(store)) as hub:
        assert (await settled(hub, until="end")).output == "Paid 500."


async def test_a_session_whose_holder_reads_nothing_gets_its_signal_once_and_holds_up_no_other(store, monkeypatch):
    monkeypatch.setattr(session_client, "RECEIPT_SECONDS", 0.02)
    async with Hub(seller(store)) as hub:
        await start_waiting(hub, "frozen")
        await start_waiting(hub, "other", "B-2")
        async with Journal.open(hub.store, "frozen"):
            assert await hub.signal(PAYMENTS, "paid:A-17", CENTS) == SignalReceipt("kept")
            await send_and_die(hub, monkeypatch, "B-2")
            monkeypatch.setattr(signal_router, "SENDER_SECONDS", 0)

            assert (await settled(hub, "other", "end")).output == "Paid 500."
            assert len(await hub.store.inbox("frozen")) == 1
        assert (await settled(hub, "frozen", "end")).output == "Paid 500."


async def test_a_session_that_is_damaged_or_full_is_passed_over(store, monkeypatch):
    async with Hub(seller(store)) as hub:
        await start_waiting(hub, "damaged")
        await hub.send(CLERK, "full", "A-17", values={"padding": "x" * 50_000})
        await settled(hub, "full")
        await start_waiting(hub, "sound")
        with closing(sqlite3.connect(store)) as db, db:
            db.execute(
                "UPDATE events SET actor = 'other' WHERE seq = 2 AND hash = ?",
                [(await hub.store.read("damaged"))[1].hash],
            )
        monkeypatch.setattr(limits, "MAX_SESSION_BYTES", 50_000)

        assert await hub.signal(PAYMENTS, "paid:A-17", CENTS) == SignalReceipt("delivered", "sound")


async def test_a_signal_for_one_session_goes_to_no_other_and_may_come_early(store):
    async with Hub(seller(store)) as hub:
        for session in "ab":
            await start_waiting(hub, session)

        sent = [("paid:A-17", "e1"), ("paid:A-17", "e1"), ("paid:B-2", "e1")]
        receipts = [await hub.signal(PAYMENTS, name, CENTS, key=key, session="b") for name, key in sent]

        assert receipts == [SignalReceipt("delivered", "b"), SignalReceipt("repeat"), SignalReceipt("kept", "b")]
        assert [(await settled(hub, session)).status for session in "ab"] == ["waiting", "completed"]


@pytest.mark.slow
@on_both_stores
async def test_a_signal_from_another_process_wakes_a_hosted_session(store):
    program = f"from tests.support.payments import *; seller({store!r}).session('s').signal_sync('paid:A-17', {CENTS})"
    async with Hub(seller(store)) as hub:
        await start_waiting(hub)
        root = Path(__file__).parents[3]
        sender = await asyncio.create_subprocess_exec(sys.executable, "-c", program, cwd=root)

        assert (await sender.wait(), (await settled(hub, until="end")).output) == (0, "Paid 500.")


async def test_a_session_that_a_program_began_becomes_hosted_by_a_signal(store):
    await seller(store).session("s").run("A-17")
    async with Hub(seller(store)) as hub:
        await hub.signal(PAYMENTS, "paid:A-17", CENTS)
        assert (await settled(hub)).output == "Paid 500."


@on_both_stores
async def test_a_timeout_fires_with_no_signal_and_a_late_one_is_kept(store, monkeypatch):
    monkeypatch.setattr(supervisor, "IN_PROCESS_SLEEP_SECONDS", 0.01)
    async with Hub(seller(store, timedelta(seconds=0.3))) as hub:
        await hub.send(CLERK, "s", "A-17")

        assert (await settled(hub, until="end")).output == "Unpaid."
        assert await hub.signal(PAYMENTS, "paid:A-17", CENTS) == SignalReceipt("kept")


@pytest.mark.parametrize("session", [None, "s"])
async def test_neither_the_sessions_user_nor_an_approver_may_signal(store, session):
    async with Hub(seller(store)) as hub:
        await start_waiting(hub)
        for caller in (CLERK, MANAGER):
            with pytest.raises(ForbiddenError, match="role signaller"):
                await hub.signal(caller, "paid:A-17", CENTS, session=session)
        with pytest.raises(NotFoundError):
            await hub.result(PAYMENTS, "s")
        assert "signaller" not in ROOT.roles


@on_both_stores
async def test_signals_and_their_keys_stay_within_a_tenant_and_the_operator_has_to_name_the_session(store):
    north, south = (Caller("payments", ["signaller"], tenant) for tenant in ("north", "south"))
    async with Hub(seller(store)) as hub:
        await start_waiting(hub, "a", caller=NORTH)
        await start_waiting(hub, "b", caller=NORTH)
        for neighbour in (south, PAYMENTS):
            with pytest.raises(NotFoundError):
                await hub.signal(neighbour, "paid:A-17", CENTS, session="a")

        receipts = [await hub.signal(caller, "paid:A-17", CENTS, key="e1") for caller in (south, OPERATOR, north)]

        assert receipts == [SignalReceipt("kept"), SignalReceipt("kept"), SignalReceipt("delivered", "a")]
        assert (await hub.signal(OPERATOR, "paid:A-17", CENTS, session="b")).status == "delivered"
        await hub.send(SOUTH, "c", "A-17")
        assert (await settled(hub, "c")).output == "Paid 500."


async def test_secrets_never_reach_the_mailbox(store, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-not-for-the-store-0123456789")
    async with Hub(seller(store, policy=Policy(redact=[r"CH\d{19}"]))) as hub:
        await hub.signal(PAYMENTS, "paid:A-17", ["sk-not-for-the-store-0123456789", "CH9300762011623852957", "plain"])
        (stored,) = await hub.store.signals.entries()
    assert [word in stored.payload for word in (b"sk-not", b"CH93", b"plain")] == [False, False, True]


async def test_a_store_with_no_mailbox_takes_only_signals_that_name_their_session(store):
    class EarlierStore:
        signals = None

        def __getattr__(self, name):
            return getattr(inner, name)

    inner = open_store(store)
    async with Hub(seller(EarlierStore())) as hub:
        await start_waiting(hub)
        with pytest.raises(UsageError, match="EarlierStore has no `signals`"):
            await hub.signal(PAYMENTS, "paid:A-17", CENTS)
        await hub.signal(PAYMENTS, "paid:A-17", CENTS, session="s")
        assert (await settled(hub)).output == "Paid 500."


async def test_signals_that_expire_unclaimed_are_removed_and_counted_in_the_log(store, caplog):
    with time_machine.travel(datetime.now(UTC) - timedelta(days=31)):
        for order in ("A-17", "B-2"):
            await Hub(seller(store)).signal(PAYMENTS, f"paid:{order}")

    async with Hub(seller(store)) as hub:
        await until(lambda: "expired before any session waited for them: 2." in caplog.text)
        assert await hub.store.signals.entries() == []


@pytest.mark.slow
async def test_a_thousand_waiting_sessions_hold_no_task_or_thread():
    async with Hub(seller(":memory:")) as hub:
        await start_waiting(hub)
        before = (len(asyncio.all_tasks()), threading.active_count())
        for number in range(1000):
            await hub.send(CLERK, f"s{number}", f"order-{number}")
        while hub.engine._tasks:
            await asyncio.sleep(0.05)

        assert len(await hub.store.signals.waiters()) == 1001
        assert len(asyncio.all_tasks()) <= before[0]
        assert threading.active_count() <= before[1]
        assert (await hub.signal(PAYMENTS, "paid:order-500", CENTS)).session == "s500"
