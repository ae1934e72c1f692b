"""`tierline serve` as a process."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import pytest

from tests.support.installed_command import TIERLINE, journal, tierline
from tests.support.mcp_http_process import serving

pytestmark = pytest.mark.slow
AGENTS = '''
import time
from pathlib import Path
from tierline import Agent, tool
from tierline.testing import Scripted, call

def order(sku: str) -> str:
    """Order more."""
    with Path("orders").open("a") as file:
        print(sku, file=file)
    return "ordered"

@tool(effect="read")
def wait() -> str:
    """Wait for the delivery."""
    Path("waiting").touch()
    while not Path("delivered").exists():
        time.sleep(0.01)
    return "delivered"

buyer = Agent(Scripted(call("order", sku="A-17"), call("wait"), "Delivered."), name="buyer", tools=[order, wait])
greeter = Agent(Scripted(lambda history: "Hello."), name="greeter")
'''


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("agents.py").write_text(AGENTS)


def serve(*words, **options):
    agents = ("--agent", "agents:buyer", "--agent", "agents:greeter")
    return serving(TIERLINE, "serve", "--port", "0", *agents, *words, **options)


def client(server, token):
    return httpx2.Client(base_url=server.url, headers={"Authorization": f"Bearer {token}"}, timeout=60)


def appears(name):
    while not Path(name).exists():
        time.sleep(0.01)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["crash", "shutdown"])
def test_a_run_is_approved_at_the_command_line_and_goes_on_by_itself_in_the_next_server(ending):
    token = tierline("token", "clerk").stdout.strip()
    with serve("--drain", "0.3") as server, client(server, token) as http:
        http.post("/v1/sessions/s/messages", json={"text": "Order"}).raise_for_status()
        http.get("/v1/sessions/s/events?until=pause")
        assert tierline("approve", "s", "q1", "--by", "manager").returncode == 0
        appears("waiting")
        server.process.send_signal(ending)
        assert server.process.wait() == (0 if ending == signal.SIGTERM else -ending)
    Path("delivered").touch()

    with serve() as server, client(server, token) as http:
        ids = re.findall(r"^id: (\d+)$", http.get("/v1/sessions/s/events").text, re.MULTILINE)
        assert http.get("/v1/sessions/s").json()["output"] == "Delivered."

    assert (Path("orders").read_text(), list(map(int, ids))) == ("A-17\n", [event["seq"] for event in journal("s")])
    kept = b"".join(path.read_bytes() for path in Path(os.environ["XDG_DATA_HOME"]).rglob("*") if path.is_file())
    assert token.encode() not in kept


def test_with_nothing_configured_it_prints_a_link_and_schemathesis_finds_no_server_error():
    with serve("--flowgram") as server:
        token = re.search(rf"Open {server.url}/#token=(\S+)", server.said.read_text())[1]
        with client(server, token) as http:
            http.post("/v1/sessions/s/messages", json={"text": "Hi", "agent": "greeter"})
            assert '"output":"Hello."' in http.get("/v1/sessions/s/events").text
            http.post("/v1/sessions/w/messages", json={"text": "Order"})
        Path("delivered").touch()
        Path("schemathesis.toml").write_text(
            '[dictionaries.known]\nvalues = ["s", "w", "q1", "greeter"]\n[parameters]\n"query.until" = "pause"\n'
            + "".join(f'"path.{name}" = {{ dictionary = "known", probability = 0.7 }}\n' for name in ("id", "question"))
        )
        examples = os.environ.get("FUZZ_EXAMPLES", "15")
        phases = "coverage,fuzzing" if "FUZZ_EXAMPLES" in os.environ else "fuzzing"
        flags = ["--checks", "not_a_server_error,response_schema_conformance", "--max-examples", examples]
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", *flags]
        more = ["--seed", "1", "--phases", phases, "-H", f"Authorization: Bearer {token}"]
        done = subprocess.run([*command, *more], capture_output=True, text=True)

    assert done.returncode == 0, done.stdout[-6000:] + done.stderr


def test_what_cannot_be_served_is_refused_before_it_listens():
    Path("access.toml").touch()
    model = ("--model", "ollama:any", "--port", "0")
    assert "lies in the workspace" in tierline("serve", *model, "--access", "access.toml").stderr
    assert "not an origin" in tierline("serve", *model, "--allow-origin", "*").stderr


def test_a_token_can_be_made_that_only_signals():
    assert tierline("token", "payments", "--access", "access.toml", "--role", "signaller").stdout
    assert 'roles = ["signaller"]' in Path("access.toml").read_text()


def test_no_token_is_made_that_could_do_nothing_or_would_spoil_its_file():
    (file := Path("access.toml")).write_text("token = []\n")
    for flags, words in [(["--role", "finance"], "--role user"), ([], "[[token]]")]:
        refused = tierline("token", "clerk", "--access", str(file), *flags)
        assert (refused.stdout, words in refused.stderr, file.read_text()) == ("", True, "token = []\n")
