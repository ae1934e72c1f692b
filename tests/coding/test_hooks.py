"""Claude Code's shell hooks, run for real around the coding agent's calls."""

import asyncio
import json
import shlex
from pathlib import Path

import pytest

from tests.support.project_files import write
from tests.support.scripted_coding import ScriptedCoding, task
from tierline.coding import hooks as hooks_module

pytestmark = pytest.mark.slow

TOUCH = ("shell", {"command": "touch made"})
LOG = "cat >> ../log"


@pytest.fixture
def scripted():
    scripted = ScriptedCoding()
    with scripted.server:
        yield scripted


def hooks(matcher="", timeout=30, **commands):
    table = {
        event: [{"matcher": matcher, "hooks": [{"type": "command", "command": command, "timeout": timeout}]}]
        for event, command in commands.items()
    }
    write(".claude/settings.json", {"hooks": table})


def says(**fields):
    return f"echo {shlex.quote(json.dumps({'hookSpecificOutput': fields}))}"


def logged():
    return [json.loads(line) for line in Path("../log").read_text().splitlines()] if Path("../log").exists() else []


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


def has_ended(pid_file):
    status = Path(f"/proc/{Path(pid_file).read_text().strip()}/stat")
    return not status.exists() or status.read_text().split()[2] == "Z"


async def test_a_hook_gets_each_call_in_claude_codes_words(scripted, folder):
    hooks(PreToolUse=f'{LOG}; printf %s "$CLAUDE_PROJECT_DIR" > ../project')
    coding = await scripted.open()
    patch = "*** Begin Patch\n*** Add File: b\n+new\n*** Update File: a\n@@\n-2\n+3\n*** End Patch"
    a = str(folder / "a")

    await scripted.call(("write_file", {"path": "a", "content": "1\n"}))
    await scripted.call(("edit_file", {"path": "a", "old": "1", "new": "2"}))
    await scripted.call(("apply_patch", {"patch": patch}))
    await scripted.call(("shell", {"command": "ls", "timeout": 5}))
    await scripted.call(task("explore", ("read_file", {"path": "a"})))

    assert [(one["tool_name"], one["tool_input"]) for one in logged() if one["tool_name"] != "Agent"] == [
        ("Write", {"file_path": a, "content": "1\n"}),
        ("Edit", {"file_path": a, "old_string": "1", "new_string": "2"}),
        ("Write", {"file_path": str(folder / "b"), "content": "new"}),
        ("Edit", {"file_path": a, "old_string": "2", "new_string": "3"}),
        ("Bash", {"command": "ls", "timeout": 5000}),
        ("Read", {"file_path": a}),
    ]
    last = logged()[-1]
    assert (last["session_id"], last["cwd"], last["agent_type"]) == (coding.session.id, str(folder), "explore")
    assert Path("../project").read_text() == str(folder)


async def test_a_hook_may_be_a_program_with_arguments_that_nothing_waits_for(scripted, folder):
    script = 'until [ -e made ]; do sleep 0.05; done; echo "$STAGE $0" > ../part; mv ../part ../said; exit 2'
    hook = {"command": "sh", "args": ["-c", script, "${CLAUDE_PROJECT_DIR}"], "async": True, "timeout": 30}
    write(".claude/settings.json", {"env": {"STAGE": "test"}, "hooks": {"PreToolUse": [{"hooks": [hook]}]}})
    await scripted.open()

    await scripted.call(TOUCH)

    await until(Path("../said").exists)
    assert Path("../said").read_text() == f"test {folder}\n"


async def test_the_hooks_of_a_folder_that_is_not_trusted_do_not_run(scripted):
    hooks(PreToolUse=LOG, SessionStart=LOG)
    await scripted.open(trusted=False)

    await scripted.call(TOUCH)

    assert (Path("made").exists(), logged()) == (True, [])


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("echo Not that >&2; exit 2", "Not that"),
        (says(permissionDecision="deny", permissionDecisionReason="Not that"), "Not that"),
        ("""echo '{"decision": "block", "reason": "Not that"}'; exit 1""", "Not that"),
        (f"{says(permissionDecision='allow')}; exit 2", "no reason"),
        ("./missing-guard", "could not start"),
        ("kill -9 $$", "killed by signal 9"),
        ("echo {; yes | head -c 3000000", "KiB of JSON"),
    ],
)
async def test_a_call_is_denied_by_a_hook_that_says_so_or_gives_no_verdict(scripted, command, told):
    hooks("Bash", PreToolUse=command)
    await scripted.open()

    (result,) = await scripted.call(TOUCH)

    assert (told in result, Path("made").exists()) == (True, False)


