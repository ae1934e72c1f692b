"""Locates git repositories and reads git's global settings. Git is never run on a repository of the user's."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tierline.foundation.system.paths import find_program, real_path

# What git needs for a true status and diff. The rest of the user's settings may hold tokens.
_GIT_SETTINGS = r"^(user\.(name|email)|safe\.directory|core\.(autocrlf|eol|excludesfile)|filter\.lfs\..*)$"


def minimal_git_environment() -> dict[str, str]:
    """All that git needs in order to start. With it, git does not read the system's settings."""
    needed = {name: os.environ[name] for name in ("SYSTEMROOT", "DEVELOPER_DIR") if name in os.environ}
    return needed | {"GIT_CONFIG_NOSYSTEM": "1"}


def find_worktree_root(start: Path) -> Path | None:
    """The top of the working tree that a folder lies in."""
    return next((folder for folder in (start, *start.parents) if os.path.lexists(folder / ".git")), None)


def repository_dirs(root: Path) -> Iterator[Path]:
    """The repository that the workspace is a part of, and the folders in which a linked worktree keeps its history."""
    if (top := find_worktree_root(root)) is None:
        return
    yield top
    if (git_dir := find_git_dir(top)) != top / ".git":
        common_dir = git_dir.parent.parent if git_dir.parent.name == "worktrees" else git_dir
        with suppress(OSError):
            if (git_dir / "HEAD").is_file() and (common_dir / "objects").is_dir():
                yield common_dir


def find_git_dir(top: Path) -> Path:
    """Where git keeps a working tree's index. In a linked worktree or a submodule, .git is a file that names it."""
    with suppress(OSError, ValueError):
        if (top / ".git").is_file():  # Opening a pipe would block.
            with (top / ".git").open(encoding="utf-8") as link:
                return real_path(top / link.readline(4096).removeprefix("gitdir:").strip())
    return top / ".git"


def git_settings(root: Path) -> list[tuple[str, str]]:
    if not (git := find_program("git", root)):
        return []
    try:
        command = [git, "config", "--global", "--includes", "--null", "--get-regexp", _GIT_SETTINGS]
        listed = subprocess.run(command, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    entries = (entry.partition("\n") for entry in os.fsdecode(listed).split("\0") if entry)
    return [(name, value if separator else "true") for name, separator, value in entries]
