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
MAX_FILES = 200_000
MAX_BYTES = 1 << 30  # Read for one snapshot.
TOO_LARGE_RETRY_SECONDS = 600.0  # For which a folder that was too large is not tried again.


class PathState(NamedTuple):
    """`content` is a blob's id. For anything "other", such as a huge file, it only shows a change."""

    kind: Literal["file", "link", "folder", "other"]
    mode: int = 0
    content: str = ""


SECRET_STATE = PathState("other")
PathChange = tuple[PathState | None, PathState | None]  # Before and after. None stands for no file.
StampedState = tuple[int, PathState]
StatResults = dict[str, os.stat_result]


def secret_paths(boundary: WorkspaceBoundary, paths: Collection[str]) -> set[str]:
    suspects = set(paths) - set(boundary.filter_visible(list(paths)))  # It also drops names that no model could type.
    return {path for path in suspects if not boundary.is_visible(boundary.root / path)}


def parent_paths(path: str) -> Iterator[str]:
    """The nearest first."""
    while path := path.rpartition("/")[0]:
        yield path


def stat_paths(root: Path, paths: Iterable[str]) -> StatResults:
    """Of those paths and their folders that exist. What lies behind a link is somewhere else, and so does not."""
    found: StatResults = {}
    for path in sorted({each for named in paths for each in (named, *parent_paths(named))}):
        parent = path.rpartition("/")[0]
        if not parent or (parent in found and stat.S_ISDIR(found[parent].st_mode)):
            try:
                found[path] = os.lstat(f"{root}/{path}")
            except (FileNotFoundError, NotADirectoryError):
                continue
    return found


def read_path_state(root: Path, path: str, status: os.stat_result) -> tuple[PathState, bytes | None]:
    """The state, and the content that it names."""
    mode = stat.S_IMODE(status.st_mode)
    file_path = f"{root}/{path}"
    if stat.S_ISDIR(status.st_mode):
        return PathState("folder", mode), None
    try:
        if stat.S_ISLNK(status.st_mode):
            data = os.fsencode(os.readlink(file_path))  # noqa: PTH115 (a Path would drop a trailing slash)
            return PathState("link", 0, git_blob_id(data)), data
        if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE:
            with open(file_path, "rb", opener=nofollow_opener) as file:
                data = file.read(status.st_size) or b""
            return PathState("file", mode, git_blob_id(data)), data
    except OSError:
        pass
    return PathState("other", mode, f"{status.st_size} {status.st_mtime_ns}"), None


def load_stat_cache(shadow: ShadowRepository) -> dict[str, StampedState]:
    paths, stamped = load_metadata(shadow.stat_cache, tuple[bytes, list[StampedState]]) or (b"", [])
    return dict(zip(decode_paths(paths), stamped, strict=True))


class WorkspaceSnapshot(NamedTuple):
    paths: Sequence[str] | None  # None is the whole folder.
    states: dict[str, PathState]
    ignored: list[str]  # With the folders that hold nothing else.
    at: int


