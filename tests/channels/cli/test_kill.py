"""A real process, stopped in the middle of a real write."""

import json
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.support.installed_command import TIERLINE, tierline, using
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

BANK = '''
import os, time

def pay(cents: int) -> str:
    """Pay."""
    with open("ledger", "a") as ledger:
        print(cents, file=ledger)
    if os.path.exists("hang"):
        time.sleep(3600)
    return "paid"
'''


@contextmanager
def paying(folder):
    """A run that has made its payment, and is stuck before it can record that."""
    (folder / "bank.py").write_text(BANK)
    (folder / "bank.toml").write_text('tools = ["bank:pay"]\n[policy]\nallow = ["pay"]')
    (folder / "hang").touch()
    (ledger := folder / "ledger").touch()
    with StrictProvider(call("pay", cents=500), call("pay", cents=500), "Paid.") as server:
        command = [TIERLINE, "run", "Pay", "--config", "bank.toml", "--session", "s", *using(server)]
        with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
            try:
                while not ledger.read_text():
                    assert process.poll() is None
                    time.sleep(0.01)
                yield process, server
            finally:
                process.kill()
    assert server.rejections == []


def test_after_kill_9_inside_a_write_the_outcome_is_unknown_and_a_repeat_waits_for_a_person(folder):
    with paying(folder) as (process, server):
        assert "already running" in tierline("resume", "s").stderr
        assert "running" in tierline("sessions").stdout
        process.send_signal(signal.SIGKILL)
        process.wait()
        (folder / "hang").unlink()
        assert "interrupted" in tierline("sessions").stdout

        resumed = tierline("resume", "s", "--yes", "--json")

        (question,) = json.loads(resumed.stdout)["questions"]
        assert (resumed.returncode, question["cause"], (folder / "ledger").read_text()) == (
            3,
            "unknown_outcome",
            "500\n",
        )
        assert server.requests[-1]["messages"][-1]["content"].startswith("Error: Outcome unknown: pay was interrupted")

        assert tierline("approve", "s", question["id"], "--resume").stdout == "Paid.\n"
        assert (folder / "ledger").read_text() == "500\n500\n"


@pytest.mark.parametrize("how", ["Ctrl-C", "another process"])
def test_a_cancel_inside_a_write_exits_130_and_leaves_the_outcome_unknown(folder, how):
    with paying(folder) as (process, _):
        if how == "Ctrl-C":
            process.send_signal(signal.SIGINT)
        else:
            assert tierline("cancel", "s").returncode == 0
        assert process.wait() == 130
        assert (tierline("resume", "s").returncode, (folder / "ledger").read_text()) == (3, "500\n")
