"""The ledger of a store that lasts as long as the process."""

import itertools
import threading
from dataclasses import dataclass

from tierline.core.ledger import MERGE_AGE, MERGE_EVERY, PENDING, Booking


@dataclass
class _Entry:
    at: float
    amount: float
    settled: bool = False


class MemoryLedger:
    def __init__(self) -> None:
        self._accounts: dict[str, list[int]] = {}
        self._entries: dict[int, _Entry] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    async def book(self, account: str, amount: float, *, limit: float, since: float, at: float) -> Booking:
        with self._lock:
            known = {number: self._entries.pop(number) for number in self._accounts.get(account, ())}
            kept = {number: entry for number, entry in known.items() if entry.at >= since}
            used, oldest = sum(e.amount for e in kept.values()), min((e.at for e in kept.values()), default=None)
            pending = any(not entry.settled and entry.at > at - PENDING for entry in kept.values())
            number = next(self._numbers) if used + amount <= limit else None
            kept |= {number: _Entry(at, amount)} if number else {}
            self._entries |= kept
            self._accounts[account] = list(kept)
            return Booking(number, used, oldest, pending)

    async def settle(self, number: int, amount: float) -> None:
        with self._lock:
            if entry := self._entries.get(number):
                entry.amount, entry.settled = amount, True
            if entry and number % MERGE_EVERY == 0:
                self._merge(next(own for own in self._accounts.values() if number in own), entry.at - MERGE_AGE)

    def _merge(self, numbers: list[int], before: float) -> None:
        old = {n for n in numbers if self._entries[n].settled and self._entries[n].at < before}
        if entries := [self._entries.pop(number) for number in old]:
            self._entries[min(old)] = _Entry(max(e.at for e in entries), sum(e.amount for e in entries), settled=True)
            numbers[:] = [number for number in numbers if number in self._entries]
