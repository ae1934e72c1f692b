"""Runs commands through a real agent and a real shell, with a scripted model."""

import os
import time
import uuid
from pathlib import Path

from tierline import Agent
from tierline.capabilities.shell import GuardedPaths, ShellTools
from tierline.testing import Scripted, call


def shell_in(root, hidden=(), read_only=(), **options):
    guarded = GuardedPaths([root / name for name in hidden], [root / name for name in read_only])
    return ShellTools(root, **{"readable": [root], "writable": [root], "guarded": lambda: guarded} | options)


def agent_for(shell, *calls, **options):
    turns = [call("shell", command=each) if isinstance(each, str) else each for each in calls]
    return Agent(Scripted(*turns, "Done."), tools=shell.tools, store=":memory:", **options)


async def finished(agent, session="s"):
    return [event for event in await agent.session(session).events() if event.type == "tool.finished"]


async def run(shell, *calls, session="s"):
    """What each call returned."""
    agent = agent_for(shell, *calls)
    result = await agent.run("Go", session=session)
    assert (result.status, result.error) == ("completed", None)
    return [event.value for event in await finished(agent, session)]


def sleeper():
    """A long sleep that can be told from every other process."""
    return f"sleep 90.{uuid.uuid4().int % 10**12}"


def alive(command):
    def runs(pid):
        try:
            return Path("/proc", pid, "cmdline").read_bytes() == command.replace(" ", "\0").encode() + b"\0"
        except OSError:
            return False

    return any(runs(pid) for pid in os.listdir("/proc") if pid.isdigit())  # noqa: PTH208


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
