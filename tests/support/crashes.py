"""A real store whose process dies at a chosen event."""

import itertools

from tierline.core.errors import StoreError
from tierline.foundation.stores.in_memory import InMemoryStore


def nth(place, number):
    """Picks an event by its type and path, since parallel branches come in another order each time."""
    seen = itertools.count()
    return lambda record: (record.type, record.path) == place and next(seen) == number


class CrashingStore:
    """Keeps the events up to a chosen one, and then accepts nothing, as if the process had been killed there.

    A real commit is all or nothing. This one may end in the middle of a batch, which is harder on the kernel.
    """

    def __init__(self, store=None):
        self.store = store or InMemoryStore()
        self.notes, self.ledger, self.leases_lapse = self.store.notes, self.store.ledger, self.store.leases_lapse
        self.signals = self.store.signals
        self.restart()

    def restart(self):
        self.when, self.keep, self.crashed = lambda record: False, False, False

    def crash_at(self, when, *, keep=False):
        """Die at the first record that `when` picks: just before it is stored or, with `keep`, just after."""
        self.when, self.keep = when, keep

    async def append(self, lease, records, *, taken=(), summary=None):
        if self.crashed:
            raise StoreError("killed")
        fatal = next((index for index, record in enumerate(records) if self.when(record)), None)
        if fatal is None:
            return await self.store.append(lease, records, taken=taken, summary=summary)
        self.crashed, kept = True, records[: fatal + self.keep]
        await self.store.append(lease, kept, taken=taken if len(kept) == len(records) else ())
        raise StoreError("killed")

    async def acquire(self, *args, **options):
        return await self.store.acquire(*args, **options)

    async def release(self, lease):
        await self.store.release(lease)

    async def held(self, session):
        return await self.store.held(session)

    async def sync(self):
        await self.store.sync()

    async def read(self, session, after=0):
        return await self.store.read(session, after)

    async def post(self, session, letter):
        return await self.store.post(session, letter)

    async def inbox(self, session):
        return await self.store.inbox(session)

    def watch(self, session, on_news):
        return self.store.watch(session, on_news)

    def announce(self, session, event):
        self.store.announce(session, event)

    async def summary(self, session):
        return await self.store.summary(session)

    async def sessions(self, limit, **filters):
        return await self.store.sessions(limit, **filters)

    async def due(self, agents, until, limit):
        return await self.store.due(agents, until, limit)

    async def ids(self, after, limit):
        return await self.store.ids(after, limit)

    async def erase(self, lease, record, summary):
        await self.store.erase(lease, record, summary)

    async def remove(self, lease):
        await self.store.remove(lease)

    async def reclaim(self):
        await self.store.reclaim()
