"""The protocol of the signal mailbox, which pairs signals that name no session with the waits for them.

An address is a digest of a tenant and a signal's name. The mailbox only assigns: a session's journal decides whether
the signal was taken, so a delivery can be repeated after any crash.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple, Protocol, runtime_checkable

from tierline.core.errors import UsageError

MAX_MAILBOX_SIGNALS = 100_000
"""The most signals of one tenant that may be in a mailbox undelivered."""
MAX_MAILBOX_BYTES = 250_000_000
"""The most bytes that the payloads of those may have together."""


class SignalWaiter(NamedTuple):
    """One `Context.wait`, as a mailbox knows it.

    Attributes:
        session: The session's id.
        nonce: That session's, since a later one may have the same id.
        path: The place of the wait.

    Example:
        waiter = SignalWaiter("order-17", "9f2c", "run1/turn1/payment")
    """

    session: str
    nonce: str
    path: str


class StoredSignal(NamedTuple):
    """A signal in a mailbox.

    Attributes:
        id: Unique at its address. A repeat has the same.
        address: A digest of its tenant and its name.
        tenant: Whose limits it counts towards.
        actor: Who sent it.
        payload: The fields of its event as JSON, or None once it is delivered.
        expires: From then on it is assigned to no waiter, and may be forgotten.
        waiter: The one that it is assigned to, if any.

    Example:
        def is_free(signal: StoredSignal) -> bool:
            return signal.payload is not None and signal.waiter is None
    """

    id: str
    address: str
    tenant: str | None
    actor: str
    payload: bytes | None
    expires: datetime
    waiter: SignalWaiter | None = None


class SignalMailbox(Protocol):
    """The part of a store that keeps signals until a session waits for them. Each method is atomic across processes.

    A store's failure is a `StoreError`. Erasing or removing a session removes its waiters, and marks the signals that
    are assigned to them as delivered.

    Example:
        await store.signals.add_waiter("5d41fa", SignalWaiter("order-17", "9f2c", "run1/turn1/payment"))
    """

    async def add(self, signal: StoredSignal, now: datetime) -> bool:
        """Keep a signal, so that it survives a power cut. Returns False if its address has one of that id already.

        One that was delivered counts too. One that has expired and is not assigned does not, and is replaced. Past a
        tenant's limits, which leave out such expired signals, raises `mailbox_full_error`.
        """

    async def add_waiter(self, address: str, waiter: SignalWaiter) -> None:
        """Put a waiter at the end of the address's queue, unless it is there already. It survives a power cut."""

    async def remove_waiter(self, address: str, waiter: SignalWaiter) -> None:
        """Forget a waiter. An undelivered signal that was assigned to it is free again, and keeps its place."""

    async def assign(self, address: str, now: datetime) -> Sequence[StoredSignal]:
        """Pair the address's free signals with its free waiters, the oldest of each first.

        Returns all its signals that are assigned and not delivered, also those of earlier calls, the oldest first.
        """

    async def mark_delivered(self, address: str, id: str) -> None:
        """Drop a signal's payload and its assignment, and keep its id. One that is not there is left alone.

        Its waiter stays in the queue, and is free again until `remove_waiter`.
        """

    async def remove(self, address: str, id: str) -> None:
        """Forget an undelivered signal and its id, as when its value was refused. Its waiter is free again.

        One that was delivered, or is not there, is left alone.
        """

    async def deliverable(self, now: datetime, limit: int) -> Sequence[str]:
        """The addresses for which `assign` would return something. Each hub asks about once a second.

        They form a queue, in which `assign` moves an address to the end, so that none that is stuck holds up the rest.
        """

    async def remove_expired(self, now: datetime) -> int:
        """Forget the signals that have expired and are not assigned. Returns how many of those were never delivered."""


@runtime_checkable
class CopyableSignalMailbox(SignalMailbox, Protocol):
    """A mailbox that can be copied to another store, whose `add` keeps a `waiter` and a payload of None as given.

    Such a waiter is added if it is missing. If it has a signal already, the new one is free.

    Example:
        if isinstance(store.signals, CopyableSignalMailbox):
            print(len(await store.signals.entries()), len(await store.signals.waiters()))
    """

    async def entries(self) -> Sequence[StoredSignal]:
        """All its signals, in the order in which they were added."""

    async def waiters(self) -> Sequence[tuple[str, SignalWaiter]]:
        """All its waiters with their addresses, in the order in which they were added."""


def fits_mailbox(count: int, size: int) -> bool:
    """Whether one tenant may have this many undelivered signals, with this many bytes of payload together."""
    return count <= MAX_MAILBOX_SIGNALS and size <= MAX_MAILBOX_BYTES


def mailbox_full_error() -> UsageError:
    """The error for `SignalMailbox.add` to raise when a tenant has too many signals that nothing has waited for.

    Example:
        if len(await store.signals.entries()) >= MAX_MAILBOX_SIGNALS:
            raise mailbox_full_error()
    """
    return UsageError(
        f"Signals that no session has waited for have reached the limit of {MAX_MAILBOX_SIGNALS:,}, or of "
        f"{MAX_MAILBOX_BYTES / 1e6:g} MB. Send only those that a workflow waits for."
    )
