"""The coding agent's prompt, as a provider is sent it."""

import json

import pytest

from tests.coding.test_environment import commit, git
from tests.support.workspace_tools import fill
from tierline.coding.project import CodingProject
from tierline.coding.session import CodingSession
from tierline.foundation.stores import open_store
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow


async def open_session(server, store, session=None):
    project = CodingProject(lambda *_: False, "openai-chat:strict", server.base_url, attended=True)
    return await CodingSession.open(project, store, session)


async def say(coding, goal):
    result = [event async for event in coding.stream(goal)][-1].result
    assert result.status == "completed", result.error


async def test_the_fixed_prompt_stays_under_3000_tokens_with_a_full_environment(folder):
    for number in range(6):
        commit(folder, "A long subject " * 10, **{"uv.lock": str(number), "yarn.lock": "", ".gitignore": ".venv"})
    fill(folder, {".venv/pyvenv.cfg": "", ".venv/bin/python": "", **{f"untracked-{n}.txt": "" for n in range(99)}})

    with StrictProvider("Done.") as server:
        await say(await open_session(server, open_store(":memory:")), "Hello")

    system = server.requests[0]["messages"][0]["content"]
    tools = server.requests[0]["tools"]
    assert "not listed)" in system
    assert {"shell", "apply_patch", "task"} < {tool["function"]["name"] for tool in tools}
    assert len(system) + len(json.dumps(tools, separators=(",", ":"))) < 3000 * 4


async def test_a_continued_session_keeps_its_prompt_and_hears_of_a_new_branch(folder):
    commit(folder)
    store = open_store(":memory:")

    with StrictProvider("One.", "Two.") as server:
        await say(first := await open_session(server, store), "First")
        git(folder, "switch", "-c", "other")
        fill(folder, {"new.py": ""})
        await say(await open_session(server, store, first.session.id), "Second")

    before, after = (request["messages"] for request in server.requests)
    assert "\nBranch: main\n" in before[0]["content"]
    assert after[: len(before)] == before
    assert "[The environment has changed. Branch: other]" in json.dumps(after[len(before) :])


async def test_explore_sees_the_environment_and_runs_a_command_that_looks_unasked(folder):
    commit(folder, "Add the basket")

    def explore(messages):
        if len(messages) > 1:
            return messages[-1].text
        if messages[0].text == "Go":
            return call("task", agent="explore", task="What is new?")
        return call("shell", command="git log --format=subject:%s")

    with StrictProvider(explore) as server:
        await say(await open_session(server, open_store(":memory:")), "Go")

    assert "\nBranch: main\n" in server.requests[1]["messages"][0]["content"]
    assert "subject:Add the basket" in server.requests[-1]["messages"][-1]["content"]
