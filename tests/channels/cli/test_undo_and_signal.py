import json
import shlex
import shutil
import subprocess

import pexpect
import pytest

from tests.support import long_runs
from tests.support.installed_command import TIERLINE, at_terminal, journal, tierline, using
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

DESK = ("--agent", "long_runs:desk")


@pytest.fixture(autouse=True)
def module(folder):
    shutil.copy(long_runs.__file__, folder)


def effects(folder):
    return (folder / "effects").read_text().split()


def suggested(done, label):
    return shlex.split(done.stderr.partition(label)[2].splitlines()[0])[1:]


def test_an_undo_shows_its_plan_and_does_nothing_until_it_is_told_to(folder):
    tierline("run", "Reserve", "--session", "s", *DESK)

    planned = tierline("undo", "s", "--dry-run", "--yes", "--json", *DESK)
    unasked = tierline("undo", "s", *DESK)
    assert [(item["tool"], item["status"]) for item in json.loads(planned.stdout)["undo"]] == [
        ("email", "irreversible"),
        ("reserve", "pending"),
    ]
    assert (planned.returncode, unasked.returncode, effects(folder)) == (0, 3, ["reserve"])

    done = tierline(*suggested(unasked, "To go on: "))
    again = tierline("undo", "s", "--yes", *DESK)
    assert (done.returncode, done.stdout, effects(folder)) == (0, "", ["reserve", "release"])
    assert 'undone            reserve(order="A-17")' in done.stderr
    assert (again.returncode, "There is nothing to undo." in again.stderr) == (0, True)
    assert "run 2: undo run 1  completed" in tierline("log", "s").stdout


def test_yes_does_not_settle_an_unknown_outcome_but_a_person_at_the_terminal_does(folder):
    tierline("run", "Gamble", "--session", "s", *DESK)

    done = tierline("undo", "s", "--yes", "--json", *DESK)
    assert (done.returncode, json.loads(done.stdout)["questions"][0]["cause"]) == (3, "unknown_outcome")
    assert not (folder / "effects").exists()

    with at_terminal("undo", "s", *DESK) as terminal:
        terminal.expect(r"Undo 1 write\? ")
        terminal.sendline("y")
        terminal.expect(r"(?s)Go on with the undo at gamble\?.*\[y\]es, \[n\]o or \[l\]ater: ")
        terminal.sendline("y")
        terminal.expect(pexpect.EOF)
        assert (terminal.wait(), effects(folder)) == (0, ["settle"])


def test_the_files_of_a_coding_session_are_left_to_rewind(folder):
    with StrictProvider(call("write_file", path="a", content="x"), "Written.") as server:
        tierline("run", "Write", "--session", "s", "--yes", *using(server))
        done = tierline("undo", "s", "--yes")

    assert (done.returncode, suggested(done, "changes to files: ")) == (0, ["rewind", "s"])
    assert (folder / "a").exists()


def test_a_signal_is_checked_counted_once_and_lets_the_run_go_on():
    waiting = tierline("run", "Sell", "--session", "s", *DESK)
    assert (waiting.returncode, suggested(waiting, "To send it: ")[:3]) == (3, ["signal", "s", "paid:A-17"])
    assert "(waits for the signal paid:A-17)" in tierline("sessions").stdout
    assert "Waiting for a signal for " in tierline("log", "s").stdout
    script = 'eval "$("$0" completion bash)"; COMP_WORDS=(tierline signal s p) COMP_CWORD=3; _tierline_completion "$0"'
    offered = subprocess.check_output(["bash", "-c", f'{script}; echo "${{COMPREPLY[@]}}"', TIERLINE], text=True)
    assert offered == "paid:A-17\n"

    refused = [tierline("signal", "s", "paid:A-17", value, *DESK) for value in ("paid", '"paid"')]
    misspelt = tierline("signal", "s", "payed:A-17")
    sent = tierline("signal", "s", "paid:A-17", "500", "--key", "k", "--by", "bank")
    repeated = tierline("signal", "s", "paid:A-17", "7", "--key", "k", "--resume", *DESK)

    assert [done.returncode for done in refused] == [2, 2]
    assert "kept for 30 days. The session waits for the signal paid:A-17." in misspelt.stderr
    assert sent.stderr == "Sent paid:A-17. To go on: tierline resume s\n"
    assert ("does not count again" in repeated.stderr, repeated.stdout) == (True, "Result: 500\n")
    assert [event["actor"] for event in journal("s") if event.get("name") == "paid:A-17"] == ["runtime", "bank"]


def test_a_resume_tries_the_failed_steps_of_a_completed_workflow_again(folder):
    batch = ("--agent", "long_runs:batch")
    first = tierline("run", "Collect", "--session", "s", *batch)
    (folder / "mended").touch()

    second = tierline("resume", "s", "--retry-failed", *batch)

    assert (first.stdout, second.stdout, second.returncode) == ("Got nothing.\n", "Got the page.\n", 0)
    assert "tried again, after: The site is down." in tierline("log", "s").stdout


def test_ctrl_c_spares_an_earlier_background_call_and_cancel_ends_it():
    tierline("run", "Refund", "--session", "s", *DESK)
    with at_terminal("run", "Stall", "--session", "s", *DESK) as terminal:
        terminal.expect(r"stall\(\)")
        terminal.sendintr()
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 130
    assert "Waiting for a person" in tierline("log", "s").stdout

    assert tierline("cancel", "s").returncode == 0
    assert 'refund(order="A-17")  cancelled' in tierline("log", "s").stdout


def test_piped_lines_go_on_while_a_background_call_waits_for_approval(folder):
    talk = tierline("--session", "s", *DESK, stdin="Refund\nNews?\n")
    assert (talk.returncode, talk.stdout) == (3, "It is pending.\nNot yet.\n")
    tree = tierline("log", "s").stdout
    assert ('refund(order="A-17")  pending' in tree, "Waiting for a person" in tree) == (True, True)

    approved = tierline(*suggested(talk, "To approve: "))

    assert (approved.stdout, effects(folder)) == ("Result: refunded\n", ["refund"])
