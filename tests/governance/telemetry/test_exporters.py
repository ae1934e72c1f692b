"""Providers belong to a whole process, so each of these starts one."""

import os
import socket
import subprocess
import sys

import pytest

from tests.support.otlp import receiving

pytestmark = pytest.mark.slow

PROGRAM = """
import sys
from tierline import Agent
from tierline.testing import Scripted
{}
agent = Agent(Scripted("Hi"), store=":memory:", tools={})
print(agent.run_sync("Go").output, agent.run_sync("Go").output, "opentelemetry" in sys.modules)
"""
REFUSING = """
import asyncio, os
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError

async def refuse(ctx, params):
    raise MCPError(-32000, f"The key {os.environ['DESK_KEY']} is not valid")

async def serve(server=Server("desk", on_list_tools=refuse)):
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())

asyncio.run(serve())
"""


def run(before="", tools="[]", **settings):
    env = os.environ | {f"OTEL_{name}": value for name, value in settings.items()}
    command = [sys.executable, "-c", PROGRAM.format(before, tools)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    return done.stdout.strip(), done.stderr


def test_with_no_exporter_asked_for_nothing_of_opentelemetry_is_imported():
    assert run(SERVICE_NAME="shop", TRACES_EXPORTER="none") == ("Hi Hi False", "")


def test_an_endpoint_is_enough_to_get_spans_and_metrics_and_a_key_that_a_server_quotes_is_in_none():
    key = "sk-0123456789abcdefghij"
    tools = f"[MCP(command=[sys.executable, '-c', {REFUSING!r}], env={{'DESK_KEY': {key!r}}})]"
    with receiving() as receiver:
        run("from tierline import MCP", tools, EXPORTER_OTLP_ENDPOINT=receiver.url, SERVICE_NAME="shop")

    chats = [span for span in receiver.spans if span.name == "chat scripted"]
    assert [[span.name for span in receiver.ancestry(chat)] for chat in chats] == [
        ["invoke_agent agent", "step", "chat scripted"]
    ] * 2
    assert {span.service for span in receiver.spans} == {"shop"}
    assert {"gen_ai.client.token.usage", "tierline.agent.rounds"} <= receiver.metrics
    assert (b"The key [redacted] is not valid" in receiver.raw, key.encode() in receiver.raw) == (True, False)


def test_the_console_exporter_keeps_off_standard_output():
    printed, said = run(TRACES_EXPORTER=" Console ")
    assert (printed, said.count('"name": "chat scripted"')) == ("Hi Hi True", 2)


def test_a_collector_that_never_answers_holds_up_neither_the_runs_nor_the_exit():
    """Each export would wait for an hour."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        printed, _ = run(EXPORTER_OTLP_ENDPOINT=url, EXPORTER_OTLP_TIMEOUT="3600", BSP_SCHEDULE_DELAY="1")
        silent.setblocking(False)
        with silent.accept()[0] as connection:
            assert (printed, connection.recv(9)) == ("Hi Hi True", b"POST /v1/")


@pytest.mark.parametrize(
    ("before", "settings", "advice"),
    [
        ("sys.modules['opentelemetry.sdk'] = None", {"TRACES_EXPORTER": "console"}, "tierline[otel]"),
        ("", {"TRACES_EXPORTER": "otpl"}, "no exporter of traces named 'otpl'"),
    ],
)
def test_what_cannot_be_set_up_is_one_warning_and_the_runs_go_on(before, settings, advice):
    printed, said = run(before, **settings)
    assert (printed[:5], said.count("none will be sent"), advice in said) == ("Hi Hi", 1, True)
