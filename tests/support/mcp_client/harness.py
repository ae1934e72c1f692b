"""Starts the test servers, and drives an agent through a list of calls."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.support.shop import of_type
from tierline import Agent
from tierline.testing import Scripted

SERVER, PLAIN = (str(Path(__file__).with_name(name)) for name in ("sdk_server.py", "odd_tools_server.py"))


class MCPServerProcess:
    """The shop server on a port of its own."""

    def __init__(self, era, transport, effects):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.era, self.transport, self.effects = era, transport, effects
        self.url = f"http://127.0.0.1:{self.port}/{'sse' if transport == 'sse' else 'mcp'}"

    def __enter__(self):
        command = [sys.executable, SERVER, self.era, self.transport, str(self.port)]
        self.process = subprocess.Popen(command, env=os.environ | {"EFFECTS": str(self.effects)})
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.05)
        raise AssertionError("The server did not start.")

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def lines(effects):
    return effects.read_text().splitlines() if effects.exists() else []


def agent(tools, *turns, **options):
    """An agent that makes these calls, and answers with the last result."""
    return Agent(Scripted(*turns, lambda history: history[-1].text), tools=tools, **options)


async def values(tools, *turns, **options):
    """The whole result of each call."""
    session = agent(tools, *turns, **options).session()
    result = await session.run("go")
    assert result.status == "completed", result
    return [event.value for event in await of_type(session, "tool.finished")]


async def offered(tools):
    built = Agent(model := Scripted("Hi."), tools=tools)
    warnings = [event.text async for event in built.stream("go") if event.type == "warning"]
    return {spec.name: spec for spec in model.requests[0].tools}, warnings
