"""What every store must do."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta, timezone

import pytest

from tests.support.records import LETTER, NOON, ignore, record
from tests.support.shop import until
from tierline import SessionBusyError
from tierline.core.errors import StoreError
from tierline.core.events import TextDelta, TextReset, ToolProgress
from tierline.core.limits import MAX_INBOX
from tierline.core.memory import MAX_NOTES, MemoryNote
from tierline.core.store import SessionSummary, all_session_ids, read_page
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.foundation.stores.postgres.store import PostgresStore
from tierline.foundation.stores.sqlite.store import SqliteStore
from tierline.foundation.system.concurrency import run_in_thread


@pytest.fixture(
    params=["memory", "sqlite", "sqlite, two connections", pytest.param("postgres", marks=pytest.mark.slow)]
)
def stores(request, tmp_path):
    """A store, and the same store as another client sees it."""
    if request.param == "postgres":
        url = request.getfixturevalue("postgres_url")
        return PostgresStore(url), PostgresStore(url)
    first = InMemoryStore() if request.param == "memory" else SqliteStore(tmp_path / "a folder?" / "s#1.db")
    return first, SqliteStore(first.path) if "two" in request.param else first


async def test_records_come_back_whole_in_order_and_apart_from_other_sessions(stores):
    store, other = stores
    one, two = await store.acquire("one", ignore), await store.acquire("two", ignore)
    await store.append(one, [record(1), record(2).erased()])
    await store.append(two, [record(1)])
    await store.append(one, [record(3)])
    await store.sync()

    assert await other.read("one") == [record(1), record(2).erased(), record(3)]
    assert (await other.read("one", after=2), await other.read("two"), await other.read("none")) == (
        [record(3)],
        [record(1)],
        [],
    )


async def test_one_holder_at_a_time(stores):
    store, other = stores
    assert not await other.held("s")
    lease = await store.acquire("s", ignore)
    assert await other.held("s")
    with pytest.raises(SessionBusyError):
        await other.acquire("s", ignore)

    await store.release(lease)
    assert not await other.held("s")
    assert (await other.acquire("s", ignore)).epoch > lease.epoch


async def test_of_many_threads_only_one_gets_the_lease(stores):
    start = threading.Barrier(8)

    def compete(store):
        start.wait()
        try:
            return asyncio.run(store.acquire("s", ignore))
        except SessionBusyError:
            return None

    leases = await asyncio.gather(*(run_in_thread(lambda n=n: compete(stores[n % 2])) for n in range(8)))
    assert sum(lease is not None for lease in leases) == 1


@pytest.mark.parametrize("loss", ["released", "taken over"])
async def test_a_lease_that_has_ended_changes_nothing(stores, loss):
    store, other = stores
    lease = await store.acquire("s", ignore)
    number = await store.post("s", LETTER)
    await (store.release(lease) if loss == "released" else other.acquire("s", ignore, force=True))

    with pytest.raises(StoreError, match="taken over"):
        await store.append(lease, [record(1)], taken=[number])
    await store.release(lease)

    assert (await other.read("s"), await other.inbox("s")) == ([], {number: LETTER})
    assert await other.held("s") == (loss == "taken over")


async def test_a_letter_wakes_the_holder_and_leaves_the_inbox_with_the_append_that_takes_it(stores):
    store, other = stores
    woken = threading.Event()
    lease = await store.acquire("s", woken.set)

    first, second = await other.post("s", LETTER), await other.post("s", LETTER._replace(actor="b"))
    assert await asyncio.to_thread(woken.wait, 30)
    assert (list(await store.inbox("s")), await store.inbox("another")) == ([first, second], {})

    await store.append(lease, [record(1)], taken=[first, second])
    assert await other.inbox("s") == {}
    assert await other.post("s", LETTER) > second
    await store.release(lease)


async def test_an_inbox_is_bounded(stores):
    store, _ = stores
    for _ in range(MAX_INBOX):
        await store.post("s", LETTER)
    with pytest.raises(ValueError, match="messages waiting"):
        await store.post("s", LETTER)


async def test_sessions_are_listed_by_their_last_summary_newest_first(stores):
    store, other = stores
    start = datetime(2026, 1, 1, tzinfo=UTC)
    summaries = [
        SessionSummary(name, "agent", "goal", "running", start + timedelta(seconds=n / 2))
        for n, name in enumerate("abca")
    ]
    await store.acquire("never written", ignore)
    for summary in summaries:
        lease = await store.acquire(summary.session, ignore)
        await store.append(lease, [], summary=summary)
        await store.append(lease, [])
        await store.release(lease)

    assert await other.sessions(10) == [summaries[3], summaries[2], summaries[1]]
    assert await other.sessions(1) == [summaries[3]]


async def test_notes_come_back_whole_the_last_first_and_only_to_their_user(stores):
    store, other = stores
    users = [None, "", "None", "NULL", "ada", "Ada", "ada ", "%", "1", "01"]
    for user in users:
        assert [await store.notes.add(user, key, f"{key} é\0 {user!r}", NOON) for key in "ab"] == [1, 2]

    for user in users:
        assert await other.notes.read(user) == [
            MemoryNote(2, f"b é\0 {user!r}", NOON),
            MemoryNote(1, f"a é\0 {user!r}", NOON),
        ]
    assert await other.notes.read("bob") == []


async def test_a_key_or_a_text_adds_one_note_and_a_key_never_brings_back_a_removed_one(stores):
    store, other = stores
    assert await store.notes.add("ada", "key", "Tea.", NOON) == 1
    assert await other.notes.add("ada", "key", "Coffee.", NOON) == 1
    assert await other.notes.add("ada", "another", "Tea.", NOON) == 1

    await store.notes.remove("ada", 1)
    assert (await other.notes.add("ada", "key", "Tea.", NOON), await other.notes.read("ada")) == (1, [])
    assert [await other.notes.add("ada", key, "Tea.", NOON) for key in ("a third", "key")] == [2, 1]


async def test_removing_a_note_says_the_same_twice_and_reaches_nobody_elses(stores):
    store, other = stores
    await store.notes.add("ada", "key", "Tea.", NOON)

    strangers = [(None, 1), ("bob", 1), ("ada", 0), ("ada", 2), ("ada", -1), ("ada", 10**30)]
    assert not any([await other.notes.remove(user, number) for user, number in strangers])
    assert await store.notes.read("ada") == [MemoryNote(1, "Tea.", NOON)]
    assert ([await other.notes.remove("ada", 1) for _ in range(2)], await store.notes.read("ada")) == ([True, True], [])


async def test_a_notes_vector_is_compared_only_for_its_user_and_recipe_and_goes_when_the_note_does(stores):
    store, other = stores
    for user in ("ada", None):
        for text in ("Tea.", "Gin.", "Milk."):
            await store.notes.add(user, text, text, NOON)
    await store.notes.keep_vectors("ada", "flat", {1: [1.0, 0.0], 2: [0.6, -0.8], 3: [0.0, 1.0], 9: [1.0, 0.0]})
    await store.notes.keep_vectors("ada", "deep", {3: [0.0, 0.0, 1.0]})

    assert await other.notes.cosines("ada", "flat", [0.0, 1.0]) == pytest.approx({1: 0, 2: -0.8})
    assert await other.notes.cosines("ada", "deep", [0.0, 0.6, 0.8]) == pytest.approx({3: 0.8})
    assert await other.notes.cosines(None, "flat", [0.0, 1.0]) == {}

    await other.notes.remove("ada", 2)
    assert list(await store.notes.cosines("ada", "flat", [0.0, 1.0])) == [1]
    await store.notes.keep_vectors("ada", "flat", {2: [0.6, -0.8]})  # From a search that began before the removal.
    assert list(await store.notes.cosines("ada", "flat", [0.0, 1.0])) == [1]


async def test_notes_from_many_threads_each_get_a_number_of_their_own(stores):
    def add(n):
        return asyncio.run(stores[n % 2].notes.add(None, str(n), f"Note {n}", NOON))

    assert sorted(await asyncio.gather(*(run_in_thread(lambda n=n: add(n)) for n in range(8)))) == list(range(1, 9))


async def test_each_users_notes_are_bounded_and_removing_one_makes_room(stores):
    notes = stores[0].notes
    for n in range(MAX_NOTES):
        await notes.add("ada", str(n), f"Note {n}", NOON)
    with pytest.raises(ValueError, match="Forget one"):
        await notes.add("ada", "more", "More.", NOON)

    assert (await notes.add("ada", "0", "Note 0", NOON), await notes.add("bob", "more", "More.", NOON)) == (1, 1)
    await notes.remove("ada", MAX_NOTES)
    assert await notes.add("ada", "more", "More.", NOON) == MAX_NOTES + 1


async def test_the_ledger_books_only_what_fits_within_its_span_and_takes_corrections(stores):
    store, other = stores

    async def book(amount, at, account="a"):
        return await store.ledger.book(account, amount, limit=10, since=at - 60, at=at)

    first = await book(6, 100)
    assert (await book(5, 110), (await book(5, 110, "b")).used) == ((None, 6, 100, True), 0)
    await other.ledger.settle(first.number, 2)
    assert (await book(8, 120))[1:] == (2, 100, False)
    assert (await book(3, 161)) == (None, 8, 120, True)


async def test_every_session_is_listed_in_order_however_many_pages_that_takes(stores, monkeypatch):
    store, other = stores
    monkeypatch.setattr("tierline.core.store.IDS_PAGE", 2)
    for id in ("é", "b", "🙂", "B", "a b", "\uff21"):
        await store.append(await store.acquire(id, ignore), [record(1)])
    await store.acquire("only leased", ignore)

    assert await other.ids("B", 2) == ["a b", "b"]
    assert [id async for id in all_session_ids(other)] == ["B", "a b", "b", "é", "\uff21", "🙂"]


async def two_sessions(store):
    leases = [await store.acquire(id, ignore) for id in ("one", "two")]
    for lease in leases:
        await store.append(
            lease, [record(1), record(2)], summary=SessionSummary(lease.session, "a", "Goal", "waiting", NOON)
        )
        await store.post(lease.session, LETTER)
    return leases[0]


async def test_erasing_empties_the_payloads_inbox_and_summary_of_one_session(stores):
    store, other = stores
    summary = SessionSummary("one", "", "", "erased", NOON + timedelta(hours=1))
    await store.erase(await two_sessions(store), record(3), summary)
    await store.reclaim()

    assert await other.read("one") == [record(1).erased(), record(2).erased(), record(3)]
    assert (await other.inbox("one"), await other.sessions(1)) == ({}, [summary])
    assert (await other.read("two"), len(await other.inbox("two"))) == ([record(1), record(2)], 1)


async def test_removing_leaves_nothing_of_one_session(stores):
    store, other = stores
    await store.remove(await two_sessions(store))
    await store.reclaim()

    assert (await other.read("one"), await other.inbox("one"), await other.held("one")) == ([], {}, False)
    assert (await other.ids("", 9), [found.session for found in await other.sessions(9)]) == (["two"], ["two"])
    assert (await other.read("two"), len(await other.inbox("two"))) == ([record(1), record(2)], 1)


async def test_a_lost_lease_neither_erases_nor_removes_nor_counts_for_a_namesake(stores):
    store, other = stores
    old = await two_sessions(store)
    taken = await other.acquire("one", ignore, force=True)
    for attempt in (store.erase(old, record(3), SessionSummary("one", "", "", "erased", NOON)), store.remove(old)):
        with pytest.raises(StoreError, match="taken over"):
            await attempt
    assert await other.read("one") == [record(1), record(2)]

    await other.remove(taken)
    await other.acquire("one", ignore)
    with pytest.raises(StoreError, match="taken over"):
        await store.append(old, [record(1)])
    await other.release(taken)
    assert await store.held("one")


async def listed(store, *summaries):
    for summary in summaries:
        lease = await store.acquire(summary.session, ignore)
        await store.append(lease, [], summary=summary)
        await store.release(lease)
    return summaries


async def test_a_summary_comes_back_whole_and_the_next_one_replaces_all_of_it(stores):
    store, other = stores
    due = (NOON + timedelta(microseconds=1)).astimezone(timezone(timedelta(hours=-7)))
    full = SessionSummary("s", "a\0gent", "é\0🙂", "waiting", NOON, "cle\0rk", 2, due)
    await store.acquire("only leased", ignore)
    for summary in (full, SessionSummary("s", "", "", "completed", NOON)):
        await listed(store, summary)
        assert await other.summary("s") == summary
    assert (await other.summary("only leased"), await other.summary("none")) == (None, None)


async def test_sessions_are_filtered_by_owner_and_by_questions_before_the_limit(stores):
    store, other = stores
    rows = [("a", "clerk", 1), ("b", "clerk", 0), ("c", "Clerk", 3), ("d", "", 0), ("e", None, 0)]
    a, b, c, d, _ = await listed(
        store, *(SessionSummary(id, "a", "Goal", "waiting", NOON, *rest) for id, *rest in rows)
    )

    assert [await other.sessions(9, owner=owner) for owner in ("clerk", "", "%")] == [[b, a], [d], []]
    assert (await other.sessions(9, asking=True), await other.sessions(1, owner="clerk", asking=True)) == ([c, a], [a])


async def test_pages_of_sessions_miss_none_and_repeat_none_though_their_times_are_equal(stores):
    store, other = stores
    times = {"é": 0, "b": 0, "🙂": 0, "B": 0, "\uff21": 0, "a": 0.5, "z": -1}
    await listed(
        store, *(SessionSummary(id, "a", "Goal", "new", NOON + timedelta(seconds=n)) for id, n in times.items())
    )

    seen, before = [], None
    while page := await other.sessions(2, before=before):
        seen += [one.session for one in page]
        before = page[-1].updated, page[-1].session
    assert seen == ["a", "🙂", "\uff21", "é", "b", "B", "z"]


async def test_due_sessions_are_those_of_the_agents_that_nobody_holds_the_longest_due_first(stores):
    store, other = stores
    rows = [("now", "a", 0), ("old", "b", -2), ("held", "a", -3), ("later", "a", 1), ("foreign", "c", -4)]
    summaries = [SessionSummary(id, agent, "", "running", NOON, due=NOON + timedelta(hours=n)) for id, agent, n in rows]
    now, old, held, *_ = await listed(store, *summaries, SessionSummary("never", "a", "", "completed", NOON))
    lease = await store.acquire("held", ignore)

    for one in (store, other):
        assert (await one.due(["a", "b"], NOON, 9), await one.due({"a", "b"}, NOON, 1)) == ([old, now], [old])
    await store.release(lease)
    assert (await other.due(["a"], NOON, 9), await other.due([], NOON, 9)) == ([held, now], [])


async def test_a_watcher_hears_of_appends_and_erasure_in_its_own_session_until_it_leaves(stores):
    store, other = stores
    lease, heard, stays, elsewhere = await store.acquire("s", ignore), [], [], []
    async with other.watch("s", stays.append), other.watch("another", elsewhere.append):
        async with other.watch("s", heard.append):
            await store.append(lease, [record(1), record(2)])
            await until(lambda: 2 in heard)
        await store.erase(lease, record(3), SessionSummary("s", "", "", "erased", NOON))
        await until(lambda: 3 in stays)
    assert (set(heard), elsewhere) == ({2}, [])


async def test_live_events_reach_each_watcher_of_the_same_process_at_once_and_only_once(stores):
    store, other = stores
    events = [TextDelta("a\0", "agent", path="p"), TextReset("agent", path="p"), ToolProgress("Half", 1, 2, path="q")]
    lease, first, second, elsewhere, far = await store.acquire("s", ignore), [], [], [], []
    async with store.watch("s", first.append), store.watch("s", second.append), other.watch("s", far.append):
        async with store.watch("another", elsewhere.append):
            for event in events:
                store.announce("s", event)
        assert (first, second, elsewhere) == (events, events, [])
        await store.append(lease, [record(1)])
        await until(lambda: 1 in far)
    assert ([news for news in first if news != 1], await other.read("s")) == (events, [record(1)])


async def test_text_with_nul_comes_back_from_a_record_and_a_letter(stores):
    store, other = stores
    odd, letter = record(1)._replace(path="run1/\0", actor="a\0b"), LETTER._replace(actor="a\0b")
    await store.append(await store.acquire("s", ignore), [odd])
    number = await store.post("s", letter)
    assert (await other.read("s"), await other.inbox("s")) == ([odd], {number: letter})


async def test_a_busy_account_keeps_its_sum_while_its_old_entries_become_one(stores):
    ledger = stores[0].ledger
    unsettled = await ledger.book("day", 0.5, limit=1e6, since=0, at=1)
    await ledger.settle((await ledger.book("other", 7, limit=1e6, since=0, at=1)).number, 7)
    for second in range(2, 260):
        await ledger.settle((await ledger.book("day", 3, limit=1e6, since=0, at=second)).number, 1)
    await ledger.settle(unsettled.number, 0)

    late = {"limit": 1e6, "at": 1000}
    assert (await ledger.book("day", 0, since=0, **late)).used == 258
    assert (await ledger.book("day", 0, since=2, **late)).oldest > 100
    assert (await ledger.book("other", 0, since=0, **late)).used == 7


class UnpagedStore:
    """A user's store, which has `read` alone."""

    def __init__(self, store):
        self.read = store.read


@pytest.mark.parametrize("paged", [True, False])
async def test_a_page_has_the_records_that_fit_and_at_least_one(stores, paged):
    store, other = stores
    sizes = [1000, 1000, 5000, 1000, 1000]
    records = [record(seq)._replace(payload=b"x" * size) for seq, size in enumerate(sizes, 1)]
    await store.append(await store.acquire("s", ignore), records)
    reader = other if paged else UnpagedStore(other)

    pages = [await read_page(reader, "s", after, 2500) for after in (0, 2, 3, 5)]

    assert pages == [records[:2], records[2:3], records[3:], []]
    assert await read_page(reader, "none", 0, 2500) == []
