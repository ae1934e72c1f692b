"""Node 22, npm packages and old Python ones. Each is installed once, into the user's cache, and is whole or absent.

They come from the registries that npm, pip and micromamba are set up to use.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from tierline.foundation.system.dirs import user_cache_dir

CACHE = user_cache_dir() / "test-tools"  # Fixed on import, before a test can move the user's folders.
MAJOR = 22
NPM_INSTALL = ("install", "--no-audit", "--no-fund", "--no-package-lock", "--loglevel=error")


@functools.cache
def node() -> Path:
    """The `node` on the path if it is new enough. Otherwise conda-forge's, or failing that, npm's."""
    if (found := shutil.which("node")) and _major(found) >= MAJOR:
        return Path(found)
    problems = []
    for program, source in (("micromamba", _from_conda_forge), ("npm", _from_npm)):
        try:
            if shutil.which(program):
                return source()
        except RuntimeError as error:
            problems.append(str(error))
    raise RuntimeError("\n".join([f"These tests need Node {MAJOR}. Install it, or npm or micromamba.", *problems]))


def npm_package(spec: str) -> Path:
    """The folder of a package, such as "@scope/name@1.2.3", which holds its package.json. Pin the version."""

    def install(folder: Path) -> None:
        env = os.environ | {"PATH": f"{node().parent}{os.pathsep}{os.environ['PATH']}"}
        _run("npm", *NPM_INSTALL, "--ignore-scripts", "--prefix", folder, spec, env=env)

    return _once(spec, install) / "node_modules" / re.sub(r"(?<=.)@.*", "", spec)


def python_with(*requirements: str) -> Path:
    """The Python of a virtual environment that has only these packages. Pin their versions."""

    def install(folder: Path) -> None:
        _run(sys.executable, "-m", "venv", folder)
        _run(folder / "bin/python", "-m", "pip", "install", "--quiet", *requirements)

    return _once(" ".join([sys.implementation.cache_tag, *requirements]), install) / "bin/python"


def _from_conda_forge() -> Path:
    def install(folder: Path) -> None:
        _run("micromamba", "create", "-qy", "-r", folder, "-p", folder / "env", "-c", "conda-forge", f"nodejs={MAJOR}")

    return _once(f"nodejs-{MAJOR}", install) / "env/bin/node"


def _from_npm() -> Path:
    def install(folder: Path) -> None:
        _run("npm", *NPM_INSTALL, "--prefix", folder, f"node@{MAJOR}")

    return _once(f"node@{MAJOR}", install) / "node_modules/node/bin/node"


def _once(name, install) -> Path:
    folder = CACHE / re.sub(r"[^\w.]+", "-", name).strip("-")
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)  # What an interrupted attempt left.
            folder.mkdir()
            install(folder)
            (folder / "ready").touch()
    return folder


def _major(program: str) -> int:
    return int(_run(program, "--version").lstrip("v").partition(".")[0])


def _run(*words, env=None) -> str:
    words = list(map(str, words))
    done = subprocess.run(words, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"`{' '.join(words)}` failed:\n{done.stderr[-2000:]}")
    return done.stdout
