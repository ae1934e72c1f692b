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
from tierline.core.tenants import scoped_name

MINUTE = 60.0
POLL_SECONDS = 1.0  # Another caller's reservation may be corrected downwards before it is a minute old.

_running_calls: Counter[str] = Counter()  # By the name of a rate. Per process, as a dead one must hold no slot.
_lock = threading.Lock()


async def reserve_rate(ledger: UsageLedger, account: str, amount: int, per_minute: int) -> int:
    """Wait until the amount fits into the last minute. One that never would has a minute to itself."""
    while True:
        now = time.time()
        reservation = await ledger.book(account, min(amount, per_minute), limit=per_minute, since=now - MINUTE, at=now)
        if reservation.number is not None:
            return reservation.number
        await asyncio.sleep(min(POLL_SECONDS, (reservation.oldest or now) + MINUTE - now + 0.001))


@asynccontextmanager
async def rate_limited(
    rates: Sequence[RateLimit], ledger: UsageLedger, tenant: str | None = None
) -> AsyncIterator[None]:
    """Each tenant has the whole of each rate, so that none can stall another."""
    limits = {scoped_name(tenant, rate.name): rate.at_once for rate in rates if rate.at_once}
    while not _try_acquire_slots(limits):  # noqa: ASYNC110 (the holders may be on other event loops)
        await asyncio.sleep(0.01)
    try:
        for rate in rates:
            if rate.per_minute:
                await reserve_rate(ledger, f"calls {scoped_name(tenant, rate.name)}", 1, rate.per_minute)
        yield
    finally:
        with _lock:
            _running_calls.subtract(limits.keys())


def _try_acquire_slots(limits: dict[str, int]) -> bool:
    with _lock:
        if free := all(_running_calls[name] < limit for name, limit in limits.items()):
            _running_calls.update(limits.keys())
    return free
