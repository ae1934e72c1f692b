"""The reference deployment as it is shipped: two servers and the `tierline` command, each in a process of its own."""

import json
import os
import re
import runpy
import shlex
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pexpect
import pytest
from mcp import Client
from mcp_types import ElicitResult

from tests.support.installed_command import tierline
from tests.support.otlp import receiving
from tierline import MCP, Agent, Skills
from tierline.capabilities.builtin.calculator import calculate
from tierline.config.tierline_toml import read_config
from tierline.testing import Scripted, crash_test

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

EXAMPLE = Path(__file__).parents[1] / "examples/enterprise"
ERAS = ("2026-07-28", "legacy")
ORDER = "operations__place_purchase_order"


def start(state, *words, folder=EXAMPLE):
    ports = ["--operations-port", "0", "--knowledge-port", "0"]
    return [sys.executable, str(folder / "start.py"), "--scripted", "--state", str(state), *ports, *words]


def sql(state, statement):
    with closing(sqlite3.connect(state / "stock.db")) as database, database:
        return database.execute(statement).fetchall()


def books(state):
    """The units of SKU-200, and every order."""
    ((units,),) = sql(state, "SELECT units FROM stock WHERE sku = 'SKU-200'")
    return units, sql(state, "SELECT sku, quantity FROM orders")


def listening(said):
    """Those of the servers that start.py announced which are still up."""
    ports = re.findall(r"server is at http://127\.0\.0\.1:(\d+)", said)
    assert len(ports) == 2, said
    with socket.socket() as first, socket.socket() as second:
        probes = zip((first, second), ports, strict=True)
        return [port for probe, port in probes if probe.connect_ex(("127.0.0.1", int(port))) == 0]


