"""Reads where a repository stands and what has changed in it, with the guards of `GitSummaryReader`.

It uses git's plumbing, which never refreshes the index, and starts no diff driver.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tierline.core.json_values import replace_surrogates
from tierline.foundation.system.git_summary import GitSummaryReader

MAX_DIFFED_FILE = 1 << 20  # Bytes. A larger file counts as binary.

_DIFF_OPTIONS = ("--relative", "--no-ext-diff", "--no-textconv", "--ignore-submodules=dirty", "--find-renames")


class GitHead(NamedTuple):
    branch: str  # Empty if HEAD is detached.
    commit: str  # Empty before the first.


class GitFileChange(NamedTuple):
    """Its paths are from the reader's folder. A binary file has no counts of lines."""

    path: str
    old_path: str  # Another only if it was renamed.
    added: int | None
    removed: int | None


class GitChangeReader(GitSummaryReader):
    def head(self) -> GitHead | None:
        if (branch := self.branch()) is None:
            return None
        commit = self._run("rev-parse", "--quiet", "--verify", "HEAD") or ""
        return GitHead(replace_surrogates(branch), commit.strip())

    def changed_files(self, *, staged: bool) -> list[GitFileChange] | None:
        if (listed := self._diff(staged, "--numstat", "-z")) is None:
            return None
        fields = iter(listed.split("\0")[:-1])
        changes = {}
        for field in fields:
            added, removed, path = field.split("\t", 2)
            old_path = path or next(fields)
            path = path or next(fields)
            counts = [int(count) if count.isdigit() else None for count in (added, removed)]
            changes[path] = GitFileChange(path, old_path, *counts)  # A file in conflict is listed twice.
        return list(changes.values())

    def patch(self, paths: Sequence[str], *, staged: bool) -> str | None:
        return self._diff(staged, "--patch", "--", *(f":(literal){path}" for path in paths)) if paths else ""

    def untracked_files(self) -> list[str] | None:
        listed = self._run("ls-files", "--others", "--exclude-standard", "-z")
        return None if listed is None else listed.split("\0")[:-1]

    def _diff(self, staged: bool, *arguments: str) -> str | None:
        settings = ("-c", f"core.bigFileThreshold={MAX_DIFFED_FILE}", "-c", "core.quotePath=false")
        if not staged:
            return self._run_unfiltered(*settings, "diff-files", "--ours", *_DIFF_OPTIONS, *arguments)
        base = self._run("rev-parse", "--quiet", "--verify", "HEAD") or self._run("hash-object", "-ttree", "--stdin")
        words = ("diff-index", "--cached", "--ita-invisible-in-index", *_DIFF_OPTIONS)
        return base and self._run(*settings, *words, base.strip(), *arguments)


def read_head(folder: Path) -> GitHead | None:
    git = GitChangeReader.of(folder)
    return git.head() if git else None
