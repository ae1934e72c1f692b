"""Reads a repository's index, and marks copies of it.

Git is given an empty repository of ours and none of the real one's settings, so nothing can make it run a program.
"""

import functools
import os
import re
import stat
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tierline.foundation.system.git import find_common_dir, minimal_git_environment, run_git


class IndexEntry(NamedTuple):
    name: str
    mode: str
    object_id: str
    is_skipped: bool  # Whether git leaves its file in the working tree alone.
    is_in_conflict: bool


@dataclass(frozen=True)
class GitIndex:
    root: Path  # The workspace, from which no program is taken.
    top: Path
    git_dir: Path

    @property
    def file(self) -> Path:
        return self.git_dir / "index"

    @property
    def algorithm(self) -> str:
        """That of the repository's hashes."""
        config = find_common_dir(self.git_dir) / "config"
        with suppress(OSError):
            if config.is_file() and re.search(rb"(?i)objectformat\s*=\s*sha256", config.read_bytes()):
                return "sha256"
        return "sha1"

    @property
    def stamp(self) -> tuple[int, int, int] | None:
        """It changes whenever the index does. None if there is none."""
        with suppress(OSError):
            if stat.S_ISREG((status := self.file.lstat()).st_mode):
                return (status.st_ino, status.st_ctime_ns, status.st_size)
        return None

    def gitlinks(self) -> list[Path]:
        """The folders that git takes for submodules, and so runs in."""
        return [self.top / name for (name,) in _search(self, self.stamp, r"\0. 160000 \w+ \d\t([^\0]+)")]

    def entries(self, names: Iterable[str]) -> list[IndexEntry]:
        """Those of these files, and of the files in these folders. A file in conflict has several."""
        if not (wanted := "|".join(map(re.escape, names))):
            return []
        found = _search(self, self.stamp, rf"\0(.) (\d+) (\w+) (\d)\t((?:{wanted})(?:/[^\0]*)?)(?=\0)")
        return [IndexEntry(name, mode, id, tag == "S", stage != "0") for tag, mode, id, stage, name in found]

    def untracked(self, names: list[str]) -> list[str]:
        """Those files that `git add` would add."""
        excludes = f"core.excludesFile={find_common_dir(self.git_dir) / 'info/exclude'}"
        listed = self._run(self.file, "-c", excludes, "ls-files", "-z", "--others", "--exclude-standard", "--", *names)
        return names if listed is None else listed.split("\0")[:-1]

    def mark_skipped(self, names: Iterable[str], copy: Path) -> bool:
        """Set their skip-worktree bits in a copy of the index. Returns whether that worked."""
        text = "".join(f"{name}\0" for name in names)
        return self._run(copy, "update-index", "--skip-worktree", "-z", "--stdin", text=text) is not None

    def _run(self, file: Path, *arguments: str, text: str = "") -> str | None:
        common_dir = find_common_dir(self.git_dir)
        with tempfile.TemporaryDirectory(prefix="tierline-") as folder:
            empty = Path(folder)
            (empty / "refs").mkdir()
            (empty / "objects").symlink_to(common_dir / "objects")  # A sparse index names trees.
            (empty / "HEAD").write_bytes(b"ref: refs/heads/main\n")
            if self.algorithm == "sha256":
                (empty / "config").write_bytes(b"[core]\nrepositoryformatversion=1\n[extensions]\nobjectformat=sha256")
            for shared in self.git_dir.glob("sharedindex.*"):
                (empty / shared.name).symlink_to(shared)
            variables = {"GIT_INDEX_FILE": str(file), "GIT_CONFIG_GLOBAL": os.devnull, "GIT_LITERAL_PATHSPECS": "1"}
            return run_git(
                self.root,
                *(f"--git-dir={empty}", f"--work-tree={self.top}", "-c", "core.splitIndex=false", *arguments),
                environment=minimal_git_environment() | variables,
                folder=self.top,
                text=text,
            )


@functools.lru_cache(maxsize=256)
def _search(index: GitIndex, stamp: tuple[int, int, int] | None, pattern: str) -> list[tuple[str, ...]]:
    """Each command asks the same, and an index can have megabytes."""
    return [found.groups() for found in re.finditer(pattern, _listing(index, stamp))] if stamp else []


@functools.lru_cache(maxsize=4)
def _listing(index: GitIndex, stamp: tuple[int, int, int]) -> str:
    return "\0" + (index._run(index.file, "ls-files", "-z", "--stage", "-t") or "")
