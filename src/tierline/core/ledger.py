"""What sessions use up between them: a user's dollars of the day, and a model's or a tool's share of the minute."""

from typing import NamedTuple, Protocol

PENDING = 120.0
# At one settlement in so many, a store makes one entry of that account's settled ones that are so many seconds older.
# No rate looks that far back, and a day's spending stays quick to add up.
MERGE_EVERY, MERGE_AGE = 251, 120.0


class Booking(NamedTuple):
    number: int | None  # None if it did not fit.
    used: float  # By the account's other entries.
    oldest: float | None  # The time of the first of those.
    pending: bool  # Whether one of those is not settled yet, and was made less than `PENDING` seconds ago.


class Entry(NamedTuple):
    number: int
    account: str
    at: float
    amount: float
    settled: bool


class Ledger(Protocol):
    """Times are seconds since 1970. A store's failure is a `StoreError`."""

    async def book(self, account: str, amount: float, *, limit: float, since: float, at: float) -> Booking:
        """Add an entry if, with the account's entries from `since` on, it is within `limit`. Earlier ones are dropped.

        The check and the entry are one act, whatever other processes do.
        """

    async def settle(self, number: int, amount: float) -> None:
        """Correct an entry, now that the true amount is known."""
