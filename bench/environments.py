"""A runtime runs on its own pinned packages and on no others. Each environment is made once, outside the checkout."""

import hashlib
import os
import subprocess
import sys
import tomllib
import venv
from functools import cache
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tierline" / "bench"
REQUIREMENTS = ROOT / "bench" / "requirements"
OURS = "tierline"  # The base install of this checkout. Among the test tools it would start slower than a user's does.


@cache
def python(environment: str) -> Path:
    """The interpreter of an environment, which is installed if need be."""
    if environment == OURS:
        pins = ROOT / "requirements.lock"
        wanted = ["--constraint", pins, "--editable", ROOT]
        needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        made_of = pins.read_bytes() + f"{needs} {ROOT}".encode()
    else:
        pins = REQUIREMENTS / f"{environment}.txt"
        wanted, made_of = ["--no-deps", "--requirement", pins], pins.read_bytes()
    folder = CACHE / f"{environment}-{hashlib.sha256(made_of + sys.version.encode()).hexdigest()[:12]}"
    interpreter = folder / "bin" / "python"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "ready").exists():
            print(f"Installing {environment} into {folder}", file=sys.stderr)
            venv.create(folder, clear=True, symlinks=True)
            pip = [sys.executable, "-m", "pip", "--python", interpreter, "--disable-pip-version-check"]
            if subprocess.run([*pip, "install", "--quiet", "--no-compile", *wanted]).returncode:
                raise SystemExit(f"pip could not install {pins}. Put that right, or choose others with --runtimes.")
            (folder / "ready").touch()
    return interpreter


def pinned(environment: str, package: str) -> str:
    """The version that a peer's environment has of a package."""
    return dict(pin.split("==") for pin in (REQUIREMENTS / f"{environment}.txt").read_text().split())[package]
