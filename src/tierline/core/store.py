"""The protocol of a store: journals with one writer each, and an inbox for everyone else's commands."""

from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from typing import Any, NamedTuple, Protocol, Self, cast, runtime_checkable

from tierline.core.errors import SessionBusyError, StoreError, UsageError
from tierline.core.events import Event
from tierline.core.ledger import UsageLedger
from tierline.core.limits import MAX_INBOX
from tierline.core.memory import MemoryStore
from tierline.core.records import StoredRecord
from tierline.core.signals import SignalMailbox

IDS_PAGE = 1000
RECORD_OVERHEAD = 48  # Bytes of salt and hash. They count towards a page, so that one of erased records ends too.
StoreNotification = int | Event
"""What a session's watchers are told: that its journal has reached this `seq`, or an event that is live only."""


class Lease(NamedTuple):
    """The right to append to one journal, from `Store.acquire`.

    Attributes:
        session: The session's id.
        epoch: Higher for each new holder, which shuts out all earlier ones.

    Example:
        lease = await store.acquire("ticket-8", lambda: None)
        print(lease.session, lease.epoch)
        await store.release(lease)
    """

    session: str
    epoch: int


class InboxMessage(NamedTuple):
    """An event that waits in a session's inbox, until the holder of the lease journals it.

    Attributes:
        type, version, actor: As in `Event`.
        payload: The event's own fields, as JSON.

    Example:
        for number, message in (await store.inbox("ticket-7")).items():
            print(number, message.type, message.actor)
    """

    type: str
    version: int
    actor: str
    payload: bytes


class _SummaryFields(NamedTuple):
    session: str
    agent: str
    goal: str
    status: str
    updated: datetime
    owner: str | None = None
    questions: int = 0
    due: datetime | None = None


class SessionSummary(_SummaryFields):
    """Enough of a session to list it without reading its journal.

    Stores unpack it as a tuple of eight `fields`, so `tenant` is an attribute beside those, as in `os.stat_result`.

    Attributes:
        session: The session's id.
        agent: The name of the agent that it belongs to.
        goal: The first 200 characters of its first message.
        status: The status of its last run.
        updated: When it last changed.
        owner: The user that it was created for.
        questions: How many of its questions are open.
        due: Since when a hosted session has had something to do, or when it next will.
        tenant: The tenant that it belongs to.

    Example:
        for summary in await admin.sessions():
            print(summary.session, summary.status, summary.goal)
    """

    tenant: str | None = None

    def __new__(cls, *fields: Any, tenant: str | None = None, **named: Any) -> Self:
        summary = super().__new__(cls, *fields, **named)
        summary.tenant = tenant
        return summary

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**{**self._asdict(), "tenant": self.tenant, **changes})

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self.tenant == getattr(other, "tenant", None)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, tenant={self.tenant!r})"


