"""Scripts in real processes that are killed, or that exit at once."""

import json
import subprocess
import sys
import time

import pytest

from tests.support.installed_command import TIERLINE, tierline

pytestmark = pytest.mark.slow

TEAM = """
import os, time
from tierline import Agent, Policy, tool
from tierline.testing import Scripted, call

def write(name):
    def act() -> str:
        with open("effects", "a") as effects:
            print(name, file=effects)
        return name
    return tool(act, name=name)

@tool(effect="read")
def look() -> str:
    while os.path.exists("hang"):
        time.sleep(0.01)
    return "seen"

def say(history):
    return " ".join(message.text for message in history if hasattr(message, "call_id"))

CODE = "first = await reserve()\\n[first, await charge(), await ship()]"
buyer = Agent(Scripted(call("run_code", code=CODE), say), name="buyer", strategy="codeact",
              tools=[write("reserve"), write("charge"), write("ship")])
clerk = Agent(Scripted(call("note"), call("look"), call("audit"), say), name="clerk",
              tools=[write("note"), look, write("audit")])
lead = Agent(Scripted([call("buyer", task="Buy"), call("clerk", task="File")], say), tools=[buyer, clerk],
             policy=Policy(ask=["charge"], writes="allow"))
"""


def test_an_approval_in_a_script_in_one_of_two_parallel_subagents_survives_kill_9(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "team.py").write_text(TEAM)
    (tmp_path / "hang").touch()
    with subprocess.Popen([TIERLINE, "run", "Fulfil", "--agent", "team:lead", "--session", "s"]) as process:
        try:
            while not all(
                word in tierline("log", "s", "--json").stdout for word in ("question.asked", '"tool": "look", "effect"')
            ):
                assert process.poll() is None
                time.sleep(0.1)
        finally:
            process.kill()
    (tmp_path / "hang").unlink()
    assert sorted((tmp_path / "effects").read_text().split()) == ["note", "reserve"]

    assert tierline("approve", "s", "q1", "--by", "approver").returncode == 0
    result = json.loads(tierline("resume", "s", "--agent", "team:lead", "--json").stdout)

    assert result["output"] == '["reserve","charge","ship"] note seen audit'
    assert sorted((tmp_path / "effects").read_text().split()) == ["audit", "charge", "note", "reserve", "ship"]


@pytest.mark.parametrize("code", ["import asyncio\nawait asyncio.gather(one(), one())", "while True: pass"])
def test_a_program_exits_cleanly_straight_after_a_script_that_ended_or_was_stopped(code):
    program = f"""
from tierline import Agent, Budget, Code
from tierline.testing import Scripted, call
async def one(): return 1
tools = [Code([one], seconds=3600)]
model = Scripted(call("run_code", code={code!r}), "ok")
print(Agent(model, tools=tools, budget=Budget(seconds={2 if "while" in code else None})).run_sync("go").status)
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "limit\n" if "while" in code else "completed\n", "")
