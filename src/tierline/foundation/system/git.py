"""Locates git repositories and reads git's settings. Git is never asked for anything that could start a program."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tierline.foundation.system.paths import find_program, real_path

# What git needs for a true status and diff. The rest of the user's settings may hold tokens.
_GIT_SETTINGS = r"^(user\.(name|email)|safe\.directory|core\.(autocrlf|eol|excludesfile)|filter\.lfs\..*)$"


class GitSetting(NamedTuple):
    file: Path
    name: str
    value: str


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
        common_dir = find_common_dir(git_dir)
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


def find_common_dir(git_dir: Path) -> Path:
    """Where the history and the settings are, which a linked worktree shares with the others."""
    return git_dir.parent.parent if git_dir.parent.name == "worktrees" else git_dir


def git_settings(root: Path) -> list[tuple[str, str]]:
    listed = run_git(root, "config", "--global", "--includes", "--null", "--get-regexp", _GIT_SETTINGS)
    return [_name_and_value(entry) for entry in (listed or "").split("\0") if entry]


def repository_settings(root: Path, git_dir: Path) -> list[GitSetting]:
    """All that hold in a repository, the user's among them. Of two with one name, the later wins."""
    return _listed_settings(root, git_dir, "--includes")


def user_settings(root: Path) -> list[GitSetting]:
    """The system's and the user's, without what they include."""
    return _listed_settings(root, Path(os.devnull), "--no-includes")


def file_settings(root: Path, file: Path) -> list[tuple[str, str]] | None:
    """Those of one file, without what it includes. None if git cannot read it."""
    listed = run_git(root, "config", "--file", str(file), "--list", "--null")
    return None if listed is None else [_name_and_value(entry) for entry in listed.split("\0") if entry]


def format_settings(settings: list[tuple[str, str]]) -> bytes:
    """As a file of git's settings has them."""
    lines = []
    for name, value in settings:
        path, _, key = name.rpartition(".")
        section, has_subsection, subsection = path.partition(".")
        header = f"{section} {_quoted(subsection)}" if has_subsection else section
        lines.append(f"[{header}]\n\t{key} = {_quoted(value)}\n")
    return os.fsencode("".join(lines))


def run_git(
    root: Path, *arguments: str, environment: Mapping[str, str] | None = None, folder: Path | str = "/", text: str = ""
) -> str | None:
    """Its output, or None if it fails. The program is never one from the workspace `root`."""
    if not (git := find_program("git", root)):
        return None
    try:
        done = subprocess.run(
            [git, *arguments], cwd=folder, env=environment, input=os.fsencode(text), capture_output=True, timeout=10
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else os.fsdecode(done.stdout)


def _listed_settings(root: Path, git_dir: Path, option: str) -> list[GitSetting]:
    listed = run_git(root, f"--git-dir={git_dir}", "config", "--list", "--null", "--show-origin", option)
    fields = (listed or "").split("\0")
    return [
        GitSetting(Path(origin.removeprefix("file:")), *_name_and_value(entry))
        for origin, entry in zip(fields[::2], fields[1::2], strict=False)
    ]


def _name_and_value(entry: str) -> tuple[str, str]:
    name, separator, value = entry.partition("\n")
    return name, value if separator else "true"


def _quoted(text: str) -> str:
    return '"{}"'.format(text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))
