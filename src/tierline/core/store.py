"""What the kernel asks of a store: journals with one writer each, and an inbox for everyone else."""

from collections.abc import AsyncIterator, Callable, Sequence
from datetime import datetime
from typing import NamedTuple, Protocol, runtime_checkable

from tierline.core.errors import SessionBusyError, StoreError, UsageError
from tierline.core.ledger import Ledger
from tierline.core.limits import MAX_INBOX
from tierline.core.notes import Notes
from tierline.core.records import Record

IDS_PAGE = 1000


class Lease(NamedTuple):
    """The right to append to one journal. Each new holder has a higher epoch, which shuts out all earlier ones."""

    session: str
    epoch: int


class Letter(NamedTuple):
    """An event that waits in the inbox for the holder to journal it."""

    type: str
    version: int
    actor: str
    payload: bytes


class Summary(NamedTuple):
    """Enough of a session to list it without reading its journal."""

    session: str
    agent: str
    goal: str
    status: str
    updated: datetime


@runtime_checkable
class Store(Protocol):
    """Every method raises `StoreError` when the store itself fails."""

    @property
    def notes(self) -> Notes:
        """Long-term memory, which no lease guards because it belongs to no session."""

    @property
    def ledger(self) -> Ledger:
        """Daily spending and rates, which belong to no session either."""

    async def acquire(self, session: str, on_letter: Callable[[], None], *, force: bool = False) -> Lease:
        """Become the session's writer, or raise `SessionBusyError` while a live holder has it (unless `force`).

        Until the lease ends, `on_letter` is called, from any thread, soon after a letter is posted.
        """

    async def release(self, lease: Lease) -> None:
        """End a lease. One that was already lost is left alone."""

    async def held(self, session: str) -> bool:
        """Whether a live holder has the session."""

    async def append(
        self, lease: Lease, records: Sequence[Record], *, taken: Sequence[int] = (), summary: Summary | None = None
    ) -> None:
        """Add the records and remove the `taken` letters, all or nothing, if the lease still stands.

        What is appended survives the death of the process.
        """

    async def sync(self) -> None:
        """Return once all that this store has appended would also survive a power cut."""

    async def read(self, session: str, after: int = 0) -> Sequence[Record]:
        """The records whose `seq` is greater than `after`."""

    async def post(self, session: str, letter: Letter) -> int:
        """Leave a letter, and return its number. Numbers only grow."""

    async def inbox(self, session: str) -> dict[int, Letter]:
        """The letters that wait, oldest first."""

    async def sessions(self, limit: int) -> Sequence[Summary]:
        """The sessions most recently updated, newest first."""

    async def ids(self, after: str, limit: int) -> Sequence[str]:
        """The next ids after `after`, in the order of their code points, of sessions with records or a summary."""

    async def erase(self, lease: Lease, record: Record, summary: Summary) -> None:
        """Make each record its `erased()` form, empty the inbox and append this one: all or nothing, as `append`."""

    async def remove(self, lease: Lease) -> None:
        """Delete the session and its inbox, if the lease still stands. No lease on it counts for its next namesake."""

    async def reclaim(self) -> None:
        """Leave no copy of what was erased or removed in the store's own files, and give the space back."""


async def every_id(store: Store) -> AsyncIterator[str]:
    """All the sessions, however many, a page at a time."""
    after = ""
    while True:
        page = await store.ids(after, IDS_PAGE)
        for id in page:
            yield id
        if len(page) < IDS_PAGE:
            return
        after = page[-1]


def busy(session: str) -> SessionBusyError:
    return SessionBusyError(f"Session {session} is already running. Wait for it, send it a message, or cancel it.")


def fenced(session: str) -> StoreError:
    return StoreError(f"Another process has taken over session {session}, so this one has stopped writing to it.")


def inbox_full(session: str) -> UsageError:
    return UsageError(f"Session {session} has {MAX_INBOX} messages waiting. Resume it before you send more.")
