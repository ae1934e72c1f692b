"""The official MCP conformance suite, against our server and our client. What fails is exactly what is expected to."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

from tests.support.mcp_http_process import serving
from tests.support.nodejs import node, npm_package

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
SUITE = "@modelcontextprotocol/conformance@0.2.0-alpha.12"
REVISIONS = ("2025-11-25", "2026-07-28")
EXPECTED = tomllib.loads((HERE / "expected.toml").read_text())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def preloaded(*arguments):
    return subprocess.run([node(), "--require", HERE / "loopback.cjs", *arguments], capture_output=True, text=True)


def suite(*arguments):
    return preloaded(npm_package(SUITE) / "dist/index.js", *arguments)


def run_scenarios(role, *arguments):
    """Run every scenario: under each revision that has it, or else once. Returns the checks of each run, by name."""
    names = re.findall(r"^  - (\S+)", suite("list", f"--{role}").stdout, re.MULTILINE)
    runs = defaultdict(list)

    def run(folder, *which):
        done = suite(role, *arguments, *which, "--timeout", "300000", "--output-dir", folder)
        found = sorted(Path(folder).rglob("checks.json"))
        assert found, done.stdout + done.stderr
        for file in found:
            name = re.sub(r"-\d{4}-\d\d-\d\dT.*", "", file.parent.relative_to(folder).as_posix())
            runs[name.removeprefix("server-") if role == "server" else name].append(json.loads(file.read_text()))

    for revision in REVISIONS:
        run(revision, "--requirements", revision)
    for name in [name for name in names if name not in runs]:
        run(name.replace("/", "-"), "--scenario", name)
    assert sorted(runs) == sorted(names)
    return runs


def compare_with_expected(role, runs):
    """Compare with expected.toml, and return the numbers of scenarios: all, passed, failed and not exercised."""
    listed = {entry for group in EXPECTED[role] for entry in group["fail"]}
    failed, idle, unexpected = set(), set(), {}
    for name, attempts in runs.items():
        checks = [check for checks in attempts for check in checks if check["id"] not in EXPECTED["timed"]]
        failures = [check for check in checks if check["status"] in ("FAILURE", "WARNING")]
        for check in failures:
            failed.add(entry := name if name in listed else f"{name}:{check['id']}")
            if entry not in listed:
                unexpected[entry] = check.get("errorMessage") or check["description"]
        if not failures and not any(check["status"] == "SUCCESS" and "wire" not in check["id"] for check in checks):
            idle.add(name)
    assert not unexpected, f"These failed. The suite's reports are in {Path.cwd()}.\n{json.dumps(unexpected, indent=1)}"
    assert not listed - failed, f"These now pass, so take them out of expected.toml: {sorted(listed - failed)}"
    assert idle == set(EXPECTED["idle"][role])
    failing = len({entry.partition(":")[0] for entry in failed})
    return len(runs), len(runs) - failing - len(idle), failing, len(idle)


def documented(role):
    page = (HERE.parents[1] / "docs/mcp-server.md").read_text()
    return tuple(map(int, re.findall(r"\d+", re.search(rf"^\| {role.title()} \|.*", page, re.MULTILINE)[0])))


def test_the_mock_servers_of_the_suite_listen_on_loopback_alone():
    script = (
        "const server = require('http').createServer().listen(0); console.log(server.address().address); server.close()"
    )

    assert preloaded("--eval", script).stdout == "127.0.0.1\n"


def test_the_server_conforms():
    with serving(sys.executable, HERE / "server.py") as server:
        runs = run_scenarios("server", "--url", server.url)

    assert compare_with_expected("server", runs) == documented("server")


def test_the_client_conforms():
    with subprocess.Popen([sys.executable, HERE / "client.py"], stdout=subprocess.PIPE, process_group=0) as client:
        try:
            assert client.stdout.readline() == b"ready\n"
            runs = run_scenarios(
                "client", "--command", shlex.join([sys.executable, "-IS", str(HERE / "client_launcher.py")])
            )
        finally:
            os.killpg(client.pid, signal.SIGKILL)

    crashes = [output for file in Path().rglob("stdout.txt") if "Traceback" in (output := file.read_text())]
    assert not crashes, crashes[0]
    assert compare_with_expected("client", runs) == documented("client")
