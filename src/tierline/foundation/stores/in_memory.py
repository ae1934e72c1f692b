"""The in-memory store, with its usage ledger and memory notes.

It lasts as long as the process, and otherwise behaves as the other stores do.
"""

import heapq
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from datetime import datetime

from tierline.core.events import Event
from tierline.core.ledger import PENDING_SECONDS, LedgerEntry, Reservation
from tierline.core.limits import MAX_INBOX
from tierline.core.memory import MAX_NOTES, MemoryEntry, MemoryNote, cosine, notes_full_error
from tierline.core.records import StoredRecord
from tierline.core.store import (
    InboxMessage,
    Lease,
    SessionSummary,
    StoreNotification,
    inbox_full_error,
    lease_lost_error,
    page_length,
    session_busy_error,
)
from tierline.foundation.stores.in_memory_mailbox import InMemoryMailbox
from tierline.foundation.stores.ledger_rules import MERGE_AFTER, LedgerSpan
from tierline.foundation.stores.watchers import SessionWatchers


class InMemoryLedger:
    def __init__(self) -> None:
        self._accounts: defaultdict[str, dict[int, LedgerEntry]] = defaultdict(dict)
        self._unmerged: dict[int, str] = {}  # The account of each entry that is still one booking.
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()

    async def book(self, account: str, amount: float, *, limit: float, since: float, at: float) -> Reservation:
        with self._lock:
            entries = list(self._accounts[account].values())
            span = LedgerSpan(since, at, max((entry.number for entry in entries if entry.at < since), default=0))
            counted = list(filter(span.counts, entries))
            used = sum(entry.amount for entry in counted)
            oldest = min((entry.at for entry in counted), default=None)
            pending = any(not entry.settled and abs(entry.at - at) < PENDING_SECONDS for entry in counted)
            number = None
            if used + amount <= limit:
                number = self._add(account, at, amount, settled=False)
            elif entries and span.is_future(max(entries)):
                # Entries from the future stop counting when this empty one leaves the span.
                self._add(account, at, 0.0, settled=True)
            self._merge(account, span, list(filter(span.can_merge, entries)))
            return Reservation(number, used, oldest, pending)

    async def settle(self, number: int, amount: float) -> None:
        with self._lock:
            if number in self._unmerged:
                entries = self._accounts[self._unmerged[number]]
                entries[number] = entries[number]._replace(amount=amount, settled=True)

    async def entries(self) -> Sequence[LedgerEntry]:
        with self._lock:
            return sorted(entry for entries in self._accounts.values() for entry in entries.values())

    async def enter(self, entries: Sequence[LedgerEntry]) -> None:
        with self._lock:
            for entry in entries:
                self._add(entry.account, entry.at, entry.amount, settled=entry.settled)

    def _add(self, account: str, at: float, amount: float, *, settled: bool) -> int:
        number = next(self._numbers)
        self._accounts[account][number] = LedgerEntry(number, account, at, amount, settled)
        self._unmerged[number] = account
        return number

    def _merge(self, account: str, span: LedgerSpan, old: list[LedgerEntry]) -> None:
        if sum(entry.number in self._unmerged for entry in old) <= MERGE_AFTER:
            return
        entries = self._accounts[account]
        for entry in old:
            del entries[entry.number]
            self._unmerged.pop(entry.number, None)
        entries |= {entry.number: entry for entry in span.merged(old)}


@dataclass
class _UserNotes:
    numbers: dict[str, int] = field(default_factory=dict)  # By key, of removed notes too.
    notes: dict[int, MemoryNote] = field(default_factory=dict)
    vectors: dict[int, tuple[str, Sequence[float]]] = field(default_factory=dict)  # Each with its recipe.


