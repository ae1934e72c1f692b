"""Our own ledgers merge old entries by the same rules, and hold a rate when the clock steps back."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.foundation.stores.ledger_rules import DAY, KEPT_DAYS, MERGE_AFTER
from tierline.foundation.stores.postgres.store import PostgresStore
from tierline.foundation.stores.sqlite.store import SqliteStore
from tierline.governance import rate_limits
from tierline.testing.store_contract.ledger import MIDNIGHT, NOON, spend


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def ledger(request, tmp_path):
    if request.param == "postgres":
        store = PostgresStore(request.getfixturevalue("postgres_url"))
    else:
        store = InMemoryStore() if request.param == "memory" else SqliteStore(tmp_path / "s.db")
    yield store.ledger  # noqa: PT022 (the store must stay open meanwhile)


async def test_a_busy_account_keeps_its_sum_while_its_old_entries_become_one(ledger):
    unsettled = await ledger.book("day", 0.5, limit=1e6, since=0, at=1)
    await ledger.settle((await ledger.book("other", 7, limit=1e6, since=0, at=1)).number, 7)
    for second in range(2, 260):
        await ledger.settle((await ledger.book("day", 3, limit=1e6, since=0, at=second)).number, 1)
    await ledger.settle(unsettled.number, 0)

    late = {"limit": 1e6, "at": 1000}
    assert (await ledger.book("day", 0, since=0, **late)).used == 258
    assert (await ledger.book("day", 0, since=2, **late)).oldest > 100
    assert (await ledger.book("other", 0, since=0, **late)).used == 7


async def test_a_late_settlement_does_not_replace_the_sum_that_its_entry_became_a_part_of(ledger):
    bookings = [await spend(ledger, 1, NOON, settle=False) for _ in range(MERGE_AFTER + 1)]
    await spend(ledger, 0, NOON + DAY)
    await ledger.settle(bookings[-1].number, 0)

    assert (await spend(ledger, 0, NOON)).used == len(bookings)


@pytest.mark.parametrize("settle", [True, False])
async def test_a_monthly_account_keeps_all_of_its_31_days_and_stays_small(ledger, settle):
    async def book(amount, at):
        since = at - (at - MIDNIGHT) % (31 * DAY)
        return await ledger.book("month", amount, limit=31 * 4, since=since, at=at)

    for month in (MIDNIGHT, MIDNIGHT + 31 * DAY):  # The second starts with all the days of the first still kept.
        for quarter in range(31 * 4):
            reservation = await book(1, month + quarter * DAY / 4)
            assert (reservation.used, reservation.number is None) == (quarter, False)
            if settle:
                await ledger.settle(reservation.number, 1)
        assert (await book(1, month + 31 * DAY - 1))[:2] == (None, 31 * 4)
        assert len(await ledger.entries()) <= KEPT_DAYS + MERGE_AFTER + 10


@pytest.mark.parametrize("clock", ["right", "wild"])
async def test_an_account_stays_small_though_nothing_is_settled(ledger, clock):
    chance = random.Random(1)
    for step in range(400):
        at = NOON + step * DAY / 3 + (chance.uniform(-1000, 1000) * DAY if clock == "wild" else 0)
        await ledger.book("calls", 1, limit=1e6, since=at - 60, at=at)

    assert len(await ledger.entries()) <= KEPT_DAYS + MERGE_AFTER + 10


@pytest.mark.parametrize("step_back", [3600, DAY, 366 * DAY])
async def test_after_the_clock_steps_back_a_used_up_rate_waits_for_one_minute(ledger, step_back, monkeypatch):
    clock = SimpleNamespace(now=NOON)

    async def sleep(seconds):
        assert 0 < seconds <= rate_limits.POLL_SECONDS
        clock.now += seconds
        await asyncio.sleep(0)

    monkeypatch.setattr(rate_limits, "time", SimpleNamespace(time=lambda: clock.now))
    monkeypatch.setattr(rate_limits, "asyncio", SimpleNamespace(sleep=sleep))
    for _ in range(2):
        await rate_limits.reserve_rate(ledger, "calls", 1, 2)
    clock.now -= step_back

    minutes = []
    for _ in range(4):
        await rate_limits.reserve_rate(ledger, "calls", 1, 2)
        minutes.append(round((clock.now - NOON + step_back) / 60, 1))
    assert minutes == [1, 1, 2, 2]


async def test_every_store_gives_the_same_answers_under_a_clock_that_jumps(ledger):
    chance = random.Random(2)
    ledgers = (ledger, InMemoryStore().ledger)
    at = NOON
    for _ in range(600):
        at += chance.choice([-DAY, -3600, -30, 3600, DAY]) if chance.random() < 0.03 else chance.randrange(20)
        account, since = chance.choice([("day", at - at % DAY), ("minute", at - 60), ("month", at - at % (31 * DAY))])
        amount = chance.randrange(10)
        limit = {"minute": 15, "day": 300, "month": 600}[account]
        ours, expected = [await one.book(account, amount, limit=limit, since=since, at=at) for one in ledgers]
        assert ours == expected
        if ours.number and chance.random() < 0.8:
            for one in ledgers:
                await one.settle(ours.number, amount // 2)
