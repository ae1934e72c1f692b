"""Reads a repository's branch, status and latest commits, outside any sandbox.

Its settings may be a stranger's, so none of them can start a program, reach the network or name another working tree.
Nothing is written, and no lock is taken.
"""

import os
import subprocess
import time
from pathlib import Path
from typing import Self

from tierline.foundation.system.git import find_git_dir, find_worktree_root, minimal_git_environment
from tierline.foundation.system.paths import find_program

GIT_SUMMARY_SECONDS = 5.0  # For all the questions to one reader.

_EMPTY_VARIABLE = "TIERLINE_EMPTY"
_USUAL_MAIN_BRANCHES = ("main", "master", "trunk", "develop")


class GitSummaryReader:
    """Each method blocks, and returns None if git fails or the time is up."""

    def __init__(self, program: str, top: Path, folder: Path) -> None:
        self.top = top
        self._program = program
        self._folder = folder
        self._deadline = time.monotonic() + GIT_SUMMARY_SECONDS

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        """None outside a repository, or without git."""
        top = find_worktree_root(folder)
        program = top and find_program("git", top)
        return cls(program, top, folder) if program and top else None

    def branch(self) -> str | None:
        """Empty if HEAD is detached."""
        name = self._run("branch", "--show-current")
        return name and name.strip()

    def main_branch(self) -> str | None:
        if default := self._run("symbolic-ref", "--quiet", "refs/remotes/origin/HEAD"):
            return default.strip().removeprefix("refs/remotes/origin/")
        references = [f"refs/heads/{name}" for name in _USUAL_MAIN_BRANCHES]
        found = (self._run("for-each-ref", "--format=%(refname)", *references) or "").split()
        return next((name for name in _USUAL_MAIN_BRANCHES if f"refs/heads/{name}" in found), None)

    def latest_commits(self, count: int) -> list[str] | None:
        listed = self._run("log", "--no-show-signature", "--encoding=UTF-8", "-z", f"-{count}", "--format=%h %s")
        return None if listed is None else listed.split("\0")[:-1]

    def status(self) -> list[tuple[str, str]] | None:
        """Git's two letters for each changed path in the folder, and the path from the top of the repository."""
        # Looking into a submodule would run git there, with filters of its own.
        options = ("--porcelain", "-z", "--no-renames", "--untracked-files=normal", "--ignore-submodules=dirty")
        listed = self._run_unfiltered("status", *options, "--", ".")
        return None if listed is None else [(entry[:2], entry[3:]) for entry in listed.split("\0")[:-1]]

    def _run_unfiltered(self, *arguments: str) -> str | None:
        """For a command that reads the working tree, where a filter would start a program."""
        if (settings := self._run("config", "--list", "--name-only", "-z")) is None:
            return None
        # Unlike -c, this option takes a name that holds "=".
        unset = [f"--config-env={key}={_EMPTY_VARIABLE}" for key in settings.split("\0") if key.startswith("filter.")]
        return self._run(*unset, *arguments)

    def _run(self, *arguments: str) -> str | None:
        places = (f"--git-dir={find_git_dir(self.top)}", f"--work-tree={self.top}")
        # Before version 2.36, git would take "false" for the name of a program.
        guards = ("--no-pager", "--no-optional-locks", "-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}")
        home = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ}
        # A partial clone fetches what it lacks, through a program that its settings name.
        offline = {"GIT_ALLOW_PROTOCOL": "none", "GIT_NO_LAZY_FETCH": "1"}
        try:
            done = subprocess.run(
                [self._program, *places, *guards, *arguments],
                cwd=self._folder,
                env=minimal_git_environment() | home | offline | {_EMPTY_VARIABLE: ""},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=self._deadline - time.monotonic(),
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        return None if done.returncode else os.fsdecode(done.stdout)
