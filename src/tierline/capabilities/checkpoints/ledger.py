"""What changed while the agent acted, under keys that the journal holds. So a fork has the entries of its own past.

An entry is opened, with the files as they are, before the agent acts. One that a crash left open can still be closed.
"""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tierline.capabilities.checkpoints.shadow import CheckpointError, Shadow
from tierline.capabilities.checkpoints.snapshots import Snapshot, Snapshots, save
from tierline.capabilities.checkpoints.states import State


@dataclass(frozen=True)
class Entry:
    """Each change is a path's state before and after. Unless `sure`, some of them may be the user's."""

    changes: dict[str, tuple[State | None, State | None]] = field(default_factory=dict)
    sure: bool = True
    missed: str | None = None  # Why there is no checkpoint.


class Ledger:
    """Its methods block."""

    def __init__(self, shadow: Shadow, snapshots: Snapshots) -> None:
        self._place, self._snapshots = shadow.place / "ledger", snapshots
        self._open: dict[str, Snapshot] = {}  # The entries that this process has opened.

    def open(self, key: str, paths: Sequence[str] | None) -> str | None:
        """Begin to watch some paths, or the whole folder. Returns why that cannot be done, if it cannot."""
        try:
            before = self._snapshots.take(paths)
            save(self._file(key), {"before": before})
        except (CheckpointError, OSError) as error:
            return self._miss(key, error)
        self._open[key] = before
        return None

    def close(self, key: str) -> str | None:
        """Record what has changed since, unless that is done. Returns why it cannot be, if it cannot."""
        sure = key in self._open
        if not (before := self._open.pop(key, None)):
            if "before" not in (stored := self._load(key)):
                return None
            paths, states, unseen, at = stored["before"]
            before = Snapshot(paths, {path: State(*state) for path, state in states.items()}, unseen, at)
        try:
            save(self._file(key), {"changes": self._snapshots.changes(before), "sure": sure})
        except (CheckpointError, OSError) as error:
            return self._miss(key, error)
        return None

    def entry(self, key: str) -> Entry:
        self.close(key)
        if "changes" not in (stored := self._load(key)):
            return Entry(missed=stored.get("missed", f"its record is not in {self._place}"))
        found = {path: (old and State(*old), new and State(*new)) for path, (old, new) in stored["changes"].items()}
        return Entry(found, stored["sure"])

    def _miss(self, key: str, error: Exception) -> str:
        with suppress(OSError):  # A rewind then reports the record as missing.
            save(self._file(key), {"missed": str(error)})
        return str(error)

    def _load(self, key: str) -> dict[str, Any]:
        try:  # A key comes from a journal, and a journal can come from anywhere.
            return json.loads(self._file(key).read_bytes()) if re.fullmatch("[0-9a-f]+", key) else {}
        except (OSError, ValueError):
            return {}

    def _file(self, key: str) -> Path:
        return self._place / f"{key}.json"


def new_key() -> str:
    return os.urandom(10).hex()
