import json
import subprocess
import sys

import pytest

from tests.support.mcp_client.harness import SERVER, MCPServerProcess

pytestmark = pytest.mark.slow

SCRIPT = """
import asyncio, gc, json, os, sys, warnings
from tierline import MCP, Agent
from tierline.testing import Scripted, call

warnings.filterwarnings("ignore", ".*multi-threaded")
server = MCP(**json.loads(sys.argv[1]), timeout=20)

def server_pid(tools):
    model = Scripted(call("slow", seconds=0), lambda history: history[-1].text)
    print(Agent(model, tools=tools, store=":memory:").run_sync("go").output, flush=True)

server_pid([server])
listed = asyncio.run(server.tools(None))
for child in ("server_pid([server])", "server_pid(listed)", "asyncio.run(server.close())", "del server, listed"):
    if not os.fork():
        exec(child)
        gc.collect()
        sys.exit()
    os.wait()
server_pid([server])
"""


def server_pids(**options):
    command = [sys.executable, "-W", "error", "-c", SCRIPT, json.dumps(options)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr == ""
    return [int(pid) for pid in done.stdout.splitlines()]


def test_a_forked_child_starts_a_server_of_its_own_and_leaves_its_parents_alone():
    before, first_child, second_child, after = server_pids(command=[sys.executable, SERVER, "modern"])

    assert (after, len({before, first_child, second_child})) == (before, 3)


@pytest.mark.parametrize("transport", ["streamable-http", "sse"])
def test_a_forked_child_opens_a_session_of_its_own(transport, tmp_path):
    with MCPServerProcess("legacy", transport, tmp_path / "effects") as served:
        assert server_pids(url=served.url) == [served.process.pid] * 4
