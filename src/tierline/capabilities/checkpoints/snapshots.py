"""The state of some paths, or of all that .gitignore leaves. A secret file or a store is noted, and never read.

A file that merely comes into view, as when a command edits .gitignore, is not taken for one that the agent made.
"""

import os
import stat
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tierline.capabilities.checkpoints.notes import joined, load, save, split
from tierline.capabilities.checkpoints.shadow import CheckpointError, Shadow
from tierline.capabilities.checkpoints.states import MAX_FILE, SECRET, State, parents, read, secrets, statuses
from tierline.capabilities.workspace import tree
from tierline.capabilities.workspace.boundary import Boundary
from tierline.capabilities.workspace.survey import SETTLE_NS
from tierline.core.errors import ToolError
from tierline.foundation.paths import real_path

MAX_FILES = 200_000
MAX_BYTES = 1 << 30  # Read for one snapshot.
REST = 600.0  # Seconds for which a folder that was too large is not tried again.

Statuses = dict[str, os.stat_result]
Stamped = tuple[int, State]


class Snapshot(NamedTuple):
    paths: Sequence[str] | None  # None is the whole folder.
    states: dict[str, State]
    unseen: list[str]  # The ignored files, and the folders that hold nothing else.
    at: int


class Snapshots:
    """Its methods block."""

    def __init__(self, boundary: Boundary, shadow: Shadow) -> None:
        self._boundary, self._root, self._shadow = boundary, boundary.root, shadow
        self._lock = threading.Lock()
        self._known: dict[str, Stamped] | None = None  # By path, a stamp and the state that goes with it.
        self._named: set[str] = set()  # What a file tool has changed is watched from then on, ignored or not.
        self._refusal = (0.0, "")

    def take(self, paths: Sequence[str] | None) -> Snapshot:
        with self._lock:
            at = time.time_ns()
            unseen: list[str] = []
            self._named.update(paths or ())
            found = statuses(self._root, paths) if paths is not None else self._all(self._named, unseen)
            return Snapshot(paths, self._states(found, (), whole=paths is None), unseen, at)

    def changes(self, before: Snapshot) -> dict[str, tuple[State | None, State | None]]:
        """Each path that differs now, with its state then and now."""
        with self._lock:
            old, unseen = before.states, set(before.unseen)
            found = statuses(self._root, before.paths) if before.paths is not None else self._all(old, [])
            for path in found.keys() - old.keys():
                if path in unseen or (found[path].st_ctime_ns < before.at and not unseen.isdisjoint(parents(path))):
                    del found[path]
            new = self._states(found, (path for path in old if old[path] == SECRET), whole=before.paths is None)
        differing = (path for path in old.keys() | new.keys() if old.get(path) != new.get(path))
        return {path: (old.get(path), new.get(path)) for path in differing}

    def _all(self, also: Iterable[str], unseen: list[str]) -> Statuses:
        if time.monotonic() < self._refusal[0]:
            raise CheckpointError(self._refusal[1])
        if real_path(os.path.expanduser("~")).is_relative_to(self._root):
            raise CheckpointError("the workspace is, or holds, your home folder. Work in a project's own")
        try:
            listed = set(tree.files(self._root, self._root))
        except ToolError as error:
            raise self._too_large(f"the files could not be listed ({error})") from None
        if len(listed) > MAX_FILES:
            raise self._too_large(f"the workspace has over {MAX_FILES:,} files")
        folders = {each for folder in {path.rpartition("/")[0] for path in listed} for each in parents(f"{folder}/")}
        found: Statuses = {}
        for folder in ("", *folders):
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self._root / folder) as entries:
                for entry in entries:
                    path = f"{folder}/{entry.name}" if folder else entry.name
                    if path in listed or path in folders:
                        with suppress(FileNotFoundError):
                            found[path] = entry.stat(follow_symlinks=False)
                    elif entry.name != ".git" and (hollow := self._hollow(path, entry)):
                        found |= hollow
                    else:
                        unseen.append(path)
        return statuses(self._root, (path for path in also if path not in found)) | found

    def _hollow(self, path: str, entry: os.DirEntry[str]) -> Statuses:
        """A folder and those in it, if it holds no file. Git does not list such a one."""
        found, waiting = {}, [(path, entry)]
        for path, entry in waiting:
            try:
                if not entry.is_dir(follow_symlinks=False):
                    return {}
                found[path] = entry.stat(follow_symlinks=False)
                with os.scandir(entry) as entries:
                    for each in entries:
                        if not each.is_dir(follow_symlinks=False):
                            return {}
                        waiting.append((f"{path}/{each.name}", each))
            except OSError:
                return {}
        return found

    def _states(self, found: Statuses, secret: Iterable[str], *, whole: bool) -> dict[str, State]:
        if not self._shadow.prepare():
            self._known = {}
        known = self._remembered() if whole else {}
        settled = time.time_ns() - SETTLE_NS
        states, remembered, fresh = {}, {}, {}
        for path, status in found.items():
            stamp = hash((status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size))
            if (earlier := known.get(path)) and earlier[0] == stamp:
                states[path], remembered[path] = earlier[1], earlier
            else:
                fresh[path] = stamp
        for path in secrets(self._boundary, fresh) | (fresh.keys() & secret):
            states[path] = SECRET
            del fresh[path]
        sizes = (found[path].st_size for path in fresh if stat.S_ISREG(found[path].st_mode))
        if sum(size for size in sizes if size <= MAX_FILE) > MAX_BYTES:
            raise self._too_large(f"the workspace's files take over {MAX_BYTES >> 30} GiB")
        with self._shadow.keeping() as keep:
            for path in sorted(fresh):
                states[path], data = read(self._root, path, found[path])
                if data is not None and not (path in known and known[path][1].content == states[path].content):
                    keep(data)
                # A file this young could change again and keep its stamp.
                remembered[path] = (fresh[path] if found[path].st_ctime_ns < settled else 0, states[path])
        if whole:
            self._known = remembered
            if len(fresh) * 20 > len(found):  # It only saves the next process some reading.
                save(self._shadow.known, (joined(remembered), list(remembered.values())))
        return states

    def _remembered(self) -> dict[str, Stamped]:
        if self._known is None:
            paths, stamped = load(self._shadow.known, tuple[bytes, list[Stamped]]) or (b"", [])
            self._known = dict(zip(split(paths), stamped, strict=True))
        return self._known

    def _too_large(self, reason: str) -> CheckpointError:
        self._refusal = (time.monotonic() + REST, f"{reason}. Name what is not needed in .gitignore")
        return CheckpointError(self._refusal[1])
