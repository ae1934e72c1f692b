"""Installs and runs programs from conda-forge. Each set is cached once, and is either complete or absent."""

import re
import shutil
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tierline.core.errors import UsageError
from tierline.foundation.system.dirs import user_cache_dir


def ensure_installed(packages: Sequence[str], cache: Path | None = None) -> Path:
    """The `bin` folder that has these packages' programs."""
    import fcntl  # Windows has none.

    folder = (cache or user_cache_dir()) / "programs" / re.sub(r"[^\w.]+", "-", " ".join(packages))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{folder}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            if not shutil.which("micromamba"):
                raise UsageError(f"It takes micromamba to fetch {' and '.join(packages)}. Install it, and try again.")
            shutil.rmtree(folder, ignore_errors=True)  # What an interrupted attempt left.
            where = ("-r", folder, "-p", folder / "env", "--override-channels", "-c", "conda-forge")
            run_program("micromamba", "create", "-qy", *where, *packages, umask=0o022)
            (folder / "ready").touch()
    return folder / "env" / "bin"


def run_program(*command: str | Path, **options: Any) -> None:
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", **options
    )
    if done.returncode:
        raise UsageError(f"`{' '.join(map(str, command))}` failed:\n{done.stderr[-2000:]}")


def start_error(server: str, port: int, folder: Path) -> UsageError:
    tail = "\n".join((folder / "log").read_text(errors="replace").splitlines()[-5:])
    return UsageError(f"{server} did not start on port {port}. Its log, in {folder}, ends:\n{tail}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
