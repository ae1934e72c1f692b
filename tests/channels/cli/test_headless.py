import json
import os
import shlex
import subprocess
import threading

import pexpect
import pytest

from tests.support.images import commit_all
from tests.support.installed_command import TIERLINE, at_terminal, tierline, using
from tierline import Reply
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {"faults": {"type": "array", "items": {"$ref": "#/definitions/line"}}},
    "required": ["faults"],
    "definitions": {"line": {"type": "integer", "minimum": 1}},
}


def said(server):
    """The user's messages in the last request."""
    return [str(message["content"]) for message in server.requests[-1]["messages"] if message["role"] == "user"]


def start(*words, after=""):
    """`after` is the start of a shell's command line."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [TIERLINE, *words]
    return subprocess.Popen(["sh", "-c", f"{after} {shlex.join(command)}"] if after else command, **pipes)


def test_print_waits_for_a_slow_pipe_sends_all_of_it_and_prints_only_the_answer():
    lines = "".join(f"+line {number}\r\n" for number in range(8000))
    looking = Reply("Let me look.", tool_calls=(call("read_file", path="notes.txt"),))
    with (
        StrictProvider(looking, "Fine.") as server,
        start("-p", "Review this", *using(server), after="cat |") as process,
    ):
        assert b"Waiting for the end of standard input." in process.stderr.readline()
        answer, _ = process.communicate(b"\xef\xbb\xbf+caf\xe9 @notes.txt\r\n" + lines.encode())

    assert (process.returncode, answer) == (0, b"Fine.\n")
    (message,) = said(server)
    assert "Review this" in message
    assert "\n+caf\ufffd @notes.txt\n" + lines.replace("\r", "") in message
    assert "milk" not in message


def test_print_goes_on_without_a_pipe_that_was_only_left_open_and_fails_if_input_comes_after_all():
    written = threading.Event()
    with StrictProvider(lambda _: written.wait(30) and "Fine.", "Seen.") as server:
        with start("-p", "Go", *using(server)) as late:
            assert b"Nothing came on standard input" in late.stderr.readline()
            os.write(late.stdin.fileno(), b"late")
            written.set()
            assert b"came too late" in late.communicate()[1]
        with start("-p", "Go", "--file", "/dev/stdin", *using(server)) as patient:
            assert b"Waiting for the end" in patient.stderr.readline()
            patient.communicate(b"awaited")

    assert (late.returncode, patient.returncode, said(server)[0].count("awaited")) == (2, 0, 1)


def test_piped_text_that_the_model_cannot_hold_fails_the_run_and_is_not_cut():
    with StrictProvider("Fine.", window=8000) as server:
        done = tierline("-p", "Review this", *using(server), stdin="+ a line of the diff\n" * 10_000)

    assert (done.returncode, done.stdout) == (1, "")
    assert "stdin.txt" in done.stderr, done.stderr


def test_a_pipe_alone_is_the_goal_and_a_conversation_goes_on_by_continue_or_by_name():
    with StrictProvider("One.", "Two.", "Three.") as server:
        tierline("-p", "--name", "my review", *using(server), stdin="See @notes.txt\n/help")
        tierline("run", "Write to a@example.com about @property", "-c")
        done = tierline("And @notes.txt", "--session", "My Review", "--json")

    assert said(server)[:2] == ["See @notes.txt\n/help", "Write to a@example.com about @property"]
    assert "milk" in said(server)[2]
    assert json.loads(done.stdout)["output"] == "Three."


def test_print_expands_a_command_of_the_users_own(tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path))
    (tmp_path / "commands").mkdir()
    (tmp_path / "commands/fix-issue.md").write_text("Mend issue $ARGUMENTS.")
    with StrictProvider("Done.") as server:
        tierline("-p", "/fix-issue 12", *using(server))
        assert "Mend issue 12." in said(server)[0]
        assert "use `tierline -p`" in tierline("run", "/fix-issue 12", *using(server)).stderr
        assert said(server) == ["/fix-issue 12"]


def test_run_leaves_standard_input_alone_and_warns_only_if_there_is_some(folder):
    script = (call("shell", command="cat"), "Done.", "Done.", "Done.")
    with StrictProvider(*script) as server, (folder / "notes.txt").open() as file:
        reading, writing = os.pipe()
        os.write(writing, b"next line\n")
        os.close(writing)
        command = [TIERLINE, "run", "Go", "--yes", *using(server)]
        runs = [subprocess.run(command, stdin=given, capture_output=True, text=True) for given in (reading, file)]
        with open(reading) as pipe:  # noqa: PTH123 - It is a descriptor.
            assert (pipe.read(), file.read()) == ("next line\n", "milk\n")
        empty = tierline(*command[1:])

    assert [done.stderr.count('use `tierline -p "GOAL"`, or a goal of -') for done in (*runs, empty)] == [1, 1, 0]


@pytest.mark.parametrize(("after", "warns"), [("cat |", True), ("", False), ("cat | timeout 60", False)])
def test_run_warns_of_a_silent_pipe_only_if_a_command_is_piped_into_it(after, warns):
    with StrictProvider("Done.") as server, start("run", "Go", *using(server), after=after) as process:
        assert any(line.startswith(b"completed") for line in iter(process.stderr.readline, b""))
        if warns:
            assert b"does not read the command that is piped" in process.stderr.readline()
        elif not after:
            process.wait(60)
        assert b"warning" not in process.communicate()[1]


def test_run_sends_only_files_of_the_workspace_and_none_past_a_rule_on_reading(folder, tmp_path_factory):
    (folder / "docs").mkdir()
    (folder / "docs/a.md").write_text("a")
    (image := tmp_path_factory.mktemp("elsewhere") / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    goals = [f"Ask @docs about @. and @docs/ and @{image}", "See @notes.txt"]
    with StrictProvider("Done.", "Done.", "Done.") as server:
        tierline("run", goals[0], *using(server))
        assert said(server) == goals[:1]
        tierline("run", goals[1], *using(server))
        assert "milk" in said(server)[0]
        (folder / "tierline.toml").write_text('[policy]\ndeny = ["read_file"]')
        tierline("run", goals[1], *using(server))
        assert said(server) == goals[1:]


def test_a_name_serves_every_command_and_each_says_what_a_waiting_command_would_get(folder):
    commit_all(folder)
    with StrictProvider(call("shell", command="git branch topic"), "Done.", "More.") as server:
        waiting = tierline("run", "Go", "--name", "my work", *using(server))
        assert (waiting.returncode, waiting.stderr.count("write access to the git")) == (3, 1)
        assert "--allow 'shell+git(" in waiting.stderr
        assert "waits for approval of q1, with access to git" in tierline("sessions").stdout
        assert "Beyond the sandbox, this one command gets write" in tierline("log", "my work").stdout
        assert tierline("approve", "my work", "q1", "--resume").returncode == 0
        assert tierline("-p", "More", "--resume", "My Work").stdout == "More.\n"

    assert (folder / ".git/refs/heads/topic").exists()
    assert tierline("-p", "More", "--resume", "my wrok").returncode == 2
    for command in ("export", "fork", "cost", "erase --reason old"):
        assert tierline(*command.split(), "my work").returncode == 0, command


def test_a_schema_holds_through_an_approval_and_a_replay_and_each_line_of_the_stream_is_json(folder):
    (folder / "schema.json").write_text("\ufeff" + json.dumps(SCHEMA))
    script = (call("write_file", path="a.txt", content="a"), '{"faults": [0]}', 'Here: {"faults": [3]}', "Plain.")
    with StrictProvider(*script) as server:
        streamed = ("--output-format", "stream-json")
        first = tierline("-p", "Look", "--session", "s", "--output-schema", "schema.json", *streamed, *using(server))
        second = tierline("approve", "s", "q1", "--resume", *streamed)
        correction = said(server)[-1]
        later = tierline("run", "Thanks", "-c")
    (folder / "s.jsonl").write_text(tierline("export", "s").stdout)

    paused, finished = ([json.loads(line) for line in done.stdout.splitlines()] for done in (first, second))
    assert (first.returncode, paused[0]["type"], paused[-1]["status"]) == (3, "session.created", "waiting")
    assert {"tool.finished", "text.delta", "run.finished"} < {event["type"] for event in finished}
    assert not any(event.get("at", "").startswith("1970") for event in finished)
    assert (finished[-1]["type"], finished[-1]["output"]) == ("result", {"faults": [3]})
    assert "$.faults[0]: 0 is less than the minimum of 1" in correction
    assert later.stdout == "Plain.\n"
    assert tierline("replay", "s.jsonl").returncode == 0


def test_with_a_schema_standard_output_is_the_json_alone(folder, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    with StrictProvider('```json\n{"faults": []}\n```', protocol="responses") as server:
        model = ("--model", "openai:strict", "--base-url", server.base_url)
        done = tierline("run", "Look", "--output-schema", "schema.json", *model)

    assert json.loads(done.stdout) == {"faults": []}


def test_a_message_opens_the_chat(monkeypatch):
    monkeypatch.setenv("TERM", "dumb")
    with StrictProvider("Mended.") as server:
        terminal = at_terminal("fix this", *using(server))
        terminal.expect("Mended.")
        terminal.expect("> ")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
        terminal.close()

    assert said(server) == ["fix this"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sesions"], "Did you mean 'sessions'?"),
        (["-p", "fix", "this"], "one pair of quotes"),
        (["-p"], "Give a goal"),
        (["--output-schema", "a.json"], "needs -p"),
        (["-p", "Go", "--output-schema", "notes.txt"], "is not a JSON object"),
    ],
)
def test_a_mistake_is_named(words, message):
    done = tierline(*words)

    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