class WorkspaceSnapshotter:
    """Its methods block."""

    def __init__(self, boundary: WorkspaceBoundary, shadow: ShadowRepository) -> None:
        self._boundary = boundary
        self._root = boundary.root
        self._shadow = shadow
        self._lock = threading.Lock()
        self._stat_cache: dict[str, StampedState] | None = None  # By path, a stamp and the state that goes with it.
        self._pruned_before = 0.0  # As it was when that was loaded.
        self._edited: set[str] = set()  # What a file tool has changed is watched from then on, ignored or not.
        self._too_large_reason = ""
        self._retry_at = 0.0

    def take(self, paths: Sequence[str] | None) -> WorkspaceSnapshot:
        with self._lock:
            at = time.time_ns()
            ignored: list[str] = []
            self._edited.update(paths or ())
            found = stat_paths(self._root, paths) if paths is not None else self._stat_all(self._edited, ignored)
            return WorkspaceSnapshot(paths, self._read_states(found, (), whole=paths is None), ignored, at)

    def changes(self, before: WorkspaceSnapshot) -> dict[str, PathChange]:
        """Each path that differs now, with its state then and now."""
        with self._lock:
            old = before.states
            ignored = set(before.ignored)
            found = stat_paths(self._root, before.paths) if before.paths is not None else self._stat_all(old, [])
            for path in found.keys() - old.keys():
                is_older = found[path].st_ctime_ns < before.at
                if path in ignored or (is_older and not ignored.isdisjoint(parent_paths(path))):
                    del found[path]
            secrets = (path for path in old if old[path] == SECRET_STATE)
            new = self._read_states(found, secrets, whole=before.paths is None)
        differing = (path for path in old.keys() | new.keys() if old.get(path) != new.get(path))
        return {path: (old.get(path), new.get(path)) for path in differing}

    def _stat_all(self, also: Iterable[str], ignored: list[str]) -> StatResults:
        if time.monotonic() < self._retry_at:
            raise CheckpointError(self._too_large_reason)
        if real_path(os.path.expanduser("~")).is_relative_to(self._root):
            raise CheckpointError("the workspace is, or holds, your home folder. Work in a project's own")
        try:
            listed = set(git_files.list_files(self._root, self._root))
        except ToolError as error:
            raise self._too_large(f"the files could not be listed ({error})") from None
        if len(listed) > MAX_FILES:
            raise self._too_large(f"the workspace has over {MAX_FILES:,} files")
        parents = {path.rpartition("/")[0] for path in listed}
        folders = {folder for parent in parents for folder in parent_paths(f"{parent}/")}
        found: StatResults = {}
        for folder in ("", *folders):
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self._root / folder) as entries:
                for entry in entries:
                    path = f"{folder}/{entry.name}" if folder else entry.name
                    if path in listed or path in folders:
                        with suppress(FileNotFoundError):
                            found[path] = entry.stat(follow_symlinks=False)
                    elif entry.name != ".git" and (empty := self._empty_folders(path, entry)):
                        found |= empty
                    else:
                        ignored.append(path)
        return stat_paths(self._root, (path for path in also if path not in found)) | found

    def _empty_folders(self, path: str, entry: os.DirEntry[str]) -> StatResults:
        """A folder and those in it, if it holds no file. Git does not list such a one."""
        found = {}
        pending = [(path, entry)]
        for path, entry in pending:
            try:
                if not entry.is_dir(follow_symlinks=False):
                    return {}
                found[path] = entry.stat(follow_symlinks=False)
                with os.scandir(entry) as entries:
                    for each in entries:
                        if not each.is_dir(follow_symlinks=False):
                            return {}
                        pending.append((f"{path}/{each.name}", each))
            except OSError:
                return {}
        return found

    def _read_states(self, found: StatResults, secret: Iterable[str], *, whole: bool) -> dict[str, PathState]:
        if not self._shadow.prepare():
            self._stat_cache = {}
        cache = self._load_stat_cache() if whole else {}
        settled = time.time_ns() - SETTLE_NS
        states = {}
        new_cache = {}
        stale = {}
        for path, status in found.items():
            stamp = hash((status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size))
            if (cached := cache.get(path)) and cached[0] == stamp:
                states[path] = cached[1]
                new_cache[path] = cached
            else:
                stale[path] = stamp
        for path in secret_paths(self._boundary, stale) | (stale.keys() & secret):
            states[path] = SECRET_STATE
            del stale[path]
        sizes = (found[path].st_size for path in stale if stat.S_ISREG(found[path].st_mode))
        if sum(size for size in sizes if size <= MAX_FILE) > MAX_BYTES:
            raise self._too_large(f"the workspace's files take over {MAX_BYTES >> 30} GiB")
        with self._shadow.blob_writer() as write_blob:
            for path in sorted(stale):
                states[path], data = read_path_state(self._root, path, found[path])
                if data is not None and not (path in cache and cache[path][1].content == states[path].content):
                    write_blob(data)
                # A file this young could change again and keep its stamp.
                new_cache[path] = (stale[path] if found[path].st_ctime_ns < settled else 0, states[path])
        if whole:
            self._stat_cache = new_cache
            if len(stale) * 20 > len(found):  # It only saves the next process some reading.
                save_metadata(self._shadow.stat_cache, (encode_paths(new_cache), list(new_cache.values())))
        return states

    def _load_stat_cache(self) -> dict[str, StampedState]:
        """Pruning keeps the contents that the stored cache names, and knows nothing of the one in memory."""
        pruned_before = self._shadow.pruned_before
        if self._stat_cache is None or pruned_before != self._pruned_before:
            self._stat_cache = load_stat_cache(self._shadow)
            self._pruned_before = pruned_before
        return self._stat_cache

    def _too_large(self, reason: str) -> CheckpointError:
        self._too_large_reason = f"{reason}. Name what is not needed in .gitignore"
        self._retry_at = time.monotonic() + TOO_LARGE_RETRY_SECONDS
        return CheckpointError(self._too_large_reason)
