"""A damaged row harms only what it belongs to."""

import asyncio
import random
import sqlite3
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.postgres import sql
from tests.support.records import MESSAGE, NOON, ignore
from tests.support.tenant_sessions import chat
from tierline import Agent, Caller, Context, Hub, workflow
from tierline.core.errors import StoreError
from tierline.core.events import EPOCH
from tierline.core.memory import MemoryNote
from tierline.core.store import all_session_ids
from tierline.foundation.stores import corruption
from tierline.foundation.stores.postgres.store import PostgresStore
from tierline.foundation.stores.sqlite import store as sqlite
from tierline.foundation.stores.sqlite.store import SqliteStore
from tierline.orchestration.admin.retention import erase_session
from tierline.testing import Scripted

IDS = ["a", "b", "c"]
NEXT_WEEK = datetime.now(UTC) + timedelta(days=7)


def cases(sqlite_changes, postgres_changes):
    slow = [pytest.param("postgres", change, marks=pytest.mark.slow) for change in postgres_changes]
    return pytest.mark.parametrize(
        ("store", "change"), [("sqlite", change) for change in sqlite_changes] + slow, indirect=["store"]
    )


@pytest.fixture
def store(request, tmp_path):
    corruption.warn_once.cache_clear()
    if getattr(request, "param", None) == "postgres":
        return PostgresStore(request.getfixturevalue("postgres_url"))
    return SqliteStore(tmp_path / "s.db")


def update(store, table, change, where):
    if isinstance(store, PostgresStore):
        sql(store.address.url, f"UPDATE tierline.{table} SET {change} WHERE {where}")
        return
    with closing(sqlite3.connect(store.path, isolation_level=None)) as db:
        db.execute(f"UPDATE {table} SET {change} WHERE {where}")


@workflow
async def remind(ctx: Context, text: str) -> str:
    await ctx.sleep("wait", 3600)
    return text


async def three_sleepers(store):
    async with Hub(Agent(Scripted(), name="clock", strategy=remind, store=store)) as hub:
        for id in IDS:
            await hub.send(Caller("clerk"), id, "Wake up")
            while (await store.summary(id)).status != "waiting" or await store.held(id):
                await asyncio.sleep(0.005)
    return [await store.summary(id) for id in IDS]


async def paged(store):
    found = []
    while page := await store.sessions(1, before=(found[-1].updated, found[-1].session) if found else None):
        found += page
    return found[::-1]


@cases(
    [
        *(f"updated = {value}" for value in ("NULL", "7", "x'ff'", "''", "replace(updated, '-', ',')")),
        *(f"updated = {value}" for value in ("substr(updated, 1, 19)", "'0001-01-01T00:00:00+23:00'")),
        *(f"due = {value}" for value in ("7", "''", "x'00'", "'never'", "'2999.01-01'")),
        *(f"status = {value}" for value in ("NULL", "x'ff'", "CAST(x'ff' AS TEXT)")),
        *(f"questions = {value}" for value in ("'many'", "1.5", "-1")),
        *(f"{column} = CAST({column} AS BLOB)" for column in ("name", "agent", "goal", "owner")),
        "name = CAST(x'62ff' AS TEXT)",
        "agent = NULL",
    ],
    [
        *(f"updated = {value}" for value in ("'infinity'", "'-infinity'", "'20026-01-01'")),
        *(f"due = {value}" for value in ("'infinity'", "'-infinity'", "'0044-03-15 BC'")),
        *(f"{column} = NULL" for column in ("agent", "status", "questions")),
        r"name = '\x62ff'",
    ],
)
@pytest.mark.parametrize("met_by", ["sessions", "due"])
async def test_a_damaged_listing_row_is_mended_from_the_journal_and_reported_once(store, change, met_by, caplog):
    summaries = await three_sleepers(store)
    update(store, "sessions", change, "name = 'b'")

    if met_by == "due":
        assert await store.due(["clock"], NEXT_WEEK, 9) == summaries
    # The repaired row may belong on a page that has been read already.
    assert [one.session for one in await paged(store) if one.session != "b"] == ["a", "c"]
    assert await paged(store) == summaries
    assert [await store.summary(id) async for id in all_session_ids(store)] == summaries
    assert ["is damaged" in message for message in caplog.messages] == [True]


