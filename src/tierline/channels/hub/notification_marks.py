"""What the hubs of one store share about a notification: who is delivering it, and whether that has been done."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from tierline.core.errors import StoreError
from tierline.core.store import Store
from tierline.orchestration.admin.retention import hold_lease


class NotificationMarks:
    """A mark is one entry of the ledger, which holds nothing but the notification's id and a time.

    A store without a ledger keeps no marks, so each hub delivers once for itself.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._ledger = store.ledger if hasattr(store, "ledger") else None

    @asynccontextmanager
    async def claim(self, id: str) -> AsyncIterator[None]:
        """Raises `SessionBusyError` while another hub delivers it. A claim is a lease, so it ends with its process."""
        async with hold_lease(self._store, f"-notification-{id}") as lease:  # No session's id starts with a dash.
            try:
                yield
            finally:
                with suppress(StoreError):  # A lease that was lost is its new holder's to remove.
                    await self._store.remove(lease)

    async def is_delivered(self, id: str) -> bool:
        return await self._book(id, limit=0) > 0  # Nothing fits under that limit, so this only reads.

    async def mark_delivered(self, id: str) -> None:
        await self._book(id, limit=1)

    async def _book(self, id: str, limit: int) -> float:
        """Returns how many marks there were before."""
        if self._ledger is None:
            return 0
        return (await self._ledger.book(f"notified {id}", 1, limit=limit, since=0, at=time.time())).used
