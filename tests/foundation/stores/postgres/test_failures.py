"""Holders die and freeze, the server restarts, replies are lost and callers are cancelled."""

import asyncio
import signal
import subprocess
import sys

import pytest

from tests.support.postgres import server, sql
from tests.support.records import MESSAGE, NOON, ignore, record
from tests.support.shop import Stall
from tierline import Agent, SessionBusyError
from tierline.core.errors import StoreError
from tierline.core.ledger import LedgerEntry
from tierline.core.store import SessionSummary
from tierline.foundation.stores.postgres import pool
from tierline.foundation.stores.postgres import store as store_module
from tierline.foundation.stores.postgres.store import PostgresStore
from tierline.governance.audit.verification import verify_store
from tierline.stores import SignalWaiter, StoredSignal
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow

HOLDER = """
import asyncio, sys
from tests.support.records import ignore, record
from tierline.foundation.stores import open_store

store = open_store(sys.argv[1])
leases = [asyncio.run(store.acquire(session, ignore)) for session in ("taken", "left")]
print("holding", flush=True)
input()
for lease in leases:
    try:
        asyncio.run(store.append(lease, [record(1)]))
    except Exception as error:
        print(error)
"""
SCRIPT = """
import os, sys, warnings
from tierline import Agent
from tierline.testing import Scripted

agent = Agent(Scripted(lambda messages: f"Heard {len(messages)}"), store=sys.argv[1])
print(agent.run_sync("One", session="s").output, flush=True)
with warnings.catch_warnings(action="ignore"):  # Of forking with threads.
    child = os.fork()
if child:
    os.waitpid(child, 0)
print(agent.run_sync("More", session="s").output)
"""


@pytest.fixture
def holder(postgres_url, pytestconfig):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER, postgres_url], cwd=pytestconfig.rootpath, **pipes) as process:
        try:
            assert process.stdout.readline() == "holding\n"
            yield process
        finally:
            process.kill()


async def free(store, session):
    while await store.held(session):
        await asyncio.sleep(0.05)


async def test_a_killed_holder_loses_its_lease_though_its_last_beat_is_fresh(store, holder, postgres_url):
    assert await store.held("taken")
    holder.kill()
    holder.wait()
    sql(postgres_url, "UPDATE tierline.holders SET beat = now() + interval '1 day'")
    await free(store, "taken")
    await store.append(await store.acquire("taken", ignore), [record(1)])


async def test_a_frozen_holder_loses_only_what_is_taken_and_a_busy_one_nothing(store, other, holder):
    await other.acquire("busy", ignore)
    holder.send_signal(signal.SIGSTOP)
    await free(store, "taken")
    await store.acquire("taken", ignore)
    assert await store.held("busy")

    holder.send_signal(signal.SIGCONT)
    (said,) = holder.communicate("\n")[0].splitlines()
    assert "taken over session taken" in said
    assert (await store.read("taken"), await store.read("left")) == ([], [record(1)])


async def test_a_holder_that_stops_in_the_middle_of_an_append_does_not_block_a_takeover(network, other, postgres_url):
    lease = await network.store.acquire("s", ignore)
    network.fail(b"salt", "hold back the end")
    appending = asyncio.create_task(network.store.append(lease, [record(1)]))
    while not sql(postgres_url, "SELECT 1 FROM pg_locks WHERE relation = 'tierline.events'::regclass"):
        await asyncio.sleep(0.01)

    await other.acquire("s", ignore, force=True)

    with pytest.raises(StoreError, match="taken over"):
        await appending
    assert await other.read("s") == []


@pytest.mark.parametrize("crash", [False, True], ids=["restart", "crash"])
async def test_a_run_keeps_its_lease_and_writes_once_while_the_server_goes_away(store, other, crash):
    stall = Stall()
    session = Agent(Scripted(call("stall"), "Done."), tools=[stall.tool], store=store).session("s")
    running = asyncio.create_task(session.run("Go"))
    await stall.entered.wait()
    await other.acquire("another", ignore)
    server().stop(crash=crash)
    stall.release.set()
    await asyncio.sleep(0.5)
    server().start()  # The run cannot end meanwhile: this blocks its loop.

    with pytest.raises(SessionBusyError):
        await store.acquire("another", ignore)
    assert ((await running).output, stall.runs, (await verify_store(other)).failures) == ("Done.", 1, [])


async def test_a_long_outage_is_an_error_and_the_release_still_gets_through_after_it(store, other, monkeypatch):
    lease = await store.acquire("s", ignore)
    server().stop()
    with monkeypatch.context() as patch:
        patch.setattr(pool, "TIMEOUT_SECONDS", 0.2)
        patch.setattr(store_module, "RELEASE_SECONDS", 0.2)
        with pytest.raises(StoreError, match=r"tierline@127.0.0.1.* cannot be used.*refused") as failure:
            await store.append(lease, [record(1)])
        await store.release(lease)
    server().start()

    await free(store, "s")
    assert server().password not in str(failure.value)
    await other.append(await other.acquire("s", ignore), [record(1)])


