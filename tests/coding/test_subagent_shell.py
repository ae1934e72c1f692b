"""Subagents whose shell is limited to some commands."""

from pathlib import Path

import pytest

from tests.support.images import commit_all
from tests.support.project_files import agent, write
from tests.support.scripted_coding import ScriptedCoding, task

pytestmark = pytest.mark.slow


@pytest.fixture
def scripted():
    scripted = ScriptedCoding()
    with scripted.server:
        yield scripted


def shell(command, **more):
    return "shell", {"command": command, **more}


async def outcomes(scripted, name, *calls):
    before = len(await scripted.coding.events())
    await scripted.call(task(name, *calls))
    ended = [event for event in (await scripted.coding.events())[before:] if event.type == "tool.finished"]
    return [event.outcome for event in sorted(ended, key=lambda event: event.path) if event.tool != "task"]


async def test_an_agent_file_keeps_the_commands_that_it_lists_and_no_others(scripted, folder):
    agent("reviewer", "tools: Read, Bash(git diff:*), Bash(touch a*)")
    commit_all(folder)
    await scripted.open()
    allowed = [shell("git diff HEAD"), shell("touch a1 a2")]
    denied = [shell("touch b"), shell("git diff; touch b"), shell("git diff > b"), shell("git diff", background=True)]

    assert await outcomes(scripted, "reviewer", *allowed, *denied) == ["ok"] * 2 + ["denied"] * 4
    assert (Path("a2").exists(), Path("b").exists(), scripted.warnings) == (True, False, [])


async def test_a_listed_command_is_still_asked_about(scripted):
    agent("builder", "tools: Bash(touch:*)")
    coding = await scripted.open(mode="ask")

    await scripted.call(task("builder", shell("touch a")))

    assert [question.arguments["command"] for question in await coding.questions()] == ["touch a"]


@pytest.mark.parametrize("name", ["explore", "plan"])
async def test_a_built_in_subagent_runs_only_what_looks_even_in_full_mode(scripted, name):
    write("a.txt", "a")
    await scripted.open()
    calls = [shell("cat a.txt"), shell("touch b"), shell("ls", access=["network"]), shell("git commit -m a")]

    assert await outcomes(scripted, name, *calls) == ["ok", "denied", "denied", "denied"]
