"""Restores files from checkpoints. It undoes the agent's changes, and no one else's unless forced.

Whatever it overwrites or removes is backed up first. A file is in conflict if it has held, since the agent first
changed it, anything that the agent did not put there.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from tierline.capabilities.checkpoints.change_log import CheckpointEntry
from tierline.capabilities.checkpoints.snapshots import (
    MAX_FILE,
    SECRET_STATE,
    PathChange,
    PathState,
    parent_paths,
    read_path_state,
    secret_paths,
    stat_paths,
)
from tierline.capabilities.checkpoints.storage import ShadowRepository, decode_paths
from tierline.capabilities.workspace.access.boundary import WorkspaceBoundary
from tierline.core.errors import UsageError

MAX_NAMED = 10  # Paths in one note.


@dataclass(frozen=True)
class RestoreResult:
    restored: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    done: bool = True
    notes: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)


class RestorePlan:
    """What it takes to undo some entries of the log, given the files as they are now. None stands for no file."""

    def __init__(
        self, boundary: WorkspaceBoundary, shadow: ShadowRepository, entries: Sequence[CheckpointEntry]
    ) -> None:
        self._root = boundary.root
        self._shadow = shadow
        self.conflicts: set[str] = set()
        self._targets: dict[str, PathState | None] = {}
        self._unrestorable: list[str] = []
        self._missed = list(dict.fromkeys(entry.missed for entry in entries if entry.missed))
        self._outside = sorted({path for entry in entries for path in decode_paths(entry.outside)})
        histories: dict[str, list[PathChange]] = {}
        for entry in entries:
            for path, change in entry.changes.items():
                histories.setdefault(path, []).append(change)
        found = stat_paths(self._root, histories)
        self._current = dict.fromkeys(secret_paths(boundary, found), SECRET_STATE)
        for path in found.keys() - self._current.keys():
            self._current[path], _ = read_path_state(self._root, path, found[path])
        unsure = {path for entry in entries if not entry.sure for path in entry.changes}
        for path in sorted(histories):
            self._plan_path(path, histories[path], sure=path not in unsure)
        for path, target in list(self._targets.items()):
            if target:
                self._plan_obstacles(path, target)

    def apply(self) -> RestoreResult:
        with self._shadow.locked() if self._targets else nullcontext():
            return self._apply()

    def _apply(self) -> RestoreResult:
        needed = {target.content for target in self._targets.values() if target and target.content}
        if needed and self._shadow.missing_blobs(needed):
            raise UsageError(f"Nothing was rewound, because contents are missing from {self._shadow.folder}.")
        notes = [f"Some changes are not undone. They have no checkpoint, because {reason}." for reason in self._missed]
        if self._unrestorable:
            names = join_paths(self._unrestorable)
            notes.append(f"Not restored, being secret, over {MAX_FILE >> 20} MiB, unreadable or special: {names}.")
        if self._outside:
            notes.append(f"Not restored, being outside the project's folder: {join_paths(self._outside)}.")
        if self._targets and (saved := self._restore_files()):
            notes.append(f"The files as they were before this rewind are kept in {saved}. Copy back any that you need.")
        restored = {path for path, target in self._targets.items() if _is_file(target)}
        removed = {path for path in self._targets if _is_file(self._current.get(path))} - restored
        return RestoreResult(sorted(restored), sorted(self.conflicts), True, notes, sorted(removed))

    def _plan_path(self, path: str, history: list[PathChange], *, sure: bool) -> None:
        current = self._current.get(path)
        target = history[0][0]
        is_blocked = any(_state_kind(self._targets.get(parent)) in ("file", "link") for parent in parent_paths(path))
        if current == target or (target and is_blocked):
            return
        # A huge file that seems new may be one that was only renamed.
        if _state_kind(target or current) == "other" or SECRET_STATE in (current, history[-1][1]):
            self._unrestorable.append(path)
            return
        self._targets[path] = target
        explained = {target, *(after for _, after in history)}
        foreign = not sure or not {current, *(before for before, _ in history)} <= explained
        if foreign and (_is_file(current) or _is_file(target)):
            self.conflicts.add(path)

    def _plan_obstacles(self, path: str, target: PathState) -> None:
        """Find what stands where a folder has to be, or lies in a folder that has to become a file."""
        for parent in parent_paths(path):
            if _is_file(self._current.get(parent)) and parent not in self._targets:
                self._targets[parent] = None
                self.conflicts.add(parent)
        if target.kind != "folder" and self._kind(path) == "folder":
            within = (each.relative_to(self._root).as_posix() for each in (self._root / path).rglob("*"))
            if any(self._targets.get(each, target) for each in within):
                self.conflicts.add(path)

    def _restore_files(self) -> Path | None:
        backups = self._shadow.backups
        backups.mkdir(exist_ok=True)
        backup = Path(tempfile.mkdtemp(prefix=f"{datetime.now(UTC):%Y%m%d-%H%M%S}-", dir=backups))
        order = sorted(self._targets)
        folders = {path: target.mode for path in order if (target := self._targets[path]) and target.kind == "folder"}
        try:
            for path in (path for path in order if self._kind(path) == "folder"):
                if not os.access(self._root / path, os.W_OK | os.X_OK):
                    (self._root / path).chmod(self._current[path].mode | 0o700)
            for path in reversed(order):
                self._back_up(path, backup / path)
            with self._shadow.blob_reader() as read_blob:
                for path in order:
                    self._write(path, read_blob)
            for path, mode in reversed(folders.items()):
                (self._root / path).chmod(mode)
        except OSError as error:
            raise UsageError(
                f"The rewind stopped at {path}: {error.strerror or error}. Put that right, and rewind again. "
                f"What it has replaced so far is kept in {backup}."
            ) from None
        with suppress(OSError):
            backup.rmdir()
            return None
        return backup

    def _back_up(self, path: str, copy: Path) -> None:
        file = self._root / path
        current = self._kind(path)
        wanted = _state_kind(self._targets[path])
        if current == "folder" and wanted != "folder":
            with suppress(OSError):  # One that holds other files stays, unless a file needs its place.
                file.rmdir()
            if wanted and file.exists():
                shutil.copytree(file, copy, symlinks=True, dirs_exist_ok=True)
                shutil.rmtree(file)
        elif current not in ("folder", None):
            copy.parent.mkdir(parents=True, exist_ok=True)
            if wanted in ("file", "link") and current != "other":  # It stays until its replacement is ready.
                shutil.copy2(file, copy, follow_symlinks=False)
            else:
                shutil.move(file, copy)

    def _write(self, path: str, read_blob: Callable[[str], bytes]) -> None:
        if not (target := self._targets[path]):
            return
        file = self._root / path
        if target.kind == "folder":
            file.mkdir(parents=True, exist_ok=True)
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        temp = file.with_name(f".tierline-{os.urandom(8).hex()}.tmp")
        try:
            if target.kind == "link":
                temp.symlink_to(os.fsdecode(read_blob(target.content)))
            else:
                temp.touch(0o600, exist_ok=False)
                temp.write_bytes(read_blob(target.content))
                with suppress(OSError, AttributeError):  # Only root may give a file away, and not on Windows.
                    owner = file.lstat() if file.is_file() else file.parent.lstat()
                    os.chown(temp, owner.st_uid, owner.st_gid)
                temp.chmod(target.mode)
            temp.replace(file)
        finally:
            temp.unlink(missing_ok=True)

    def _kind(self, path: str) -> str | None:
        return _state_kind(self._current.get(path))


def join_paths(paths: Sequence[str]) -> str:
    return ", ".join([*paths[:MAX_NAMED], "…"] if len(paths) > MAX_NAMED else paths)


def _state_kind(state: PathState | None) -> str | None:
    return state.kind if state else None


def _is_file(state: PathState | None) -> bool:
    """Of any kind, links and pipes included."""
    return state is not None and state.kind != "folder"
