import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

from tests.support.shop import of_type
from tierline.testing import Scripted, StrictProvider, call, crash_test

EXAMPLES = Path(__file__).parents[1] / "examples"
FIX = runpy.run_path(str(EXAMPLES / "row_count/fix.py"))


@pytest.fixture
def site(tmp_path):
    return Path(shutil.copytree(EXAMPLES / "row_count/site", tmp_path / "site"))


def passes(site):
    return subprocess.run([sys.executable, "-B", "check_page.py"], cwd=site, capture_output=True).returncode == 0


async def test_the_row_count_is_fixed_in_five_steps(site):
    assert not passes(site)
    session = FIX["build"](site, Scripted(FIX["brain"])).session()

    result = await session.run(FIX["GOAL"])

    finished = await of_type(session, "tool.finished")
    assert [event.tool for event in finished] == ["run_tests", "read_file", "edit_file", "run_tests"]
    assert "'80,000 row'" in finished[0].value
    assert (result.status, result.steps, passes(site)) == ("completed", 5, True)


@pytest.mark.slow
async def test_the_row_count_agent_passes_the_crash_test(tmp_path):
    sites = []

    def make_agent():
        sites.append(Path(shutil.copytree(EXAMPLES / "row_count/site", tmp_path / str(len(sites)))))
        return FIX["build"](sites[-1], Scripted(FIX["brain"]))

    report = await crash_test(make_agent, FIX["GOAL"])

    assert (report.failures, report.trials > 30) == ([], True)
    assert {(site / "web/page.py").read_text().count("count == 1") for site in sites} <= {0, 1}


async def test_without_run_tests_the_agent_stops_and_says_what_it_needs(site):
    result = await FIX["build"](site, Scripted(FIX["brain"]), can_test=False).run(FIX["GOAL"])
    assert (result.steps, "I need a run_tests tool" in result.output, passes(site)) == (2, True, False)


async def test_the_agent_cannot_fix_the_tests_instead(site):
    cheats = [call("write_file", path=path, content="") for path in ("check_page.py", "web/../check_page.py")]
    await FIX["build"](site, Scripted(cheats, "Done.")).run(FIX["GOAL"])
    assert not passes(site)


@pytest.mark.slow
def test_the_row_count_script_runs_against_a_server():
    with StrictProvider(FIX["brain"]) as server:
        command = [
            sys.executable,
            EXAMPLES / "row_count/fix.py",
            "--model",
            "openai-chat:m",
            "--base-url",
            server.base_url,
        ]
        assert "completed in 5 steps" in subprocess.check_output(command, text=True)


@pytest.mark.model
@pytest.mark.timeout(1500)
def test_in_the_demo_the_embedded_model_makes_several_calls_and_a_person_approves_the_write():
    with pexpect.spawn(sys.executable, [str(EXAMPLES / "demo/demo.py")], encoding="utf-8", timeout=1400) as terminal:
        terminal.logfile_read = sys.stdout
        terminal.expect("read_file")
        terminal.expect(r"Approve write_file\?")
        while terminal.expect([r"\[l\]ater: ", r"total\.txt:\s"]) == 0:
            terminal.sendline("y")
        assert ("329" in terminal.read(), terminal.wait()) == (True, 0)
