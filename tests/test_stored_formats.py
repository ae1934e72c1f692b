"""What a release stored opens whole in every later one.

To keep the store of a new format: python -m tests.test_stored_formats tests/fixtures/store-N.db
For a new type, version or field of an event, add a line to events-1.jsonl in which no field has its default.
"""

import asyncio
import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import pytest

from tests.support import released_sessions, released_strategies
from tests.support.shop import Shop
from tierline import Agent, Policy
from tierline.core.events import STORED_EVENT_TYPES
from tierline.core.memory import MemoryNote
from tierline.core.records import decode_event
from tierline.foundation.stores import archive, open_store
from tierline.foundation.stores.sqlite.database_file import MIGRATIONS
from tierline.orchestration.admin.admin import Admin
from tierline.stores import SignalWaiter, StoredSignal
from tierline.testing import Scripted, call, replay

FIXTURES = Path(__file__).with_name("fixtures")
STORES = sorted(FIXTURES.glob("store-*.db"))
EVENTS = [json.loads(line) for line in (FIXTURES / "events-1.jsonl").read_text("utf-8").splitlines()]
NOTE = MemoryNote(2, "Orders from the Zürich depot.", datetime(2026, 12, 1, 9, 30, tzinfo=UTC))
LATER = datetime(2126, 12, 1, 9, 30, 0, 250, tzinfo=UTC)
WAITERS = [(address, SignalWaiter("restock", "9f2c", f"run2/{address}")) for address in ("assigned", "awaited")]
SIGNALS = [
    StoredSignal("evt-1", "pending", "north", "bank", '{"value":"Zürich"}'.encode(), LATER),
    StoredSignal("evt-2", "pending", "north", "bank", None, LATER),
    StoredSignal("evt-3", "assigned", None, "carrier", b'{"value":3}', LATER, WAITERS[0][1]),
]


def manager(shop, store):
    buyer = Agent(Scripted(call("order", sku="A-17", units=43), "Ordered."), name="buyer", tools=[shop.order])
    model = Scripted(call("stock", sku="A-17"), "Seven.", call("buyer", task="Order 43 of A-17"), "Topped up.")
    return Agent(model, name="manager", tools=[shop.stock, buyer], policy=Policy(ask=["order"]), store=store)


async def keep(target):
    """Write a store with notes, a finished run and one that waits in a subagent, and its events as JSON beside it.

    It also has a tenant with a note, a run that waits and an erased session, and a mailbox with signals and waiters.
    """
    with tempfile.TemporaryDirectory() as scratch:
        session = manager(Shop(), f"{scratch}/runs.db").session("restock")
        await session.run("How many A-17?", user="clerk")
        await session.run("Top it up to 50, s'il vous plaît")
        lines = [json.dumps(event.to_dict(), ensure_ascii=False) for event in await session.events()]
        notes = open_store(f"{scratch}/runs.db").notes
        await notes.remove("clerk", await notes.add("clerk", "first", "Orders from Basel.", NOTE.written))
        await notes.add("clerk", "second", NOTE.text, NOTE.written)
        await notes.add(None, "third", "Closed on Sundays.", NOTE.written)
        north = Admin(f"{scratch}/runs.db", "north")
        for id in ("north-erased", "north-restock"):
            theirs = manager(Shop(), f"{scratch}/runs.db").session(id)
            await theirs.run("How many A-17?", user="clerk", tenant="north")
            await theirs.run("Top it up to 50", user="clerk", tenant="north")
        await north.erase("north-erased", reason="On request", by="manager")
        await north.add_note("clerk", "Orders from Oslo.")
        mailbox = open_store(f"{scratch}/runs.db").signals
        for address, waiter in WAITERS:
            await mailbox.add_waiter(address, waiter)
        for signal in SIGNALS:
            await mailbox.add(signal, NOTE.written)
        with closing(sqlite3.connect(f"{scratch}/runs.db")) as source:
            source.execute("VACUUM INTO ?", (str(target),))
    target.with_suffix(".jsonl").write_text("\n".join(lines) + "\n", "utf-8")


