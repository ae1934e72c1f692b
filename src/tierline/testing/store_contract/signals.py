"""`SignalMailboxContract`: what a store's `signals` must do, if it has them."""

import asyncio
from datetime import datetime, timedelta

import pytest

from tierline.core.signals import SignalMailbox, SignalWaiter, StoredSignal
from tierline.core.store import SessionSummary, Store, mailbox_of
from tierline.testing.store_contract.base import NOON, BaseStoreContract, async_test, ignore, record

EXPIRY = NOON + timedelta(days=1, microseconds=1)


class SignalMailboxContract(BaseStoreContract):
    """The tests that a store's `signals` must pass. Inherit from it as from `StoreContract`.

    Example:
        class TestMyMailbox(SignalMailboxContract):
            @pytest.fixture
            def store(self):
                return InMemoryStore()
    """

    @pytest.mark.parametrize("tenant", [None, "Zürich's"])
    @async_test
    async def test_a_signal_comes_back_as_it_was_added(self, store: Store, other: Store, tenant: str | None) -> None:
        sent = StoredSignal("é's\0id", "a", tenant, "bänk\0", b'{"value":"\xc3\xa9"}', EXPIRY)
        receiver = SignalWaiter("é's\0", "9f2c", "/".join(f"step{number**3}" for number in range(1000)))

        assert await mailbox(store).add(sent, NOON)
        await mailbox(store).add_waiter("a", receiver)

        assert list(await mailbox(other).assign("a", NOON)) == [sent._replace(waiter=receiver)]

    @async_test
    async def test_the_oldest_signal_of_an_address_goes_to_its_oldest_waiter(self, store: Store, other: Store) -> None:
        await send(store, "9", "1", "5")
        await send(store, "7", address="b")
        assert await assigned(other) == []

        await wait(other, "y", "x", "y")
        assert await assigned(store) == await assigned(other) == [("9", "y"), ("1", "x")]

        await wait(other, "z", "w")
        assert await assigned(store) == [("9", "y"), ("1", "x"), ("5", "z")]

    @async_test
    async def test_waiters_that_differ_in_one_field_are_two(self, store: Store) -> None:
        waiters = [SignalWaiter("s", "n", "p"), SignalWaiter("s", "n2", "p"), SignalWaiter("s", "n", "p2")]
        await send(store, "1", "2", "3")
        for one in waiters:
            await mailbox(store).add_waiter("a", one)
        await mailbox(store).remove_waiter("b", waiters[0])

        assert [found.waiter for found in await mailbox(store).assign("a", NOON)] == waiters

    @async_test
    async def test_an_id_counts_once_at_its_address_until_it_expires(self, store: Store, other: Store) -> None:
        await send(store, "free", "delivered")
        await mailbox(store).mark_delivered("a", "delivered")
        assert await send(other, "free", "delivered") == [False, False]
        assert await send(other, "free", address="b") == [True]

        assert await send(other, "delivered", "free", "free", now=EXPIRY) == [True, True, False]
        await wait(store, "x", "y", "z")
        assert await mailbox(store).remove_expired(EXPIRY) == 1
        assert await assigned(store, EXPIRY) == [("delivered", "x"), ("free", "y")]

    @async_test
    async def test_the_signal_of_a_removed_waiter_keeps_its_place(self, store: Store, other: Store) -> None:
        await send(store, "1", "2", "3")
        await wait(store, "x", "y")
        await assigned(store)

        await mailbox(other).remove_waiter("a", waiter("x"))
        assert await assigned(store) == [("2", "y")]
        await wait(store, "z")
        assert await assigned(store) == [("1", "z"), ("2", "y")]

    @async_test
    async def test_a_delivered_signal_is_never_assigned_again_and_its_waiter_stays(self, store: Store) -> None:
        await send(store, "1", "2")
        await wait(store, "x")
        await assigned(store)

        for id in ("1", "1", "unknown"):
            await mailbox(store).mark_delivered("a", id)

        assert await assigned(store) == [("2", "x")]
        assert await send(store, "unknown") == [True]

    @async_test
    async def test_a_removed_signal_frees_its_id_and_its_waiter(self, store: Store, other: Store) -> None:
        await send(store, "refused", "delivered")
        await mailbox(store).mark_delivered("a", "delivered")
        await wait(store, "x")
        await assigned(store)

        for id in ("refused", "delivered", "unknown"):
            await mailbox(other).remove("a", id)

        assert list(await mailbox(store).deliverable(NOON, 9)) == []
        assert await send(store, "next", "refused", "delivered") == [True, True, False]
        assert await assigned(store) == [("next", "x")]

    @async_test
    async def test_an_expired_signal_is_passed_over_unless_it_was_assigned_in_time(self, store: Store) -> None:
        await send(store, "assigned", "free", "delivered")
        await mailbox(store).mark_delivered("a", "delivered")
        await wait(store, "x")
        await assigned(store)
        await wait(store, "y")
        assert await mailbox(store).remove_expired(NOON) == 0

        assert await send(store, "assigned", "later", now=EXPIRY) == [False, True]
        assert await assigned(store, EXPIRY) == [("assigned", "x"), ("later", "y")]
        assert await mailbox(store).remove_expired(EXPIRY) == 1

        await mailbox(store).remove_waiter("a", waiter("x"))
        assert await mailbox(store).remove_expired(EXPIRY) == 1
        assert await send(store, "assigned", "free", "delivered") == [True, True, True]

    @async_test
    async def test_an_address_is_deliverable_while_assign_would_return_something(
        self, store: Store, other: Store
    ) -> None:
        async def deliverable() -> list[list[str]]:
            return [list(await mailbox(other).deliverable(now, 9)) for now in (NOON, EXPIRY)]

        await send(store, "1")
        await wait(store, "x", address="b")
        assert await deliverable() == [[], []]
        await wait(store, "x")
        assert await deliverable() == [["a"], []]
        await assigned(store)
        assert await deliverable() == [["a"], ["a"]]
        await mailbox(store).remove_waiter("a", waiter("x"))
        assert await deliverable() == [[], []]
        await send(store, "1", address="b")
        assert await deliverable() == [["b"], []]
        await mailbox(store).mark_delivered("b", "1")
        assert await deliverable() == [[], []]

    @async_test
    async def test_addresses_that_stay_deliverable_take_turns(self, store: Store) -> None:
        for address in "cab":
            await send(store, "1", address=address)
            await wait(store, "x", address=address)

        polled: list[str] = []
        for _ in range(3):
            for address in await mailbox(store).deliverable(NOON, 2):
                await mailbox(store).assign(address, NOON)
                polled.append(address)

        assert polled == list("cabcab")

    @pytest.mark.parametrize("method", ["erase", "remove"])
    @async_test
    async def test_a_session_that_is_erased_or_removed_takes_its_waiters_and_their_signals_along(
        self, store: Store, other: Store, method: str
    ) -> None:
        lease = await store.acquire("x", ignore)
        await store.append(lease, [record(1)])
        await send(store, "1", "2")
        await wait(store, "x", "y")
        await assigned(store)
        await send(store, "3", address="b")
        await wait(store, "x", address="b")

        if method == "erase":
            await store.erase(lease, record(2), SessionSummary("x", "", "", "erased", NOON))
        else:
            await store.remove(lease)
        await store.release(lease)

        assert list(await mailbox(other).deliverable(NOON, 9)) == ["a"]
        await wait(other, "z")
        assert await assigned(other) == [("2", "y")]
        assert await send(other, "1") == [False]
        await wait(other, "z", address="b")
        assert await assigned(other, address="b") == [("3", "z")]

    @async_test
    async def test_signals_and_waiters_that_come_at_once_are_each_paired_once(self, store: Store, other: Store) -> None:
        async def sender(id: str) -> list[tuple[str, str]]:
            await send(store, id)
            return await assigned(store)

        async def receiver(session: str) -> list[tuple[str, str]]:
            await wait(other, session)
            return await assigned(other)

        names = sorted(map(str, range(12)))
        seen = await asyncio.gather(*(side(name) for name in names for side in (sender, receiver)))

        pairs = {pair for found in seen for pair in found}
        assert sorted(id for id, _ in pairs) == sorted(session for _, session in pairs) == names


def mailbox(store: Store) -> SignalMailbox:
    found = mailbox_of(store)
    assert found is not None, "The store has no `signals`."
    return found


def waiter(session: str) -> SignalWaiter:
    return SignalWaiter(session, "9f2c", "run1/payment")


async def send(store: Store, *ids: str, address: str = "a", now: datetime = NOON) -> list[bool]:
    """Those that are sent at `NOON` expire at `EXPIRY`."""
    signals = [StoredSignal(id, address, None, "bank", b"{}", now + (EXPIRY - NOON)) for id in ids]
    return [await mailbox(store).add(signal, now) for signal in signals]


async def wait(store: Store, *sessions: str, address: str = "a") -> None:
    for session in sessions:
        await mailbox(store).add_waiter(address, waiter(session))


async def assigned(store: Store, now: datetime = NOON, address: str = "a") -> list[tuple[str, str]]:
    """The id of each assigned signal, and its waiter's session."""
    signals = await mailbox(store).assign(address, now)
    return [(signal.id, signal.waiter.session if signal.waiter else "") for signal in signals]
