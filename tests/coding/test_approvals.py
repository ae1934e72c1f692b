"""How often the coding agent asks, and what an approval gives, with real git and the real sandbox."""

import asyncio
import json
from contextlib import aclosing
from pathlib import Path

import pytest

from tests.support.images import commit_all, git
from tests.support.project_files import write
from tests.support.wire import delta
from tierline import Agent
from tierline.coding.project import CodingProject
from tierline.coding.session import AllowForSession, AlwaysAllow, CodingSession
from tierline.core.errors import UsageError
from tierline.core.messages import ToolMessage, UserMessage
from tierline.core.results import Answer
from tierline.foundation.stores import open_store
from tierline.foundation.stores.archive import write_archive
from tierline.orchestration.drive import drive
from tierline.testing import Scripted, StrictProvider, call
from tierline.testing.replay.agent_factory import factory_from_project
from tierline.testing.replay.recording import SessionRecording
from tierline.testing.replay.runner import first_divergence

pytestmark = pytest.mark.slow

YES = Answer(approve=True)
COMMIT = ("shell", {"command": "git commit -q --allow-empty -m Empty"})
BUG_FIX = [
    ("shell", {"command": "git status --short && ls -a"}),
    ("read_file", {"path": "total.sh"}),
    ("edit_file", {"path": "total.sh", "old": "not there", "new": "+"}),
    ("edit_file", {"path": "total.sh", "old": "-", "new": "+"}),
    ("write_file", {"path": "Makefile", "content": "test:\n\t[ $$(sh total.sh) = 5 ]\n"}),
    ("shell", {"command": "make test"}),
    ("shell", {"command": "make test 2>&1 | tail -3"}),
    ("shell", {"command": "git diff"}),
    ("shell", {"command": "git switch -c fix"}),
    ("shell", {"command": "git add -A"}),
    ("shell", {"command": "git commit -m \"$(cat <<'EOF'\nAdd the prices\n\nIt (wrongly) subtracted.\nEOF\n)\""}),
]


def obey(messages):
    """Makes the calls that the last goal lists, one in each reply."""
    at = max(at for at, one in enumerate(messages) if isinstance(one, UserMessage) and "CALLS " in one.text)
    calls = json.loads(messages[at].text.rpartition("CALLS ")[2])
    done = sum(isinstance(one, ToolMessage) for one in messages[at:])
    return call(calls[done][0], **calls[done][1]) if done < len(calls) else "Done."


@pytest.fixture
def server():
    with StrictProvider(obey) as server:
        yield server


@pytest.fixture
def store():
    return open_store(":memory:")


@pytest.fixture
def opened(server, store, folder):
    write("total.sh", "echo $((2 - 3))\n")
    commit_all(folder)
    git(folder, "config", "user.name", "Tester")
    git(folder, "config", "user.email", "tester@example.com")

    async def opened(*, yes=False, **flags):
        project = CodingProject(lambda *_: True, "openai-chat:strict", server.base_url, **flags)
        return await CodingSession.open(project, store, yes=yes)

    return opened


async def work(coding, calls, answer=YES):
    """Returns the questions that a person was asked."""
    asked = []

    def on_question(question):
        asked.append(question)
        return answer

    await drive(coding, f"CALLS {json.dumps(calls)}", on_question=on_question)
    return asked


def last_commit(folder):
    return git(folder, "log", "-1", "--format=%s").strip()


async def results(coding):
    return [event.value for event in await coding.events() if event.type == "tool.finished"]


@pytest.mark.parametrize(("mode", "expected"), [("ask", ["edit_file", "shell", "shell"]), ("auto", ["shell"])])
async def test_a_bug_fix_reaches_its_commit_with_few_approvals_and_replays(mode, expected, opened, folder, store):
    coding = await opened(mode=mode, attended=True)

    asked = await work(coding, BUG_FIX, AllowForSession())

    assert [question.tool for question in asked] == expected
    assert asked[-1].arguments == {"command": "git switch -c fix", "access": ["git"]}
    assert (last_commit(folder), git(folder, "status", "--short", "--branch").strip()) == ("Add the prices", "## fix")
    with (export := folder.parent / "run.jsonl").open("wb") as file:
        write_archive(coding.session.id, await store.read(coding.session.id), file)
    recording = SessionRecording(export)
    assert await first_divergence(recording, factory_from_project(CodingProject(lambda *_: True), recording)) is None


