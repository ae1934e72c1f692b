"""The protocol of the usage ledger, in which sessions share daily spending caps and rate limits."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

PENDING_SECONDS = 120.0
"""For how many seconds a ledger's entry that is not settled makes a `Reservation` `pending`."""


class Reservation(NamedTuple):
    """What `UsageLedger.book` returns.

    Attributes:
        number: The new entry's number, for `settle`. None if the amount did not fit.
        used: The sum of the account's other entries.
        oldest: The time of the first of those.
        pending: Whether one of those is not settled yet, and is dated within `PENDING_SECONDS` of now.

    Example:
        reservation = await store.ledger.book("clerk", 0.25, limit=5.0, since=0.0, at=time.time())
        print("Refused" if reservation.number is None else "Booked", reservation.used)
    """

    number: int | None
    used: float
    oldest: float | None
    pending: bool


class LedgerEntry(NamedTuple):
    number: int
    account: str
    at: float
    amount: float
    settled: bool


class UsageLedger(Protocol):
    """The part of a store in which sessions share spending caps and rate limits.

    Times are seconds since 1970. A store's failure is a `StoreError`.

    Example:
        reservation = await store.ledger.book("clerk", 0.25, limit=5.0, since=0.0, at=time.time())
        await store.ledger.settle(reservation.number, 0.02)
    """

    async def book(self, account: str, amount: float, *, limit: float, since: float, at: float) -> Reservation:
        """Add an entry if, with the account's entries from `since` on, it is within `limit`.

        The check and the entry are atomic, whatever other processes do. The clock may be wrong, so earlier entries
        are merged by day and kept for a while. Entries later than `at` count until `since` passes the first booking
        or refusal that followed them.
        """

    async def settle(self, number: int, amount: float) -> None:
        """Correct an entry, now that the true amount is known. One that was merged already stays as it was booked."""


@runtime_checkable
class CopyableLedger(UsageLedger, Protocol):
    """A ledger that can be copied from and to."""

    async def entries(self) -> Sequence[LedgerEntry]:
        """Those of all accounts, in the order of their numbers."""

    async def enter(self, entries: Sequence[LedgerEntry]) -> None:
        """Add another store's entries, under new numbers and whatever the limits."""