async def test_each_change_is_made_once_though_the_reply_to_it_is_lost(network, other):
    store = network.store
    erased = SessionSummary("mark", "", "", "erased", NOON)

    async def unanswered(work, word=b"mark"):
        network.fail(word, "lose the reply")
        done = await work
        assert (network.word, network.failed.is_set()) == (None, True)
        return done

    lease = await unanswered(store.acquire("mark", ignore))
    number = await unanswered(store.post("mark", MESSAGE))
    assert await other.inbox("mark") == {number: MESSAGE}
    await unanswered(store.append(lease, [record(1), record(2)], taken=[number]))
    await unanswered(store.erase(lease, record(3), erased))
    assert await other.read("mark") == [record(1).erased(), record(2).erased(), record(3)]
    await unanswered(store.remove(lease))

    assert await unanswered(store.notes.add("mark", "key", "Tea.", NOON)) == 1
    assert await unanswered(store.ledger.book("mark", 1, limit=1, since=0, at=9), b"ledger") == (1, 0, None, False)
    await unanswered(store.ledger.enter([LedgerEntry(7, "mark", 8, 2, True)]))
    assert await other.ledger.entries() == [(1, "mark", 9, 1, False), (2, "mark", 8, 2, True)]

    signal = StoredSignal("1", "mark", None, "bank", b"{}", NOON.replace(year=2200))
    waiter = SignalWaiter("s", "9f2c", "payment")
    assert await unanswered(store.signals.add(signal, NOON))
    await unanswered(store.signals.add_waiter("mark", waiter))
    assert await unanswered(store.signals.assign("mark", NOON)) == [signal._replace(waiter=waiter)]
    assert await other.signals.waiters() == [("mark", waiter)]


async def test_an_inbox_message_that_was_taken_before_its_sender_tried_again_does_not_come_twice(network, other):
    lease = await other.acquire("mark", ignore)
    network.fail(b"mark", "lose the reply")
    posting = asyncio.create_task(network.store.post("mark", MESSAGE))
    await network.failed.wait()
    await other.append(lease, [], taken=list(taken := await other.inbox("mark")))
    assert ([await posting], await other.inbox("mark")) == (list(taken), {})


async def test_a_database_that_has_lost_records_takes_none_after_the_gap_and_none_in_their_place(store, postgres_url):
    lease = await store.acquire("s", ignore)
    await store.append(lease, [record(1), record(2)])
    sql(postgres_url, "DELETE FROM tierline.events WHERE seq = 2")

    for records in ([record(3)], [record(1)._replace(hash=b"another"), record(2)]):
        with pytest.raises(StoreError, match="no longer has all"):
            await store.append(lease, records)
    assert await store.read("s") == [record(1)]


async def test_an_append_survives_a_crash_of_a_server_that_was_told_not_to_wait_for_its_disk(postgres_url):
    store = PostgresStore(f"{postgres_url}?options=-c%20synchronous_commit%3Doff")
    await store.append(await store.acquire("s", ignore), [record(1)])
    server().restart(crash=True)
    assert await store.read("s") == [record(1)]


async def test_cancelled_callers_leave_the_pool_sound_and_no_session_held(store, other):
    await store.release(await store.acquire("first", ignore))
    tasks = [asyncio.create_task(store.acquire(f"s{n}", ignore)) for n in range(5 * pool.POOL_SIZE)]
    for turns in range(4):
        await asyncio.sleep(0)
        for task in tasks[turns::4]:
            task.cancel()
    for lease in await asyncio.gather(*tasks, return_exceptions=True):
        if not isinstance(lease, asyncio.CancelledError):
            await store.release(lease)

    await store.append(await store.acquire("last", ignore), [record(1)])
    for n in range(len(tasks)):
        await free(other, f"s{n}")


@pytest.mark.parametrize("when", ["model.started", "tool.started", "tool.finished"])
async def test_a_run_that_is_cancelled_in_the_middle_of_an_append_still_records_its_end(postgres_url, shop, when):
    class Interrupted(PostgresStore):
        async def append(self, lease, records, **more):
            if any(record.type == when for record in records) and not running.cancelling():
                running.cancel()
                await super().append(lease, records, **more)
                await asyncio.Event().wait()
            await super().append(lease, records, **more)

    store = Interrupted(postgres_url)
    session = Agent(Scripted(call("stock", sku="A-17"), "Seven."), tools=[shop.stock], store=store).session("s")
    running = asyncio.create_task(session.run("Count"))
    with pytest.raises(asyncio.CancelledError):
        await running
    assert ((await session.result()).status, (await verify_store(store)).failures) == ("cancelled", [])


def test_a_script_runs_again_and_again_forks_and_exits_without_closing_anything(postgres_url):
    command = [sys.executable, "-X", "dev", "-W", "error", "-c", SCRIPT, postgres_url]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.splitlines()) == (0, "", ["Heard 1", "Heard 3", "Heard 5"])


async def test_a_connection_still_books_after_its_prepared_statements_were_dropped(store):
    await store.ledger.book("usd", 1, limit=9, since=0, at=1)
    await store._pool.query("DEALLOCATE ALL")
    assert (await store.ledger.book("usd", 1, limit=9, since=0, at=1)).used == 1