class InMemoryNotes:
    def __init__(self) -> None:
        self._owners: defaultdict[str | None, _UserNotes] = defaultdict(_UserNotes)
        self._lock = threading.Lock()

    async def add(self, user: str | None, key: str, text: str, written: datetime, taint: str | None = None) -> int:
        with self._lock:
            owner = self._owners[user]
            same = (note.number for note in owner.notes.values() if note.text == text)
            if number := owner.numbers.get(key) or next(same, None):
                return number
            if len(owner.notes) >= MAX_NOTES:
                raise notes_full_error()
            number = len(owner.numbers) + 1
            owner.numbers[key] = number
            owner.notes[number] = MemoryNote(number, text, written, taint)
            return number

    async def read(self, user: str | None) -> Sequence[MemoryNote]:
        with self._lock:
            return list(reversed(self._owners[user].notes.values()))

    async def remove(self, user: str | None, number: int) -> bool:
        with self._lock:
            owner = self._owners[user]
            owner.notes.pop(number, None)
            owner.vectors.pop(number, None)
            return 1 <= number <= len(owner.numbers)

    async def keep_vectors(self, user: str | None, recipe: str, vectors: Mapping[int, Sequence[float]]) -> None:
        with self._lock:
            owner = self._owners[user]
            owner.vectors |= {number: (recipe, vector) for number, vector in vectors.items() if number in owner.notes}

    async def cosines(self, user: str | None, recipe: str, vector: Sequence[float]) -> Mapping[int, float]:
        with self._lock:
            vectors = self._owners[user].vectors.items()
            return {number: cosine(vector, other) for number, (its_recipe, other) in vectors if its_recipe == recipe}

    async def entries(self) -> Sequence[MemoryEntry]:
        with self._lock:
            return [
                MemoryEntry(user, key, owner.notes.get(number))
                for user, owner in self._owners.items()
                for key, number in owner.numbers.items()
            ]


@dataclass
class _InMemorySession:
    records: list[StoredRecord] = field(default_factory=list)
    inbox: dict[int, InboxMessage] = field(default_factory=dict)
    epoch: int = 0
    on_letter: Callable[[], None] | None = None  # Set while the session is held.
    summary: SessionSummary | None = None


