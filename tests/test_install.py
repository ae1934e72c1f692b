"""The package as users get it: built, installed outside the checkout, and with none of the extras."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.installed_command import using
from tierline.testing import StrictProvider, call

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), text=True, capture_output=True, **options)


def wheel(scratch):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", scratch, cwd=ROOT, check=True)
    return next(scratch.glob("*.whl"))


def git_url(scratch):
    """A repository of the files as they are now, so that uncommitted work is tested too."""
    shutil.copytree(ROOT, scratch / "repo", ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache"))
    git = ["git", "-C", scratch / "repo", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "-A"], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *words, check=True)
    return f"git+{(scratch / 'repo').as_uri()}"


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    run(sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("env"), check=True)
    return folder


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_command_runs_and_says_how_to_get_a_missing_extra(source, env, tmp_path):
    scripts, work = env / "bin", tmp_path / "work"
    run(scripts / "python", "-m", "pip", "uninstall", "--yes", "tierline", check=True)
    pip = run(
        scripts / "python", "-m", "pip", "install", "--no-compile", "-c", ROOT / "requirements.lock", source(tmp_path)
    )
    assert pip.returncode == 0, pip.stderr
    work.mkdir()
    place = {"cwd": work, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}

    with StrictProvider(call("write_file", path="hello.txt", content="hi"), "Written.") as server:
        done = run(scripts / "tierline", "run", "Say hi", "--yes", *using(server), **place)
    assert (done.returncode, done.stdout, (work / "hello.txt").read_text()) == (0, "Written.\n", "hi")
    assert list(env.glob("lib/*/site-packages/tierline/py.typed"))

    bare = run(scripts / "tierline", "run", "Say hi", **place)
    command = shlex.split(bare.stderr.splitlines()[-1])
    assert (bare.returncode, command) == (2, [str(scripts / "python"), "-m", "pip", "install", "tierline[local]"])
    assert source is git_url or "xllamacpp" in run(*command, "--dry-run", **place).stdout.partition("Would install")[2]
