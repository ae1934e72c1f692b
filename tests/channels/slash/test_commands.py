"""The commands on plain lines, through the installed command. The terminal and editors run the same table."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.images import commit_all, git
from tests.support.installed_command import tierline, using
from tests.support.terminal import Terminal
from tierline.core.messages import UserMessage
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow


def brain(past):
    last = past[-1]
    if isinstance(last, UserMessage) and "Shop" in last.text:
        return call("shell", command="sed -i s/milk/eggs/ notes.txt; touch receipt")
    return "Done. " * 2000 if "Next" in last.text else "Done."


@pytest.fixture
def server():
    with StrictProvider(brain) as server:
        yield server


def chat(server, *lines, flags=()):
    return tierline(*using(server), *flags, stdin="".join(f"{line}\n" for line in lines))


def said(server):
    return [message["content"] for message in server.requests[-1]["messages"] if message["role"] == "user"]


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_the_users_commands_are_expanded_and_a_path_or_a_piped_shell_line_is_a_message(server, folder):
    own = Path(os.environ["CLAUDE_CONFIG_DIR"])
    put(own / "commands/Fix-Issue.md", "---\nargument-hint: NUMBER\n---\nFix issue $ARGUMENTS by @notes.txt")
    put(own / "commands/git/pr.md", "Open a pull request.")
    put(own / "commands/cost.md", "Never sent.")
    put(own / "skills/tidy/SKILL.md", "---\nname: tidy\ndescription: Tidies\n---\nSweep up.")
    lines = [
        "/fix-issue 123",
        "/git:pr",
        "/tidy",
        "/review main",
        "/init",
        "/etc/hosts is odd",
        "/tmp is full",
        "!touch x",
    ]
    done = chat(server, *lines, "/cost", "/help", "/export log.md", "/fix-isue 1", "Never sent")

    sent = said(server)
    assert [text.partition("\n")[0] for text in sent] == lines
    expansions = ["Fix issue 123", "Open a pull request.", "Sweep up.", "Review this: main", "Write AGENTS.md"]
    assert [wanted in text for wanted, text in zip(expansions, sent, strict=False)] == [True] * 5
    assert ("milk" in sent[0], sent[5:], (folder / "x").exists()) == (True, lines[5:], False)
    assert (done.returncode, "Did you mean /fix-issue?" in done.stderr) == (2, True)
    assert ("/fix-issue NUMBER" in done.stdout, "Requests  8" in done.stdout) == (True, True)
    assert "## You\n\n/fix-issue 123\n\n## Tierline\n\nDone.\n\n## You\n\n/git:pr\n" in (folder / "log.md").read_text()


def test_diff_shows_each_kind_of_change_but_no_secret_and_starts_no_program(server, folder, tmp_path):
    for name in ("staged", "gone", "old name", ".env", "lock", "same"):
        put(folder / name, f"{name} before\n")
    put(folder / ".gitattributes", "* filter=own diff=own\n")
    commit_all(folder)
    put(folder / "staged", "staged after\n")
    git(folder, "add", "staged")
    git(folder, "mv", "old name", "new name")
    (folder / "gone").unlink()
    for name, text in {
        ".env": "PIN=1234",
        "id_rsa": "PIN",
        "[new].txt": "fresh \x1b[2J",
        "lock": "row\n" * 500,
    }.items():
        put(folder / name, text)
    (folder / "link").symlink_to(".env")
    os.utime(folder / "same", (1, 1))
    for key in ("core.fsmonitor", "diff.external", "diff.own.textconv", "diff.own.command", "filter.own.clean"):
        git(folder, "config", key, f"touch {tmp_path / 'ran'}; cat")
    index = (folder / ".git/index").read_bytes()

    whole, _, lock = chat(server, "/diff", "/cost", "/diff lock").stdout.partition("Requests")
    parts = ["Staged: 2", "old name → new name", "+staged after", "Not staged: 3", "-gone before", "Untracked: 3"]
    places = [whole.index(part) for part in [*parts, "+fresh \\x1b[2J"]]
    assert places == sorted(places)
    assert ("PIN" in whole, ".env before" in whole, whole.count("hidden from the agent")) == (False, False, 3)
    assert (whole.count("+row"), lock.count("+row"), "staged after" in lock) == (0, 500, False)
    assert ((tmp_path / "ran").exists(), (folder / ".git/index").read_bytes()) == (False, index)


def test_diff_works_in_a_subfolder_before_the_first_commit_and_names_a_missing_repository(server, folder, monkeypatch):
    assert "is not in a git repository" in chat(server, "/diff").stderr
    put(folder / "api/main.py", "serve()\n")
    git(folder, "init", "-q")
    git(folder, "add", ".")
    monkeypatch.chdir(folder / "api")
    shown = chat(server, "/diff").stdout
    assert ("+serve()" in shown, "milk" in shown) == (True, False)


def test_a_name_is_listed_resumed_and_pruned_and_a_copy_is_told_apart(server):
    lines = ["/rename  Café   bug", "Hello", "Again", "/rewind 2 conversation", "/fork", "/new", "/resume café BUG"]
    done = chat(server, *lines, "/status", "/fork", "/rename café bug", flags=("--session", "first"))
    assert ("Café bug (first)" in done.stdout, "Session first already goes by" in done.stderr) == (True, True)
    listed = tierline("sessions").stdout
    assert [title in listed for title in ("Café bug", "(rewind of first) Hello", "(fork of first) Hello")] == [True] * 3

    tierline("prune", "first")
    tierline("run", "Hello", "--session", "first", *using(server))
    assert [one.get("name") for one in json.loads(tierline("sessions", "--json").stdout)] == [None] * 4


def test_settings_take_effect_and_a_rewind_of_the_files_is_told_to_the_model(server, folder):
    rules = ["/permissions allow shell(sed *)", "/permissions always 'shell(touch *)'", "/permissions"]
    lines = [
        *rules,
        "/effort high",
        "Shop",
        "/rewind 1 files",
        "Next",
        "Last",
        "/permissions forget shell(touch *)",
        "/sandbox",
    ]
    done = chat(server, *lines, "/compact the eggs")

    assert (done.returncode, "Restored notes.txt. Removed receipt." in done.stdout) == (0, True)
    assert "shell(touch *)  always in this project" in done.stdout
    assert ("Network    Off" in done.stdout, tierline("allowed").stdout) == (True, "")
    asked = json.dumps(server.requests[2])
    assert ("undone your changes to these files" in asked, server.requests[2]["reasoning_effort"]) == (True, "high")
    assert "the eggs" in json.dumps(server.requests[-1])
    assert [path.read_text() for path in folder.iterdir()] == ["milk\n"]


def test_an_added_folder_can_be_edited_and_a_rewind_says_that_it_is_not_covered(folder, tmp_path):
    (library := tmp_path / "my library").mkdir()
    writes = [call("write_file", path=path, content="x") for path in ("../my library/a", "b")]
    with StrictProvider(writes, "Done.") as server:
        done = chat(server, "/add-dir '../my library'", "/mode auto", "Write", "/rewind 1", "/status", "/add-dir none")
    assert ((library / "a").exists(), (folder / "b").exists(), done.returncode) == (True, False, 2)
    assert (f"outside the project's folder: {library / 'a'}." in done.stdout, "Other folders" in done.stdout) == (
        True,
        True,
    )


def test_copy_uses_a_clipboard_program_and_export_overwrites_nothing(server, folder, tmp_path, monkeypatch):
    put(program := tmp_path / "bin/wl-copy", f"#!/bin/sh\ncat > {tmp_path / 'clipboard'}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("WAYLAND_DISPLAY", "none")
    done = chat(server, "Hello", "/copy", "/export notes.txt")
    assert ((tmp_path / "clipboard").read_text(), (folder / "notes.txt").read_text()) == ("Done.", "milk\n")
    assert "exists already" in done.stderr


def test_a_person_on_plain_lines_runs_and_stops_a_command_and_approves_a_plan(server):
    with Terminal(*using(server), "--mode", "plan", TERM="dumb") as terminal:
        terminal.sees("^>")
        terminal.say("!echo be''gun; sleep 60", "begun")
        terminal.type("\x03")
        terminal.sees(r"\[stopped\]", "\n>$")
        terminal.say("Plan", "/implement auto", "\n>$")
        terminal.say("/implement auto", "Done.", "Done.", "\n>$")
        terminal.say("/status", "Mode +auto.")
    assert ("begun\n[stopped]" in "".join(said(server)), "Carry it out" in "".join(said(server))) == (True, True)


def test_a_turn_that_is_sent_again_after_a_rewind_tells_the_model_again_that_plan_mode_is_off(server):
    with Terminal(*using(server), "--mode", "plan", TERM="dumb") as terminal:
        terminal.sees("^>")
        terminal.say("Plan", "/implement auto", "\n>$")
        terminal.say("/implement ask", "Done.", "Done.", "\n>$")
        terminal.say("/rewind 2", "Rewound", "\n>$")
        terminal.say("Go", "Rewound", "Done.", "\n>$")
    assert ("Plan mode is off" in "".join(said(server)), "Carry it out" in "".join(said(server))) == (True, False)


def test_editors_get_the_commands_without_the_terminals_library():
    script = "import sys, tierline.channels.acp.server; sys.exit('prompt_toolkit' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