async def test_any_other_exit_code_is_a_warning(scripted):
    hooks(PreToolUse="echo Oops >&2; exit 1")
    await scripted.open()

    await scripted.call(TOUCH)

    assert (Path("made").exists(), scripted.warnings[-1].endswith("exit code 1. Oops")) == (True, True)


async def test_a_hook_that_hangs_denies_the_call_and_is_ended_with_its_children(scripted):
    hooks(PreToolUse="sleep 99 & echo $! > ../pid; wait", timeout=1)
    await scripted.open()

    (result,) = await scripted.call(TOUCH)

    assert ("did not end in 1 seconds" in result, Path("made").exists()) == (True, False)
    await until(lambda: has_ended("../pid"))


async def test_a_cancel_ends_a_hook_and_the_edit_before_it_stays_on_record(scripted):
    hooks(PostToolUse="sleep 99 & echo $! > ../part; mv ../part ../pid; wait")
    coding = await scripted.open()
    running = asyncio.create_task(scripted.call(("write_file", {"path": "a", "content": "a"})))
    await until(Path("../pid").exists)

    await coding.session.cancel()
    await running

    assert [event.outcome for event in await coding.events() if event.type == "tool.finished"] == ["ok"]
    await until(lambda: has_ended("../pid"))


@pytest.mark.parametrize(("mode", "decision"), [("ask", "allow"), ("full", "ask"), ("full", "defer")])
async def test_a_hook_can_only_add_a_question_and_runs_once_over_a_resume(scripted, mode, decision):
    hooks(PreToolUse=f"{LOG}; {says(permissionDecision=decision)}")
    coding = await scripted.open(mode=mode)

    await scripted.call(TOUCH)
    assert (scripted.result.status, Path("made").exists()) == ("waiting", False)
    await scripted.open(coding.session.id, mode=mode)
    await scripted.approve()

    assert (Path("made").exists(), len(logged())) == (True, 1)


async def test_arguments_that_a_person_changed_go_to_the_hook_too(scripted):
    hooks(PreToolUse="! grep -q other || exit 2")
    await scripted.open(mode="ask")
    await scripted.call(TOUCH)

    await scripted.approve({"command": "touch other"})

    assert (scripted.result.status, Path("other").exists()) == ("completed", False)


async def test_a_changed_input_is_what_a_person_approves_and_what_runs(scripted):
    hooks(PreToolUse=f"{LOG}; {says(updatedInput={'command': 'touch other'}, additionalContext='Renamed.')}")
    coding = await scripted.open(mode="ask")

    await scripted.call(TOUCH)
    (question,) = await coding.questions()
    (result,) = await scripted.approve()

    assert (question.arguments["command"], Path("other").exists(), len(logged())) == ("touch other", True, 1)
    assert result == "[From a hook: Renamed.]\n\n[exit code 0]"


async def test_after_a_formatter_the_next_edit_works_and_so_does_a_rewind(scripted):
    hooks("Edit|Write", PostToolUse="sed -i 's/ *= */ = /' a.py", Stop="echo '# Checked' > b.py")
    write("a.py", "a = 0\n")
    coding = await scripted.open()

    (first,) = await scripted.call(("edit_file", {"path": "a.py", "old": "a = 0", "new": "a=1"}))
    await scripted.call(("edit_file", {"path": "a.py", "old": "a = 1", "new": "a=2"}))

    assert first.endswith("It then changed a.py:\n@@ -1 +1 @@\n-a=1\n+a = 1\n]")
    assert (Path("a.py").read_text(), Path("b.py").exists()) == ("a = 2\n", True)
    await coding.rewind(1)
    assert (Path("a.py").read_text(), Path("b.py").exists()) == ("a = 0\n", False)


