"""What processes hear from one another, and use up between them."""

import asyncio
import gc
import threading

import pytest

from tests.support.postgres import sql
from tests.support.records import MESSAGE, ignore, record
from tests.support.shop import until
from tierline import Knowledge
from tierline.core.events import ReasoningDelta, TextDelta, TextReset, ToolProgress, WarningIssued
from tierline.foundation.stores.postgres import notifications
from tierline.foundation.stores.postgres.listener import PostgresListener
from tierline.foundation.stores.postgres.store import PostgresStore

pytestmark = pytest.mark.slow

END = WarningIssued("The end")
CONNECTED = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'tierline'"


def delta(text, path="run1/turn1"):
    return TextDelta(text, "agent", path=path)


async def drained(store, received):
    store.announce("s", END)
    await until(lambda: END in received)
    return received[: received.index(END)]


async def test_live_events_of_any_size_cross_in_order_and_before_the_append_that_follows_them(store, other):
    events = [delta("same")] * 500 + [delta("é\0🙂" * 20_000), ReasoningDelta("Hm", "agent", path="run1/turn1")]
    events += [TextReset("agent", path="run1/turn1"), ToolProgress("Half", 1, 2, path="run1/turn1/call0"), delta("b")]
    lease = await store.acquire("s", ignore)
    received = []
    async with other.watch("s", received.append):
        for event in events:
            store.announce("s", event)
            store.announce("another", delta("Not for it"))
        await store.append(lease, [record(1)])
        await until(lambda: 1 in received)
    assert received[: len(events) + 1] == [*events, 1]


async def test_text_that_there_is_no_room_for_ends_its_stream_and_no_other(store, other, monkeypatch):
    monkeypatch.setattr(notifications, "MAX_WAITING", 2000)
    received = []
    near = []
    events = [delta("a"), delta("b" * 2000), delta("c"), delta("d", "run1/turn2")]
    async with other.watch("s", received.append), store.watch("s", near.append):
        for event in events:
            store.announce("s", event)
        assert (await drained(store, received), near) == ([events[0], events[3]], [*events, END])


async def test_a_watcher_that_comes_late_gets_text_from_the_next_turn_on(store, other):
    early = []
    late = []
    async with other.watch("s", early.append):
        store.announce("s", delta("a"))
        await until(lambda: early)
        async with other.watch("s", late.append):
            store.announce("s", delta("b"))
            store.announce("s", delta("c", "run1/turn2"))
            assert await drained(store, late) == [delta("c", "run1/turn2")]
    assert early == [delta("a"), delta("b"), delta("c", "run1/turn2"), END]


async def test_after_a_reconnect_inbox_messages_and_appends_are_caught_up_and_text_has_no_hole(
    store, other, postgres_url, monkeypatch
):
    received = []
    woken = []
    back = []
    connect = PostgresListener._connect

    async def held_back(self):
        await until(lambda: back)
        return await connect(self)

    await other.acquire("held", lambda: woken.append(1))
    ((listener,),) = sql(postgres_url, "SELECT backend FROM tierline.holders")
    lease = await store.acquire("s", ignore)
    third = PostgresStore(postgres_url)
    witness = []
    async with other.watch("s", received.append), third.watch("s", witness.append):
        store.announce("s", delta("a"))
        await until(lambda: received)
        monkeypatch.setattr(PostgresListener, "_connect", held_back)
        sql(postgres_url, "SELECT pg_terminate_backend(%s, 30000)", [listener])
        store.announce("s", delta("b"))
        await store.append(lease, [record(1)])
        await third.post("held", MESSAGE)
        await until(lambda: 1 in witness)
        back.append(True)

        await until(lambda: woken and 1 in received)
        store.announce("s", delta("c"))
        assert [one for one in await drained(store, received) if one != 1] == [delta("a")]


async def test_a_watcher_that_raises_and_a_strangers_notification_do_not_break_the_line(store, other, postgres_url):
    received = []
    async with other.watch("bad", lambda _: 1 / 0), other.watch("s", received.append):
        for payload in ("", "1 0 1 ???", "1 0 1 e30=", "a b c d"):
            sql(postgres_url, "SELECT pg_notify(%s, %s)", [notifications.CHANNEL, payload])
        store.announce("bad", delta("a"))
        assert await drained(store, received) == []


async def test_bookings_from_two_processes_at_once_never_pass_the_limit(store, other):
    asked = [(store, other)[n % 2].ledger.book("usd", 1, limit=10, since=0, at=1) for n in range(40)]
    assert sum(booking.number is not None for booking in await asyncio.gather(*asked)) == 10


async def test_inboxes_that_are_read_together_take_one_statement_and_miss_no_letter(store, other, monkeypatch):
    rows = store._pool.rows
    read = []
    entered = threading.Event()
    release = threading.Event()

    async def late(query, values):
        read.append(found := await rows(query, values))
        entered.set()
        await asyncio.to_thread(release.wait)
        return found

    monkeypatch.setattr(store._pool, "rows", late)
    early = asyncio.create_task(store.inbox("a"))
    await until(entered.is_set)
    a = await other.post("a", MESSAGE)
    b = await other.post("b", MESSAGE)
    leaver, *readers = (asyncio.create_task(store.inbox(id)) for id in "aabc")
    await asyncio.sleep(0)
    leaver.cancel()
    release.set()

    assert (await asyncio.gather(early, *readers), len(read)) == ([{}, {a: MESSAGE}, {b: MESSAGE}, {}], 2)


async def test_a_store_that_nothing_refers_to_hangs_up(postgres_url):
    store = PostgresStore(postgres_url)
    await store.release(await store.acquire("s", ignore))
    assert len(sql(postgres_url, CONNECTED)) == 2
    del store
    gc.collect()
    await until(lambda: not sql(postgres_url, CONNECTED))


async def test_two_folders_in_one_database_keep_their_passages_apart(postgres_url, tmp_path):
    for name in ("payroll", "handbook"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(f"Café rules of the {name}")
    both = [Knowledge(tmp_path / name, embedder=None, store=postgres_url) for name in ("payroll", "handbook")]
    await asyncio.gather(*(one.index() for one in both))

    found = [[passage.text for passage in await one.search("CAFES")] for one in both]
    assert found == [["Café rules of the payroll"], ["Café rules of the handbook"]]
