"""`UsageLedgerContract`: what a store's `ledger` must do, if it has one, also when the clock is wrong."""

import pytest

from tierline.core.ledger import Reservation, UsageLedger
from tierline.core.store import Store
from tierline.foundation.stores.ledger_rules import DAY
from tierline.testing.store_contract.base import BaseStoreContract, async_test

MIDNIGHT = 20_000.0 * DAY
NOON = MIDNIGHT + DAY / 2


class UsageLedgerContract(BaseStoreContract):
    """The tests that a store's `ledger` must pass. Inherit from it as from `StoreContract`.

    Example:
        class TestMyLedger(UsageLedgerContract):
            @pytest.fixture
            def store(self):
                return InMemoryStore()
    """

    @async_test
    async def test_the_ledger_books_only_what_fits_within_its_span_and_takes_corrections(
        self, store: Store, other: Store
    ) -> None:

        async def book(amount: float, at: float, account: str = "a") -> Reservation:
            return await store.ledger.book(account, amount, limit=10, since=at - 60, at=at)

        first = await book(6, 100)
        assert first.number is not None
        assert await book(5, 110) == (None, 6, 100, True)
        assert (await book(5, 110, "b")).used == 0
        await other.ledger.settle(first.number, 2)
        assert (await book(8, 120))[1:] == (2, 100, False)
        assert (await book(3, 161)) == (None, 8, 120, True)

    @pytest.mark.parametrize("settle", [True, False])
    @pytest.mark.parametrize("days", [1, 31, 366])
    @async_test
    async def test_a_clock_that_runs_ahead_for_a_while_loses_nothing_of_the_day(
        self, store: Store, days: int, settle: bool
    ) -> None:
        ledger = store.ledger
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
    @async_test
    async def test_a_clock_that_runs_behind_for_a_while_does_not_start_the_day_again(
        self, store: Store, days: int
    ) -> None:
        ledger = store.ledger
        for minute in range(50):
            await spend(ledger, 1, NOON + 60 * minute)

        assert [(await spend(ledger, 0, NOON - days * DAY + 60 * minute)).used for minute in range(50)] == [50] * 50
        assert (await spend(ledger, 0, NOON + 6000)).used == 50

    @async_test
    async def test_a_months_spending_survives_a_jump_of_a_year(self, store: Store) -> None:
        ledger = store.ledger
        for hour in range(0, 30 * 24, 6):
            await ledger.book("month", 1, limit=1e6, since=MIDNIGHT, at=MIDNIGHT + 3600 * hour)
        for _ in range(2):
            await ledger.book("month", 0, limit=1e6, since=MIDNIGHT + 365 * DAY, at=MIDNIGHT + 395 * DAY)

        assert (await ledger.book("month", 0, limit=1e6, since=MIDNIGHT, at=MIDNIGHT + 30 * DAY)).used == 120

    @async_test
    async def test_a_reservation_from_the_future_is_not_waited_for(self, store: Store) -> None:
        ledger = store.ledger
        await spend(ledger, 1, NOON + 3600, settle=False)
        assert not (await spend(ledger, 0, NOON)).pending

    @async_test
    async def test_an_entry_from_the_future_counts_until_the_next_refusal_leaves_the_span(self, store: Store) -> None:
        async def fits(at: float) -> bool:
            reservation = await store.ledger.book("calls", 1, limit=1, since=at - 60, at=at)
            return reservation.number is not None

        assert await fits(NOON + DAY)
        assert [await fits(NOON + seconds) for seconds in (0, 30, 61)] == [False, False, True]


async def spend(ledger: UsageLedger, amount: float, at: float, *, settle: bool = True) -> Reservation:
    """Under a daily cap that is never reached."""
    reservation = await ledger.book("usd", amount, limit=1e6, since=at - at % DAY, at=at)
    assert reservation.number is not None
    if settle:
        await ledger.settle(reservation.number, amount)
    return reservation
