"""The ledger of a store that lasts as long as the process."""

import itertools
import threading

from tierline.core.ledger import Booking


class MemoryLedger:
    def __init__(self) -> None:
        self._times: dict[str, dict[int, float]] = {}  # By account, and then by the entry's number.
        self._amounts: dict[int, float] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    async def book(self, account: str, amount: float, *, limit: float, since: float, at: float) -> Booking:
        with self._lock:
            times = self._times.setdefault(account, {})
            for number in [number for number, time in times.items() if time < since]:
                del times[number], self._amounts[number]
            used, oldest = sum(self._amounts[number] for number in times), min(times.values(), default=None)
            if used + amount > limit:
                return Booking(None, used, oldest)
            number = next(self._numbers)
            times[number], self._amounts[number] = at, amount
            return Booking(number, used, oldest)

    async def settle(self, number: int, amount: float) -> None:
        with self._lock:
            if number in self._amounts:
                self._amounts[number] = amount
