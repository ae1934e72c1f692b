"""The base install needs no module, function or signal that only Unix has. Their absence is simulated."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.command import using
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

COMMAND = "from tierline.channels.cli import main; main()"
PROGRAM = """
import asyncio

from tierline import *
from tierline.testing import Scripted, call


def double(number: int) -> int:
    return 2 * number


agent = Agent(Scripted(call("double", number=2), "Four."), tools=[double], store="runs.db")
result = asyncio.run(agent.run("Double 2"))
print(result.status, result.output)
"""


def without_unix(folder, code, *words):
    command = [sys.executable, "-P", Path(__file__).with_name("without_unix.py"), code, *words]
    return subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)


@pytest.mark.parametrize("code", ["import fcntl", "from signal import SIGKILL"])
def test_the_simulation_refuses_what_only_unix_has(code, tmp_path):
    assert without_unix(tmp_path, code).stderr.splitlines()[-1].startswith(("ModuleNotFoundError", "ImportError"))


def test_every_public_name_imports_and_a_run_is_stored(tmp_path):
    done = without_unix(tmp_path, PROGRAM)

    assert (done.stderr, done.stdout, (tmp_path / "runs.db").exists()) == ("", "completed Four.\n", True)


def test_the_command_shows_its_help(tmp_path):
    done = without_unix(tmp_path, COMMAND, "--help")

    assert (done.stderr, done.returncode, "resume" in done.stdout) == ("", 0, True)


def test_the_command_runs_an_agent_that_writes_a_file(tmp_path):
    with StrictProvider(call("write_file", path="hello.txt", content="hi"), "Written.") as server:
        done = without_unix(tmp_path, COMMAND, "run", "Say hi", "--yes", *using(server))

    assert (done.returncode, done.stdout) == (0, "Written.\n"), done.stderr
    assert (tmp_path / "hello.txt").read_text() == "hi"
