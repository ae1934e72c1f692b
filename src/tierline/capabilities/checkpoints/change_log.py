"""The log of file changes made while the agent acted.

Entries are stored under keys that the journal holds, so a fork has the entries of its own past. An entry is opened,
with the files as they are, before the agent acts. One that a crash left open can still be closed.
"""

import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct, structs

from tierline.capabilities.checkpoints.snapshots import PathChange, PathState, WorkspaceSnapshot, WorkspaceSnapshotter
from tierline.capabilities.checkpoints.storage import (
    CheckpointError,
    ShadowRepository,
    decode_paths,
    encode_paths,
    load_metadata,
    save_metadata,
)
from tierline.core.json_values import replace_surrogates
from tierline.foundation.system.git_changes import GitHead

_KEY = re.compile("[0-9a-f]{1,64}")  # A key comes from a journal, and a journal can come from anywhere.


class _OpenCheckpoint(Struct, frozen=True):
    whole: bool
    watched: bytes
    paths: bytes
    states: list[PathState]
    unseen: bytes
    at: int

    @classmethod
    def of(cls, snapshot: WorkspaceSnapshot) -> "_OpenCheckpoint":
        return cls(
            whole=snapshot.paths is None,
            watched=encode_paths(snapshot.paths or ()),
            paths=encode_paths(snapshot.states),
            states=list(snapshot.states.values()),
            unseen=encode_paths(snapshot.ignored),
            at=snapshot.at,
        )

    def snapshot(self) -> WorkspaceSnapshot:
        watched = None if self.whole else decode_paths(self.watched)
        states = dict(zip(decode_paths(self.paths), self.states, strict=True))
        return WorkspaceSnapshot(watched, states, decode_paths(self.unseen), self.at)


class CheckpointEntry(Struct, frozen=True, omit_defaults=True):
    """Paths, each with its state before and after. Unless `sure`, some of the changes may be the user's."""

    paths: bytes = b""
    states: tuple[PathChange, ...] = ()
    sure: bool = True
    missed: str | None = None  # Why there is no checkpoint.
    opened: _OpenCheckpoint | None = None
    head: GitHead | None = None  # Where the user's repository stood before.
    outside: bytes = b""  # The paths in other folders that a file tool changed. They are not covered.

    @property
    def changes(self) -> dict[str, PathChange]:
        return dict(zip(decode_paths(self.paths), self.states, strict=True))

    @property
    def contents(self) -> set[str]:
        """The blobs that undoing it may need."""
        states = [*(before for before, _ in self.states), *(self.opened.states if self.opened else ())]
        return {state.content for state in states if state and state.kind in ("file", "link")}


class CheckpointLog:
    """Its methods block."""

    def __init__(self, shadow: ShadowRepository, snapshotter: WorkspaceSnapshotter) -> None:
        self._shadow = shadow
        self._folder = shadow.ledger
        self._snapshotter = snapshotter
        self._open: dict[str, tuple[WorkspaceSnapshot, CheckpointEntry]] = {}  # Those that this process has opened.
        self._close_lock = threading.Lock()  # Whoever came second would take the entry for one that a crash left.

    def open(self, key: str, watched: Sequence[str] | None, head: GitHead | None) -> str | None:
        """Begin to watch some paths, or the whole folder. Returns why that cannot be done, if it cannot."""
        outside = [path for path in watched or () if os.path.isabs(path) or path.startswith("../")]  # noqa: PTH117
        try:
            with self._shadow.locked():
                before = self._snapshotter.take(watched and [path for path in watched if path not in outside])
                entry = CheckpointEntry(opened=_OpenCheckpoint.of(before), head=head, outside=encode_paths(outside))
                save_metadata(self._folder / key, entry)
        except (CheckpointError, OSError) as error:
            return self._record_failure(key, error)
        self._open[key] = (before, structs.replace(entry, opened=None))
        return None

    def close(self, key: str) -> str | None:
        """Record what has changed since, unless that is done. Returns why it cannot be, if it cannot."""
        with self._close_lock:
            if key in self._open:
                before, entry = self._open.pop(key)
            elif opened := (entry := self._load(key)).opened:
                before = opened.snapshot()
                entry = structs.replace(entry, opened=None, sure=False)
            else:
                return None
            try:
                with self._shadow.locked():
                    changes = self._snapshotter.changes(before)
                    entry = structs.replace(entry, paths=encode_paths(changes), states=tuple(changes.values()))
                    save_metadata(self._folder / key, entry)
            except (CheckpointError, OSError) as error:
                return self._record_failure(key, error)
        return None

    def has(self, key: str) -> bool:
        return bool(_KEY.fullmatch(key)) and (self._folder / key).exists()

    def entry(self, key: str) -> CheckpointEntry:
        return CheckpointEntry(missed=problem) if (problem := self.close(key)) else self._load(key)

    def _record_failure(self, key: str, error: Exception) -> str:
        with suppress(OSError):  # A rewind then finds no record, and says so.
            save_metadata(self._folder / key, CheckpointEntry(missed=replace_surrogates(str(error))))
        return str(error)

    def _load(self, key: str) -> CheckpointEntry:
        stored = load_metadata(self._folder / key, CheckpointEntry) if self.has(key) else None
        return stored or CheckpointEntry(missed=f"its record is not in {self._folder}")


def new_checkpoint_key() -> str:
    return os.urandom(10).hex()
