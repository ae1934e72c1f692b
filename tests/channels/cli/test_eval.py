import json
import re
import shlex
import signal
import subprocess
import threading
from xml.etree import ElementTree

import pytest

from tests.support.audited_sessions import command
from tests.support.installed_command import TIERLINE, tierline, using
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

CASES = """
[defaults]
approve = ["write_file"]
leaves."notes.txt" = "tea"

[[case]]
name = "does"
goal = "Write"

[[case]]
name = "talks"
goal = "Talk"
"""


def brain(history):
    acts = history[0].text == "Write" and len(history) == 1
    return call("write_file", path="notes.txt", content="tea\n") if acts else "Done.\x1b[2J"


def test_the_folders_agent_is_scored_in_scratch_folders_and_a_failure_can_be_looked_into(folder):
    (folder / "cases.toml").write_text(CASES)
    with StrictProvider(brain) as server:
        words = ("eval", "cases.toml", "--repeat", 2, *using(server))
        first = tierline(*words, "--json", "--junit", "out/junit.xml")
        (folder / "before.json").write_text(json.dumps(report := json.loads(first.stdout), indent=2))
        second = tierline(*words, "--baseline", "before.json")

    assert (first.returncode, second.returncode, (folder / "notes.txt").read_text()) == (1, 0, "milk\n")
    assert report["cases"] == [
        {"case": "does", "passed": 2, "attempts": 2},
        {"case": "talks", "passed": 0, "attempts": 2},
    ]
    assert ElementTree.parse(folder / "out/junit.xml").find("testsuite").get("failures") == "2"
    rows = [line.split()[:3] for line in second.stdout.splitlines()[1:4]]
    assert rows == [["does", "2/2", "4"], ["talks", "0/2", "2"], ["total", "2/4", "6"]]
    assert "Talk" in tierline(*shlex.split(re.search("tierline (log .*)", first.stderr)[1])).stdout


def test_an_interrupted_run_goes_on_without_making_an_attempt_again(folder):
    (folder / "cases.toml").write_text(CASES)
    reached, release = threading.Event(), threading.Event()

    def stalling(history):
        if history[0].text == "Talk":
            reached.set()
            release.wait(60)
        return brain(history)

    with StrictProvider(stalling) as server:
        words = ["eval", "cases.toml", "--jobs", "1", "--results", "r.jsonl", *using(server)]
        with subprocess.Popen([TIERLINE, *words], stderr=subprocess.PIPE, text=True) as process:
            reached.wait(60)
            process.send_signal(signal.SIGINT)
            assert "--results r.jsonl --resume" in process.stderr.read()
        release.set()
        mixed, resumed = tierline(*words, "--resume", "--steps", 9), tierline(*words, "--resume")

    assert (process.returncode, mixed.returncode, resumed.returncode) == (130, 2, 1)
    assert ("1 of 2 attempts" in resumed.stderr, len(server.requests)) == (True, 4)
    assert [json.loads(line)["verdict"] for line in (folder / "r.jsonl").read_text().splitlines()] == [
        "passed",
        "failed",
    ]


def test_attempts_have_the_roles_and_the_cap_in_dollars_that_are_given(folder, own_environment):
    (folder / "cases.toml").write_text(CASES)
    (folder / "tierline.toml").write_text(
        "model_settings.price = { input = 3, output = 15 }\n"
        'policy.rules = [{ verdict = "deny", effect = "write", unless_role = "editor" }]'
    )
    with StrictProvider(brain) as server:
        words = ("eval", "cases.toml", "--only", "does", "--config", "tierline.toml", "--json", *using(server))
        flags = [(), ("--role", "editor"), ("--role", "editor", "--usd", 0.0001)]
        made = [command(*words, *more).rows[0]["attempts"][0] for more in flags]

    assert [(each["verdict"], each["status"]) for each in made] == [
        ("failed", "completed"),
        ("passed", "completed"),
        ("failed", "limit"),
    ]