def holds(now, then):
    """Whether all that was stored is still there. A later release may show more."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


async def check_stored_tenants(where, shop, *, has_north):
    """Sessions from before tenants have none, and north's paused run goes on as north's."""
    store = open_store(where)
    assert [found.session for found in await store.tenant_sessions(None, 9, asking=True)] == ["restock"]
    north = Admin(store, "north")
    if not has_north:
        await manager(shop, store).run("How many A-17?", session="new", tenant="north")
        assert [found.session for found in await north.sessions()] == ["new"]
        return
    session = manager(shop, store).session("north-restock")
    await session.answer("q1", approve=True)
    assert (await session.resume()).output == "Topped up."
    listed = [(found.session, found.status) for found in await north.sessions()]
    assert sorted(listed) == [("north-erased", "erased"), ("north-restock", "completed")]
    assert [row.session for row in (await north.cost()).rows] == ["north-erased", "north-restock"]
    assert [note.text for note in await north.notes("clerk")] == ["Orders from Oslo."]


async def check_stored_mailbox(where, *, has_signals):
    """A store from before signals has an empty mailbox that works. In a later one, each signal finds its waiter."""
    mailbox = open_store(where).signals
    now = NOTE.written
    assert (await mailbox.entries(), await mailbox.waiters()) == ((SIGNALS, WAITERS) if has_signals else ([], []))
    assert await mailbox.deliverable(now, 9) == (["assigned"] if has_signals else [])

    assert await mailbox.add(SIGNALS[0], now) is not has_signals
    await mailbox.add_waiter("pending", waiter := SignalWaiter("new", "77aa", "run1/payment"))
    await mailbox.add_waiter(*WAITERS[1])
    await mailbox.add(awaited := SIGNALS[0]._replace(address="awaited"), now)

    assert await mailbox.assign("pending", now) == [SIGNALS[0]._replace(waiter=waiter)]
    assert await mailbox.assign("awaited", now) == [awaited._replace(waiter=WAITERS[1][1])]


def test_every_field_of_every_stored_event_is_in_a_fixture():
    kept = {(event["type"], event["version"], field) for event in EVENTS for field in event["payload"]}
    today = {
        (name, kind.version, field) for name, kind in STORED_EVENT_TYPES.items() for field in kind.__struct_fields__
    }

    assert {field for _, _, field in today - kept} == {"seq", "at", "path", "actor", "result"}  # Not in a payload.


@pytest.mark.parametrize("stored", EVENTS, ids=lambda event: event["type"])
def test_a_stored_event_keeps_every_field(stored):
    event = decode_event(stored["type"], stored["version"], json.dumps(stored["payload"]).encode())

    assert holds(json.loads(msgspec.json.encode(event)), stored["payload"])


def test_every_format_has_a_store():
    assert [store.stem for store in STORES] == [f"store-{version}" for version in range(1, len(MIGRATIONS) + 1)]


@pytest.mark.parametrize("store", STORES, ids=lambda store: store.stem)
async def test_a_stored_session_opens_whole_and_its_paused_run_goes_on(store, shop, tmp_path):
    session = manager(shop, shutil.copy(store, tmp_path)).session("restock")
    stored = [json.loads(line) for line in store.with_suffix(".jsonl").read_text("utf-8").splitlines()]
    assert holds([event.to_dict() for event in await session.events()], stored)

    (question,) = await session.questions()
    await session.answer(question.id, approve=True)

    assert ((await session.resume()).output, shop.orders, shop.lookups) == ("Topped up.", [("A-17", 43)], [])


@pytest.mark.parametrize("store", STORES, ids=lambda store: store.stem)
async def test_stored_notes_keep_their_owners_and_a_forgotten_one_stays_forgotten(store, tmp_path):
    notes = open_store(shutil.copy(store, tmp_path)).notes

    assert await notes.add("clerk", "first", "Orders from Basel.", NOTE.written) == 1
    assert (await notes.read("clerk"), await notes.read(None)) == (
        [NOTE],
        [MemoryNote(1, "Closed on Sundays.", NOTE.written)],
    )


@pytest.mark.parametrize("store", STORES, ids=lambda store: store.stem)
async def test_a_stored_session_keeps_its_tenant_or_has_none(store, shop, tmp_path):
    await check_stored_tenants(shutil.copy(store, tmp_path), shop, has_north=store.stem not in ("store-1", "store-2"))


@pytest.mark.parametrize("store", STORES, ids=lambda store: store.stem)
async def test_a_stored_mailbox_keeps_its_signals_and_waiters(store, tmp_path):
    await check_stored_mailbox(shutil.copy(store, tmp_path), has_signals=store not in STORES[:3])


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("approvals-*/*.jsonl")), ids=lambda file: file.stem)
def test_an_export_with_defaults_a_repeat_or_a_fork_replays(file):
    replay(file, released_sessions.agents([])[file.stem])


@pytest.mark.parametrize("name", released_strategies.agents())
async def test_a_stored_run_of_each_strategy_goes_on(name):
    agent = released_strategies.agents()[name]
    id, records = archive.read_archive(FIXTURES / f"strategies-06fc7a2/{name}.stopped.jsonl")
    await agent.store.append(lease := await agent.store.acquire(id, lambda: None), records)
    await agent.store.release(lease)
    _, finished = archive.read_archive(FIXTURES / f"strategies-06fc7a2/{name}.finished.jsonl")

    result = await released_strategies.finish(agent.session(id))

    assert (result.status, result.to_dict()["output"]) == ("completed", json.loads(finished[-1].payload)["output"])


@pytest.mark.parametrize("name", released_strategies.agents())
def test_an_export_of_each_strategy_replays(name):
    replay(FIXTURES / f"strategies-06fc7a2/{name}.finished.jsonl", released_strategies.agents()[name])


@pytest.mark.parametrize(("rush", "orders", "questions"), [(False, [("A", False)], 0), (True, [], 1)])
async def test_a_stored_approval_counts_unless_a_default_has_changed(rush, orders, questions):
    agent = released_sessions.agents(made := [], rush=rush)["approved"]
    id, records = archive.read_archive(FIXTURES / "approvals-06fc7a2/approved.jsonl")
    await agent.store.append(lease := await agent.store.acquire(id, lambda: None), records)
    await agent.store.release(lease)

    result = await agent.session(id).resume()

    assert (made, len(result.questions)) == (orders, questions)


if __name__ == "__main__":
    asyncio.run(keep(Path(sys.argv[1])))
