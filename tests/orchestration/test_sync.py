import asyncio
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tierline import Agent
from tierline.testing import Scripted, StrictProvider, call

pytestmark = pytest.mark.slow


def test_run_sync_works_again_and_again_on_one_loop():
    loops = []

    async def note():
        loops.append(asyncio.get_running_loop())

    with StrictProvider(call("note"), "ok") as server:
        agent = Agent(server.model(), tools=[note])
        assert [agent.run_sync("go").output for _ in range(3)] == ["ok"] * 3
    assert len(set(loops)) == 1


async def test_run_sync_works_inside_a_running_loop_and_inside_a_tool():
    async def nested():
        return Agent(Scripted("inner")).run_sync("go").output

    agent = Agent(Scripted(call("nested"), lambda history: history[-1].text), tools=[nested])
    assert agent.run_sync("go").output == "inner"


def test_run_sync_works_from_many_threads_and_raises_what_run_raises():
    agent = Agent(Scripted(lambda history: history[0].text))
    with ThreadPoolExecutor(8) as pool:
        assert [result.output for result in pool.map(agent.run_sync, map(str, range(40)))] == list(map(str, range(40)))
    with pytest.raises(ValueError, match="empty"):
        agent.run_sync(" ")


SCRIPT = """
import asyncio, sys, time
from tierline import Agent, Model

def hang():
    print("inside", flush=True)
    time.sleep(3600)

agent = Agent(Model("openai-chat:m", base_url=sys.argv[1]), tools=[hang])
"""


def python(code, server):
    command = [sys.executable, "-X", "dev", "-W", "error", "-c", SCRIPT + code, server.base_url]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_ctrl_c_cancels_the_run_and_a_stuck_tool_does_not_keep_the_process():
    code = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    agent.run_sync("go", session="s")
except KeyboardInterrupt:
    print(asyncio.run(agent.session("s").result()).status, agent.run_sync("next", session="s").output)
"""
    with StrictProvider(call("hang"), "Fine.") as server, python(code, server) as process:
        assert process.stdout.readline() == "inside\n"
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[0], process.returncode) == ("cancelled Fine.\n", 0)
    assert "Outcome unknown" in server.requests[-1]["messages"][2]["content"]


@pytest.mark.parametrize(
    "code",
    [
        "print(agent.run_sync('go').output)",
        "asyncio.run(agent.run('go')); print(asyncio.run(agent.run('go')).output)",
        "loop = asyncio.new_event_loop(); print(loop.run_until_complete(agent.run('go')).output); loop.close()",
    ],
)
def test_a_script_ends_without_closing_anything_and_without_a_warning(code):
    with StrictProvider("ok") as server, python(code, server) as process:
        output, errors = process.communicate()
    slow_callbacks = ("Executing <",)  # Development mode reports these on a busy machine.
    assert (output, [line for line in errors.splitlines() if not line.startswith(slow_callbacks)]) == ("ok\n", [])


def test_a_parent_goes_on_after_its_forked_child_has_run_and_exited():
    code = """
import gc, os, sys, warnings
warnings.filterwarnings("ignore", ".*multi-threaded")
agent = Agent(agent.spec.model, store=":memory:")
agent.run_sync("go")
if not os.fork():
    print(Agent(agent.spec.model, store=":memory:").run_sync("go").output)
    gc.collect()
    sys.exit()
os.wait()
print(asyncio.run(asyncio.to_thread(Agent(agent.spec.model).run_sync, "go")).output)
"""
    with StrictProvider("ok") as server, python(code, server) as process:
        assert process.communicate()[0] == "ok\nok\n"


def test_importing_the_package_loads_nothing_heavy():
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, tierline; print(*sys.modules)"], text=True)
    assert {"aiohttp", "click", "numpy", "pydantic", "rich", "xllamacpp"} & set(loaded.split()) == set()
