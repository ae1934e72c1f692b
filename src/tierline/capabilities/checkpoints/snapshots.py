"""Snapshots of some paths, or of every file that .gitignore does not exclude.

Two states of a path are equal exactly when its bytes, kind and mode are. No link is followed. A secret file or a
store is noted, and never read. A file that merely comes into view, as when a command edits .gitignore, is not taken
for one that the agent made.
"""

import os
import stat
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from tierline.capabilities.checkpoints.storage import (
    CheckpointError,
    ShadowRepository,
    decode_paths,
    encode_paths,
    git_blob_id,
    load_metadata,
    save_metadata,
)
from tierline.capabilities.workspace.access.boundary import WorkspaceBoundary
from tierline.capabilities.workspace.access.guarded_paths import SETTLE_NS
from tierline.capabilities.workspace.search import git_files
from tierline.core.errors import ToolError
from tierline.foundation.system.paths import nofollow_opener, real_path

MAX_FILE = 32 << 20  # Bytes.


class PathState(NamedTuple):
    """`content` names what the shadow keeps. Of anything "other", such as a huge file, it only shows a change."""

    kind: Literal["file", "link", "folder", "other"]
    mode: int = 0
    content: str = ""


SECRET_STATE = PathState("other")


def secret_paths(boundary: WorkspaceBoundary, paths: Collection[str]) -> set[str]:
    doubtful = set(paths) - set(boundary.sifted(list(paths)))  # It also leaves out names that no model could type.
    return {path for path in doubtful if not boundary.shows(boundary.root / path)}


def parent_paths(path: str) -> Iterator[str]:
    """The nearest first."""
    while path := path.rpartition("/")[0]:
        yield path


def stat_paths(root: Path, paths: Iterable[str]) -> dict[str, os.stat_result]:
    """Of those paths and their folders that exist. What lies behind a link is somewhere else, and so does not."""
    found: dict[str, os.stat_result] = {}
    for path in sorted({each for named in paths for each in (named, *parent_paths(named))}):
        above = path.rpartition("/")[0]
        if not above or (above in found and stat.S_ISDIR(found[above].st_mode)):
            try:
                found[path] = os.lstat(f"{root}/{path}")
            except (FileNotFoundError, NotADirectoryError):
                continue
    return found


def read_path_state(root: Path, path: str, status: os.stat_result) -> tuple[PathState, bytes | None]:
    """The state, and the content that it names."""
    mode = stat.S_IMODE(status.st_mode)
    place = f"{root}/{path}"
    if stat.S_ISDIR(status.st_mode):
        return PathState("folder", mode), None
    try:
        if stat.S_ISLNK(status.st_mode):
            data = os.fsencode(os.readlink(place))  # noqa: PTH115 (a Path would drop a trailing slash)
            return PathState("link", 0, git_blob_id(data)), data
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE:
            with open(place, "rb", opener=nofollow_opener) as file:
                data = file.read(status.st_size) or b""
            return PathState("file", mode, git_blob_id(data)), data
    except OSError:
        pass
    return PathState("other", mode, f"{status.st_size} {status.st_mtime_ns}"), None


MAX_FILES = 200_000
MAX_BYTES = 1 << 30  # Read for one snapshot.
TOO_LARGE_RETRY_SECONDS = 600.0  # Seconds for which a folder that was too large is not tried again.

StatResults = dict[str, os.stat_result]
StampedState = tuple[int, PathState]


class WorkspaceSnapshot(NamedTuple):
    paths: Sequence[str] | None  # None is the whole folder.
    states: dict[str, PathState]
    unseen: list[str]  # The ignored files, and the folders that hold nothing else.
    at: int


