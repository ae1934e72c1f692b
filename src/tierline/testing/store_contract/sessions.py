"""`StoreContract`: what every store must do with journals, leases, inboxes, listings and watchers."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta, timezone
from functools import partial
from types import SimpleNamespace
from typing import cast

import pytest

from tierline.core.errors import SessionBusyError, StoreError, UsageError
from tierline.core.events import TextDelta, TextReset, ToolProgress
from tierline.core.limits import MAX_INBOX
from tierline.core.store import Lease, SessionSummary, Store, StoreNotification, all_session_ids, read_page
from tierline.foundation.system.concurrency import run_in_thread
from tierline.testing.store_contract.base import MESSAGE, NOON, BaseStoreContract, async_test, ignore, record

NOTIFICATION_TIMEOUT = 30.0


class StoreContract(BaseStoreContract):
    """The tests that every store must pass.

    Inherit from this in a class named `Test...`, with a pytest fixture `store` that gives an empty store.

    Example:
        class TestMyStore(StoreContract):
            @pytest.fixture
            def store(self):
                return InMemoryStore()
    """

    @async_test
    async def test_records_come_back_whole_in_order_and_apart_from_other_sessions(
        self, store: Store, other: Store
    ) -> None:
        one = await store.acquire("one", ignore)
        two = await store.acquire("two", ignore)
        await store.append(one, [record(1), record(2).erased()])
        await store.append(two, [record(1)])
        await store.append(one, [record(3)])
        await store.sync()

        assert await other.read("one") == [record(1), record(2).erased(), record(3)]
        assert await other.read("one", after=2) == [record(3)]
        assert await other.read("two") == [record(1)]
        assert await other.read("none") == []

    @async_test
    async def test_one_holder_at_a_time(self, store: Store, other: Store) -> None:
        assert not await other.held("s")
        lease = await store.acquire("s", ignore)
        assert await other.held("s")
        with pytest.raises(SessionBusyError):
            await other.acquire("s", ignore)

        await store.release(lease)
        assert not await other.held("s")
        assert (await other.acquire("s", ignore)).epoch > lease.epoch

    @async_test
    async def test_of_many_threads_only_one_gets_the_lease(self, store: Store, other: Store) -> None:
        start = threading.Barrier(8)

        def compete(client: Store) -> Lease | None:
            start.wait()
            try:
                return asyncio.run(client.acquire("s", ignore))
            except SessionBusyError:
                return None

        leases = await asyncio.gather(*(run_in_thread(partial(compete, client)) for client in (store, other) * 4))
        assert sum(lease is not None for lease in leases) == 1

    @pytest.mark.parametrize("loss", ["released", "taken over"])
    @async_test
    async def test_a_lease_that_has_ended_changes_nothing(self, store: Store, other: Store, loss: str) -> None:
        lease = await store.acquire("s", ignore)
        number = await store.post("s", MESSAGE)
        if loss == "released":
            await store.release(lease)
        else:
            await other.acquire("s", ignore, force=True)

        with pytest.raises(StoreError, match="taken over"):
            await store.append(lease, [record(1)], taken=[number])
        await store.release(lease)

        assert await other.read("s") == []
        assert await other.inbox("s") == {number: MESSAGE}
        assert await other.held("s") == (loss == "taken over")

    @async_test
    async def test_an_inbox_message_wakes_the_holder_and_leaves_with_the_append_that_takes_it(
        self, store: Store, other: Store
    ) -> None:
        woken = threading.Event()
        lease = await store.acquire("s", woken.set)

        first = await other.post("s", MESSAGE)
        second = await other.post("s", MESSAGE._replace(actor="b"))
        assert await asyncio.to_thread(woken.wait, NOTIFICATION_TIMEOUT)
        assert list(await store.inbox("s")) == [first, second]
        assert await store.inbox("another") == {}

        await store.append(lease, [record(1)], taken=[first, second])
        assert await other.inbox("s") == {}
        assert await other.post("s", MESSAGE) > second
        await store.release(lease)

    @async_test
    async def test_an_inbox_is_bounded(self, store: Store) -> None:
        for _ in range(MAX_INBOX):
            await store.post("s", MESSAGE)
        with pytest.raises(UsageError, match="messages waiting"):
            await store.post("s", MESSAGE)

    @async_test
    async def test_sessions_are_listed_by_their_last_summary_newest_first(self, store: Store, other: Store) -> None:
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

    @async_test
    async def test_every_session_is_listed_in_order_however_many_pages_that_takes(
        self, store: Store, other: Store, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.setattr("tierline.core.store.IDS_PAGE", 2)
        for id in ("é", "b", "🙂", "B", "a b", "\uff21"):
            await store.append(await store.acquire(id, ignore), [record(1)])
        await store.acquire("only leased", ignore)

        assert await other.ids("B", 2) == ["a b", "b"]
        assert [id async for id in all_session_ids(other)] == ["B", "a b", "b", "é", "\uff21", "🙂"]

    @async_test
    async def test_erasing_empties_the_payloads_inbox_and_summary_of_one_session(
        self, store: Store, other: Store
    ) -> None:
        summary = SessionSummary("one", "", "", "erased", NOON + timedelta(hours=1))
        await store.erase(await _write_two_sessions(store), record(3), summary)
        await store.reclaim()

        assert await other.read("one") == [record(1).erased(), record(2).erased(), record(3)]
        assert await other.inbox("one") == {}
        assert await other.sessions(1) == [summary]
        assert await other.read("two") == [record(1), record(2)]
        assert len(await other.inbox("two")) == 1

    @async_test
    async def test_removing_leaves_nothing_of_one_session(self, store: Store, other: Store) -> None:
        await store.remove(await _write_two_sessions(store))
        await store.reclaim()

        assert await other.read("one") == []
        assert await other.inbox("one") == {}
        assert not await other.held("one")
        assert await other.ids("", 9) == ["two"]
        assert [found.session for found in await other.sessions(9)] == ["two"]
        assert await other.read("two") == [record(1), record(2)]
        assert len(await other.inbox("two")) == 1

    @async_test
    async def test_a_lost_lease_neither_erases_nor_removes_nor_counts_for_a_later_session_of_its_id(
        self, store: Store, other: Store
    ) -> None:
        old = await _write_two_sessions(store)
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

    @async_test
    async def test_a_summary_comes_back_whole_and_the_next_one_replaces_all_of_it(
        self, store: Store, other: Store
    ) -> None:
        due = (NOON + timedelta(microseconds=1)).astimezone(timezone(timedelta(hours=-7)))
        full = SessionSummary("s", "a\0gent", "é\0🙂", "waiting", NOON, "cle\0rk", 2, due)
        await store.acquire("only leased", ignore)
        for summary in (full, SessionSummary("s", "", "", "completed", NOON)):
            await _write_summaries(store, summary)
            assert await other.summary("s") == summary
        assert await other.summary("only leased") is None
        assert await other.summary("none") is None

    @async_test
    async def test_sessions_are_filtered_by_owner_and_by_questions_before_the_limit(
        self, store: Store, other: Store
    ) -> None:
        rows = [("a", "clerk", 1), ("b", "clerk", 0), ("c", "Clerk", 3), ("d", "", 0), ("e", None, 0)]
        a, b, c, d, e = (SessionSummary(id, "a", "Goal", "waiting", NOON, owner, count) for id, owner, count in rows)
        await _write_summaries(store, a, b, c, d, e)

        assert [await other.sessions(9, owner=owner) for owner in ("clerk", "", "%")] == [[b, a], [d], []]
        assert await other.sessions(9, asking=True) == [c, a]
        assert await other.sessions(1, owner="clerk", asking=True) == [a]

    @async_test
    async def test_pages_of_sessions_miss_none_and_repeat_none_though_their_times_are_equal(
        self, store: Store, other: Store
    ) -> None:
        times = {"é": 0, "b": 0, "🙂": 0, "B": 0, "\uff21": 0, "a": 0.5, "z": -1}
        for id, seconds in times.items():
            await _write_summaries(store, SessionSummary(id, "a", "Goal", "new", NOON + timedelta(seconds=seconds)))

        seen = []
        before = None
        while page := await other.sessions(2, before=before):
            seen += [one.session for one in page]
            before = page[-1].updated, page[-1].session
        assert seen == ["a", "🙂", "\uff21", "é", "b", "B", "z"]

    @async_test
    async def test_due_sessions_are_those_of_the_agents_that_nobody_holds_the_longest_due_first(
        self, store: Store, other: Store
    ) -> None:
        rows = [("now", "a", 0), ("old", "b", -2), ("held", "a", -3), ("later", "a", 1), ("foreign", "c", -4)]
        summaries = [
            SessionSummary(id, agent, "", "running", NOON, due=NOON + timedelta(hours=n)) for id, agent, n in rows
        ]
        await _write_summaries(store, *summaries, SessionSummary("never", "a", "", "completed", NOON))
        now, old, held, *_ = summaries
        lease = await store.acquire("held", ignore)

        for one in (store, other):
            assert await one.due(["a", "b"], NOON, 9) == [old, now]
            assert await one.due({"a", "b"}, NOON, 1) == [old]
        await store.release(lease)
        assert await other.due(["a"], NOON, 9) == [held, now]
        assert await other.due([], NOON, 9) == []

    @async_test
    async def test_a_watcher_is_notified_of_appends_and_erasure_in_its_own_session_until_it_leaves(
        self, store: Store, other: Store
    ) -> None:
        lease = await store.acquire("s", ignore)
        leaves: list[StoreNotification] = []
        stays: list[StoreNotification] = []
        elsewhere: list[StoreNotification] = []
        async with other.watch("s", stays.append), other.watch("another", elsewhere.append):
            async with other.watch("s", leaves.append):
                await store.append(lease, [record(1), record(2)])
                await _wait_for(2, leaves)
            await store.erase(lease, record(3), SessionSummary("s", "", "", "erased", NOON))
            await _wait_for(3, stays)
        assert set(leaves) == {2}
        assert elsewhere == []

    @async_test
    async def test_live_events_reach_each_watcher_of_the_same_process_at_once_and_only_once(
        self, store: Store, other: Store
    ) -> None:
        events = [
            TextDelta("a\0", "agent", path="p"),
            TextReset("agent", path="p"),
            ToolProgress("Half", 1, 2, path="q"),
        ]
        lease = await store.acquire("s", ignore)
        first: list[StoreNotification] = []
        second: list[StoreNotification] = []
        elsewhere: list[StoreNotification] = []
        far: list[StoreNotification] = []
        async with store.watch("s", first.append), store.watch("s", second.append), other.watch("s", far.append):
            async with store.watch("another", elsewhere.append):
                for event in events:
                    store.announce("s", event)
            assert first == events
            assert second == events
            assert elsewhere == []
            await store.append(lease, [record(1)])
            await _wait_for(1, far)
        assert [one for one in first if one != 1] == events
        assert await other.read("s") == [record(1)]

    @async_test
    async def test_text_with_nul_comes_back_from_a_record_and_an_inbox_message(
        self, store: Store, other: Store
    ) -> None:
        odd = record(1)._replace(path="run1/\0", actor="a\0b")
        message = MESSAGE._replace(actor="a\0b")
        await store.append(await store.acquire("s", ignore), [odd])
        number = await store.post("s", message)
        assert await other.read("s") == [odd]
        assert await other.inbox("s") == {number: message}

    @pytest.mark.parametrize("paged", [True, False])
    @async_test
    async def test_a_page_has_the_records_that_fit_and_at_least_one(
        self, store: Store, other: Store, paged: bool
    ) -> None:
        sizes = [1000, 1000, 5000, 1000, 1000]
        records = [record(seq)._replace(payload=b"x" * size) for seq, size in enumerate(sizes, 1)]
        await store.append(await store.acquire("s", ignore), records)
        reader = other if paged else cast(Store, SimpleNamespace(read=other.read))

        pages = [await read_page(reader, "s", after, 2500) for after in (0, 2, 3, 5)]

        assert pages == [records[:2], records[2:3], records[3:], []]
        assert await read_page(reader, "none", 0, 2500) == []


async def _write_two_sessions(store: Store) -> Lease:
    """Returns the lease of "one". Both it and "two" have two records, a summary and an inbox message."""
    leases = [await store.acquire(id, ignore) for id in ("one", "two")]
    for lease in leases:
        summary = SessionSummary(lease.session, "a", "Goal", "waiting", NOON)
        await store.append(lease, [record(1), record(2)], summary=summary)
        await store.post(lease.session, MESSAGE)
    return leases[0]


async def _write_summaries(store: Store, *summaries: SessionSummary) -> None:
    for summary in summaries:
        lease = await store.acquire(summary.session, ignore)
        await store.append(lease, [], summary=summary)
        await store.release(lease)


async def _wait_for(notification: StoreNotification, received: list[StoreNotification]) -> None:
    async with asyncio.timeout(NOTIFICATION_TIMEOUT):
        while notification not in received:  # noqa: ASYNC110 (any thread may add to it)
            await asyncio.sleep(0.005)