@dataclass
class Deployment:
    folder: Path
    state: Path
    ports: dict[str, str]
    goal: str
    flags: list[str]

    def run(self, goal, config="tierline.toml"):
        return json.loads(tierline("run", goal, *self.flags, "--config", self.folder / config, "--json").stdout)

    def answer(self, waiting, *words):
        (question,) = waiting["questions"]
        words = (waiting["session"], question["id"], *words, "--store", self.state / "agent.db")
        return json.loads(tierline("approve", *words, "--resume", "--json").stdout)

    async def events(self, result, type):
        session = Agent(Scripted(), store=self.state / "agent.db").session(result["session"])
        return [event for event in await session.events() if event.type == type]

    async def order(self, era, action, **arguments):
        """Order as any other client would. Returns the result, and what the person was asked."""
        asked = []

        async def person(context, params):
            asked.append(params.message)
            return ElicitResult(action=action, content={} if action == "accept" else None)

        url = f"http://127.0.0.1:{self.ports['OPERATIONS_PORT']}/mcp"
        async with Client(url, mode=era, elicitation_callback=person) as client:
            return await client.call_tool("place_purchase_order", arguments), asked


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """`start.py --serve` in a copy of the example, used as it tells a person to."""
    scratch = tmp_path_factory.mktemp("enterprise")
    folder = shutil.copytree(EXAMPLE, scratch / "example", ignore=shutil.ignore_patterns(".state"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(scratch))
        process = subprocess.Popen(start(scratch, "--serve", folder=folder), stdout=subprocess.PIPE, text=True)
    with process:
        try:
            said = ""
            while "Ctrl-C" not in said:
                line = process.stdout.readline()
                assert line, said
                said += line
            _, _, goal, _, _, *flags = shlex.split(re.search(r"tierline run .*", said)[0])
            yield Deployment(folder, scratch, dict(re.findall(r"(\w+_PORT)=(\d+)", said)), goal, flags)
        finally:
            process.terminate()
    assert listening(said) == []


@pytest.fixture
def company(served, monkeypatch):
    for name, port in served.ports.items():
        monkeypatch.setenv(name, port)
    sql(served.state, "DELETE FROM orders")
    sql(served.state, "UPDATE stock SET units = 7 WHERE sku = 'SKU-200'")
    return served


async def test_under_the_crash_test_the_operations_server_takes_no_order_twice(company):
    brain = runpy.run_path(str(company.folder / "brain.py"))["brain"]
    operations = MCP(f"http://127.0.0.1:{company.ports['OPERATIONS_PORT']}/mcp", name="operations", trusted=True)

    def make_agent():
        sql(company.state, "UPDATE stock SET units = 7 WHERE sku = 'SKU-200'")
        return Agent(Scripted(brain), tools=[operations, Skills(company.folder / "skills"), calculate])

    report = await crash_test(make_agent, "Restock SKU-200", effects=lambda: books(company.state)[1])

    assert (report.failures, report.trials > 30, set(books(company.state)[1])) == ([], True, {("SKU-200", 43)})


async def test_the_agent_orders_43_a_person_approves_from_another_process_and_the_writer_reports(company):
    waiting = company.run(company.goal)

    asked = [(question["tool"], question["arguments"]) for question in waiting["questions"]]
    assert (asked, books(company.state)) == ([(ORDER, {"sku": "SKU-200", "quantity": 43})], (7, []))

    result = company.answer(waiting, "--by", "buyer")

    assert result["output"] == "Ordered 43 of SKU-200, as PO-1. There are now 50 units in stock."
    assert books(company.state) == (50, [("SKU-200", 43)])
    calls = [(event.tool, "report-writer" in event.path) for event in await company.events(result, "tool.requested")]
    assert calls == [
        ("load_skill", False),
        ("operations__check_stock", False),
        ("calculate", False),
        (ORDER, False),
        ("task", False),
        ("operations__check_stock", True),
    ]
    assert [event.actor for event in await company.events(result, "question.answered")] == ["buyer"]


def test_a_refusal_leaves_7(company):
    result = company.answer(company.run(company.goal), "--deny")
    assert (result["status"], "refused" in result["output"], books(company.state)) == ("completed", True, (7, []))


def test_the_core_agent_works_the_quantity_out_from_the_stock_that_it_finds(company):
    sql(company.state, "UPDATE stock SET units = 12 WHERE sku = 'SKU-200'")
    (question,) = company.run("Top up SKU-200 to 20 units.", "core/tierline.toml")["questions"]
    assert question["arguments"] == {"sku": "SKU-200", "quantity": 8}


@pytest.mark.model
def test_the_knowledge_server_answers_with_a_citation_once_its_two_lines_are_uncommented(company):
    question = "When are invoices from Brackenfold due?"
    attached, lines = re.subn(r"(?m)^# (?=\[mcp\.knowledge\]|url)", "", (EXAMPLE / "tierline.toml").read_text())
    (company.folder / "attached.toml").write_text(attached)

    answer = company.run(question, "attached.toml")["output"]

    assert (lines, list(read_config(EXAMPLE / "tierline.toml").mcp)) == (2, ["operations"])
    assert re.fullmatch(r"Invoices from Brackenfold .* 45 days\. (\[\d\])\n\nSources:\n\1 suppliers\.md.*", answer)


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize(("action", "after"), [("accept", (10, [("SKU-200", 3)])), ("decline", (7, []))])
async def test_a_client_of_either_era_is_asked_once(company, era, action, after):
    result, asked = await company.order(era, action, sku="sku-200", quantity=3)
    assert (len(asked), result.is_error, books(company.state)) == (1, action == "decline", after)
    assert "Order 3 of SKU-200? There are 7 in stock." in asked[0]


@pytest.mark.parametrize("era", ERAS)
async def test_a_bad_order_is_refused_before_anybody_is_asked(company, era):
    bad = [("SKU-999", 3, "no SKU"), ("", 3, "no SKU")]
    bad += [("SKU-200", quantity, "quantity") for quantity in (0, -43, 1001, 2.5, True, "many", None)]
    for sku, quantity, reason in bad:
        result, asked = await company.order(era, "accept", sku=sku, quantity=quantity)
        assert (result.is_error, reason in result.content[0].text, asked) == (True, True, []), (sku, quantity)
    assert books(company.state) == (7, [])


def test_an_order_left_for_later_at_the_terminal_is_approved_after_everything_has_restarted(company):
    sql(company.state, "UPDATE stock SET units = 50")
    program, *words = start(company.state, "--reset")
    with pexpect.spawn(program, words, encoding="utf-8", timeout=200) as terminal:
        terminal.expect(r"\[l\]ater: ")
        terminal.sendline("l")
        said = terminal.before + terminal.read()
        assert (terminal.wait(), books(company.state), listening(said)) == (3, (7, []), [])

    session = re.search(r"--resume (\w+), in place", said)[1]
    done = subprocess.run(start(company.state, "--resume", session, "--answer", "yes"), capture_output=True, text=True)
    assert (done.returncode, books(company.state), listening(done.stdout)) == (0, (50, [("SKU-200", 43)]), [])


def traced(state, *words, **options):
    with receiving() as receiver:
        env = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        done = subprocess.run(start(state, *words, **options), env=env, capture_output=True, text=True)
    assert (done.returncode, "opentelemetry" in done.stderr.lower()) == (0, False), done.stderr
    assert len({span.trace for span in receiver.spans}) == 1
    assert len({receiver.ancestry(span)[0].id for span in receiver.spans}) == 1
    assert [span.name for span in receiver.spans if span.failed] == []
    return receiver


def test_the_agent_its_approval_and_the_server_send_one_connected_trace_from_three_processes(tmp_path):
    receiver = traced(tmp_path, "--answer", "yes")

    (order,) = [span for span in receiver.spans if span.name == "execute_tool record_order"]
    line = receiver.ancestry(order)
    assert [(span.service, span.name) for span in line] == [
        ("tierline", "invoke_agent agent"),
        ("tierline", "invoke_agent agent"),
        ("tierline", "step"),
        ("tierline", f"execute_tool {ORDER}"),
        ("tierline", "MCP send tools/call place_purchase_order"),
        ("operations", "tools/call place_purchase_order"),
        ("operations", "invoke_agent mcp:operations"),
        ("operations", "step"),
        ("operations", "execute_tool place_purchase_order"),
        ("operations", "execute_tool record_order"),
    ]
    assert len({span.process for span in line}) == 3
    assert "invoke_agent report-writer" in {span.name for span in receiver.spans}
    assert (b"SKU-200" in receiver.raw, "gen_ai.execute_tool.duration" in receiver.metrics) == (False, True)


def test_a_port_that_is_taken_is_named_with_the_flag_that_changes_it(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        done = subprocess.run(start(tmp_path, "--operations-port", port), capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert re.search(rf"operations server did not start.*port {port}.*\nUse --operations-port N", done.stderr)
