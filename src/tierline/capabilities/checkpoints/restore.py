"""Restores files from checkpoints. It undoes the agent's changes, and no one else's unless forced.

Whatever it overwrites or removes is backed up first. A file is in conflict if it has held, since the agent first
changed it, anything that the agent did not put there.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from tierline.capabilities.checkpoints.change_log import CheckpointEntry
from tierline.capabilities.checkpoints.snapshots import (
    MAX_FILE,
    SECRET_STATE,
    PathState,
    parent_paths,
    read_path_state,
    secret_paths,
    stat_paths,
)
from tierline.capabilities.checkpoints.storage import ShadowRepository
from tierline.capabilities.workspace.access.boundary import WorkspaceBoundary
from tierline.core.errors import UsageError

MAX_NAMED = 10  # Paths in one note.


@dataclass(frozen=True)
class RestoreResult:
    restored: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    done: bool = True
    notes: list[str] = field(default_factory=list)


class RestorePlan:
    """What it takes to undo some entries of the ledger, given the files as they are now. None stands for no file."""

    def __init__(
        self, boundary: WorkspaceBoundary, shadow: ShadowRepository, entries: Sequence[CheckpointEntry]
    ) -> None:
        self._root = boundary.root
        self._shadow = shadow
        self.conflicts: set[str] = set()
        self._targets: dict[str, PathState | None] = {}
        self._uncovered: list[str] = []
        self._missed = list(dict.fromkeys(entry.missed for entry in entries if entry.missed))
        histories: dict[str, list[tuple[PathState | None, PathState | None]]] = {}
        for entry in entries:
            for path, change in entry.changes.items():
                histories.setdefault(path, []).append(change)
        found = stat_paths(self._root, histories)
        self._now = dict.fromkeys(secret_paths(boundary, found), SECRET_STATE)
        self._now |= {
            path: read_path_state(self._root, path, found[path])[0] for path in found.keys() - self._now.keys()
        }
        unsure = {path for entry in entries if not entry.sure for path in entry.changes}
        for path in sorted(histories):
            self._judge(path, histories[path], sure=path not in unsure)
        for path, target in list(self._targets.items()):
            if target:
                self._make_way(path, target)

    def apply(self) -> RestoreResult:
        needed = {target.content for target in self._targets.values() if target and target.content}
        if needed and self._shadow.missing(needed):
            raise UsageError(f"Nothing was rewound, because contents are missing from {self._shadow.place}.")
        notes = [f"Some changes are not undone. They have no checkpoint, because {why}." for why in self._missed]
        if self._uncovered:
            names = ", ".join(self._uncovered[:MAX_NAMED]) + (", …" if len(self._uncovered) > MAX_NAMED else "")
            notes.append(f"Not restored, being secret, over {MAX_FILE >> 20} MiB, unreadable or special: {names}.")
        if self._targets and (kept := self._carry_out()):
            notes.append(f"The files as they were before this rewind are kept in {kept}. Copy back any that you need.")
        files = [path for path, target in self._targets.items() if _is_file(target) or _is_file(self._now.get(path))]
        return RestoreResult(sorted(files), sorted(self.conflicts), True, notes)

    def _judge(self, path: str, history: list[tuple[PathState | None, PathState | None]], *, sure: bool) -> None:
        now = self._now.get(path)
        target = history[0][0]
        if now == target or (
            target and any(_state_kind(self._targets.get(up)) in ("file", "link") for up in parent_paths(path))
        ):
            return
        # A huge file that seems new may be one that was only renamed.
        if (
            _state_kind(target) == "other"
            or SECRET_STATE in (now, history[-1][1])
            or (target is None and _state_kind(now) == "other")
        ):
            self._uncovered.append(path)
            return
        self._targets[path] = target
        explained = {target, *(after for _, after in history)}
        foreign = not sure or not {now, *(before for before, _ in history)} <= explained
        if foreign and (_is_file(now) or _is_file(target)):
            self.conflicts.add(path)

    def _make_way(self, path: str, target: PathState) -> None:
        """Find what stands where a folder has to be, or lies in a folder that has to become a file."""
        for above in parent_paths(path):
            if _is_file(self._now.get(above)) and above not in self._targets:
                self._targets[above] = None
                self.conflicts.add(above)
        if target.kind != "folder" and self._kind(path) == "folder":
            within = (each.relative_to(self._root).as_posix() for each in (self._root / path).rglob("*"))
            if any(self._targets.get(each, target) for each in within):
                self.conflicts.add(path)

    def _carry_out(self) -> Path | None:
        (store := self._shadow.place / "overwritten").mkdir(exist_ok=True)
        kept = Path(tempfile.mkdtemp(prefix=f"{datetime.now(UTC):%Y%m%d-%H%M%S}-", dir=store))
        order = sorted(self._targets)
        folders = {path: target.mode for path in order if (target := self._targets[path]) and target.kind == "folder"}
        try:
            for path in (path for path in order if self._kind(path) == "folder"):
                if not os.access(self._root / path, os.W_OK | os.X_OK):
                    (self._root / path).chmod(self._now[path].mode | 0o700)
            for path in reversed(order):
                self._clear(path, kept / path)
            with self._shadow.reading() as content:
                for path in order:
                    self._put(path, content)
            for path, mode in reversed(folders.items()):
                (self._root / path).chmod(mode)
        except OSError as error:
            raise UsageError(
                f"The rewind stopped at {path}: {error.strerror or error}. Put that right, and rewind again. "
                f"What it has replaced so far is kept in {kept}."
            ) from None
        with suppress(OSError):
            kept.rmdir()
            return None
        return kept

    def _clear(self, path: str, copy: Path) -> None:
        place = self._root / path
        now = self._kind(path)
        wanted = _state_kind(self._targets[path])
        if now == "folder" and wanted != "folder":
            with suppress(OSError):  # One that holds other files stays, unless a file needs its place.
                place.rmdir()
            if wanted and place.exists():
                shutil.copytree(place, copy, symlinks=True, dirs_exist_ok=True)
                shutil.rmtree(place)
        elif now not in ("folder", None):
            copy.parent.mkdir(parents=True, exist_ok=True)
            if wanted in ("file", "link") and now != "other":  # It stays until its replacement is ready.
                shutil.copy2(place, copy, follow_symlinks=False)
            else:
                shutil.move(place, copy)

    def _put(self, path: str, content: Callable[[str], bytes]) -> None:
        if not (target := self._targets[path]):
            return
        place = self._root / path
        (place if target.kind == "folder" else place.parent).mkdir(parents=True, exist_ok=True)
        if target.kind == "folder":
            return
        draft = place.with_name(f".tierline-{os.urandom(8).hex()}.tmp")
        try:
            if target.kind == "link":
                draft.symlink_to(os.fsdecode(content(target.content)))
            else:
                draft.touch(0o600, exist_ok=False)
                draft.write_bytes(content(target.content))
                with suppress(OSError, AttributeError):  # Only root may give a file away, and not on Windows.
                    owner = (place if place.is_file() else place.parent).lstat()
                    os.chown(draft, owner.st_uid, owner.st_gid)
                draft.chmod(target.mode)
            draft.replace(place)
        finally:
            draft.unlink(missing_ok=True)

    def _kind(self, path: str) -> str | None:
        return _state_kind(self._now.get(path))


def _state_kind(state: PathState | None) -> str | None:
    return state.kind if state else None


def _is_file(state: PathState | None) -> bool:
    """Of any kind, links and pipes included."""
    return state is not None and state.kind != "folder"
