"""A whole store, written from the public modules alone. It keeps dicts under one lock, and has no notes or ledger."""

import itertools
import threading
from collections import defaultdict
from contextlib import asynccontextmanager

from tierline.stores import MAX_INBOX, Lease, Store, inbox_full_error, lease_lost_error, session_busy_error


class MinimalStore(Store):
    leases_lapse = False

    def __init__(self):
        self._journals = {}
        self._summaries = {}
        self._inboxes = defaultdict(dict)
        self._leases = {}
        self._inbox_callbacks = {}
        self._watchers = defaultdict(list)
        self._numbers = itertools.count(1)
        self._lock = threading.RLock()

    async def acquire(self, session, on_letter, *, force=False):
        with self._lock:
            if session in self._leases and not force:
                raise session_busy_error(session)
            self._leases[session] = Lease(session, next(self._numbers))
            self._inbox_callbacks[session] = on_letter
            return self._leases[session]

    async def release(self, lease):
        with self._lock:
            if self._leases.get(lease.session) == lease:
                del self._leases[lease.session]

    async def held(self, session):
        return session in self._leases

    async def append(self, lease, records, *, taken=(), summary=None):
        with self._lock:
            self._require_lease(lease)
            if summary:
                self._summaries[lease.session] = summary
            for number in taken:
                del self._inboxes[lease.session][number]
            if records:
                self._journals.setdefault(lease.session, []).extend(records)
                self._notify(lease.session, records[-1].seq)

    async def sync(self):
        """There is no disk."""

    async def read(self, session, after=0):
        return self._journals.get(session, [])[after:]

    async def post(self, session, letter):
        with self._lock:
            if len(self._inboxes[session]) >= MAX_INBOX:
                raise inbox_full_error(session)
            number = next(self._numbers)
            self._inboxes[session][number] = letter
            if session in self._leases:
                self._inbox_callbacks[session]()
            return number

    async def inbox(self, session):
        return self._inboxes[session].copy()

    @asynccontextmanager
    async def watch(self, session, on_news):
        self._watchers[session].append(on_news)
        try:
            yield
        finally:
            self._watchers[session].remove(on_news)

    def announce(self, session, event):
        self._notify(session, event)

    async def summary(self, session):
        return self._summaries.get(session)

    async def sessions(self, limit, *, owner=None, asking=False, before=None):
        found = sorted(self._summaries.copy().values(), key=lambda one: (one.updated, one.session), reverse=True)
        if owner is not None:
            found = [one for one in found if one.owner == owner]
        if asking:
            found = [one for one in found if one.questions]
        if before:
            found = [one for one in found if (one.updated, one.session) < before]
        return found[:limit]

    async def due(self, agents, until, limit):
        with self._lock:
            free = [one for one in self._summaries.values() if one.session not in self._leases]
        found = [one for one in free if one.agent in agents and one.due and one.due <= until]
        return sorted(found, key=lambda one: one.due)[:limit]

    async def ids(self, after, limit):
        with self._lock:
            return sorted(id for id in {*self._journals, *self._summaries} if id > after)[:limit]

    async def erase(self, lease, record, summary):
        with self._lock:
            self._require_lease(lease)
            erased = [old.erased() for old in self._journals.get(lease.session, [])]
            self._journals[lease.session] = [*erased, record]
            self._summaries[lease.session] = summary
            self._inboxes[lease.session].clear()
            self._notify(lease.session, record.seq)

    async def remove(self, lease):
        with self._lock:
            self._require_lease(lease)
            for table in (self._journals, self._summaries, self._inboxes, self._leases):
                table.pop(lease.session, None)

    async def reclaim(self):
        """There are no files."""

    def _require_lease(self, lease):
        if self._leases.get(lease.session) != lease:
            raise lease_lost_error(lease.session)

    def _notify(self, session, notification):
        for callback in self._watchers[session].copy():
            callback(notification)
