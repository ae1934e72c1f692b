"""No request costs a server much, and no refusal repeats much of it."""

import json
import subprocess
import sys

import httpx2
import pytest

from tests.support.http_service import serving_http
from tests.support.installed_command import TIERLINE
from tests.support.mcp_http_process import serving
from tests.support.mcp_server import mail_server
from tierline import Agent, Context, Hub, tool
from tierline.channels.flowgram.tasks import add_flowgram
from tierline.testing import Scripted, call

TOO_MANY = [1] * 100_000
LONG = "a" * 100_000
RUN = {"threadId": "t", "runId": "r"}


@tool(effect="composite")
async def form(ctx: Context) -> dict:
    return await ctx.ask("tags", "Which?", schema={"type": "object", "properties": {"tags": {"type": "array"}}})


@pytest.fixture
async def service(tmp_path):
    hub = Hub(Agent(Scripted(call("form"), "Done."), tools=[form], store=tmp_path / "runs.db"), drain=0.3)
    add_flowgram(hub)
    async with serving_http(hub) as service:
        yield service


def rpc(method, params, id=1):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


@pytest.mark.parametrize("path", ["/v1/sessions", "/v1/sessions/s/fork", "/ag-ui", "/a2a/agent", "/api/task/run"])
@pytest.mark.slow
async def test_every_route_refuses_too_many_values(service, path):
    refusal = {"error": "The request has more than 100,000 JSON values. Send less at once."}

    assert await service.post(path, {"anything": TOO_MANY}) == (400, refusal)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/sessions", {"text": "Hi", "without": [1] * 5000}),
        ("/v1/sessions", {"text": "Hi", **dict.fromkeys(map(str, range(4999)), 1), "more": 1}),
        ("/ag-ui", RUN | {"messages": [1] * 5000}),
    ],
    ids=["items", "keys", "messages"],
)
async def test_many_faults_are_counted_and_not_described(service, path, body):
    assert await service.post(path, body) == (422, {"error": "body: Value error, it has 5,000 faults."})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/ag-ui", RUN | {"messages": [{"id": "1", "role": LONG}]}, "Input tag"),
        ("/a2a/agent", rpc("GetTask", {}, LONG), "id may have"),
        ("/a2a/agent", rpc("SendMessage", {"message": {"parts": [LONG]}}), "where an object belongs"),
        ("/a2a/agent", rpc("SendMessage", {"message": {"parts": LONG.split("a")[:20_000]}}), "10,000 JSON values"),
        ("/a2a/agent", rpc("SendMessage", {"message": {"metadata": LONG}}), "parseError"),
        ("/api/task/run", {"schema": json.dumps(TOO_MANY * 3)}, "250,000 JSON values"),
        ("/v1/sessions", {"agent": "flowgram", "text": json.dumps({"inputs": TOO_MANY * 3})}, "250,000 JSON values"),
    ],
    ids=range(7),
)
async def test_a_refusal_is_short(service, path, body, reason):
    _, reply = await service.post(path, body, headers={"A2A-Version": "1.0"})

    assert reason in json.dumps(reply)
    assert len(json.dumps(reply)) < 10_000


async def test_json_in_the_text_of_an_answer_is_measured(service):
    await service.post("/v1/sessions/s/messages", {"text": "Go"})
    await service.settled("s")

    status, reply = await service.post("/v1/sessions/s/questions/q1", {"value": json.dumps({"tags": TOO_MANY})})

    assert (status, "commas and brackets" in reply["error"]) == (400, True)


@pytest.mark.slow
def test_the_mcp_server_refuses_too_many_values_over_http(tmp_path):
    with serving(sys.executable, mail_server.__file__, "http", cwd=tmp_path, env={"XDG_DATA_HOME": tmp_path}) as server:
        reply = httpx2.post(server.url, json=rpc("tools/call", {"arguments": TOO_MANY}), trust_env=False)

    assert (reply.status_code, "JSON values" in reply.text) == (400, True)


@pytest.mark.slow
@pytest.mark.parametrize("command", [(sys.executable, mail_server.__file__), (TIERLINE, "acp")], ids=["mcp", "acp"])
def test_a_server_on_stdio_refuses_a_costly_line_and_goes_on(tmp_path, command):
    requests = [rpc("initialize", {"a": TOO_MANY}, 1), rpc("session/prompt", {"prompt": [{"a": LONG}] * 20}, 2)]
    replies = []
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        for request in requests:
            print(json.dumps(request), file=server.stdin, flush=True)
            replies.append(server.stdout.readline())

    assert [json.loads(reply)["id"] for reply in replies] == [1, 2]
    assert "JSON values" in replies[0]
    assert len(replies[1]) < 10_000
