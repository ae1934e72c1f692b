"""The flags that give each hosted session its deps, model and budget."""

import asyncio
import os
import subprocess
from pathlib import Path

import httpx2
import pytest

from tests.support import temporal
from tests.support.installed_command import TIERLINE, tierline
from tests.support.mcp_http_process import serving
from tierline import Caller, Hub

pytestmark = pytest.mark.slow
APP = '''
from tierline import Agent, Budget, Context, tool
from tierline.testing import Scripted, call

@tool(effect="read")
def whose(ctx: Context[str]) -> str:
    """Say whose database this is."""
    return ctx.deps

async def deps_for(session):
    return f"the database of {session.user}"

def model_for(session):
    return Scripted(call("whose"), lambda history: f"It is {history[-1].text}.")

def budget_for(session):
    return Budget(steps=1) if session.id == "short" else None

agent = Agent(Scripted("The agent's own model."), deps_type=str, tools=[whose], store="runs.db")
'''
FLAGS = ("--deps-for", "app:deps_for", "--model-for", "app:model_for", "--budget-for", "app:budget_for")
EXPECTED = [("completed", "It is the database of clerk."), ("limit", None)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("app.py").write_text(APP)


def test_serve_gives_each_session_its_settings():
    headers = {"Authorization": f"Bearer {tierline('token', 'clerk').stdout.strip()}"}
    results = []
    with (
        serving(TIERLINE, "serve", "--port", "0", "--agent", "app:agent", *FLAGS) as server,
        httpx2.Client(base_url=f"{server.url}/v1/sessions", headers=headers, timeout=60) as http,
    ):
        for session in ("long", "short"):
            http.post(f"/{session}/messages", json={"text": "Whose?"}).raise_for_status()
            http.get(f"/{session}/events?until=pause")
            results.append(http.get(f"/{session}").json())

    assert [(result["status"], result["output"]) for result in results] == EXPECTED


async def test_a_worker_gives_each_session_its_settings():
    place = {"temporal": temporal.server().address, "queue": f"test-{os.urandom(4).hex()}"}
    fleet = ("--temporal", place["temporal"], "--queue", place["queue"])
    clerk = Caller("clerk")
    results = []
    exec(APP, names := {})
    with subprocess.Popen([TIERLINE, "worker", "--agent", "app:agent", *FLAGS, *fleet]) as worker:
        try:
            async with asyncio.timeout(60), Hub(names["agent"], **place) as hub:
                for session in ("long", "short"):
                    await hub.send(clerk, session, "Whose?")
                    _ = [event async for event in hub.follow(clerk, session)]
                    results.append(await hub.result(clerk, session))
        finally:
            worker.kill()

    assert [(result.status, result.output) for result in results] == EXPECTED


@pytest.mark.parametrize(
    ("flags", "words"),
    [((), "with --deps-for MODULE:NAME"), (("--deps-for", "app:agent"), "--deps-for needs a function")],
)
def test_a_server_that_could_give_no_deps_does_not_start(flags, words):
    refused = tierline("serve", "--port", "0", "--agent", "app:agent", *flags, timeout=60)
    assert (refused.returncode, words in refused.stderr) == (2, True)
