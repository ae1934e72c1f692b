"""The folder's agent as the interactive channels hold it. Each message names the calls that the model makes."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.support.images import commit_all, git, picture
from tests.support.project_files import agent, skill, write
from tierline import Budget
from tierline.coding.always_allow import AlwaysAllowRules
from tierline.coding.project import CodingProject
from tierline.coding.prompts import SHORT_INSTRUCTIONS
from tierline.coding.session import AlwaysAllow, CodingSession
from tierline.config.tierline_toml import MCPServerTable
from tierline.core.errors import UsageError
from tierline.core.messages import UserMessage
from tierline.core.results import Question
from tierline.foundation.sandboxes.sandbox import CommandSandbox
from tierline.foundation.stores import open_store
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

WRITE = ("write_file", {"path": "a", "content": "a"})
TOUCH = ("shell", {"command": "touch b"})


def obey(messages):
    last = messages[-1]
    calls = json.loads(last.text) if isinstance(last, UserMessage) and last.text.startswith("[") else []
    return [call(name, **arguments) for name, arguments in calls] or f"Done: {last.text}"


@pytest.fixture
def server():
    with StrictProvider(obey) as server:
        yield server


@pytest.fixture
def opened(server):
    store = open_store(":memory:")

    async def opened(session=None, *, trusted=False, latest=False, yes=False, model="openai-chat:strict", **flags):
        url = server.base_url if model and model.startswith("openai") else None
        project = CodingProject(lambda *_: trusted, model, url, **flags)
        return await CodingSession.open(project, store, session, latest=latest, yes=yes)

    return opened


async def ended(events):
    return [event async for event in events][-1].result


async def turn(coding, *calls):
    return await ended(coding.stream(json.dumps(calls)))


def offered(request):
    return [item["function"]["name"] for item in request.get("tools", [])]


async def test_a_failing_test_is_fixed_through_the_sandbox_and_a_rewind_restores_the_repository(folder, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # So the sandbox shows it.
    write("prices.py", b"# caf\xc3\xa9\r\ndef total(a, b):\r\n    return a - b\r\n").chmod(0o754)
    write("check.py", "from prices import total\nassert total(2, 3) == 5\n")
    write("old/notes.txt", "stale"), commit_all(folder), write("draft.txt", "not committed")
    git(folder, "add", "draft.txt")
    # With no bytecode, which would pass for current after an edit of the same length in the same second.
    before, test = picture(folder), call("shell", command=f"{sys.executable} -B check.py")
    script = (
        test,
        call("read_file", path="prices.py"),
        call("edit_file", path="prices.py", old="a - b", new="a + b"),
        [test, call("shell", command="rm -r old; echo fixed > CHANGES; touch .git/escaped ../escaped")],
        "Fixed.",
    )
    with StrictProvider(*script) as server:
        project = CodingProject(lambda *_: False, "openai-chat:strict", server.base_url, mode="full")
        coding = await CodingSession.open(project, open_store(":memory:"))
        events = [event async for event in coding.stream("Make check.py pass")]

    failed, passed, _ = (event.value for event in events if event.type == "tool.finished" and event.tool == "shell")
    assert ("AssertionError" in failed, passed, coding.workspace.shell.confined) == (True, "[exit code 0]", True)
    assert (folder / "prices.py").read_bytes().endswith(b"return a + b\r\n")
    assert not (folder.parent / "escaped").exists()

    rewound = await coding.rewind(1)

    assert picture(folder) == before  # With .git, so with the index and the history.
    assert (rewound.text, await coding.turns()) == ("Make check.py pass", [])
    assert (rewound.restored, "CHANGES" in rewound.removed) == (["old/notes.txt", "prices.py"], True)


async def test_a_rewound_conversation_goes_on_without_the_later_turns_and_the_original_stays(opened, server):
    coding = await opened()
    for text in ("one", "two", "three"):
        await ended(coding.stream(text))
    original = coding.session.id
    assert (await coding.rewind(2)).text == "two"
    await ended(coding.stream("again"))

    assert [message["content"] for message in server.requests[-1]["messages"][1:]] == ["one", "Done: one", "again"]
    assert [(each.number, each.text) for each in await coding.turns()] == [(1, "one"), (2, "again")]
    for number in (0, 3):
        with pytest.raises(UsageError, match="has turns 1 to 2"):
            await coding.rewind(number)
    await coding.switch(original)
    assert len(await coding.turns()) == 3


async def test_always_allow_is_remembered_for_that_project_alone_and_recorded_as_automatic(opened, folder, tmp_path):
    coding = await opened()
    first, second = (await turn(coding, TOUCH, TOUCH)).questions
    assert coding.rule_offer(first).project == ["shell(touch b)"]
    await coding.answer(first.id, AlwaysAllow())
    assert (coding.allows(second), (await ended(coding.resume_stream())).status) == (True, "completed")
    assert [e.automatic for e in await coding.session.events() if e.type == "question.answered"] == [False, True]

    later = await opened()
    events = [event async for event in later.stream(json.dumps([TOUCH]))]
    assert (events[-1].status, [event for event in events if "question" in event.type]) == ("completed", [])
    assert (await turn(later, ("shell", {"command": "touch b && touch c"}))).status == "waiting"
    assert (await turn(await opened(folder=tmp_path), TOUCH)).status == "waiting"
    assert list(picture(folder)) == ["b"]
    AlwaysAllowRules(folder).remove("shell(touch b)")
    assert (await turn(later, TOUCH)).status == "waiting"


async def test_nothing_but_a_person_approves_a_command_without_the_sandbox(opened, folder, monkeypatch):
    monkeypatch.setattr(CommandSandbox, "problem", "bubblewrap is not installed.")
    AlwaysAllowRules(folder).add("shell(touch b)")
    coding = await opened(yes=True, mode="full")
    [question] = (await turn(coding, WRITE, TOUCH)).questions

    assert (question.tool, coding.rule_offer(question).project, "no sandbox" in coding.notices[0]) == (
        "shell",
        [],
        True,
    )
    with pytest.raises(UsageError, match="this once"):
        await coding.answer(question.id, AlwaysAllow())
    assert ((await ended(coding.resume_stream())).status, list(picture(folder))) == ("waiting", ["a"])


async def test_a_tools_own_question_is_never_answered_for_the_user(opened, folder):
    AlwaysAllowRules(folder).add("ask_user")
    coding = await opened(yes=True)
    [question] = (await turn(coding, ("ask_user", {"question": "Which?"}))).questions
    assert (coding.rule_offer(question).project, coding.allows(question)) == ([], False)


async def test_a_mode_applies_at_once_and_the_model_is_told_of_plan_mode(opened, server, folder):
    coding = await opened(mode="plan")
    assert "Policy denied" in (await turn(coding, WRITE)).output
    assert "Plan mode is on" in server.requests[-1]["messages"][0]["content"]
    async for event in coding.stream(json.dumps([WRITE, TOUCH])):
        if event.type == "run.started":
            coding.set_mode("auto-edit")
    assert ([question.tool for question in event.result.questions], list(picture(folder))) == (["shell"], ["a"])
    assert "Plan mode is on" not in server.requests[-1]["messages"][0]["content"]


@pytest.mark.parametrize(
    ("settings", "trusted", "expected"),
    [
        ('mode = "full"\nsandbox = "off"', False, ("ask", "workspace-write")),
        ('mode = "auto-edit"', False, ("ask", "workspace-write")),
        ('mode = "full"\nsandbox = "off"', True, ("full", "off")),
        ('mode = "Plan"\nsandbox = "read-only"\n[memory]', False, ("plan", "read-only")),
    ],
)
async def test_a_folder_that_is_not_trusted_can_only_tighten_mode_and_sandbox(opened, settings, trusted, expected):
    write("tierline.toml", settings)
    coding = await opened(trusted=trusted)
    assert (coding.mode, coding.sandbox) == expected


async def test_commands_get_a_network_only_from_a_trusted_folder(opened):
    write("tierline.toml", "[workspace]\nnetwork = true")
    shells = [(await opened(trusted=trusted)).workspace.shell.tools[0] for trusted in (False, True)]
    assert ["sends" in shell.labels for shell in shells] == [False, True]


async def test_a_session_keeps_its_mode_and_sandbox_but_a_store_from_elsewhere_cannot_loosen_them(
    opened, tmp_path, monkeypatch
):
    await turn(coding := await opened(mode="full", sandbox="off"))
    await coding.rewind(1)  # The fork has no run of its own to record them in.
    again = await opened(coding.session.id, model=None)
    assert (again.mode, again.sandbox, again.model.name) == ("full", "off", "openai-chat:strict")

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    other = await opened(coding.session.id, warn=(warnings := []).append)
    assert (other.mode, other.sandbox, "give --mode" in warnings[0]) == ("ask", "workspace-write", True)


async def test_folders_that_share_a_process_and_a_store_keep_their_own_files_and_sessions(opened, folder, tmp_path):
    write(tmp_path / "other/AGENTS.md", "Count in dozens.")
    here, there = await opened(yes=True), await opened(yes=True, folder=tmp_path / "other")
    await turn(here), await turn(there, WRITE, TOUCH)

    assert (sorted(picture(tmp_path / "other")), picture(folder)) == (["AGENTS.md", "a", "b"], {})
    assert [each.session for each in await here.sessions()] == [(await opened(latest=True)).session.id]
    assert (await opened(latest=True)).session.id == here.session.id
    assert ((await opened(there.session.id)).workspace.root, os.getcwd()) == (tmp_path / "other", str(folder))  # noqa: PTH109
    with pytest.raises(UsageError, match="Open it from there"):
        await here.switch(there.session.id)
    with pytest.raises(UsageError, match="no session"):
        await opened("unknown")
    shutil.rmtree(tmp_path / "other")
    with pytest.raises(UsageError, match="which is gone"):
        await opened(there.session.id)


async def test_a_fork_keeps_the_conversation_and_clearing_drops_it(opened):
    await ended((coding := await opened()).stream("one"))
    first = coding.session.id
    await coding.fork()
    assert (coding.session.id != first, len(await coding.turns())) == (True, 1)
    await coding.clear()
    assert await coding.turns() == []


async def test_another_model_keeps_the_workspace_and_only_its_own_provider_gets_the_server(opened, server, monkeypatch):
    coding = await opened()
    workspace = coding.workspace
    coding.set_model("openai-chat:second")
    await turn(coding)
    assert (server.requests[-1]["model"], coding.workspace) == ("second", workspace)
    assert (await opened(coding.session.id, model=None)).model.name == "openai-chat:second"
    with pytest.raises(UsageError, match="ANTHROPIC_API_KEY"):
        coding.set_model("anthropic:any")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not-a-real-key")
    coding.set_model("anthropic:any")
    assert coding.model.base_url != server.base_url
    coding.set_model("openai-chat:third")
    assert coding.model.base_url == server.base_url


async def test_the_embedded_model_keeps_a_short_prompt_few_tools_and_a_small_budget(opened):
    coder, small = await opened(), await opened(model="local")
    names = {tool.name for tool, _ in await small.tools()}
    assert names == {"read_file", "write_file", "edit_file", "calculate", "now"}
    assert small.session._request.agent.instructions == SHORT_INSTRUCTIONS
    assert (small.agents, small.budget, coder.budget) == ([], Budget(steps=50), Budget(steps=300))
    write("tierline.toml", '[workspace]\ntools = ["grep"]')
    assert (await opened(model="local")).workspace.names == ["grep"]


async def test_explore_and_plan_only_read_whatever_the_mode(opened, server, folder):
    coding = await opened(mode="full")
    tasks = [("task", {"agent": name, "task": json.dumps([WRITE, TOUCH])}) for name in ("explore", "plan")]
    assert "may run only commands that look" in (await turn(coding, *tasks)).output
    assert (offered(server.requests[1]), picture(folder)) == (["read_file", "glob", "grep", "shell"], {})


async def test_it_lists_what_it_has_and_a_users_agent_replaces_a_built_in_one(opened):
    agent("Explore"), skill("restock"), write("tierline.toml", '[policy]\ndeny = ["now"]')
    given = {"stock": MCPServerTable(command=(sys.executable, "-c", ""))}
    coding = await opened(trusted=True, servers=given, mode="auto-edit", warn=(warnings := []).append)
    verdicts = {tool.name: verdict for tool, verdict in await coding.tools()}

    assert [verdicts[name] for name in ("now", "edit_file", "shell")] == ["deny", "allow", "ask"]
    assert ([name for name, _ in coding.agents], coding.skills) == (
        ["Explore", "plan"],
        [("restock", "How to restock.")],
    )
    assert (coding.servers[0][0], '"stock"' in warnings[0]) == ("stock", True)


async def test_an_agent_that_is_denied_edits_cannot_patch_either(opened, server):
    agent("reviewer", "disallowedTools: Write, Edit, Bash")
    await turn(await opened(trusted=True), ("task", {"agent": "reviewer", "task": "Look"}))
    assert set(offered(server.requests[1])) == {"ask_user", "read_file", "glob", "grep"}


async def test_closing_stops_what_runs_in_the_background(opened):
    coding = await opened(yes=True)
    await turn(coding, ("shell", {"command": "sleep 60", "background": True}))
    await coding.close()
    assert [process.running for process in coding.workspace.shell.processes(coding.session.id)] == [False]


async def test_a_strategy_comes_from_the_flag_or_the_file_and_a_session_keeps_its_own(opened):
    write("tierline.toml", 'strategy = "codeact"\nkeep_last = 4')
    filed, flagged = await opened(), await opened(strategy="react")
    await turn(filed), await turn(flagged)
    write("tierline.toml", 'strategy = "research"')
    benches = [filed, flagged, await opened(filed.session.id), await opened(flagged.session.id), await opened()]
    await benches[-1].switch(filed.session.id)

    agents = [coding.session._request.agent for coding in benches]
    assert [each.strategy.name for each in agents] == ["codeact", "react", "codeact", "react", "codeact"]
    assert agents[0].keep_last == 4


async def test_neither_yes_nor_always_answers_for_a_role_or_for_untrusted_text(opened):
    coding = await opened(yes=True)
    routine = Question("q1", "approval", "policy", "run1/turn1/call0", *WRITE, "Policy asks.")
    questions = [routine, replace(routine, roles=("finance",)), replace(routine, cause="taint")]

    assert [(coding.allows(one), coding.rule_offer(one).project) for one in questions] == [
        (True, ["write_file"]),
        (False, []),
        (False, []),
    ]