@runtime_checkable
class Store(Protocol):
    """Keeps sessions. It is used from any thread and event loop, and raises `StoreError` when it fails itself.

    `notes` and `ledger` are optional. Without them, only the features that need them are refused. The same goes for
    `signals`, a `SignalMailbox`, which a store may have as a further attribute.

    Subclass it to keep sessions in a database of your own, and test that with `tierline.testing.StoreContract`.

    Example:
        store: Store = InMemoryStore()
        agent = Agent(model, store=store)
    """

    @property
    def leases_lapse(self) -> bool:
        """Whether a lease expires if its holder stops responding. If not, one that lost it is known to be dead."""

    @property
    def notes(self) -> MemoryStore:
        """Long-term memory, which no lease guards because it belongs to no session."""
        raise _no_notes_error(self)

    @property
    def ledger(self) -> UsageLedger:
        """Daily spending and rates, which belong to no session either."""
        raise _no_ledger_error(self)

    async def acquire(self, session: str, on_letter: Callable[[], None], *, force: bool = False) -> Lease:
        """Become the session's writer, or raise `SessionBusyError` while a live holder has it (unless `force`).

        Until the lease ends, `on_letter` is called, from any thread, soon after a message is posted.
        """

    async def release(self, lease: Lease) -> None:
        """End a lease. One that was already lost is left alone."""

    async def held(self, session: str) -> bool:
        """Whether a live holder has the session."""

    async def append(
        self,
        lease: Lease,
        records: Sequence[StoredRecord],
        *,
        taken: Sequence[int] = (),
        summary: SessionSummary | None = None,
    ) -> None:
        """Add the records and remove the `taken` inbox messages, all or nothing, if the lease still stands.

        What is appended survives the death of the process. If it is cancelled, it may still take effect, and the
        next append may begin with the same records.
        """

    async def sync(self) -> None:
        """Return once all that this store has appended would also survive a power cut."""

    async def read(self, session: str, after: int = 0) -> Sequence[StoredRecord]:
        """The records whose `seq` is greater than `after`."""

    async def post(self, session: str, letter: InboxMessage) -> int:
        """Add a message to the inbox and return its number, which only grows. An inbox holds `MAX_INBOX` at most."""

    async def inbox(self, session: str) -> dict[int, InboxMessage]:
        """The messages that wait, by number, oldest first."""

    def watch(self, session: str, on_news: Callable[[StoreNotification], None]) -> AbstractAsyncContextManager[None]:
        """From entry to exit, `on_news` is called, from any thread, soon after any process appends to the session.

        It may be given one number for several appends, and a number more than once.
        """

    def announce(self, session: str, event: Event) -> None:
        """Pass a live event to the session's watchers, in order, without waiting. Other processes may never get it."""

    async def summary(self, session: str) -> SessionSummary | None:
        """The last one that was appended."""

    async def sessions(
        self, limit: int, *, owner: str | None = None, asking: bool = False, before: tuple[datetime, str] | None = None
    ) -> Sequence[SessionSummary]:
        """The sessions, by `(updated, session)` from the greatest down: all, or an owner's, or those with questions."""

    async def due(self, agents: Collection[str], until: datetime, limit: int) -> Sequence[SessionSummary]:
        """These agents' sessions that are due by then and have no live holder, the longest due first."""

    async def ids(self, after: str, limit: int) -> Sequence[str]:
        """The next ids after `after`, in the order of their code points, of sessions with records or a summary."""

    async def erase(self, lease: Lease, record: StoredRecord, summary: SessionSummary) -> None:
        """Make each record its `erased()` form, empty the inbox and append this one: all or nothing, as `append`."""

    async def remove(self, lease: Lease) -> None:
        """Delete the session and its inbox, if the lease still stands. A later one of that id needs a fresh lease."""

    async def reclaim(self) -> None:
        """Give up the space of what was erased or removed.

        A store that owns its files leaves no copy in them. A server may keep one until it uses that space again.
        """


@runtime_checkable
class PagedStore(Protocol):
    """A store that can read a part of a journal without loading the rest. A `Store` need not be one.

    Example:
        if isinstance(store, PagedStore):
            records = await store.read_page("ticket-7", after=0, max_bytes=65_536)
    """

    async def read_page(self, session: str, after: int, max_bytes: int) -> Sequence[StoredRecord]:
        """The first of the records that `read` would return, as many as `page_length` allows."""


class TenantStore(Protocol):
    """A store that keeps the `tenant` of each summary. One that does not is refused a tenant's sessions.

    `append` and `erase` store `summary.tenant`, and every summary that the store returns has it again.

    Example:
        for summary in await store.tenant_sessions("north", limit=20):
            print(summary.session, summary.tenant)
    """

    async def tenant_sessions(
        self,
        tenant: str | None,
        limit: int,
        *,
        owner: str | None = None,
        asking: bool = False,
        before: tuple[datetime, str] | None = None,
    ) -> Sequence[SessionSummary]:
        """As `Store.sessions`, of one tenant. None stands for the sessions that have no tenant."""


class MissingStorePartError(UsageError, AttributeError):
    """A store lacks an optional part. As an `AttributeError`, it keeps `hasattr` and `isinstance` working."""


def notes_of(store: Store) -> MemoryStore:
    """`store.notes`, with the same error for a store that lacks them whether or not it inherits from `Store`."""
    if not hasattr(store, "notes"):
        raise _no_notes_error(store)
    return store.notes


def ledger_of(store: Store) -> UsageLedger:
    if not hasattr(store, "ledger"):
        raise _no_ledger_error(store)
    return store.ledger


def mailbox_of(store: Store) -> SignalMailbox | None:
    """`store.signals`, if it has them. They are no member of `Store`, which stores from before them still satisfy."""
    return getattr(store, "signals", None)


