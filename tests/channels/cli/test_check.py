"""`tierline check`, as it is run before a deploy."""

import json

import pytest

from tests.support.installed_command import tierline

pytestmark = pytest.mark.slow
PROGRAM = """
from tierline import Agent, Context, workflow
from tierline.testing import Scripted

def reserve(order: str) -> str:
    return "reserved"

@workflow({options})
async def sell(ctx: Context, order: str) -> str:
    print("What a workflow prints is not in the report.")
    await ctx.call({key!r}, reserve, order=order)
    await ctx.call("ship", reserve, order=order)
    return "Sold."

agent = Agent(Scripted(), name="shop", strategy=sell, store="shop.db")
"""
NEEDS_A_KEY = 'writer = Agent("openai:gpt-5", name="writer")'


def test_a_rename_is_found_and_its_line_mends_it(tmp_path):
    def deploy(module, key, options="", more=""):
        (tmp_path / f"{module}.py").write_text(PROGRAM.format(key=key, options=options) + more)
        return "--agent", f"{module}:agent"

    waits = tierline("run", "A-17", "--session", "order-1", *deploy("first", "reserve"), cwd=tmp_path)
    assert waits.returncode == 3  # A command asks before a write, which is no change of policy.

    broken = tierline("check", *deploy("second", "hold", more=NEEDS_A_KEY), "--agent", "second:writer", cwd=tmp_path)
    remedy = broken.stdout.partition("To mend it: ")[2].splitlines()[0]
    mended = tierline("check", "order-1", "--json", *deploy("third", "hold", remedy), cwd=tmp_path)

    assert (broken.returncode, broken.stdout.splitlines()[1]) == (1, "  1 session of shop: order-1")
    assert (mended.returncode, json.loads(mended.stdout)) == (
        0,
        {
            "ok": True,
            "verdicts": {"goes_on": 1, "blocked": 0, "unknown": 0, "fails": 0},
            "findings": [],
            "policy_changes": [],
            "past_calls": 0,
            "untried_calls": 0,
            "other_agents": {},
        },
    )


def test_a_strict_check_fails_for_the_sessions_of_an_agent_that_was_renamed(tmp_path):
    program = PROGRAM.format(key="reserve", options="")
    (tmp_path / "first.py").write_text(program)
    (tmp_path / "second.py").write_text(program.replace('name="shop"', 'name="store"'))
    tierline("run", "A-17", "--agent", "first:agent", cwd=tmp_path)

    same, renamed = (
        tierline("check", "--strict", "--agent", f"{name}:agent", cwd=tmp_path) for name in ("first", "second")
    )

    assert (same.returncode, renamed.returncode, "1 of shop" in renamed.stdout) == (0, 1, True)
