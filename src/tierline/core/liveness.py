"""Process liveness. Only if a write's process is dead does "no trace of it" prove that the write is over."""

from typing import Protocol, runtime_checkable

from tierline.core.store import Store


@runtime_checkable
class ProcessRegistry(Protocol):
    """A store that can tell whether a process which once held a lease has ended."""

    @property
    def process_id(self) -> str | None:
        """Names this process, while it holds a lease."""

    def has_ended(self, process_id: str) -> bool:
        """False if that is not certain."""


def process_id(store: Store) -> str | None:
    return store.process_id if isinstance(store, ProcessRegistry) else None


def is_dead(store: Store, process: str | None) -> bool:
    """Whether a process that no longer has its lease is known to have ended. Without its id, `leases_lapse` decides."""
    if process and isinstance(store, ProcessRegistry):
        return store.has_ended(process)
    return not store.leases_lapse