def check_keeps_tenant(store: Store, tenant: str | None) -> None:
    if tenant is not None and not hasattr(store, "tenant_sessions"):
        raise MissingStorePartError(
            f"The store {type(store).__name__} has no `tenant_sessions`, so it cannot keep tenants apart. Add that "
            "method to it, or use another store."
        )


async def sessions_of_tenant(
    store: Store,
    tenant: str | None,
    limit: int,
    *,
    owner: str | None = None,
    asking: bool = False,
    before: tuple[datetime, str] | None = None,
) -> Sequence[SessionSummary]:
    """`TenantStore.tenant_sessions`, also of a store that knows no tenants."""
    check_keeps_tenant(store, tenant)
    if hasattr(store, "tenant_sessions"):
        return await cast(TenantStore, store).tenant_sessions(tenant, limit, owner=owner, asking=asking, before=before)
    return await store.sessions(limit, owner=owner, asking=asking, before=before)


async def with_current_status(store: Store, summary: SessionSummary) -> SessionSummary:
    """A run whose process died is still stored as running."""
    died = summary.status == "running" and not await store.held(summary.session)
    return summary._replace(status="interrupted") if died else summary


async def read_page(store: Store, session: str, after: int, max_bytes: int) -> Sequence[StoredRecord]:
    """The next records after `after`: as many as fit into `max_bytes`, and at least one unless there is none."""
    if isinstance(store, PagedStore):
        return await store.read_page(session, after, max_bytes)
    records = await store.read(session, after)
    return records[: page_length((len(record.payload or b"") for record in records), max_bytes)]


def page_length(payload_sizes: Iterable[int], max_bytes: int) -> int:
    """How many records make a page of `PagedStore.read_page`. It is at least one, if there are any.

    It looks at no more than one size beyond those.

    Example:
        records = await store.read("ticket-7")
        page = records[: page_length((len(record.payload or b"") for record in records), max_bytes=65_536)]
    """
    count = 0
    total = 0
    for size in payload_sizes:
        total += size + RECORD_OVERHEAD
        if count and total > max_bytes:
            break
        count += 1
    return count


async def all_session_ids(store: Store) -> AsyncIterator[str]:
    """All the sessions, however many, a page at a time."""
    after = ""
    while True:
        page = await store.ids(after, IDS_PAGE)
        for id in page:
            yield id
        if len(page) < IDS_PAGE:
            return
        after = page[-1]


def session_busy_error(session: str) -> SessionBusyError:
    """The error for `Store.acquire` to raise while a live holder has the session.

    Example:
        if await store.held("ticket-7"):
            raise session_busy_error("ticket-7")
    """
    return SessionBusyError(f"Session {session} is already running. Wait for it, send it a message, or cancel it.")


def lease_lost_error(session: str) -> StoreError:
    """The error for a store's `append`, `erase` and `remove` to raise when the lease has ended.

    Example:
        def check_lease(lease: Lease, current_epoch: int) -> None:
            if lease.epoch != current_epoch:
                raise lease_lost_error(lease.session)
    """
    return StoreError(f"Another process has taken over session {session}, so this one has stopped writing to it.")


def inbox_full_error(session: str) -> UsageError:
    """The error for `Store.post` to raise when `MAX_INBOX` messages are waiting.

    Example:
        if len(await store.inbox("ticket-7")) >= MAX_INBOX:
            raise inbox_full_error("ticket-7")
    """
    return UsageError(f"Session {session} has {MAX_INBOX} messages waiting. Resume it before you send more.")


def _no_notes_error(store: Store) -> MissingStorePartError:
    return MissingStorePartError(
        f"The store {type(store).__name__} has no `notes`. Memory needs them, and so do the Telegram bot and an MCP "
        "server over HTTP. Add them to it, or use another store."
    )


def _no_ledger_error(store: Store) -> MissingStorePartError:
    return MissingStorePartError(
        f"The store {type(store).__name__} has no `ledger`, which usd_per_day and limits per minute need. Add one to "
        "it, use another store, or remove the limit."
    )


# The names under which these were first released.
Letter = InboxMessage
News = StoreNotification
Summary = SessionSummary
Record = StoredRecord
Notes = MemoryStore
Ledger = UsageLedger
every_id = all_session_ids
busy = session_busy_error
fenced = lease_lost_error
inbox_full = inbox_full_error
