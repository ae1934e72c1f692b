import json
import re
import shlex
import subprocess

import pytest

from tests.support.installed_command import TIERLINE, journal, tierline, using
from tierline import ModelError, Reply
from tierline.channels.cli import cli
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

COPY = (call("read_file", path="notes.txt"), call("write_file", path="copy.txt", content="milk\n"), "Copied it.")


def test_a_run_streams_its_answer_and_shows_its_work():
    thinking = Reply(reasoning="Look first.", tool_calls=(call("read_file", path="notes.txt"), call("missing")))
    with StrictProvider(thinking, call("calculate", expression="6 * 7"), "It is 42.") as server:
        done = tierline("run", "Work it out", "--session", "s", *using(server))

    assert (done.returncode, done.stdout) == (0, "It is 42.\n")
    lines = re.sub(r"\d+ ms|[\d.]+ s\)", lambda found: "N ms" + ")" * found[0].endswith(")"), done.stderr).splitlines()
    assert lines[:3] == ["session s · openai-chat:strict", "thinking: Look first.", '→ read_file(path="notes.txt")']
    assert {
        "✓ read_file (N ms)  1 milk [Lines 1 to 1 of 1.]",
        '→ calculate(expression="6 * 7")',
        "✓ calculate (N ms)  42",
    } < set(lines)
    assert (
        lines[-1] == "completed · 3 steps · 1 error · tools: read_file, calculate · tokens: 20 in, 20 out · session s"
    )


