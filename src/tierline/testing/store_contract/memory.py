"""`MemoryStoreContract`: what a store's `notes` must do, if it has them."""

import asyncio
from functools import partial

import pytest

from tierline.core.errors import UsageError
from tierline.core.memory import MAX_NOTES, MemoryNote
from tierline.core.store import Store
from tierline.foundation.system.concurrency import run_in_thread
from tierline.testing.store_contract.base import NOON, BaseStoreContract, async_test


class MemoryStoreContract(BaseStoreContract):
    """The tests that a store's `notes` must pass. Inherit from it as from `StoreContract`.

    Example:
        class TestMyNotes(MemoryStoreContract):
            @pytest.fixture
            def store(self):
                return InMemoryStore()
    """

    @async_test
    async def test_notes_come_back_whole_the_last_first_and_only_to_their_user(
        self, store: Store, other: Store
    ) -> None:
        users = [None, "", "None", "NULL", "ada", "Ada", "ada ", "%", "1", "01"]
        for user in users:
            assert [await store.notes.add(user, key, f"{key} é\0 {user!r}", NOON) for key in "ab"] == [1, 2]

        for user in users:
            assert await other.notes.read(user) == [
                MemoryNote(2, f"b é\0 {user!r}", NOON),
                MemoryNote(1, f"a é\0 {user!r}", NOON),
            ]
        assert await other.notes.read("bob") == []

    @async_test
    async def test_a_key_or_a_text_adds_one_note_and_a_key_never_brings_back_a_removed_one(
        self, store: Store, other: Store
    ) -> None:
        assert await store.notes.add("ada", "key", "Tea.", NOON) == 1
        assert await other.notes.add("ada", "key", "Coffee.", NOON) == 1
        assert await other.notes.add("ada", "another", "Tea.", NOON) == 1

        await store.notes.remove("ada", 1)
        assert await other.notes.add("ada", "key", "Tea.", NOON) == 1
        assert await other.notes.read("ada") == []
        assert [await other.notes.add("ada", key, "Tea.", NOON) for key in ("a third", "key")] == [2, 1]

    @async_test
    async def test_removing_a_note_says_the_same_twice_and_reaches_nobody_elses(
        self, store: Store, other: Store
    ) -> None:
        await store.notes.add("ada", "key", "Tea.", NOON)

        strangers = [(None, 1), ("bob", 1), ("ada", 0), ("ada", 2), ("ada", -1), ("ada", 10**30)]
        assert not any([await other.notes.remove(user, number) for user, number in strangers])
        assert await store.notes.read("ada") == [MemoryNote(1, "Tea.", NOON)]
        assert [await other.notes.remove("ada", 1) for _ in range(2)] == [True, True]
        assert await store.notes.read("ada") == []

    @async_test
    async def test_a_notes_vector_is_compared_only_for_its_user_and_recipe_and_goes_when_the_note_does(
        self, store: Store, other: Store
    ) -> None:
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

    @async_test
    async def test_notes_from_many_threads_each_get_a_number_of_their_own(self, store: Store, other: Store) -> None:
        def add(n: int) -> int:
            client = other if n % 2 else store
            return asyncio.run(client.notes.add(None, str(n), f"Note {n}", NOON))

        numbers = await asyncio.gather(*(run_in_thread(partial(add, n)) for n in range(8)))
        assert sorted(numbers) == list(range(1, 9))

    @async_test
    async def test_each_users_notes_are_bounded_and_removing_one_makes_room(self, store: Store) -> None:
        notes = store.notes
        for n in range(MAX_NOTES):
            await notes.add("ada", str(n), f"Note {n}", NOON)
        with pytest.raises(UsageError, match="Forget one"):
            await notes.add("ada", "more", "More.", NOON)

        assert await notes.add("ada", "0", "Note 0", NOON) == 1
        assert await notes.add("bob", "more", "More.", NOON) == 1
        await notes.remove("ada", MAX_NOTES)
        assert await notes.add("ada", "more", "More.", NOON) == MAX_NOTES + 1
