"""What every store's ledger must do when the clock is wrong."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.foundation.stores.ledger_rules import DAY, KEPT_DAYS, MERGE_AFTER
from tierline.foundation.stores.postgres.store import PostgresStore
from tierline.foundation.stores.sqlite.store import SqliteStore
from tierline.governance import rate_limits

MIDNIGHT = 20_000.0 * DAY
NOON = MIDNIGHT + DAY / 2


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def ledger(request, tmp_path):
    if request.param == "postgres":
        store = PostgresStore(request.getfixturevalue("postgres_url"))
    else:
        store = InMemoryStore() if request.param == "memory" else SqliteStore(tmp_path / "s.db")
    yield store.ledger  # noqa: PT022 (the store must stay open meanwhile)


async def spend(ledger, amount, at, *, settle=True):
    booking = await ledger.book("usd", amount, limit=1e6, since=at - at % DAY, at=at)
    if settle:
        await ledger.settle(booking.number, amount)
    return booking


async def row_count(ledger):
    return len(await ledger.entries()) if hasattr(ledger, "entries") else sum(map(len, ledger._accounts.values()))


@pytest.mark.parametrize("settle", [True, False])
@pytest.mark.parametrize("days", [1, 31, 366])
async def test_a_clock_that_runs_ahead_for_a_while_loses_nothing_of_the_day(ledger, days, settle):
    for minute in range(50):
        await spend(ledger, 1000, NOON - DAY + 60 * minute)
    for minute in range(50):
        await spend(ledger, 1, NOON + 60 * minute, settle=settle)
    for minute in range(50, 100):
        await spend(ledger, 2, NOON + days * DAY + 60 * minute)

    assert (await spend(ledger, 0, NOON + 6000)).used == 150
    assert (await spend(ledger, 0, NOON + 9000)).used == 150
    assert (await spend(ledger, 0, NOON + 2 * DAY)).used == 0


@pytest.mark.parametrize("days", [1, 366])
async def test_a_clock_that_runs_behind_for_a_while_does_not_start_the_day_again(ledger, days):
    for minute in range(50):
        await spend(ledger, 1, NOON + 60 * minute)

    assert [(await spend(ledger, 0, NOON - days * DAY + 60 * minute)).used for minute in range(50)] == [50] * 50
    assert (await spend(ledger, 0, NOON + 6000)).used == 50


async def test_a_months_spending_survives_a_jump_of_a_year(ledger):
    for hour in range(0, 30 * 24, 6):
        await ledger.book("month", 1, limit=1e6, since=MIDNIGHT, at=MIDNIGHT + 3600 * hour)
    for _ in range(2):
        await ledger.book("month", 0, limit=1e6, since=MIDNIGHT + 365 * DAY, at=MIDNIGHT + 395 * DAY)

    assert (await ledger.book("month", 0, limit=1e6, since=MIDNIGHT, at=MIDNIGHT + 30 * DAY)).used == 120


async def test_a_late_settlement_does_not_replace_the_sum_that_its_entry_became_a_part_of(ledger):
    bookings = [await spend(ledger, 1, NOON, settle=False) for _ in range(MERGE_AFTER + 1)]
    await spend(ledger, 0, NOON + DAY)
    await ledger.settle(bookings[-1].number, 0)

    assert (await spend(ledger, 0, NOON)).used == len(bookings)


async def test_a_reservation_from_the_future_is_not_waited_for(ledger):
    await spend(ledger, 1, NOON + 3600, settle=False)
    assert not (await spend(ledger, 0, NOON)).pending


@pytest.mark.parametrize("clock", ["right", "wild"])
async def test_an_account_stays_small_though_nothing_is_settled(ledger, clock):
    chance = random.Random(1)
    for step in range(400):
        at = NOON + step * DAY / 3 + (chance.uniform(-1000, 1000) * DAY if clock == "wild" else 0)
        await ledger.book("calls", 1, limit=1e6, since=at - 60, at=at)

    assert await row_count(ledger) <= KEPT_DAYS + MERGE_AFTER + 10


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
        account, since = chance.choice([("day", at - at % DAY), ("minute", at - 60)])
        amount = chance.randrange(10)
        limit = 300 if account == "day" else 15
        ours, expected = [await one.book(account, amount, limit=limit, since=since, at=at) for one in ledgers]
        assert ours == expected
        if ours.number and chance.random() < 0.8:
            for one in ledgers:
                await one.settle(ours.number, amount // 2)