class InMemoryStore:
    """The store of ":memory:". It has every part of the protocol, and is the reference for writing another.

    It lasts as long as the process. `notes`, `ledger` and `signals` are in memory too, `leases_lapse` is False, and
    `process_id` is the same for all.

    Example:
        agent = Agent(model, store=InMemoryStore())
    """

    leases_lapse = False
    process_id = "memory"

    def __init__(self) -> None:
        self.notes: InMemoryNotes = InMemoryNotes()
        self.ledger: InMemoryLedger = InMemoryLedger()
        self.signals: InMemoryMailbox = InMemoryMailbox()
        self._sessions: dict[str, _InMemorySession] = {}
        self._by_tenant: defaultdict[str | None, dict[str, SessionSummary]] = defaultdict(dict)
        self._watchers = SessionWatchers()
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()  # `run_sync` may be called from many threads.

    def has_ended(self, process_id: str) -> bool:
        """The store ends with its process."""
        return False

    async def acquire(self, session: str, on_letter: Callable[[], None], *, force: bool = False) -> Lease:
        """Become the session's writer, or raise `SessionBusyError` while it has one (unless `force`)."""
        with self._lock:
            found = self._sessions.setdefault(session, _InMemorySession())
            if found.on_letter and not force:
                raise session_busy_error(session)
            found.epoch = next(self._numbers)
            found.on_letter = on_letter
            return Lease(session, found.epoch)

    async def release(self, lease: Lease) -> None:
        """End a lease, unless it was already lost."""
        with self._lock:
            found = self._find(lease.session)
            if found.epoch == lease.epoch:
                found.on_letter = None

    async def held(self, session: str) -> bool:
        """Whether the session has a writer."""
        return self._find(session).on_letter is not None

    async def append(
        self,
        lease: Lease,
        records: Sequence[StoredRecord],
        *,
        taken: Sequence[int] = (),
        summary: SessionSummary | None = None,
    ) -> None:
        """Add the records and remove the `taken` inbox messages, if the lease still stands."""
        with self._lock:
            found = self._require_lease(lease)
            found.records += records
            if summary:
                self._set_summary(lease.session, summary)
            for number in taken:
                del found.inbox[number]
        if records:
            self._watchers.notify(lease.session, records[-1].seq)

    async def sync(self) -> None:
        """There is no disk."""

    async def read(self, session: str, after: int = 0) -> Sequence[StoredRecord]:
        """The records whose `seq` is greater than `after`."""
        return self._find(session).records[after:]

    async def read_page(self, session: str, after: int, max_bytes: int) -> Sequence[StoredRecord]:
        """The first of the records that `read` would return, as many as `page_length` allows."""
        records = self._find(session).records
        sizes = (len(records[index].payload or b"") for index in range(after, len(records)))
        return records[after : after + page_length(sizes, max_bytes)]

    async def post(self, session: str, letter: InboxMessage) -> int:
        """Add a message to the session's inbox, and return its number."""
        with self._lock:
            found = self._sessions.setdefault(session, _InMemorySession())
            if len(found.inbox) >= MAX_INBOX:
                raise inbox_full_error(session)
            number = next(self._numbers)
            found.inbox[number] = letter
            if found.on_letter:
                found.on_letter()
            return number

    async def inbox(self, session: str) -> dict[int, InboxMessage]:
        """The messages that wait, by number, oldest first."""
        return self._find(session).inbox.copy()

    def watch(self, session: str, on_news: Callable[[StoreNotification], None]) -> AbstractAsyncContextManager[None]:
        """From entry to exit, call `on_news` for each append to the session and each live event."""
        return self._watchers.watch(session, on_news)

    def announce(self, session: str, event: Event) -> None:
        """Pass a live event to the session's watchers."""
        self._watchers.notify(session, event)

    async def summary(self, session: str) -> SessionSummary | None:
        """The last summary that was appended."""
        return self._find(session).summary

    async def sessions(
        self, limit: int, *, owner: str | None = None, asking: bool = False, before: tuple[datetime, str] | None = None
    ) -> Sequence[SessionSummary]:
        """The sessions, latest first: all, or an owner's, or those with questions."""
        with self._lock:
            summaries = [found.summary for found in self._sessions.values() if found.summary]
        return _latest(summaries, limit, owner, asking, before)

    async def tenant_sessions(
        self,
        tenant: str | None,
        limit: int,
        *,
        owner: str | None = None,
        asking: bool = False,
        before: tuple[datetime, str] | None = None,
    ) -> Sequence[SessionSummary]:
        """As `sessions`, of one tenant. None stands for the sessions that have no tenant."""
        with self._lock:
            summaries = list(self._by_tenant.get(tenant, {}).values())
        return _latest(summaries, limit, owner, asking, before)

    async def due(self, agents: Collection[str], until: datetime, limit: int) -> Sequence[SessionSummary]:
        """These agents' sessions that are due by then and have no writer, the longest due first."""
        with self._lock:
            free = [found.summary for found in self._sessions.values() if found.summary and not found.on_letter]
        due = ((one.due, one) for one in free if one.agent in agents and one.due and one.due <= until)
        return [one for _, one in heapq.nsmallest(limit, due)]

    async def ids(self, after: str, limit: int) -> Sequence[str]:
        """The next ids of sessions after `after`, in order."""
        with self._lock:
            ids = (id for id, found in self._sessions.items() if id > after and (found.records or found.summary))
            return heapq.nsmallest(limit, ids)

    async def erase(self, lease: Lease, record: StoredRecord, summary: SessionSummary) -> None:
        """Erase each record's payload, empty the inbox and append this record."""
        with self._lock:
            found = self._require_lease(lease)
            found.records = [*map(StoredRecord.erased, found.records), record]
            found.inbox = {}
            self.signals.forget_session(lease.session)
            self._set_summary(lease.session, summary)
        self._watchers.notify(lease.session, record.seq)

    async def remove(self, lease: Lease) -> None:
        """Delete the session and its inbox, if the lease still stands."""
        with self._lock:
            self._require_lease(lease)
            self._set_summary(lease.session, None)
            del self._sessions[lease.session]
            self.signals.forget_session(lease.session)

    async def reclaim(self) -> None:
        """There are no files."""

    def _set_summary(self, session: str, summary: SessionSummary | None) -> None:
        found = self._sessions[session]
        if found.summary:
            del self._by_tenant[found.summary.tenant][session]
        if summary:
            self._by_tenant[summary.tenant][session] = summary
        found.summary = summary

    def _require_lease(self, lease: Lease) -> _InMemorySession:
        found = self._find(lease.session)
        if found.epoch != lease.epoch or not found.on_letter:
            raise lease_lost_error(lease.session)
        return found

    def _find(self, session: str) -> _InMemorySession:
        return self._sessions.get(session) or _InMemorySession()


def _latest(
    summaries: list[SessionSummary], limit: int, owner: str | None, asking: bool, before: tuple[datetime, str] | None
) -> list[SessionSummary]:
    wanted = (one for one in summaries if owner in (None, one.owner) and (one.questions or not asking))
    earlier = (one for one in wanted if not before or (one.updated, one.session) < before)
    return heapq.nlargest(limit, earlier, key=lambda one: (one.updated, one.session))
