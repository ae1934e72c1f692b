"""The ledger of a store that lasts as long as the process."""

import itertools
import threading
from collections import defaultdict

from tierline.core.ledger import PENDING, Booking, Entry
from tierline.foundation.stores.ledger_rules import MERGE_AFTER, LedgerSpan


class MemoryLedger:
    def __init__(self) -> None:
        self._accounts: defaultdict[str, dict[int, Entry]] = defaultdict(dict)
        self._unmerged: dict[int, str] = {}  # The account of each entry that is still one booking.
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    async def book(self, account: str, amount: float, *, limit: float, since: float, at: float) -> Booking:
        with self._lock:
            entries = list(self._accounts[account].values())
            span = LedgerSpan(since, at, max((entry.number for entry in entries if entry.at < since), default=0))
            counted = list(filter(span.counts, entries))
            used = sum(entry.amount for entry in counted)
            oldest = min((entry.at for entry in counted), default=None)
            pending = any(not entry.settled and abs(entry.at - at) < PENDING for entry in counted)
            number = None
            if used + amount <= limit:
                number = self._add(account, at, amount, settled=False)
            elif entries and span.is_future(max(entries)):  # An empty entry starts the time for which those count.
                self._add(account, at, 0.0, settled=True)
            self._merge(account, span, list(filter(span.can_merge, entries)))
            return Booking(number, used, oldest, pending)

    async def settle(self, number: int, amount: float) -> None:
        with self._lock:
            if number in self._unmerged:
                entries = self._accounts[self._unmerged[number]]
                entries[number] = entries[number]._replace(amount=amount, settled=True)

    def _add(self, account: str, at: float, amount: float, *, settled: bool) -> int:
        number = next(self._numbers)
        self._accounts[account][number] = Entry(number, account, at, amount, settled)
        self._unmerged[number] = account
        return number

    def _merge(self, account: str, span: LedgerSpan, old: list[Entry]) -> None:
        if sum(entry.number in self._unmerged for entry in old) <= MERGE_AFTER:
            return
        entries = self._accounts[account]
        for entry in old:
            del entries[entry.number]
            self._unmerged.pop(entry.number, None)
        entries |= {entry.number: entry for entry in span.merged(old)}