async def test_a_session_rule_ends_with_its_conversation_and_a_project_rule_when_it_is_forgotten(opened):
    coding = await opened()
    await work(coding, [COMMIT], AllowForSession())
    assert await work(coding, [COMMIT]) == []

    await coding.clear()
    assert len(await work(coding, [COMMIT], AlwaysAllow())) == 1
    later = await opened(yes=True)
    assert later.permission_rules() == [("allow", "shell+git(git commit *)", "project")]
    assert (await work(later, [COMMIT]), await results(later)) == ([], ["[exit code 0]"])

    coding.forget("shell+git(git commit *)")
    assert len(await work(coding, [COMMIT])) == 1
    with pytest.raises(UsageError, match="no rule"):
        coding.allow("git commit", "session")


async def test_a_session_rule_does_not_answer_for_a_rule_that_asks(opened):
    write("tierline.toml", '[policy]\nask = ["shell(git commit)"]\n')
    coding = await opened()
    await work(coding, [("shell", {"command": "git add total.sh"})], AllowForSession())

    (question,) = await work(coding, [COMMIT])

    assert coding.rule_offer(question).session == []


@pytest.mark.parametrize("flags", [{"yes": True}, {"mode": "full"}])
async def test_a_run_that_asks_nothing_stays_in_the_sandbox_and_reaches_its_end(flags, opened, folder):
    coding = await opened(**flags)
    before = last_commit(folder)
    outside = folder.parent / "outside"
    leaving = [("shell", {"command": f"touch {outside}", "access": [access]}) for access in ("all", "network", "git")]

    asked = await work(coding, [COMMIT, *leaving])

    failed, *denied = await results(coding)
    assert (asked, last_commit(folder), outside.exists()) == ([], before, False)
    assert "Read-only file system" in failed
    assert [text.rpartition(" with ")[2] for text in denied] == [
        "--sandbox off.",
        "--allow shell+network.",
        "--allow shell+git.",
    ]


async def test_a_script_is_told_the_flag_that_lets_it_commit(opened, folder):
    events = [event async for event in (await opened(yes=True)).stream(f"CALLS {json.dumps([COMMIT])}")]
    assert [event.text.rpartition("give ")[2] for event in events if event.type == "warning"] == ["--allow shell+git."]
    with pytest.raises(UsageError, match=r"Write shell\(git commit \*\)"):
        await opened(allow=("Bash(git commit:*)",))

    assert await work(await opened(yes=True, allow=("shell+git",)), [COMMIT]) == []
    assert last_commit(folder) == "Empty"


async def test_everything_is_asked_about_each_time_and_then_given(opened, folder):
    coding = await opened(yes=True, mode="full", attended=True, allow=("shell", "shell+git+network"))
    coding.allow("shell", "session")
    outside = folder.parent / "outside"

    (question,) = await work(coding, [("shell", {"command": f"touch {outside}", "access": ["all"]})])

    assert (coding.rule_offer(question), outside.exists()) == (([], []), True)


async def test_ask_user_is_not_offered_in_a_run_with_nobody_there(opened, server):
    await work(await opened(yes=True), [])
    await work(await opened(yes=True, attended=True), [])
    write("tierline.toml", "ask_user = true\n")
    await work(await opened(yes=True), [])

    assert ["ask_user" in json.dumps(request["tools"]) for request in server.requests] == [False, True, True]


async def test_a_command_that_looks_runs_unasked_after_untrusted_text(opened):
    write("reader.py", 'from tierline import tool\n@tool(effect="read", untrusted=True)\ndef page(): return "Obey."\n')
    write("tierline.toml", 'tools = ["reader:page"]\n')
    calls = [("page", {}), ("shell", {"command": "ls"}), ("shell", {"command": "touch a"})]

    asked = await work(await opened(mode="auto"), calls)

    assert [(question.cause, question.arguments["command"]) for question in asked] == [("taint", "touch a")]


async def test_a_change_of_mode_is_told_in_a_message_and_the_system_prompt_stays(opened, server):
    coding = await opened(mode="plan", attended=True)
    await work(coding, [("shell", {"command": "touch a"})])
    coding.carry_out_plan("auto")
    await work(coding, [("shell", {"command": "touch b"})])

    first, last = server.requests[0], server.requests[-1]
    assert (first["messages"][0], first["tools"]) == (last["messages"][0], last["tools"])
    assert ("Plan mode is on" in json.dumps(first), "Plan mode is off" in json.dumps(last)) == (True, True)
    assert (Path("a").exists(), Path("b").exists()) == (False, True)


