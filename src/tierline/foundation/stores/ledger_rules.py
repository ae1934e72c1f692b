"""The rules that all usage ledgers share: which entries of an account count, and how old ones are merged.

A wrong clock must lose no spending. An entry that has left the span is merged and kept, since the clock may come
back to it. An entry from the future was really made no later than the next one of its account, so it counts until an
entry with a higher number leaves the span. Postgres has the same rules in SQL, and one suite of tests holds
all stores to them.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tierline.core.ledger import LedgerEntry
from tierline.foundation.stores.corruption import coerce_to_text, warn_once

DAY = 86_400
CLOCK_SLACK = 5.0  # Seconds that an entry may be ahead, and not be from the future.
MERGE_AGE = 120.0  # Seconds. No rate looks that far back.
ABANDONED_AGE = DAY  # Seconds after which an entry is merged though it was never settled, as after a crash.
MERGE_AFTER = 32  # Entries that could be merged. With no more than these, a day's spending stays quick to add up.
KEPT_DAYS = 40  # Merged entries that an account keeps outside the span. They cover a month.
LARGEST_VALID_VALUE = 1e15  # No valid time or amount is greater.


class LedgerSpan(NamedTuple):
    since: float
    at: float
    last_expired: int  # The highest number of the account's entries before `since`, or 0.

    def is_future(self, entry: LedgerEntry) -> bool:
        return entry.at > self.at + CLOCK_SLACK

    def counts(self, entry: LedgerEntry) -> bool:
        return entry.number > self.last_expired if self.is_future(entry) else entry.at >= self.since

    def can_merge(self, entry: LedgerEntry) -> bool:
        if self.is_future(entry):
            return entry.at > self.at + MERGE_AGE and not self.counts(entry)
        return entry.at < self.at - MERGE_AGE and (entry.settled or entry.at < max(self.since, self.at - ABANDONED_AGE))

    def merged(self, entries: Iterable[LedgerEntry]) -> list[LedgerEntry]:
        """What replaces these entries: one for each day in UTC, under the last of its numbers."""
        days: defaultdict[tuple[float, bool, bool], list[LedgerEntry]] = defaultdict(list)
        for entry in entries:
            days[entry.at // DAY, entry.at < self.since, self.is_future(entry)].append(entry)
        latest_first = sorted(map(_sum_entries, days.values()), reverse=True)
        return [entry for rank, entry in enumerate(latest_first) if rank < KEPT_DAYS or self.counts(entry)]


def salvage_ledger_entry(number: int, account: object, at: object, amount: object, settled: object) -> LedgerEntry:
    """An amount that cannot be read is nothing, and a time that cannot be read is in the far future."""
    if not (isinstance(at, float | int) and at <= LARGEST_VALID_VALUE):
        at = LARGEST_VALID_VALUE
    if not (isinstance(amount, float | int) and 0 <= amount <= LARGEST_VALID_VALUE):
        amount = 0.0
    return LedgerEntry(number, coerce_to_text(account), max(at, -LARGEST_VALID_VALUE), amount, bool(settled))


def warn_corrupt_ledger(store: object, account: str) -> None:
    warn_once(f"The ledger in {store} has a damaged entry of the account {account!r}, whose sum may be too low.")


def _sum_entries(entries: list[LedgerEntry]) -> LedgerEntry:
    amount = sum(entry.amount for entry in entries)
    return max(entries)._replace(at=max(entry.at for entry in entries), amount=amount, settled=True)