class WorkspaceSnapshotter:
    """Its methods block."""

    def __init__(self, boundary: WorkspaceBoundary, shadow: ShadowRepository) -> None:
        self._boundary = boundary
        self._root = boundary.root
        self._shadow = shadow
        self._lock = threading.Lock()
        self._known: dict[str, StampedState] | None = None  # By path, a stamp and the state that goes with it.
        self._named: set[str] = set()  # What a file tool has changed is watched from then on, ignored or not.
        self._refusal = (0.0, "")

    def take(self, paths: Sequence[str] | None) -> WorkspaceSnapshot:
        with self._lock:
            at = time.time_ns()
            unseen: list[str] = []
            self._named.update(paths or ())
            found = stat_paths(self._root, paths) if paths is not None else self._all(self._named, unseen)
            return WorkspaceSnapshot(paths, self._states(found, (), whole=paths is None), unseen, at)

    def changes(self, before: WorkspaceSnapshot) -> dict[str, tuple[PathState | None, PathState | None]]:
        """Each path that differs now, with its state then and now."""
        with self._lock:
            old = before.states
            unseen = set(before.unseen)
            found = stat_paths(self._root, before.paths) if before.paths is not None else self._all(old, [])
            for path in found.keys() - old.keys():
                if path in unseen or (
                    found[path].st_ctime_ns < before.at and not unseen.isdisjoint(parent_paths(path))
                ):
                    del found[path]
            new = self._states(found, (path for path in old if old[path] == SECRET_STATE), whole=before.paths is None)
        differing = (path for path in old.keys() | new.keys() if old.get(path) != new.get(path))
        return {path: (old.get(path), new.get(path)) for path in differing}

    def _all(self, also: Iterable[str], unseen: list[str]) -> StatResults:
        if time.monotonic() < self._refusal[0]:
            raise CheckpointError(self._refusal[1])
        if real_path(os.path.expanduser("~")).is_relative_to(self._root):
            raise CheckpointError("the workspace is, or holds, your home folder. Work in a project's own")
        try:
            listed = set(git_files.list_files(self._root, self._root))
        except ToolError as error:
            raise self._too_large(f"the files could not be listed ({error})") from None
        if len(listed) > MAX_FILES:
            raise self._too_large(f"the workspace has over {MAX_FILES:,} files")
        folders = {
            each for folder in {path.rpartition("/")[0] for path in listed} for each in parent_paths(f"{folder}/")
        }
        found: StatResults = {}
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
        return stat_paths(self._root, (path for path in also if path not in found)) | found

    def _hollow(self, path: str, entry: os.DirEntry[str]) -> StatResults:
        """A folder and those in it, if it holds no file. Git does not list such a one."""
        found = {}
        waiting = [(path, entry)]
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

    def _states(self, found: StatResults, secret: Iterable[str], *, whole: bool) -> dict[str, PathState]:
        if not self._shadow.prepare():
            self._known = {}
        known = self._remembered() if whole else {}
        settled = time.time_ns() - SETTLE_NS
        states = {}
        remembered = {}
        fresh = {}
        for path, status in found.items():
            stamp = hash((status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size))
            if (earlier := known.get(path)) and earlier[0] == stamp:
                states[path] = earlier[1]
                remembered[path] = earlier
            else:
                fresh[path] = stamp
        for path in secret_paths(self._boundary, fresh) | (fresh.keys() & secret):
            states[path] = SECRET_STATE
            del fresh[path]
        sizes = (found[path].st_size for path in fresh if stat.S_ISREG(found[path].st_mode))
        if sum(size for size in sizes if size <= MAX_FILE) > MAX_BYTES:
            raise self._too_large(f"the workspace's files take over {MAX_BYTES >> 30} GiB")
        with self._shadow.keeping() as keep:
            for path in sorted(fresh):
                states[path], data = read_path_state(self._root, path, found[path])
                if data is not None and not (path in known and known[path][1].content == states[path].content):
                    keep(data)
                # A file this young could change again and keep its stamp.
                remembered[path] = (fresh[path] if found[path].st_ctime_ns < settled else 0, states[path])
        if whole:
            self._known = remembered
            if len(fresh) * 20 > len(found):  # It only saves the next process some reading.
                save_metadata(self._shadow.known, (encode_paths(remembered), list(remembered.values())))
        return states

    def _remembered(self) -> dict[str, StampedState]:
        if self._known is None:
            paths, stamped = load_metadata(self._shadow.known, tuple[bytes, list[StampedState]]) or (b"", [])
            self._known = dict(zip(decode_paths(paths), stamped, strict=True))
        return self._known

    def _too_large(self, reason: str) -> CheckpointError:
        self._refusal = (time.monotonic() + TOO_LARGE_RETRY_SECONDS, f"{reason}. Name what is not needed in .gitignore")
        return CheckpointError(self._refusal[1])
