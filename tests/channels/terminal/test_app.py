"""The user's own commands, and the approval of a plan, at a real pseudo-terminal."""

import base64
import os
import threading
from pathlib import Path

import pytest

from tests.channels.terminal.test_window import SHIFT_TAB, by_goal, said, when
from tests.support.images import commit_all
from tests.support.installed_command import using
from tests.support.terminal import ARMED, ENTER, ESC, IDLE, TAB, Terminal
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow


def test_a_person_runs_their_own_commands_and_the_model_hears_of_them(folder):
    commit_all(folder)
    (commands := Path(os.environ["CLAUDE_CONFIG_DIR"], "commands")).mkdir(parents=True)
    (commands / "fix-issue.md").write_text("---\ndescription: Mends it\n---\nMend number $ARGUMENTS.")
    variables = {"MINE": "own", "DISPLAY": "", "WAYLAND_DISPLAY": "", "SSH_CONNECTION": "1"}
    script = [call("write_file", path="a", content="x")]
    with StrictProvider(by_goal(Write=script)) as server, Terminal(*using(server), **variables) as terminal:
        terminal.sees(IDLE)
        terminal.say("!echo $MINE-tea >> notes.txt; seq 5000; cat", "\n  4999\n  5000", IDLE)
        terminal.say("!cd src", "would not last", IDLE)
        terminal.say("/diff", "Not staged: 1 file", r"\+own-tea", IDLE)
        assert terminal.colour_of("+own-tea") == "green"
        terminal.say("!git -c user.name=t -c user.email=t@example.com commit -a", "none can open", "exit code 1", IDLE)
        terminal.say("!printf '\\033[?1049h'; sleep 60", "it needs a terminal", IDLE)
        terminal.say("!echo be''gun; sleep 60", "begun", "Esc stops it")
        terminal.type(ESC)
        terminal.sees(r"\[stopped\]", IDLE)
        terminal.type("/fix-i")
        terminal.sees("/fix-issue +Mends it")
        terminal.say(f"{TAB} 7", "> /fix-issue 7", "Heard", IDLE)
        heard = "\n".join(said(server))
        assert [part in heard for part in ("bytes left out", "\n5000\n", "[stopped]", "Mend number 7.")] == [True] * 4
        assert "Mend number" not in terminal.text

        terminal.say("/copy", "Asked the terminal to copy", IDLE)
        assert base64.b64decode(terminal.raw.partition("\x1b]52;c;")[2].partition("\a")[0]).startswith(b"Heard")
        terminal.say("Write", "Allow write_file", ARMED)
        terminal.say("!echo mean''while", "meanwhile", ARMED)
        terminal.say("y", "✓ write_file", IDLE)
        assert "\nmeanwhile\n" in said(server)[-1]
        terminal.say("/e")
        terminal.finish()


def test_a_plan_is_carried_out_only_by_a_choice_made_after_it(folder):
    gate = threading.Event()
    model = by_goal(Plan=[when(gate, "Write a.")], I=[call("write_file", path="a", content="x"), "Written."])
    with StrictProvider(model) as server, Terminal(*using(server)) as terminal:
        terminal.sees(IDLE + "ask")
        for mode in ("auto-edit", "auto", "plan"):
            terminal.type(SHIFT_TAB)
            terminal.sees(f"{IDLE}{mode} · ")
        terminal.say("Plan", "> Type to steer")
        terminal.type("1")
        terminal.sees("> 1\n")
        gate.set()
        terminal.sees("Write a.", "Carry out this plan", "Send or clear your message")
        terminal.type(ENTER)
        terminal.sees("> 1", "Heard", "Carry out this plan", ARMED, "plan · ")
        terminal.say("/cost", "Requests", IDLE + "plan")
        terminal.say("More", "> More", "Heard", "Carry out this plan", ARMED)
        assert not (folder / "a").exists()
        terminal.say("2", "✓ write_file a", "Written.", IDLE + "auto-edit")
