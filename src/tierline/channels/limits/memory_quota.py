"""A per-user quota on the memory that open requests hold together: bodies, pages of events and conversations.

A request that finds no room waits for it. The one that has held memory longest never waits, so one of them always
moves on, however much it needs.
"""

import asyncio
from contextlib import suppress

from tierline.core.errors import TierlineError

QUOTA_BYTES = 128 << 20
FREE_BYTES = 1 << 20  # A request may always hold so much. The limit on open requests bounds the sum.
WAIT_SECONDS = 60.0


class MemoryQuotaError(TierlineError):
    """The user's other requests hold all the memory that the user may have."""


class MemoryQuota:
    """One user's."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.waiting = 0
        self.unsent = 0  # Bytes of large replies that clients have yet to take.
        self._held: dict[MemoryClaim, int] = {}  # Those that have held memory longest come first.
        self._freed = asyncio.Event()

    def try_resize(self, claim: "MemoryClaim", size: int) -> bool:
        before = self._held.get(claim, 0)
        if size <= FREE_BYTES:
            self._held.pop(claim, None)
        elif size <= before or self._has_room(claim, size - before):
            self._held[claim] = size
        else:
            return False
        if size < before:
            self._freed.set()
        return True

    async def resize(self, claim: "MemoryClaim", size: int) -> None:
        self.waiting += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(WAIT_SECONDS):
                    while not self.try_resize(claim, size):
                        self._freed.clear()
                        await self._freed.wait()
                    return
        finally:
            self.waiting -= 1
        raise MemoryQuotaError(
            f"Your open requests hold the {self.limit >> 20:,} MiB that you may use at once. Read or close some."
        )

    def _has_room(self, claim: "MemoryClaim", more: int) -> bool:
        is_oldest = next(iter(self._held), claim) is claim
        return is_oldest or sum(self._held.values()) + more <= self.limit


class MemoryClaim:
    """What one request holds, in named parts. Without a quota, it never waits."""

    def __init__(self, quota: MemoryQuota | None = None) -> None:
        self.quota = quota or MemoryQuota(QUOTA_BYTES)
        self._parts: dict[str, int] = {}

    def try_hold(self, part: str, size: int) -> bool:
        """Make this the size of a part, if there is room now. There is always room for less."""
        held = self.quota.try_resize(self, self._total_with(part, size))
        if held:
            self._parts[part] = size
        return held

    async def hold(self, part: str, size: int) -> None:
        if not self.try_hold(part, size):
            await self.quota.resize(self, self._total_with(part, size))
            self._parts[part] = size

    def release(self) -> None:
        self._parts.clear()
        self.quota.try_resize(self, 0)

    def _total_with(self, part: str, size: int) -> int:
        return sum(self._parts.values()) - self._parts.get(part, 0) + size
