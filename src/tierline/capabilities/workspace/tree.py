"""Lists the files that .gitignore leaves, with git's own reading of it, whether or not there is a repository.

Git is given an empty repository of ours and no configuration, so nothing in the folder can make it run a program.
"""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from tierline.core.errors import ToolError

LISTING_SECONDS = 20.0


def files(root: Path, start: Path) -> list[str]:
    """The files and links under `start`, in order, by their paths from `root`."""
    with tempfile.TemporaryDirectory(prefix="tierline-") as empty:
        git = _Git(root, Path(empty))
        top = next((folder for folder in (start, *start.parents) if os.path.lexists(folder / ".git")), root)
        # Whoever names an ignored folder, or works in one, wants to see what it holds.
        for folder in dict.fromkeys([root, start]):
            if top in folder.parents and git.run(top, folder, "check-ignore", "--no-index", "."):
                top = folder
        found, waiting = [], [(top, start)]
        while waiting:
            top, folder = waiting.pop()
            prefix = "" if folder == root else f"{folder.relative_to(root).as_posix()}/"
            for name in git.run(top, folder, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]:
                if not name.endswith("/"):
                    found.append(prefix + name)
                elif folder / name != folder:  # A repository within, whose own rules apply.
                    waiting.append((folder / name, folder / name))
    return sorted(found)


class _Git:
    def __init__(self, root: Path, empty: Path) -> None:
        # A folder such as .venv/bin is often on the PATH, and a tool can write there.
        outside = [each for each in os.get_exec_path() if Path(each).is_absolute() and not _inside(each, root)]
        if not (program := shutil.which("git", path=os.pathsep.join([*outside, os.defpath]))):
            raise ToolError("Searching needs git, which is not installed. Ask for it, or list folders with read_file.")
        self._program, self._empty, self._deadline = program, empty, time.monotonic() + LISTING_SECONDS
        (empty / "objects").mkdir()
        (empty / "refs").mkdir()
        (empty / "HEAD").write_bytes(b"ref: refs/heads/main\n")

    def run(self, top: Path, folder: Path, *arguments: str) -> str:
        excludes = top / ".git/info/exclude"
        setting = f"core.excludesFile={excludes if os.path.isfile(excludes) else os.devnull}"  # noqa: PTH113
        environment = {name: os.environ[name] for name in ("SYSTEMROOT", "DEVELOPER_DIR") if name in os.environ}
        try:
            done = subprocess.run(
                [self._program, f"--git-dir={self._empty}", f"--work-tree={top}", "-c", setting, *arguments],
                cwd=folder,
                env={**environment, "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=self._deadline - time.monotonic(),
            )
        except subprocess.TimeoutExpired:
            raise ToolError(f"Listing the files took over {LISTING_SECONDS:g} seconds. Give a narrower path.") from None
        if done.returncode not in (0, 1):
            raise ToolError(f"Git could not list the files: {done.stderr.decode(errors='replace').strip():.300}")
        return os.fsdecode(done.stdout)


def _inside(path: str, root: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(root)
