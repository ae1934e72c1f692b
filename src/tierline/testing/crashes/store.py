"""The in-memory store of a crash trial, which fails at one commit as a dying process would."""

import asyncio
from collections import Counter
from collections.abc import Sequence

from tierline.core.errors import StoreError
from tierline.core.event_path import EventPath
from tierline.core.events import ToolDeferred
from tierline.core.records import StoredRecord
from tierline.core.store import InboxMessage, Lease, SessionSummary
from tierline.foundation.stores.in_memory import InMemoryStore


class CrashInjectingStore(InMemoryStore):
    """A *boundary* lies before and after each commit. It is named by an event, as commits differ from run to run."""

    def __init__(self, crash_at: str | None) -> None:
        super().__init__()
        self.boundaries: list[str] = []
        self.is_dead = False
        self.has_died = False
        self.early_message: InboxMessage | None = None  # It comes as soon as the agent has a background call.
        self._crash_at = crash_at
        self._seen = Counter[tuple[str, str]]()

    def has_ended(self, process_id: str) -> bool:
        return self.has_died

    async def append(
        self,
        lease: Lease,
        records: Sequence[StoredRecord],
        *,
        taken: Sequence[int] = (),
        summary: SessionSummary | None = None,
    ) -> None:
        labels = [self._label(record) for record in records]
        self._cross_boundary([f"crash before {label}" for label in labels])
        await super().append(lease, records, taken=taken, summary=summary)
        if self.early_message and any(map(_defers_root_call, records)):
            await self.post(lease.session, self.early_message)
            self.early_message = None
        self._cross_boundary([f"crash after {label}" for label in reversed(labels)])

    def _label(self, record: StoredRecord) -> str:
        self._seen[record.type, record.path] += 1
        count = self._seen[record.type, record.path]
        label = f"{record.type} at {record.path}" if record.path else record.type
        return label if count == 1 else f"{label} #{count}"

    def _cross_boundary(self, names: list[str]) -> None:
        self.boundaries += names[:1]
        if self._crash_at in names:
            self.boundaries.append(self._crash_at)
            self._crash_at = None
            self.is_dead = True
            self.has_died = True
        if self.is_dead:
            raise StoreError("The crash test has stopped this run.")

    async def sync(self) -> None:
        await asyncio.sleep(0)  # As a disk would, it lets parallel branches go on.


def _defers_root_call(record: StoredRecord) -> bool:
    return record.type == ToolDeferred.type and EventPath(EventPath(record.path).parent).is_root_turn
