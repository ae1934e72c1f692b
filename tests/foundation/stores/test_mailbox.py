"""What the mailbox's contract cannot show: limits, other processes, cost, the disk, pruning and copies."""

import json
import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.minimal_store import MinimalStore
from tests.support.records import NOON
from tierline import Admin, Agent
from tierline.core import signals
from tierline.errors import UsageError
from tierline.foundation.stores import open_store
from tierline.foundation.stores.sqlite import database_file
from tierline.orchestration.admin.retention import FINISHED_STATUSES, prune_sessions
from tierline.orchestration.admin.store_copy import copy_signals
from tierline.stores import InMemoryStore, SignalWaiter, StoredSignal
from tierline.testing import Scripted

TOMORROW = NOON + timedelta(days=1)
FAR = datetime(2200, 1, 1, tzinfo=UTC)
PAST = datetime(2000, 1, 1, tzinfo=UTC)
POSTGRES = pytest.param("postgres", marks=pytest.mark.slow)

# For each address that it is given, it adds a signal or a waiter, and prints the pairs that it then sees.
CLIENT = """
import asyncio, json, sys
from datetime import UTC, datetime, timedelta
from tierline.foundation.stores import open_store
from tierline.stores import SignalWaiter, StoredSignal

async def main(where, name):
    mailbox = open_store(where).signals
    now = datetime.now(UTC)
    for address in map(str.strip, sys.stdin):
        if name.startswith("sender"):
            await mailbox.add(StoredSignal(name, address, None, "bank", b"{}", now + timedelta(days=1)), now)
        else:
            await mailbox.add_waiter(address, SignalWaiter(name, "9f2c", "payment"))
        print(json.dumps([(one.id, one.waiter.session) for one in await mailbox.assign(address, now)]), flush=True)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture(params=["memory", "sqlite", POSTGRES])
def where(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return ":memory:" if request.param == "memory" else str(tmp_path / "s.db")


@pytest.fixture
def store(where):
    return open_store(where)


def signal(id, address="a", **fields):
    return StoredSignal(id, address, None, "bank", b"{}", FAR)._replace(**fields)


def waiter(session):
    return SignalWaiter(session, "9f2c", "payment")


@pytest.mark.parametrize(("limit", "value"), [("MAX_MAILBOX_SIGNALS", 2), ("MAX_MAILBOX_BYTES", 4)])
async def test_a_tenant_has_room_again_when_a_signal_is_delivered_or_removed_or_expires(
    store, monkeypatch, limit, value
):
    monkeypatch.setattr(signals, limit, value)
    mailbox = store.signals

    async def add_until_full(ids, now):
        *fitting, refused = ids
        for id in fitting:
            assert await mailbox.add(signal(id, id, expires=now + timedelta(days=1)), now)
        with pytest.raises(UsageError, match="have reached the limit"):
            await mailbox.add(signal(refused, refused), now)

    await add_until_full("abc", NOON)
    assert not await mailbox.add(signal("a", "a"), NOON)
    assert await mailbox.add(signal("a", "theirs", tenant="north"), NOON)
    for _ in range(2):
        await mailbox.mark_delivered("a", "a")
    await add_until_full("cd", NOON)
    await add_until_full("bde", TOMORROW)
    assert await mailbox.remove_expired(TOMORROW + timedelta(days=1)) == 2
    await add_until_full("fgh", NOON)
    await mailbox.remove("f", "f")
    await add_until_full("hi", NOON)


@pytest.mark.parametrize("where", ["sqlite", POSTGRES], indirect=True)
async def test_expired_signals_are_removed_in_as_many_batches_as_it_takes(store, monkeypatch):
    monkeypatch.setattr(sys.modules[type(store.signals).__module__], "DELETE_BATCH_SIZE", 2)
    for id in "12345":
        await store.signals.add(signal(id, tenant=id, expires=TOMORROW), NOON)
    await store.signals.mark_delivered("a", "1")

    assert (await store.signals.remove_expired(TOMORROW), await store.signals.entries()) == (4, [])


@pytest.mark.slow
@pytest.mark.parametrize("where", ["sqlite", "postgres"], indirect=True)
def test_processes_that_race_miss_no_pair_and_never_share_a_signal(where):
    names = ["sender1", "sender2", "waiter1", "waiter2"]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        commands = [[sys.executable, "-c", CLIENT, where, name] for name in names]
        clients = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        for address in range(60):
            for client in clients:
                print(address, file=client.stdin, flush=True)
            pairs = {tuple(pair) for client in clients for pair in json.loads(client.stdout.readline())}

            assert sorted(name for pair in pairs for name in pair) == names


async def test_sqlite_syncs_a_signal_its_repeat_and_a_waiter_before_it_returns(tmp_path, monkeypatch):
    synced = []
    sync = database_file.sync
    monkeypatch.setattr(database_file, "sync", lambda path: synced.append(sync(path)))
    mailbox = open_store(tmp_path / "s.db").signals

    await mailbox.add(signal("1"), NOON)
    await mailbox.add(signal("1"), NOON)
    await mailbox.add_waiter("a", waiter("x"))

    assert len(synced) == 3


async def test_sqlite_does_no_more_work_in_a_fuller_mailbox(tmp_path, monkeypatch):
    monkeypatch.setattr(database_file, "sync", lambda path: None)
    store = open_store(tmp_path / "s.db")
    mailbox = store.signals

    async def instructions_after_adding(numbers):
        for id in map(str, numbers):
            await mailbox.add_waiter(f"awaited{id}", waiter(id))
            await mailbox.add_waiter("awaited", waiter(id))
            await mailbox.add(signal(id, "delivered", payload=None), NOON)
            await mailbox.add(signal(id, "unclaimed"), NOON)
        steps = []
        store._connection.db.set_progress_handler(lambda: steps.append(1), 1)
        assert await mailbox.deliverable(NOON, 100) == []
        for address in ("awaited", "delivered", "unclaimed"):
            await mailbox.add(signal(f"new{id}", address), NOON)
            await mailbox.add_waiter(address, waiter("new"))
            (assigned,) = await mailbox.assign(address, NOON)
            await mailbox.mark_delivered(address, assigned.id)
            await mailbox.remove_waiter(address, waiter("new"))
        await mailbox.remove_expired(NOON)
        store._connection.db.set_progress_handler(None, 1)
        return len(steps)

    few = await instructions_after_adding(range(5))
    assert await instructions_after_adding(range(5, 300)) < few + 100


async def test_erasing_a_user_leaves_no_payload_of_their_signals_or_of_a_delivered_one_in_the_files(tmp_path):
    store = open_store(tmp_path / "s.db")
    await Agent(Scripted("Hello."), store=store).run("Hi", session="x", user="clerk")
    await store.signals.add_waiter("a", waiter("x"))
    for id in ("assigned", "delivered", "unclaimed"):
        await store.signals.add(signal(id, payload=f"{id} secret ".encode() * 1000), NOON)
    await store.signals.assign("a", NOON)
    await store.signals.mark_delivered("a", "delivered")

    await Admin(store).erase_user("clerk", reason="On request")

    # Another process reads them, since to close a file here would drop SQLite's locks on it.
    files = subprocess.check_output(["cat", *(file for file in tmp_path.glob("s.db*") if file.is_file())])
    assert [word in files for word in (b"assigned secret", b"delivered secret", b"unclaimed secret")] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(("dry_run", "left"), [(False, ["current"]), (True, ["expired", "current"])])
async def test_pruning_removes_expired_signals(dry_run, left):
    store = InMemoryStore()
    await store.signals.add(signal("expired", expires=PAST), PAST)
    await store.signals.add(signal("current"), PAST)

    assert [one async for one in prune_sessions(store, (), FINISHED_STATUSES, None, dry_run=dry_run)] == []

    assert [one.id for one in await store.signals.entries()] == left


async def test_a_copy_keeps_order_and_assignments_and_a_repeat_brings_what_was_delivered(store):
    source = InMemoryStore()
    for session in "yx":
        await source.signals.add_waiter("a", waiter(session))
    await source.signals.add_waiter("b", waiter("w"))
    await source.signals.add(signal("assigned in time", expires=PAST + timedelta(days=1)), PAST)
    for id in "321":
        await source.signals.add(signal(id, tenant="north"), PAST)
    await source.signals.assign("a", PAST)
    await source.signals.mark_delivered("a", "1")
    await source.signals.add(signal("expired", expires=PAST), PAST)

    async def check_copy(undelivered):
        assert await copy_signals(source, store) == undelivered
        assert await store.signals.entries() == [one for one in await source.signals.entries() if one.id != "expired"]
        assert await store.signals.waiters() == await source.signals.waiters()

    await check_copy(3)
    await source.signals.mark_delivered("a", "3")
    await source.signals.add(signal("4", "b"), PAST)
    await check_copy(3)


async def test_a_copied_signal_whose_waiter_has_another_is_free(store):
    for id in "12":
        await store.signals.add(signal(id, waiter=waiter("x")), NOON)

    assert await store.signals.entries() == [signal("1", waiter=waiter("x")), signal("2")]


async def test_a_copy_into_a_store_without_a_mailbox_never_drops_a_signal_in_silence():
    source = InMemoryStore()
    assert await copy_signals(source, MinimalStore()) == await copy_signals(MinimalStore(), source) == 0

    await source.signals.add(signal("1"), NOON)
    with pytest.raises(UsageError, match="MinimalStore needs `signals`"):
        await copy_signals(source, MinimalStore())
