"""Whatever would pass a rate waits. Rates by the minute are kept in the store, so processes share them."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from tierline.core.ledger import Ledger
from tierline.core.rules import Rate

MINUTE = 60.0
POLL = 1.0  # Seconds. Another's booking may be corrected downwards before it is a minute old.

_running: Counter[str] = Counter()  # By the name of a rate. A dead process holds no place, so these are its own.
_lock = threading.Lock()


async def book(ledger: Ledger, account: str, amount: int, per_minute: int) -> int:
    """Wait until the amount fits into the last minute. One that never would has a minute to itself."""
    while True:
        now = time.time()
        booking = await ledger.book(account, min(amount, per_minute), limit=per_minute, since=now - MINUTE, at=now)
        if booking.number is not None:
            return booking.number
        await asyncio.sleep(min(POLL, (booking.oldest or now) + MINUTE - now + 0.001))


@asynccontextmanager
async def paced(rates: Sequence[Rate], ledger: Ledger) -> AsyncIterator[None]:
    places = {rate.name: rate.at_once for rate in rates if rate.at_once}
    while not _enter(places):  # noqa: ASYNC110 (the holders may be on other event loops)
        await asyncio.sleep(0.01)
    try:
        for rate in rates:
            if rate.per_minute:
                await book(ledger, f"calls {rate.name}", 1, rate.per_minute)
        yield
    finally:
        with _lock:
            _running.subtract(places.keys())


def _enter(places: dict[str, int]) -> bool:
    with _lock:
        if free := all(_running[name] < most for name, most in places.items()):
            _running.update(places.keys())
    return free
