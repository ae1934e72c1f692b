"""Lists the files that git tracks or that .gitignore does not exclude, whether or not there is a repository.

Git is given an empty repository of ours and no configuration, so nothing in the folder can make it run a program.
"""

import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tierline.core.errors import ToolError
from tierline.foundation.system.git import find_git_dir, find_worktree_root, minimal_git_environment
from tierline.foundation.system.paths import find_program, real_path

LISTING_SECONDS = 20.0


def list_files(root: Path, start: Path, workspace: Path | None = None) -> list[str]:
    """The files and links under `start`, in order, by their paths from `root`. Git is never one from `workspace`."""
    with tempfile.TemporaryDirectory(prefix="tierline-") as empty:
        git = _IsolatedGit(workspace or root, Path(empty))
        top = find_worktree_root(start) or root
        # Whoever names an ignored folder, or works in one, wants to see what it holds.
        for folder in dict.fromkeys([root, start]):
            if top in folder.parents and git.run(top, folder, "check-ignore", "--no-index", "."):
                top = folder
        found = []
        pending = [(top, start)]
        while pending:
            top, folder = pending.pop()
            prefix = "" if folder == root else f"{folder.relative_to(root).as_posix()}/"
            for name in (*git.ls_files(top, folder, "--others"), *git.tracked_but_ignored(top, folder)):
                if not name.endswith("/"):
                    found.append(prefix + name)
                elif folder / name != folder:  # A repository within, whose own rules apply.
                    pending.append((folder / name, folder / name))
    return sorted(set(found))


class _IsolatedGit:
    def __init__(self, root: Path, empty: Path) -> None:
        if not (program := find_program("git", root)):
            raise ToolError("Searching needs git, which is not installed. Ask for it, or list folders with read_file.")
        self._program = program
        self._empty = empty
        self._deadline = time.monotonic() + LISTING_SECONDS
        (empty / "objects").mkdir()
        (empty / "refs").mkdir()
        (empty / "HEAD").write_bytes(b"ref: refs/heads/main\n")

    def ls_files(self, top: Path, folder: Path, *options: str, index: Path | None = None) -> list[str]:
        return self.run(top, folder, "ls-files", "-z", "--exclude-standard", *options, index=index).split("\0")[:-1]

    def tracked_but_ignored(self, top: Path, folder: Path) -> list[str]:
        names = []
        if os.path.isfile(index := find_git_dir(top) / "index"):  # noqa: PTH113
            with suppress(ToolError):  # Some kinds of index cannot be read apart from their repository.
                names = self.ls_files(top, folder, "--cached", "--ignored", index=index)
        # The index also names what has been deleted, or has become a folder, or now lies behind a link.
        return [name for name in names if _is_plain_file(folder / name)]

    def run(self, top: Path, folder: Path, *arguments: str, index: Path | None = None) -> str:
        excludes = top / ".git/info/exclude"
        setting = f"core.excludesFile={excludes if os.path.isfile(excludes) else os.devnull}"  # noqa: PTH113
        variables = {"GIT_INDEX_FILE": str(index or self._empty / "index"), "GIT_CONFIG_GLOBAL": os.devnull}
        try:
            done = subprocess.run(
                [self._program, f"--git-dir={self._empty}", f"--work-tree={top}", "-c", setting, *arguments],
                cwd=folder,
                env=minimal_git_environment() | variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=self._deadline - time.monotonic(),
            )
        except subprocess.TimeoutExpired:
            raise ToolError(f"Listing the files took over {LISTING_SECONDS:g} seconds. Give a narrower path.") from None
        if done.returncode not in (0, 1):
            raise ToolError(f"Git could not list the files: {done.stderr.decode(errors='replace').strip():.300}")
        return os.fsdecode(done.stdout)


def _is_plain_file(path: Path) -> bool:
    return real_path(path) == path and os.path.isfile(path)  # noqa: PTH113
