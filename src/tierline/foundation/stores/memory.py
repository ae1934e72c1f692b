"""A store that lasts as long as the process, and otherwise behaves as the others do."""

import heapq
import itertools
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from datetime import datetime

from tierline.core.events import Event
from tierline.core.limits import MAX_INBOX
from tierline.core.records import Record
from tierline.core.store import Lease, Letter, News, Summary, busy, fenced, inbox_full, page_length
from tierline.foundation.stores.memory_ledger import MemoryLedger
from tierline.foundation.stores.memory_notes import MemoryNotes
from tierline.foundation.stores.watchers import Watchers


@dataclass
class _Session:
    records: list[Record] = field(default_factory=list)
    inbox: dict[int, Letter] = field(default_factory=dict)
    epoch: int = 0
    on_letter: Callable[[], None] | None = None  # Set while the session is held.
    summary: Summary | None = None


class MemoryStore:
    leases_lapse = False
    process_id = "memory"

    def __init__(self) -> None:
        self.notes, self.ledger = MemoryNotes(), MemoryLedger()
        self._sessions: dict[str, _Session] = {}
        self._watchers = Watchers()
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()  # `run_sync` may be called from many threads.

    def has_ended(self, process_id: str) -> bool:
        """The store ends with its process."""
        return False

    async def acquire(self, session: str, on_letter: Callable[[], None], *, force: bool = False) -> Lease:
        with self._lock:
            found = self._sessions.setdefault(session, _Session())
            if found.on_letter and not force:
                raise busy(session)
            found.epoch = next(self._numbers)
            found.on_letter = on_letter
            return Lease(session, found.epoch)

    async def release(self, lease: Lease) -> None:
        with self._lock:
            if (found := self._find(lease.session)).epoch == lease.epoch:
                found.on_letter = None

    async def held(self, session: str) -> bool:
        return self._find(session).on_letter is not None

    async def append(
        self, lease: Lease, records: Sequence[Record], *, taken: Sequence[int] = (), summary: Summary | None = None
    ) -> None:
        with self._lock:
            found = self._leased(lease)
            found.records += records
            found.summary = summary or found.summary
            for number in taken:
                del found.inbox[number]
        if records:
            self._watchers.tell(lease.session, records[-1].seq)

    async def sync(self) -> None:
        """There is no disk."""

    async def read(self, session: str, after: int = 0) -> Sequence[Record]:
        return self._find(session).records[after:]

    async def read_page(self, session: str, after: int, max_bytes: int) -> Sequence[Record]:
        records = self._find(session).records
        sizes = (len(records[index].payload or b"") for index in range(after, len(records)))
        return records[after : after + page_length(sizes, max_bytes)]

    async def post(self, session: str, letter: Letter) -> int:
        with self._lock:
            found = self._sessions.setdefault(session, _Session())
            if len(found.inbox) >= MAX_INBOX:
                raise inbox_full(session)
            number = next(self._numbers)
            found.inbox[number] = letter
            if found.on_letter:
                found.on_letter()
            return number

    async def inbox(self, session: str) -> dict[int, Letter]:
        return self._find(session).inbox.copy()

    def watch(self, session: str, on_news: Callable[[News], None]) -> AbstractAsyncContextManager[None]:
        return self._watchers.watch(session, on_news)

    def announce(self, session: str, event: Event) -> None:
        self._watchers.tell(session, event)

    async def summary(self, session: str) -> Summary | None:
        return self._find(session).summary

    async def sessions(
        self, limit: int, *, owner: str | None = None, asking: bool = False, before: tuple[datetime, str] | None = None
    ) -> Sequence[Summary]:
        with self._lock:
            summaries = [found.summary for found in self._sessions.values() if found.summary]
        wanted = (one for one in summaries if owner in (None, one.owner) and (one.questions or not asking))
        earlier = (one for one in wanted if not before or (one.updated, one.session) < before)
        return heapq.nlargest(limit, earlier, key=lambda one: (one.updated, one.session))

    async def due(self, agents: Collection[str], until: datetime, limit: int) -> Sequence[Summary]:
        with self._lock:
            free = [found.summary for found in self._sessions.values() if found.summary and not found.on_letter]
        due = ((one.due, one) for one in free if one.agent in agents and one.due and one.due <= until)
        return [one for _, one in heapq.nsmallest(limit, due)]

    async def ids(self, after: str, limit: int) -> Sequence[str]:
        with self._lock:
            kept = (id for id, found in self._sessions.items() if id > after and (found.records or found.summary))
            return heapq.nsmallest(limit, kept)

    async def erase(self, lease: Lease, record: Record, summary: Summary) -> None:
        with self._lock:
            found = self._leased(lease)
            found.records = [*map(Record.erased, found.records), record]
            found.inbox, found.summary = {}, summary
        self._watchers.tell(lease.session, record.seq)

    async def remove(self, lease: Lease) -> None:
        with self._lock:
            self._leased(lease)
            del self._sessions[lease.session]

    async def reclaim(self) -> None:
        """There are no files."""

    def _leased(self, lease: Lease) -> _Session:
        found = self._find(lease.session)
        if found.epoch != lease.epoch or not found.on_letter:
            raise fenced(lease.session)
        return found

    def _find(self, session: str) -> _Session:
        return self._sessions.get(session) or _Session()
