"""Reads many sessions' inboxes in one statement. It starts after its callers have asked, so none misses a message."""

import asyncio
import threading
from concurrent.futures import Future

from tierline.core.store import InboxMessage
from tierline.foundation.stores.postgres.binary_arrays import bytea_array
from tierline.foundation.stores.postgres.pool import PostgresPool, decode_text, encode_text

_MessagesBySession = dict[bytes, dict[int, InboxMessage]]
_SELECT = """
    SELECT session, number, type, version, actor, payload FROM tierline.inbox
    WHERE session = ANY (%(names)b::bytea[]) ORDER BY number"""


class PostgresInboxReader:
    """Each run looks twice in every step, and nearly always finds nothing."""

    def __init__(self, pool: PostgresPool) -> None:
        self._pool = pool
        self._reading = asyncio.Lock()
        self._lock = threading.Lock()
        self._next: tuple[set[bytes], Future[_MessagesBySession]] | None = None  # The statement that has not begun.

    async def read(self, session: str) -> dict[int, InboxMessage]:
        name = encode_text(session)
        with self._lock:
            if not self._next or self._next[1].done():  # Closing the pool ends one that has not begun.
                names: set[bytes] = set()
                self._next = (names, self._pool.submit(self._read(names)))
            names, statement = self._next
            names.add(name)
        inboxes = await asyncio.wrap_future(statement)
        return dict(inboxes.get(name, {}))

    async def _read(self, names: set[bytes]) -> _MessagesBySession:
        async with self._reading:
            with self._lock:
                self._next = None
            rows = await self._pool.rows(_SELECT, {"names": bytea_array(list(names))})
        found: _MessagesBySession = {}
        for name, number, type, version, actor, payload in rows:
            found.setdefault(name, {})[number] = InboxMessage(type, version, decode_text(actor), payload)
        return found
