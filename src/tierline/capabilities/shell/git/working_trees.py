"""Finds the git working trees that a command can reach, and checks those that it has turned into submodules."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from tierline.capabilities.shell.git.repository_guard import BULK_FOLDERS
from tierline.capabilities.shell.granted_folders import is_wide
from tierline.capabilities.shell.path_guard import GuardedPaths, ShellPathGuard, executable_git_paths
from tierline.foundation.system.git import find_common_dir, find_git_dir, find_worktree_root
from tierline.foundation.system.git_index import GitIndex
from tierline.foundation.system.paths import is_within, real_path


class WorkingTreeFinder:
    """Each working tree is given by its index."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._users_tops: set[Path] | None = None

    @cached_property
    def outer(self) -> GitIndex | None:
        """The workspace's own. It is found before any command has run, so that none can lead a later one elsewhere."""
        top = find_worktree_root(self._root)
        if top is None or (top != self._root and is_wide(top)):
            return None
        git_dir = real_path(find_git_dir(top))
        is_repository = os.path.lexists(git_dir / "HEAD") and os.path.lexists(find_common_dir(git_dir) / "objects")
        return GitIndex(self._root, top, git_dir) if is_repository else None

    def in_reach(self, guarded: GuardedPaths, readable: Sequence[Path]) -> list[GitIndex]:
        """A .git file counts only if it leads into the repository of one of them."""
        tops = {self._root, *(path.parent for path in guarded.read_only if path.name == ".git")}
        found = [GitIndex(self._root, top, find_git_dir(top)) for top in sorted(tops) if is_within(top, readable)]
        found = [index for index in found if real_path(index.git_dir) == index.git_dir and index.git_dir.is_dir()]
        outer = [self.outer] if self.outer else []
        known = [find_common_dir(index.git_dir) for index in outer]
        known += [index.git_dir for index in found if index.git_dir == index.top / ".git"]
        indexes = list(dict.fromkeys([*outer, *(index for index in found if is_within(index.git_dir, known))]))
        if self._users_tops is None:
            self._users_tops = {index.top for index in indexes}
        return indexes

    def is_users(self, top: Path) -> bool:
        """Whether it was there before any command."""
        return top in (self._users_tops or ())

    def writable_git_dirs(self, indexes: Iterable[GitIndex], writable: Sequence[Path]) -> list[Path]:
        """What git access opens."""
        own = (index for index in indexes if index == self.outer or is_within(index.top, [self._root, *writable]))
        folders = {find_common_dir(index.git_dir) for index in own}
        return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))

    def check_submodules(self, indexes: Sequence[GitIndex], earlier: set[Path], guard: ShellPathGuard) -> Iterator[str]:
        """`git status` also runs in each submodule, with that one's settings. `earlier` were there before."""
        git_dirs = [find_common_dir(index.git_dir) for index in indexes]
        pending = [top for index in indexes for top in index.gitlinks() if top not in earlier]
        for top in pending:  # It grows with the submodules of each.
            git = top / ".git"
            if real_path(top) != top or not os.path.lexists(git) or self.is_users(top):
                continue
            if git.is_dir() and not git.is_symlink():
                yield from map(guard.set_aside, executable_git_paths(git))
            elif git.is_symlink() or not _is_checked_git_dir(find_git_dir(top), git_dirs):
                yield guard.set_aside(git)
                continue
            pending += [each for each in GitIndex(self._root, top, find_git_dir(top)).gitlinks() if each not in pending]


def checked_out_submodules(indexes: Iterable[GitIndex]) -> set[Path]:
    return {top for index in indexes for top in index.gitlinks() if os.path.lexists(top / ".git")}


def _is_checked_git_dir(git_dir: Path, repositories: list[Path]) -> bool:
    parts = [git_dir.relative_to(folder).parts for folder in repositories if folder in git_dir.parents]
    return any(each[0] in ("modules", "worktrees") and BULK_FOLDERS.isdisjoint(each) for each in parts)
