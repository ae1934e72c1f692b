"""The base install needs no module, function or signal that only Unix has. Their absence is simulated."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from tests.support.installed_command import using
from tests.support.mypy_cache import mypy_cache
from tierline.channels.cli.commands import cluster
from tierline.channels.slash import user_shell
from tierline.coding import hook_runner
from tierline.config.compat.claude_hooks import HookConfig
from tierline.core.errors import UsageError
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
# The modules whose guard against Windows is one that mypy cannot follow.
GUARDED = {
    "capabilities/checkpoints/restore.py": "It suppresses the AttributeError.",
    "capabilities/mcp/transports/watchdog.py": "It is started only on POSIX.",
    "capabilities/shell/process.py": "The runner refuses to start a command.",
    "channels/cli/commands/cluster.py": "The command refuses to start.",
    "foundation/javascript/runner.py": "Only a signal gives a negative exit code.",
    "foundation/sandboxes/port_forwarding.py": "Only a command in Linux's sandbox has ports to forward.",
    "foundation/sandboxes/sandbox.py": "It reports that there is no sandbox.",
    "testing/cluster/postgres.py": "`tierline cluster` refuses to start.",
    "testing/cluster/programs.py": "`tierline cluster` refuses to start.",
}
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
    command = [sys.executable, "-P", ROOT / "tests/support/without_unix.py", code, *words]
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


def test_a_cluster_is_refused_on_windows_with_advice(monkeypatch):
    monkeypatch.setattr(cluster, "sys", SimpleNamespace(platform="win32"))

    with pytest.raises(UsageError, match="run it under WSL 2"):
        cluster.cluster.main([], standalone_mode=False)


async def test_a_hook_that_may_be_a_guard_denies_on_windows_with_advice(monkeypatch, tmp_path):
    monkeypatch.setattr(hook_runner, "sys", SimpleNamespace(platform="win32"))
    hook = HookConfig("PreToolUse", "true", tmp_path / ".claude/settings.json")
    outcome = hook_runner.HookOutcome()

    await hook_runner.HookProcess(hook, tmp_path, {}, {}).add_to(outcome)

    assert ["under WSL 2" in reason for reason in outcome.blocks] == [True]


async def test_the_users_own_command_is_refused_on_windows_with_advice(monkeypatch, tmp_path):
    monkeypatch.setattr(user_shell, "sys", SimpleNamespace(platform="win32"))

    with pytest.raises(UsageError, match="WSL 2"):
        await user_shell.run(SimpleNamespace(coding=SimpleNamespace(root=tmp_path)), "true")


@pytest.mark.timeout(600)
def test_no_module_uses_a_name_that_windows_lacks_without_a_guard():
    mypy = [sys.executable, "-m", "mypy", "--platform", "win32", "--cache-dir", mypy_cache("win32")]

    report = subprocess.run(mypy, cwd=ROOT, capture_output=True, text=True)

    found = re.findall(
        r'^src/tierline/(\S+):\d+: error: Module (?:"\w+" )?has no attribute', report.stdout, re.MULTILINE
    )
    assert set(found) == set(GUARDED), report.stdout + report.stderr


@pytest.mark.parametrize(("platform", "needed"), [("win32", True), ("linux", False), ("darwin", False)])
def test_time_zones_are_installed_where_the_system_has_none(platform, needed):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]

    (tzdata,) = (one for one in map(Requirement, dependencies) if one.name == "tzdata")

    assert tzdata.marker.evaluate({"sys_platform": platform}) == needed
