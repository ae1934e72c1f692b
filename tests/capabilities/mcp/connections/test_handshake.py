import asyncio
import json
import sys

import pytest
from aiohttp import web

from tests.support.mcp_client import raw_server
from tests.support.mcp_client.harness import SERVER, offered, values
from tests.support.mcp_client.raw_transports import as_event, connected, listening, on_stdio, streamable
from tests.support.nodejs import python_with
from tests.support.shop import until
from tierline import MCP, Agent
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow

# The SDK does not bound its dependencies, and no longer imports with their latest releases.
OLD_SDK = ("mcp==1.6.0", "pydantic==2.11.7", "pydantic-settings==2.9.1", "anyio==4.9.0", "sse-starlette==2.2.1")
OLD_SERVER = """
import sys, time
from mcp.server.fastmcp import FastMCP

server = FastMCP("old", instructions="Count in dozens.")

@server.tool()
def add(a: int, b: int) -> int:
    return a + b

time.sleep(float(sys.argv[1]))
server.run()
"""


@pytest.mark.timeout(600)
@pytest.mark.parametrize("delay", ["0", "2"])
async def test_a_server_on_python_sdk_1_6_works(delay):
    server = MCP(command=[python_with(*OLD_SDK), "-c", OLD_SERVER, delay])
    model = Scripted(call("add", a=1, b=2), lambda history: history[-1].text)

    result = await Agent(model, tools=[server]).run("go")

    assert (result.output, "Count in dozens." in model.requests[0].instructions) == ("3", True)


@pytest.mark.parametrize(
    "first",
    [
        "exit",
        "hang",
        "ignore",
        "What?",
        '{"jsonrpc": "2.0", "id": null, "error": {"code": -32600, "message": "Invalid"}}',
        '{"jsonrpc": "2.0", "id": ID, "error": "Unknown"}',
        '{"jsonrpc": "2.0", "id": ID, "result": null}',
        '{"jsonrpc": "2.0", "id": ID, "error": {"code": -32022, "message": "No", "data": {"supported": ["1"]}}}',
    ],
)
async def test_a_command_that_cannot_take_an_unknown_first_request_works(first):
    assert list((await offered([on_stdio({"first": first}, startup_timeout=3)]))[0]) == ["say"]


async def test_a_server_that_exited_at_the_probe_is_started_only_once_the_next_time(tmp_path):
    script = 'echo started >> starts; exec "$@"'
    command = ["sh", "-c", script, "sh", sys.executable, raw_server.__file__, '{"first": "exit"}']
    server = MCP(command=command, cwd=tmp_path)

    for _ in range(2):
        await values([server], call("say"))
        await server.close()

    assert (tmp_path / "starts").read_text().split() == ["started"] * 3


async def drop(request):
    request.transport.abort()
    return web.Response()


async def hang(request):
    await asyncio.Event().wait()


def responds(**options):
    async def respond(request):
        return web.Response(**options)

    return respond


@pytest.mark.parametrize(
    "first",
    [drop, hang, *(responds(status=status) for status in (202, 204, 400, 403, 404, 500)), responds(text="<html>")],
)
async def test_a_url_that_cannot_take_an_unknown_first_request_works(first):
    async with connected("json", first=first, startup_timeout=3) as server:
        assert list((await offered([server]))[0]) == ["say"]


async def test_a_url_that_goes_down_at_the_probe_is_not_probed_when_it_is_back():
    down = False

    async def post(request):
        nonlocal down
        down = down or (await request.json())["method"] == "server/discover"
        return await (drop if down else streamable({}))(request)

    async with listening(web.post("/mcp", post)) as url:
        server = MCP(f"{url}/mcp")
        assert (await offered([server]))[0] == {}
        down = False
        assert list((await offered([server]))[0]) == ["say"]
        await server.close()


@pytest.mark.parametrize(
    "result",
    [
        {},
        {"protocolVersion": "2024-10-07", "capabilities": {"tools": {"listChanged": None}}, "serverInfo": {}},
        {"protocolVersion": "2099-01-01", "capabilities": {"tools": True, "experimental": 1}, "instructions": 5},
        {"protocolVersion": 1, "capabilities": None, "serverInfo": None},
    ],
)
async def test_a_loose_answer_to_initialize_is_accepted(result):
    assert list((await offered([on_stdio({"initialize": result})]))[0]) == ["say"]


async def test_a_server_that_is_slower_than_its_startup_timeout_is_down_and_the_warning_names_the_setting():
    specs, (warning,) = await offered([MCP(command=["sh", "-c", "cat > /dev/null"], startup_timeout=0.2)])

    assert (specs, "raise its startup_timeout" in warning) == ({}, True)


async def test_a_slow_server_keeps_the_latest_protocol():
    server = MCP(command=["sh", "-c", 'sleep 2; exec "$@"', "sh", sys.executable, SERVER, "modern"])

    await offered([server])

    (client,) = server._router.pool._clients.values()
    assert (await client.calls.connection.session()).is_modern


async def test_the_stream_of_changes_is_opened_again_and_what_it_missed_is_read():
    capabilities = {"tools": {"listChanged": True}, "prompts": {"listChanged": True}}
    setup = {"server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": capabilities}}
    streams = []

    async def post(request):
        message = await request.json()
        if message["method"] != "subscriptions/listen":
            return await streamable(setup)(request)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        wanted = message["params"]["notifications"]
        params = {"notifications": wanted, "_meta": {"io.modelcontextprotocol/subscriptionId": message["id"]}}
        accepted = {"jsonrpc": "2.0", "method": "notifications/subscriptions/acknowledged", "params": params}
        await response.write(as_event(json.dumps(accepted).encode()))
        streams.append((wanted, ended := asyncio.Event()))
        await ended.wait()
        return response

    async with listening(web.post("/mcp", post)) as url:
        server = MCP(f"{url}/mcp")
        assert list((await offered([server]))[0]) == ["say"]
        setup["tools/list"] = {"tools": [{"name": "new"}]}
        streams[0][1].set()
        await until(lambda: len(streams) == 2)
        async with asyncio.timeout(30):
            while list((await offered([server]))[0]) != ["new"]:
                await asyncio.sleep(0.01)
        await server.close()

    assert streams[1][0] == {"toolsListChanged": True, "promptsListChanged": True}
