"""Rate and concurrency limits. A call that would exceed one waits.

Limits per minute are kept in the store, so processes share them.
"""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from tierline.core.ledger import UsageLedger
from tierline.core.policy import RateLimit

MINUTE = 60.0
POLL_SECONDS = 1.0  # Seconds. Another's booking may be corrected downwards before it is a minute old.

_running_calls: Counter[str] = Counter()  # By the name of a rate. A dead process holds no place, so these are its own.
_lock = threading.Lock()


async def reserve_rate(ledger: UsageLedger, account: str, amount: int, per_minute: int) -> int:
    """Wait until the amount fits into the last minute. One that never would has a minute to itself."""
    while True:
        now = time.time()
        booking = await ledger.book(account, min(amount, per_minute), limit=per_minute, since=now - MINUTE, at=now)
        if booking.number is not None:
            return booking.number
        await asyncio.sleep(min(POLL_SECONDS, (booking.oldest or now) + MINUTE - now + 0.001))


@asynccontextmanager
async def rate_limited(rates: Sequence[RateLimit], ledger: UsageLedger) -> AsyncIterator[None]:
    places = {rate.name: rate.at_once for rate in rates if rate.at_once}
    while not _try_acquire_slots(places):  # noqa: ASYNC110 (the holders may be on other event loops)
        await asyncio.sleep(0.01)
    try:
        for rate in rates:
            if rate.per_minute:
                await reserve_rate(ledger, f"calls {rate.name}", 1, rate.per_minute)
        yield
    finally:
        with _lock:
            _running_calls.subtract(places.keys())


def _try_acquire_slots(places: dict[str, int]) -> bool:
    with _lock:
        if free := all(_running_calls[name] < most for name, most in places.items()):
            _running_calls.update(places.keys())
    return free