def test_with_no_terminal_a_question_exits_at_once_and_the_printed_command_answers_it_from_anywhere(folder, tmp_path):
    with StrictProvider(*COPY) as server:
        # Standard input is a pipe that stays open, which must not be waited for.
        command = [TIERLINE, "run", "Copy", "--store", "../s.db", *using(server)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            shown = process.stderr.read()
        assert (process.returncode, (folder / "copy.txt").exists()) == (3, False)

        approve = shlex.split(re.search("To approve: (.*)", shown)[1])
        done = tierline(*approve[1:], "--by", "reviewer", cwd=tmp_path)

    assert (done.returncode, done.stdout, (folder / "copy.txt").read_text()) == (0, "Copied it.\n", "milk\n")
    assert "tools: read_file, write_file" in done.stderr
    assert "q1 approved by reviewer" in tierline("log", approve[2], "--flat", "--store", "../s.db").stdout


def test_json_is_one_object_and_a_denial_reaches_the_model(folder):
    with StrictProvider(*COPY) as server:
        first = tierline("run", "Copy", "--session", "s", "--json", *using(server))
        denied = tierline("approve", "s", "q1", "--deny", "--reason", "Not now.")
        again = tierline("approve", "s", "q1")
        last = tierline("resume", "s", "--json")

    question = {
        "id": "q1",
        "kind": "approval",
        "cause": "policy",
        "path": "run1/turn2/call0",
        "tool": "write_file",
        "arguments": {"path": "copy.txt", "content": "milk\n"},
        "prompt": "Policy asks before this call (ask writes).",
    }
    usage = {"input_tokens": 20, "output_tokens": 20, "usd": None}
    usage |= {"cache_read_tokens": 0, "cache_write_tokens": 0, "reasoning_tokens": 0}
    waiting = {
        "session": "s",
        "status": "waiting",
        "output": None,
        "error": None,
        "usage": usage,
        "questions": [question],
    }
    assert json.loads(first.stdout) == waiting
    assert [done.returncode for done in (first, denied, again, last)] == [3, 0, 2, 0]
    assert (json.loads(last.stdout)["output"], (folder / "copy.txt").exists()) == ("Copied it.", False)
    assert server.requests[-1]["messages"][-1]["content"].endswith("Their reason: Not now.")


def test_an_approval_can_change_some_of_the_arguments(folder):
    with StrictProvider(*COPY) as server:
        tierline("run", "Copy", "--session", "s", *using(server))
        assert tierline("approve", "s", "q1", "--arguments", '{"path": "other.txt"}', "--resume").returncode == 0
    assert sorted(path.name for path in folder.iterdir()) == ["notes.txt", "other.txt"]


def test_yes_is_recorded_as_automatic_and_a_session_keeps_its_model(folder):
    with StrictProvider(*COPY, "Welcome.") as server:
        assert tierline("run", "-", "--yes", "--session", "s", *using(server), stdin="\ufeffCopy\r\n").returncode == 0
        assert tierline("run", "Thanks", "--session", "s").stdout == "Welcome.\n"

    assert [event["automatic"] for event in journal("s") if event["type"] == "question.answered"] == [True]
    (listed,) = json.loads(tierline("sessions", "--json").stdout)
    assert (listed["session"], listed["status"], listed["goal"]) == ("s", "completed", "Copy")
    assert re.search(r"s +completed .* Copy", tierline("sessions").stdout)


def test_a_limit_exits_4_and_a_failure_exits_1_and_both_can_be_resumed():
    down = True
    with StrictProvider(COPY[0], lambda history: ModelError("Bad key", kind="auth") if down else "Read.") as server:
        limited = tierline("run", "Read", "--steps", 1, "--session", "s", *using(server))
        failed = tierline("resume", "s", "--steps", 5)
        down = False
        done = tierline("resume", "s")

    assert [limited.returncode, failed.returncode, done.returncode] == [4, 1, 0]
    assert "To go on: tierline resume s --steps N" in limited.stderr
    assert re.search(r"error: .* 401: Bad key\. No API key was sent: set OPENAI_API_KEY\.", failed.stderr)
    assert tierline("resume", "s").stdout == "Read.\n"


def test_cancel_and_fork():
    with StrictProvider(*COPY) as server:
        tierline("run", "Copy", "--session", "s", *using(server))
        fork = tierline("fork", "s").stdout.strip()
        assert [tierline("cancel", "s").returncode, tierline("cancel", "s").returncode] == [0, 2]
        assert "withdrawn" in tierline("approve", "s", "q1").stderr
        assert tierline("resume", fork, "--yes").stdout == "Copied it.\n"


def test_text_from_a_model_or_a_file_cannot_drive_the_terminal(folder):
    nasty = "\x1b]0;title\x07\x1b[2J\x9b1m\r\u202e[bold]x[/bold]"
    (folder / "notes.txt").write_text(nasty)
    reply = Reply(
        nasty, nasty, (call("read_file", path="notes.txt"), call("write_file", path="a", content=f"{nasty}\n."))
    )
    with StrictProvider(reply) as server:
        runs = [tierline("run", nasty, "--session", "s", *using(server)), tierline("log", "s"), tierline("sessions")]
    for shown in (done.stdout + done.stderr for done in runs):
        assert "[bold]x[/bold]" in shown
        assert not re.search("[\x07\x1b\x9b\u202e]", shown)


def test_the_file_tools_cannot_reach_the_store_the_configuration_or_the_outside(folder):
    (folder / "agent.toml").write_text('[policy]\nallow = ["*"]\n[workspace]\nwrite = ["."]')
    calls = [call("read_file", path=path) for path in ("runs.db", "runs.db-wal", "../outside")]
    with StrictProvider([*calls, call("write_file", path="agent.toml", content="")], "No.") as server:
        tierline("run", "Try", "--config", "agent.toml", "--store", "runs.db", "--session", "s", *using(server))
    assert [event["type"] for event in journal("s", "--store", "runs.db")].count("tool.started") == 0
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["run", "  "], "The goal is empty"),
        (["run"], "Missing argument"),
        (["run", "go", "--model", "gpt"], "not a model that Tierline can run"),
        (["run", "go", "--strategy", "guess"], "no strategy 'guess'"),
        (["run", "go", "--steps", "0"], "above 0"),
        (["run", "go", "--config", "none.toml"], "no such file"),
        (["run", "go", "--store", "notes.txt"], "not a database"),
        (["run", "go", "--agent", "nowhere:agent"], "No module named 'nowhere'"),
        (["run", "go", "--agent", "json:dumps"], "needs an Agent"),
        (["run", "go", "--session", ""], "A session id must be"),
        (["resume", "typo"], "no session typo"),
        (["approve", "typo", "q1"], "no session typo"),
        (["log", "s", "--store", "typo.db"], "no store at"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_a_message_and_exit_code_2(words, complaint, folder):
    done = tierline(*words)
    assert (done.returncode, done.stdout, complaint in done.stderr) == (2, "", True)
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_help_lists_each_command_once_under_a_heading_with_its_whole_first_sentence():
    shown = tierline("--help").stdout.partition("\nRun and steer:\n")[2]

    assert sorted(re.findall(r"^  (\w+)", shown, re.MULTILINE)) == sorted(cli.commands)
    assert "..." not in shown
