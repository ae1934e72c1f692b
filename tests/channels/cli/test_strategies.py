"""Strategies, through the installed command."""

import json

import pytest

from tests.support.installed_command import tierline, using
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow


def crew(history):
    if "Your step is" in history[0].text:
        added = json.dumps({"result": "Added.", "succeeded": True})
        return call("shell", command="echo eggs >> notes.txt") if len(history) == 1 else added
    return json.dumps({"steps": [{"id": 1, "task": "Add eggs"}]}) if "Plan the work" in history[0].text else "All done."


def test_a_plan_is_reviewed_resumed_under_its_strategy_and_rewound(folder):
    (folder / "tierline.toml").write_text("review_plan = true")
    with StrictProvider(crew) as server:
        asked = tierline("run", "go", *using(server), "--strategy", "plan", "--mode", "full", "--session", "s")
        done = tierline("approve", "s", "q1", "--resume")

    assert (asked.returncode, "Approve adopt_plan?" in asked.stderr, asked.stdout) == (3, True, "")
    assert (done.stdout, (folder / "notes.txt").read_text()) == ("All done.\n", "milk\neggs\n")
    assert (tierline("rewind", "s", 1).returncode, (folder / "notes.txt").read_text()) == (0, "milk\n")


NAPPER = """
from tierline import Agent, Context, workflow
from tierline.testing import Scripted

@workflow
async def nap(ctx: Context, goal: str):
    await ctx.sleep("nap", 3600)

agent = Agent(Scripted("Awake."), strategy=nap)
"""


def test_a_sleeping_workflow_says_when_to_go_on_and_the_flag_replaces_an_agents_own_strategy(folder):
    (folder / "napper.py").write_text(NAPPER)
    asleep = tierline("run", "go", "--agent", "napper:agent", "--session", "s")
    assert (asleep.returncode, "sleeps until" in asleep.stderr, "tierline resume s" in asleep.stderr) == (3, True, True)
    assert tierline("run", "go", "--agent", "napper:agent", "--strategy", "react").stdout == "Awake.\n"