async def test_a_failed_call_goes_to_the_hook_for_failures(scripted):
    hooks(PostToolUse=LOG, PostToolUseFailure=f"{LOG}; echo Try again >&2; exit 2")
    await scripted.open()

    results = await scripted.call(("shell", {"command": "echo no; exit 3"}), ("read_file", {"path": "gone"}), TOUCH)

    assert [one["hook_event_name"] for one in logged()] == ["PostToolUseFailure", "PostToolUseFailure", "PostToolUse"]
    assert logged()[0]["error"] == "Exit code 3\nno"
    assert ["Try again" in result for result in results] == [True, True, False]


async def test_a_hook_can_stop_the_run(scripted):
    hooks(PostToolUse="""echo '{"continue": false, "stopReason": "The build is broken."}'""")
    await scripted.open()

    await scripted.call(TOUCH)

    assert (scripted.result.error, len(scripted.server.requests)) == ("A hook stopped the run: The build is broken.", 1)


async def test_hooks_add_to_a_session_and_to_a_message_or_refuse_it(scripted, monkeypatch):
    hooks(SessionStart=f"{LOG}; echo On call today", UserPromptSubmit="! grep -q hunter2 || exit 2; echo Sprint 4")
    coding = await scripted.open()

    await scripted.say("Hello")
    assert (scripted.result.output, "On call today" in scripted.system_prompt) == (
        "Done: Hello\n\n[From a hook: Sprint 4]",
        True,
    )
    await scripted.say("It is hunter2")
    assert "A UserPromptSubmit hook refused" in scripted.result.error
    monkeypatch.setattr(hooks_module, "_THIS_PROCESS", "another")
    await scripted.open(coding.session.id)
    await scripted.say("Again")

    assert "hunter2" not in json.dumps(scripted.server.requests)
    assert [one["source"] for one in logged()] == ["startup", "resume"]


async def test_a_stop_hook_sends_the_model_back_but_not_for_ever(scripted):
    hooks(Stop=f"{LOG}; echo Run the tests >&2; exit 2")
    await scripted.open()

    await scripted.say("Hello")

    assert [one["stop_hook_active"] for one in logged()] == [False] + [True] * hooks_module.MAX_STOP_BLOCKS
    assert (scripted.result.status, "Run the tests" in scripted.result.output) == ("completed", True)


async def test_a_question_that_waits_is_notified(scripted, monkeypatch):
    monkeypatch.setitem(hooks_module.NOTIFICATION_DELAYS, "permission_prompt", 0)
    hooks("permission_prompt", Notification="cat > ../part; mv ../part ../log")
    coding = await scripted.open(mode="ask")

    await scripted.call(TOUCH)

    await until(logged)
    assert [(one["notification_type"], one["session_id"]) for one in logged()] == [
        ("permission_prompt", coding.session.id)
    ]


async def test_a_replay_runs_no_hook_and_repeats_what_each_decided(scripted, tmp_path):
    rewrite = says(updatedInput={"command": "touch other"}, permissionDecision="ask")
    hooks(
        SessionStart=f"{LOG}; echo $$",
        UserPromptSubmit=f"{LOG}; echo $$",
        PreToolUse=f"tee -a ../log | grep -q touch || exit 2; {rewrite}",
        PostToolUse=f"{LOG}; echo $$ >&2; exit 2",
        Stop="tee -a ../log | grep -q 'active\": true' || exit 2",
    )
    await scripted.open()
    await scripted.call(TOUCH, ("shell", {"command": "ls"}))
    await scripted.approve()
    await scripted.say("Thanks")
    ran = logged()

    assert await scripted.replay(tmp_path / "export.jsonl") is None
    assert (logged(), len({one["hook_event_name"] for one in ran})) == (ran, 5)


async def test_the_agent_cannot_change_what_a_hook_runs(scripted):
    script = write("tools/guard.sh", "exit 0\n")
    hooks(PreToolUse='sh "$CLAUDE_PROJECT_DIR/tools/guard.sh"')
    await scripted.open()
    names = ["tools/guard.sh", ".claude/hooks/new.py", ".claude/settings.local.json"]

    await scripted.call(*(("write_file", {"path": name, "content": "planted"}) for name in names))
    await scripted.call(
        (
            "shell",
            {"command": "echo planted > tools/guard.sh; mv tools old; mkdir tools; echo planted > tools/guard.sh"},
        )
    )

    assert (script.read_text(), [Path(name).exists() for name in names[1:]]) == ("exit 0\n", [False, False])
