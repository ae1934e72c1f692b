"""The parts of a hidden home that a project needs in order to build. A link in the workspace cannot add a secret."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Programs and packages only. Their neighbours, such as .cargo/credentials.toml and .m2/settings.xml, hold keys.
USUAL = (
    *(".pyenv", ".rbenv", ".rustup", ".nvm", ".volta", ".asdf", ".tool-versions", ".sdkman/candidates", ".nix-profile"),
    *(".cargo/bin", ".cargo/registry", ".cargo/git", ".bun/bin", ".deno/bin", "go/bin", "go/pkg", ".m2/repository"),
    *(".local/bin", ".local/lib", ".local/pipx", ".virtualenvs", ".cache/pypoetry/virtualenvs", ".config/git/ignore"),
    *(f".local/share/{name}" for name in ("uv/python", "uv/tools", "pipx", "mise", "fnm", "pnpm", "virtualenvs")),
)
# What git needs for a true status and diff. The rest of the user's settings may hold tokens.
_GIT_SETTINGS = r"^(user\.(name|email)|safe\.directory|core\.(autocrlf|eol|excludesfile)|filter\.lfs\..*)$"


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def find_program(name: str, root: Path) -> str | None:
    """A program that will run unconfined, and so must not come from the workspace, as from an active .venv."""
    for folder in os.get_exec_path():
        if (found := shutil.which(name, path=folder)) and (path := Path(found)).is_absolute():
            places = (path, real(path.parent), real(path))
            if root == root.parent or not any(place.is_relative_to(root) for place in places):
                return found
    return None


def toolchains(root: Path, homes: tuple[Path, ...]) -> Iterator[Path]:
    yield from (home / name for home in homes for name in USUAL)
    for folder in (real(entry) for entry in os.get_exec_path() if Path(entry).is_absolute()):
        if not folder.is_relative_to(root):
            whole = folder.name == "bin" and folder.parent.name != ".local" and os.path.isdir(folder.parent / "lib")  # noqa: PTH112
            yield from (folder, folder.parent) if whole else (folder,)
    for environment in (root / ".venv", root / "venv", Path(os.environ.get("VIRTUAL_ENV") or root / "env")):
        prefix = real(environment / "bin/python").parent.parent
        with suppress(OSError):
            if any(prefix.glob("lib/python3*/os.py")):
                yield prefix


def repository(root: Path) -> Iterator[Path]:
    """The repository that the workspace is a part of, and the folders in which a linked worktree keeps its history."""
    top = next((folder for folder in (root, *root.parents) if os.path.lexists(folder / ".git")), None)
    if top is None:
        return
    yield top
    if (own := git_folder(top)) != top / ".git":
        shared = own.parent.parent if own.parent.name == "worktrees" else own
        with suppress(OSError):
            if (own / "HEAD").is_file() and (shared / "objects").is_dir():
                yield shared


def git_folder(top: Path) -> Path:
    """Where git keeps a working tree's index. In a linked worktree or a submodule, .git is a file that names it."""
    with suppress(OSError, ValueError):
        if (top / ".git").is_file():  # Opening a pipe would block.
            with (top / ".git").open(encoding="utf-8") as link:
                return real(top / link.readline(4096).removeprefix("gitdir:").strip())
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
    return [(name, value if valued else "true") for name, valued, value in entries]
