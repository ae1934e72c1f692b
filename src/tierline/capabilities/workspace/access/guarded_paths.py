"""Finds the guarded files that a command could reach, ignored ones too, so that a sandbox can cover them.

It is asked before every command, so a folder is listed again only once it has changed.
"""

import glob
import os
import time
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from tierline.capabilities.shell import GuardedPaths
from tierline.capabilities.shell.granted_folders import is_wide
from tierline.capabilities.workspace.access import sensitive_files
from tierline.capabilities.workspace.access.boundary import WorkspaceBoundary, fold_name, fold_path
from tierline.capabilities.workspace.access.path_patterns import PathPatterns, is_pattern
from tierline.core.errors import ToolError
from tierline.foundation.system.git import find_worktree_root
from tierline.foundation.system.paths import is_within, real_path

MAX_FOLDERS = 500_000
SETTLE_NS = 2 * 10**9  # The coarsest clock of a file system. A folder this young can change again and keep its time.

# What lies here is published, and the toolchain needs all of it, test keys included.
_DEPENDENCY_FOLDERS = ("node_modules", "site-packages")
_SPECIAL_NAMES = (".git", "tierline.toml", ".mcp.json", "mcp.json", *sensitive_files.KEY_FOLDERS)


class _ScannedFolder(NamedTuple):
    stamp: tuple[int, int] | None
    folders: list[str]
    notable: list[str]
    named: list[str]  # Those that a pattern with ** may cover.


class GuardedPathFinder:
    def __init__(self, boundary: WorkspaceBoundary) -> None:
        self._boundary = boundary
        self._cache: dict[str, _ScannedFolder] = {}
        # These are looked for only in the folders that are scanned anyway.
        self._deep_protected = PathPatterns(fold_path(path) for path in boundary.protected if "**" in path.parts)
        self._deep_read_only = PathPatterns(fold_path(path) for path in boundary.read_only if "**" in path.parts)
        self._has_deep_protected = any("**" in path.parts for path in boundary.protected)

    def guarded(self, *folders: Path) -> GuardedPaths:
        """What a command may not read, and what it may not change or create, in the workspace and in `folders`."""
        boundary = self._boundary
        hidden = [real_path(each) for path in boundary.protected for each in _expand_pattern(path)]
        stores = (path for path in boundary.protected if "*" not in str(path))
        hidden += [each for path in stores for each in path.parent.glob(f"{glob.escape(path.name)}-*")]
        settings_files = (("tierline.toml",), (".mcp.json",), *sensitive_files.MCP_FILES)
        tops = list(dict.fromkeys([boundary.root, *folders]))
        read_only = [top.joinpath(*parts) for top in tops for parts in settings_files]
        read_only += [folder / name for folder in folders for name in sensitive_files.CLAUDE_HOOK_PATHS]
        read_only += [each for pattern in boundary.read_only for each in _expand_pattern(pattern)]
        if self._has_deep_protected and (repository := find_worktree_root(boundary.root)) and not is_wide(repository):
            tops.append(repository)  # A command can read all of it.
        notable, candidates, unlisted = self._walk(tops)
        hidden += [real_path(path) for path in candidates if self._deep_protected.covers(fold_path(path))]
        read_only += [path for path in candidates if self._deep_read_only.covers(fold_path(path))]
        hidden += unlisted
        named = set(hidden)
        presumed = []
        for path in notable:
            real = real_path(path)
            folded = tuple(
                map(fold_name, path.parts[len(boundary.root.parts) if boundary.root in path.parents else 1 :])
            )
            if boundary.why_hidden(folded, real):
                hidden.append(real)
                if (
                    real == path
                    and named.isdisjoint((real, *real.parents))
                    and not sensitive_files.why_private(folded, real)
                ):
                    presumed.append(real)
            elif sensitive_files.why_read_only(folded):
                read_only.append(path)
            if folded[-1] == ".git":  # Git cannot do without its configuration, so only one with a token is covered.
                hidden += filter(sensitive_files.holds_a_git_token, _git_config_files(real))
        covered = {self._path_to_cover(path, tops) for path in hidden}
        return GuardedPaths(sorted(filter(None, covered)), sorted(set(read_only)), presumed)

    def _path_to_cover(self, path: Path, tops: list[Path]) -> Path | None:
        """What to cover in order to hide `path`: itself or, if it is out of reach, the nearest folder that is not."""
        try:
            path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            return self._path_to_cover(path.parent, tops) if is_within(path.parent, tops) else None
        return path

    def _walk(self, tops: list[Path]) -> tuple[list[Path], list[Path], list[Path]]:
        """The files of note, those that a pattern may cover, and the closed folders, which chmod could open up."""
        candidates = list(tops)
        notable = list[Path]()
        unlisted = list[Path]()
        known = dict[str, _ScannedFolder]()
        pending = [str(top) for top in tops if top.is_dir()]
        while pending:
            if len(known) == MAX_FOLDERS:
                raise ToolError(f"The workspace has over {MAX_FOLDERS:,} folders to check. Work in a smaller one.")
            if (folder := pending.pop()) in known:
                continue
            try:
                found = self._scan_folder(folder)
            except OSError:
                unlisted.append(Path(folder))
                continue
            known[folder] = found
            pending += found.folders
            notable += map(Path, found.notable)
            candidates += map(Path, found.named)
        self._cache = known
        return notable, candidates, unlisted

    def _scan_folder(self, folder: str) -> _ScannedFolder:
        status = os.lstat(folder)
        stamp = (status.st_ino, status.st_ctime_ns)  # Unlike the time of modification, no program can set this one.
        if (known := self._cache.get(folder)) and known.stamp == stamp:
            return known
        os.lstat(f"{folder}/.")  # Without the right to enter a folder, its names can be listed but not looked at.
        found = _ScannedFolder(stamp if time.time_ns() - status.st_ctime_ns > SETTLE_NS else None, [], [], [])
        with os.scandir(folder) as entries:
            for entry in entries:
                name = fold_name(entry.name)
                if self._deep_protected.may_end_with(name) or self._deep_read_only.may_end_with(name):
                    found.named.append(entry.path)
                if name not in _SPECIAL_NAMES and entry.is_dir(follow_symlinks=False):
                    if name not in _DEPENDENCY_FOLDERS:
                        found.folders.append(entry.path)
                elif name in _SPECIAL_NAMES or sensitive_files.may_be_sensitive(name):
                    found.notable.append(entry.path)
                    if name.endswith("-wal"):  # A store may have any name, and is known by its log.
                        found.notable.append(entry.path[:-4])
        return found


def _expand_pattern(pattern: Path) -> list[Path]:
    """The paths that fit one without **. One without * counts even if nothing has it yet."""
    if "**" in pattern.parts:
        return []
    found = [Path(pattern.anchor)]
    for part in pattern.parts[1:]:
        literal = [folder / part for folder in found]
        matching = [path for folder in found if is_pattern(Path(part)) for path in _matching_entries(folder, part)]
        found = [*literal, *matching]
    return [path for path in found if os.path.lexists(path) or (path == pattern and "*" not in str(pattern))]


def _matching_entries(folder: Path, part: str) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if fnmatchcase(fold_name(path.name), fold_name(part))]
    except OSError:
        return []


def _git_config_files(git: Path) -> Iterator[Path]:
    for folder in ("", "worktrees/*/", "modules/*/", "modules/*/*/", "modules/*/*/*/"):
        for name in ("config*", "FETCH_HEAD", "*credentials"):
            yield from git.glob(folder + name)