@cases(["updated = NULL", "due = 'never'"], ["updated = NULL", "due = 'infinity'"])
async def test_a_damaged_sessions_own_summary_is_mended_too(store, change):
    summaries = await three_sleepers(store)
    update(store, "sessions", change, "name = 'b'")
    assert await store.summary("b") == summaries[1]


@cases(
    ["tenant = CAST('south' AS BLOB)", "tenant = x''", "tenant = CAST(x'ff' AS TEXT)", "tenant = char(0)"],
    [r"tenant = '\xff'"],
)
async def test_a_damaged_tenant_is_mended_from_the_journal_of_a_session_a_fork_and_an_erased_one(store, change):
    await (await chat(store, "a", "north")).fork(id="b")
    await chat(store, "c", None)
    await erase_session(store, "a", by="manager", reason="On request")
    summaries = await store.sessions(9)
    update(store, "sessions", change, "true")

    assert [await store.tenant_sessions(tenant, 9) for tenant in ("south", None)] == [[], []]
    assert (await store.summary("b")).tenant == "north"
    assert await store.sessions(9) == summaries


@cases(["tenant = x'ff'"], [r"tenant = '\xff'"])
async def test_a_tenant_that_the_journal_cannot_tell_is_never_guessed(store, change):
    await chat(store, "a", "north")
    await chat(store, "b", "north")
    update(store, "sessions", change, "name = 'a'")
    update(store, "events", "payload = 'x'", "seq = 1")

    assert [summary.session for summary in await store.sessions(9)] == ["b"]
    assert await store.tenant_sessions(None, 9) == []
    with pytest.raises(StoreError, match="damaged in both its listing and its journal"):
        await store.summary("a")


@cases(["name = CAST(x'6280' AS TEXT)"], [r"name = '\x6280'"])
async def test_an_unreadable_name_is_passed_over_in_pages_of_ids(store, change, monkeypatch):
    await three_sleepers(store)
    update(store, "sessions", change, "name = 'b'")
    monkeypatch.setattr("tierline.core.store.IDS_PAGE", 1)
    assert [id async for id in all_session_ids(store)] == ["a", "c"]


@pytest.mark.parametrize("change", ["epoch = 'x'", "epoch = 9223372036854775807", "holder = x'00'", "holder = '../a'"])
async def test_a_session_whose_lease_is_damaged_can_be_taken(store, change):
    summaries = await three_sleepers(store)
    update(store, "sessions", change, "name = 'b'")

    assert await store.due(["clock"], NEXT_WEEK, 9) == summaries
    assert type((await store.acquire("b", ignore)).epoch) is int


async def test_a_row_that_cannot_be_mended_just_now_is_left_out_of_listings(store, monkeypatch):
    first, _, last = await three_sleepers(store)
    update(store, "sessions", "updated = 'noon'", "name = 'b'")
    monkeypatch.setattr(sqlite, "SHORT_BUSY_SECONDS", 0)
    with closing(sqlite3.connect(store.path, isolation_level=None)) as locker:
        locker.execute("BEGIN IMMEDIATE")

        assert (await paged(store), await store.due(["clock"], NEXT_WEEK, 2)) == ([first, last], [first, last])
        with pytest.raises(StoreError, match="locked"):
            await store.summary("b")


@cases(["type = CAST(type AS BLOB)", "version = 'one'", "actor = CAST(actor AS BLOB)", "payload = payload || ''"], [])
async def test_an_inbox_message_comes_back_with_the_right_types(store, change, caplog):
    number = await store.post("s", MESSAGE)
    update(store, "inbox", change, "true")
    assert ([await store.inbox("s") for _ in range(2)], len(caplog.messages)) == ([{number: MESSAGE}] * 2, 1)