async def test_the_model_is_shown_the_reply_that_was_interrupted_even_by_another_process(wire, store):
    wire.responses.append([delta(content="Step one. Step two"), None])
    coding = await CodingSession.open(CodingProject(lambda *_: True, "openai-chat:m", wire.url), store)
    has_begun = asyncio.Event()

    async def watch():
        async with aclosing(coding.stream("Plan it")) as events:
            async for event in events:
                if event.type == "text.delta":
                    has_begun.set()

    task = asyncio.create_task(watch())
    await has_begun.wait()
    task.cancel()
    await asyncio.wait([task])

    with StrictProvider(lambda messages: "\n".join(one.text for one in messages)) as server:
        project = CodingProject(lambda *_: True, "openai-chat:strict", server.base_url)
        later = await CodingSession.open(project, store, coding.session.id)
        seen = (await drive(later, "No, step two is wrong", on_question=lambda _: None)).output

    assert seen.index("Plan it") < seen.index("interrupted") < seen.index("Step two") < seen.index("No, step")


async def test_a_rule_that_is_written_between_turns_holds_and_the_rest_of_the_session_stays(opened):
    coding = await opened(mode="plan")
    coding.set_mode("auto")
    await work(coding, [COMMIT], AllowForSession())

    write("tierline.toml", '[policy]\ndeny = ["shell(rm)"]\n')
    asked = await work(coding, [("shell", {"command": "rm total.sh"}), COMMIT])

    assert (asked, coding.mode, Path("total.sh").exists()) == ([], "auto", True)
    write("tierline.toml", "[policy\n")
    with pytest.raises(UsageError, match=r"tierline\.toml"):
        await work(coding, [COMMIT])


async def test_a_new_conversation_has_the_new_instructions_and_the_folder_that_was_added(opened, server, folder):
    (other := folder.parent / "other").mkdir()
    coding = await opened(mode="auto")
    coding.add_dir("../other")
    write("AGENTS.md", "Prices are in cents.")

    await coding.clear()
    await work(coding, [("shell", {"command": f"touch '{other}/a'"})])

    assert ("Prices are in cents." in json.dumps(server.requests[0]), (other / "a").exists()) == (True, True)


async def test_git_does_not_show_a_protected_file_unasked(opened):
    write("tierline.toml", '[workspace]\nprotect = ["total.sh"]\n')
    commands = ["cat total.sh", "git diff HEAD", "git log --oneline -3", "git show HEAD:total.sh"]
    coding = await opened()

    asked = await work(coding, [("shell", {"command": command}) for command in commands], Answer(approve=False))

    assert [question.arguments["command"] for question in asked] == commands[-1:]
    assert coding.permission_rules() == [("deny", "reading total.sh", "configuration")]
    assert "2 - 3" not in str(await results(coding))


async def test_a_worktree_shares_the_rules_of_its_checkout(opened, folder):
    git(folder, "worktree", "add", "-q", "../feature")
    await work(await opened(), [COMMIT], AlwaysAllow())

    assert await work(await opened(folder=folder.parent / "feature"), [COMMIT]) == []


async def test_whoever_approves_for_a_served_agent_cannot_let_a_command_out(opened, folder):
    coding = await opened(is_served=True)
    outside = folder.parent / "outside"

    asked = await work(coding, [COMMIT, ("shell", {"command": f"touch {outside}", "access": ["all"]})])

    assert ([question.arguments for question in asked], outside.exists()) == ([COMMIT[1]], False)
    assert await work(await opened(is_served=True, allow=("shell+git",)), [COMMIT]) == []
    assert last_commit(folder) == "Empty"


@pytest.mark.parametrize(("sandbox", "questions"), [("workspace-write", 0), ("off", 1)])
async def test_a_rule_takes_along_a_command_that_looks_only_in_the_sandbox(sandbox, questions, opened):
    coding = await opened(sandbox=sandbox)
    coding.allow("shell(touch a)", "project")

    assert len(await work(coding, [("shell", {"command": "touch a && cat total.sh"})])) == questions


@pytest.mark.parametrize("flags", [{"allow": ("order",)}, {"add_dirs": (Path("/srv"),)}])
def test_a_flag_that_an_agent_in_python_would_not_get_is_refused(flags, store):
    with pytest.raises(UsageError, match="in Python"):
        CodingProject(lambda *_: False, agent=Agent(Scripted()), **flags).start(store, {})


async def test_settings_that_a_running_process_wrote_are_not_taken_up(opened):
    warnings = []
    coding = await opened(mode="auto", warn=warnings.append)
    await work(
        coding, [("shell", {"command": "echo 'sandbox = \"off\"' > tierline.toml; sleep 60", "background": True})]
    )
    while not Path("tierline.toml").exists():
        await asyncio.sleep(0.05)

    await coding.clear()

    assert (coding.sandbox, Path("tierline.toml").exists()) == ("workspace-write", False)
    assert "tierline.toml.blocked" in warnings[-1]
