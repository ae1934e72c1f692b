"""The protocol of long-term memory: notes that outlast a session, each reached only through its user."""

import operator
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple, Protocol, runtime_checkable

from tierline.core.errors import UsageError

MAX_NOTES = 1000
"""The most notes that one user may have."""


class MemoryNote(NamedTuple):
    """One thing that `Memory` keeps for a user across sessions.

    Attributes:
        number: Counts from 1 for each user, and is never given out again.
        text: What it says.
        written: When it was added.
        taint: What untrusted text had been read when it was written.

    Example:
        for note in await admin.notes("clerk"):
            print(note.number, note.written, note.text)
    """

    number: int
    text: str
    written: datetime
    taint: str | None = None


class MemoryEntry(NamedTuple):
    user: str | None
    key: str
    note: MemoryNote | None  # None once it is removed.


class MemoryStore(Protocol):
    """The part of a store that keeps each user's notes for `Memory`.

    A `user` of None is an owner like any other, whom no name equals. A store's failure is a `StoreError`.

    Example:
        for note in await ctx.notes.read(ctx.user):
            print(note.text)
    """

    async def add(self, user: str | None, key: str, text: str, written: datetime, taint: str | None = None) -> int:
        """Keep a note and return its number, or raise `UsageError` if the user has `MAX_NOTES`.

        Nothing is added for a text that the user has, or for a `key` that has added a note, even one since removed.
        The number is then that note's.
        """

    async def read(self, user: str | None) -> Sequence[MemoryNote]:
        """The user's notes, the last added first."""

    async def remove(self, user: str | None, number: int) -> bool:
        """Erase a note, all but its number and key. Returns whether the user ever had it, so a repeat says the same."""

    async def keep_vectors(self, user: str | None, recipe: str, vectors: Mapping[int, Sequence[float]]) -> None:
        """Give notes, by number, these vectors of length 1 in place of any others. A removed note gets none.

        `recipe` names the embedding configuration, since only vectors that share one can be compared.
        """

    async def cosines(self, user: str | None, recipe: str, vector: Sequence[float]) -> Mapping[int, float]:
        """How near `vector`, of length 1, is to each of the user's notes that has one of this recipe, by number."""


@runtime_checkable
class CopyableMemoryStore(MemoryStore, Protocol):
    """Notes that can be copied to another store."""

    async def entries(self) -> Sequence[MemoryEntry]:
        """All that were ever added, each user's in the order of their numbers."""


def cosine(one: Sequence[float], other: Sequence[float]) -> float:
    """Of two vectors of length 1."""
    return sum(map(operator.mul, one, other), 0.0)


def notes_full_error() -> UsageError:
    """The error for `MemoryStore.add` to raise when the user has `MAX_NOTES` notes.

    Example:
        if len(await store.notes.read("clerk")) >= MAX_NOTES:
            raise notes_full_error()
    """
    return UsageError(f"There are {MAX_NOTES:,} notes, which is the limit. Forget one that is out of date first.")
