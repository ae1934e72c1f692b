"""What changed while the agent acted, under keys that the journal holds. So a fork has the entries of its own past.

An entry is opened, with the files as they are, before the agent acts. One that a crash left open can still be closed.
"""

import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from tierline.capabilities.checkpoints.notes import joined, load, save, split
from tierline.capabilities.checkpoints.shadow import CheckpointError, Shadow
from tierline.capabilities.checkpoints.snapshots import Snapshot, Snapshots
from tierline.capabilities.checkpoints.states import State
from tierline.core.values import well_formed


class _Opened(Struct, frozen=True):
    whole: bool
    watched: bytes
    paths: bytes
    states: list[State]
    unseen: bytes
    at: int

    @classmethod
    def of(cls, snapshot: Snapshot) -> "_Opened":
        watched, states, unseen, at = snapshot
        return cls(watched is None, joined(watched or ()), joined(states), [*states.values()], joined(unseen), at)

    def snapshot(self) -> Snapshot:
        states = dict(zip(split(self.paths), self.states, strict=True))
        return Snapshot(None if self.whole else split(self.watched), states, split(self.unseen), self.at)


class Entry(Struct, frozen=True, omit_defaults=True):
    """Paths, each with its state before and after. Unless `sure`, some of the changes may be the user's."""

    paths: bytes = b""
    states: tuple[tuple[State | None, State | None], ...] = ()
    sure: bool = True
    missed: str | None = None  # Why there is no checkpoint.
    opened: _Opened | None = None

    @property
    def changes(self) -> dict[str, tuple[State | None, State | None]]:
        return dict(zip(split(self.paths), self.states, strict=True))


class Ledger:
    """Its methods block."""

    def __init__(self, shadow: Shadow, snapshots: Snapshots) -> None:
        self._place, self._snapshots = shadow.place / "ledger", snapshots
        self._open: dict[str, Snapshot] = {}  # The entries that this process has opened.
        self._closing = threading.Lock()  # Whoever came second would take the entry for one that a crash left.

    def open(self, key: str, watched: Sequence[str] | None) -> str | None:
        """Begin to watch some paths, or the whole folder. Returns why that cannot be done, if it cannot."""
        try:
            before = self._snapshots.take(watched)
            save(self._place / key, Entry(opened=_Opened.of(before)))
        except (CheckpointError, OSError) as error:
            return self._miss(key, error)
        self._open[key] = before
        return None

    def close(self, key: str) -> str | None:
        """Record what has changed since, unless that is done. Returns why it cannot be, if it cannot."""
        with self._closing:
            before = self._open.pop(key, None)
            sure = before is not None
            if not before:
                if not (opened := self._load(key).opened):
                    return None
                before = opened.snapshot()
            try:
                changes = self._snapshots.changes(before)
                save(self._place / key, Entry(joined(changes), tuple(changes.values()), sure))
            except (CheckpointError, OSError) as error:
                return self._miss(key, error)
        return None

    def entry(self, key: str) -> Entry:
        return Entry(missed=problem) if (problem := self.close(key)) else self._load(key)

    def _miss(self, key: str, error: Exception) -> str:
        with suppress(OSError):  # A rewind then finds no record, and says so.
            save(self._place / key, Entry(missed=well_formed(str(error))))
        return str(error)

    def _load(self, key: str) -> Entry:
        # A key comes from a journal, and a journal can come from anywhere.
        stored = load(self._place / key, Entry) if re.fullmatch("[0-9a-f]+", key) else None
        return stored or Entry(missed=f"its record is not in {self._place}")


def new_key() -> str:
    return os.urandom(10).hex()
