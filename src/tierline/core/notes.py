"""What outlasts a session: notes, each of which belongs to one user and is reached only through that user."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple, Protocol

from tierline.core.errors import UsageError

MAX_NOTES = 1000  # Of one user.


class Note(NamedTuple):
    number: int  # Counts from 1 for each user, and is never given out again.
    text: str
    written: datetime
    taint: str | None = None  # What untrusted text had been read when it was written.


class Notes(Protocol):
    """A `user` of None is an owner like any other, whom no name equals. A store's failure is a `StoreError`."""

    async def add(self, user: str | None, key: str, text: str, written: datetime, taint: str | None = None) -> int:
        """Keep a note and return its number, or raise `UsageError` if the user has `MAX_NOTES`.

        Nothing is added for a text that the user has, or for a `key` that has added a note, even one since removed.
        The number is then that note's.
        """

    async def read(self, user: str | None) -> Sequence[Note]:
        """The user's notes, the last added first."""

    async def remove(self, user: str | None, number: int) -> bool:
        """Erase a note, all but its number and key. Returns whether the user ever had it, so a repeat says the same."""


def notes_full() -> UsageError:
    return UsageError(f"There are {MAX_NOTES:,} notes, which is the limit. Forget one that is out of date first.")
