import shlex
import subprocess

import pytest

from tests.support.installed_command import TIERLINE, tierline, using
from tests.support.terminal import Terminal
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

WRITE = call("write_file", path="a", content="x")


def test_piped_lines_get_plain_answers_and_a_question_exits_with_the_command_that_answers_it(folder):
    with StrictProvider("One \x1b[31m.", WRITE, "Written.") as server:
        lines = "\ufeffFirst \\\r\nof @notes.txt\r\n\r\n/mode ask\r\nSecond\r\nNever sent\r\n"
        done = tierline("--session", "chat-1", *using(server), stdin=lines)
        assert (done.returncode, done.stdout.splitlines()[0], "\x1b" in done.stderr) == (3, "One \\x1b[31m.", False)
        assert done.stdout.splitlines()[1].startswith("The mode is ask.")
        first = server.requests[0]["messages"][-1]["content"]
        assert (first.startswith("First \nof @notes.txt"), "milk" in first, len(server.requests)) == (True, True, 2)

        command = shlex.split(done.stderr.partition("To approve: ")[2].splitlines()[0])
        assert (tierline(*command[1:]).stdout, (folder / "a").read_text()) == ("Written.\n", "x")

    script = 'eval "$("$0" completion bash)"; COMP_WORDS=(tierline log ch) COMP_CWORD=2; _tierline_completion "$0"'
    offered = subprocess.check_output(["bash", "-c", f'{script}; echo "${{COMPREPLY[@]}}"', TIERLINE], text=True)
    assert offered == "chat-1\n"


def test_a_dumb_terminal_gets_no_escape_code_and_takes_no_answer_that_was_typed_ahead(folder):
    with StrictProvider(WRITE, "Written.") as server, Terminal(*using(server), TERM="dumb") as terminal:
        terminal.sees("^>")
        terminal.say("/nothing", "There is no /nothing")
        terminal.say("Write\rn", r"Approve write_file\?", r"\[l\]ater:")
        terminal.say("y", "Written.", "\n>$")
        terminal.type("\x04")
        assert terminal.finish() == 0
    assert ("\x1b" in terminal.raw, (folder / "a").read_text()) == (False, "x")


def test_flags_before_a_command_are_refused_and_not_ignored():
    done = tierline("--mode", "plan", "run", "Go")
    assert (done.returncode, "flags go after its name" in done.stderr) == (2, True)