@cases(["amount = 'x'", "amount = 9e999", "amount = -50"], ["amount = 'NaN'", "amount = 'infinity'", "amount = -50"])
async def test_a_damaged_amount_counts_as_nothing(store, change, caplog):
    for _ in range(3):
        await store.ledger.book("usd", 1, limit=9, since=0, at=5)
    update(store, "ledger", change, "number = 2")

    assert [(await store.ledger.book("usd", 0, limit=9, since=0, at=5)).used for _ in range(2)] == [2, 2]
    assert ([entry.amount for entry in await store.ledger.entries()], len(caplog.messages)) == ([1, 0, 1, 0, 0], 1)


@cases(["at = 'x'", "at = x'ff'", "at = 9e999"], ["at = 'NaN'", "at = 'infinity'"])
async def test_an_entry_with_a_damaged_time_counts_for_one_more_span(store, change):
    await store.ledger.book("calls", 1, limit=1, since=0, at=60)
    update(store, "ledger", change, "true")

    refused = await store.ledger.book("calls", 1, limit=1, since=0, at=60)
    assert (refused.number, type(refused.oldest)) == (None, float)
    for at in range(121, 5000, 61):  # Far enough to merge it.
        assert (await store.ledger.book("calls", 1, limit=1, since=at - 60, at=at)).number


@cases(["written = 'x'", "written = NULL", "written = x'ff', text = CAST(text AS BLOB)"], ["written = NULL"])
async def test_a_damaged_note_keeps_its_text_and_hides_no_other(store, change, caplog):
    for text in ("Tea.", "Gin."):
        await store.notes.add("clerk", text, text, NOON, "the web")
    update(store, "notes", change, "number = 1")

    notes = [MemoryNote(2, "Gin.", NOON, "the web"), MemoryNote(1, "Tea.", EPOCH, "the web")]
    assert await store.notes.read("clerk") == notes
    assert ([note for *_, note in await store.notes.entries()], len(caplog.messages)) == (notes[::-1], 1)


@cases(
    ["embedding = x'00'", "embedding = 'abcdefgh'", "embedding = x'0000c07f0000c07f'", "number = 'one'"],
    ["embedding = '{1}'", "embedding = '{NaN, 0}'", "embedding = '{NULL, 0}'", "embedding = NULL"],
)
async def test_a_damaged_vector_counts_as_none(store, change):
    for text in ("Tea.", "Gin."):
        await store.notes.add("clerk", text, text, NOON)
    await store.notes.keep_vectors("clerk", "flat", {1: [1.0, 0.0], 2: [1.0, 0.0]})
    update(store, "notes", change, "number = 1")

    assert await store.notes.cosines("clerk", "flat", [1.0, 0.0]) == {2: 1}
    assert await store.notes.add("clerk", "key", "Milk.", NOON) == 3


@pytest.mark.slow
async def test_whatever_byte_of_the_file_is_damaged_only_a_store_error_is_raised(store, tmp_path):
    await three_sleepers(store)
    await store.post("a", MESSAGE)
    await store.notes.add("clerk", "key", "Tea.", NOON)
    await store.ledger.book("usd", 1, limit=9, since=0, at=5)
    await store.reclaim()
    with closing(sqlite3.connect(store.path)) as db:
        sound = db.serialize()
    used = [place for place, byte in enumerate(sound) if byte]
    chance = random.Random(1)
    for trial in range(400):
        data = bytearray(sound)
        data[chance.choice(used)] ^= 1 << chance.randrange(8)
        (tmp_path / f"{trial}.db").write_bytes(data)
        damaged = SqliteStore(tmp_path / f"{trial}.db")
        for operation in (
            damaged.sessions(9),
            damaged.due(["clock"], NEXT_WEEK, 9),
            damaged.ids("", 9),
            damaged.summary("b"),
            damaged.read_page("b", 0, 999),
            damaged.held("b"),
            damaged.inbox("a"),
            damaged.notes.entries(),
            damaged.notes.add("clerk", "another", "Gin.", NOON),
            damaged.ledger.book("usd", 1, limit=9, since=0, at=5),
        ):
            with suppress(StoreError):
                await operation
        damaged._connection.disconnect()
