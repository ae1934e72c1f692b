"""Which replies count as a write's own, and when a write is failed, unknown or sent again."""

import asyncio
import os
import re
import signal
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from tests.support.mcp_client import raw_server
from tests.support.mcp_client.harness import agent, lines, offered, values
from tests.support.mcp_client.raw_transports import connected, listening, streamable
from tests.support.shop import of_type, until
from tierline import MCP, ToolError
from tierline.capabilities import remote_json_limits
from tierline.testing import call

pytestmark = pytest.mark.slow

DONE = '{"jsonrpc": "2.0", "id": ID, "result": {"content": "Done."}}'
EMPTY = '{"jsonrpc": "2.0", "id": ID, "result": {}}'
INDENTED = '{\n  "jsonrpc": "2.0",\n  "id": ID,\n  "result": {\n    "content": "Done."\n  }\n}'
EVENTS = "text/event-stream"


def error(message, id="ID", code=-32000):
    return f'{{"jsonrpc": "2.0", "id": {id}, "error": {{"code": {code}, "message": "{message}"}}}}'


async def outcomes(server, *calls):
    session = agent([server], *(calls or [call("say")])).session()
    await session.run("go")
    return [event.outcome for event in await of_type(session, "tool.finished")]


class SessionServer:
    """Streamable HTTP with sessions. `respond` may answer a request in the place of the usual server."""

    def __init__(self, respond):
        self.respond = respond
        self.sessions = 0
        self.calls = 0

    async def post(self, request):
        message = await request.json()
        self.sessions += message.get("method") == "initialize"
        self.calls += message.get("method") == "tools/call"
        response = await self.respond(self, request, message)
        if response is None:
            response = await streamable({})(request)
            response.headers["mcp-session-id"] = f"s{self.sessions}"
        return response


@asynccontextmanager
async def serving(respond, *routes, **options):
    remote = SessionServer(respond)
    async with listening(web.post("/mcp", remote.post), *routes) as url:
        server = MCP(f"{url}/mcp", timeout=5, **options)
        try:
            yield server, remote
        finally:
            await server.close()


def first_call_gets(status, body, media_type="application/json"):
    async def respond(remote, request, message):
        if message.get("method") == "tools/call" and remote.calls == 1:
            return web.Response(status=status, body=raw_server.filled(body, message), content_type=media_type)
        return None

    return respond


@pytest.mark.parametrize(
    "log",
    [
        '{"id": ID, "result": "queued"}',
        '{"id": ID, "error": "retrying"}',
        '{\n  "id": ID,\n  "error": "retrying"\n}',
        '12{"id": ID, "result": "queued"}',
        'Saved {"id": ID, "result": "queued"}',
        f"Upstream said {error('Busy.')}",
        f"Upstream said {error('Busy.')} and will be asked again",
        f'INFO {{"event": "upstream", "reply": {error("Busy.")}}}',
        f'{{"level": "info", "reply": {error("Busy.")}',
        f'{{\n  "id": 0,\n  "reply":\n    {error("Busy.")}\n}}',
    ],
)
async def test_a_log_line_is_not_the_reply(log):
    async with connected("stdio", timeout=5) as server:
        assert await values([server], call("say", reply=f"{log}\n{DONE}")) == ["Done."]


ECHOING = """
import json, sys
sys.path.insert(0, sys.argv[1])
import raw_server

for line in sys.stdin:
    request = json.loads(line)
    if request.get("method") == "tools/call":
        print(line.strip() if sys.argv[2] == "echo" else json.dumps(request | {"method": "ping", "params": {}}))
    elif "method" not in request:
        print(line.strip() if sys.argv[2] == "echo" else f"Got {line.strip()}")
        break
    elif "id" in request:
        print(raw_server.answer({}, request).decode())
"""


@pytest.mark.parametrize("habit", ["echo", "ping"])
async def test_a_servers_log_of_our_own_messages_is_not_the_reply(habit):
    server = MCP(
        command=[sys.executable, "-Iuc", ECHOING, raw_server.__file__.removesuffix("raw_server.py"), habit], timeout=1
    )

    assert await outcomes(server) == ["unknown"]
    await server.close()


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        (f"Working... {INDENTED}", "Done."),
        (f"Working {{\nStill working... {INDENTED}", "Done."),
        (f'Working {{\n{{"cut": \n{DONE}', "Done."),
        (f"Working... {EMPTY}", ""),
    ],
)
async def test_a_reply_after_log_text_is_read(reply, value):
    async with connected("stdio", timeout=5) as server:
        assert await values([server], call("say", reply=reply)) == [value]


@pytest.mark.parametrize(
    ("reply", "then", "value"),
    [(EMPTY, "stay", ""), (EMPTY, "exit", ""), (f"Working... {EMPTY}", "exit", ""), (INDENTED, "exit", "Done.")],
)
async def test_a_last_reply_needs_no_newline(reply, then, value):
    async with connected("stdio", {"unterminated": then}, timeout=5) as server:
        assert await values([server], call("say", reply=reply)) == [value]


async def test_a_command_that_never_writes_jsonrpc_is_understood():
    async with connected("stdio", {"envelope": {}}, timeout=5) as server:
        assert await values([server], call("say", n=1)) == ['{"n": 1}']


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
async def test_the_last_event_needs_no_blank_line(ending):
    async with serving(first_call_gets(200, f"data: {DONE}{ending}", EVENTS)) as (server, _):
        assert await values([server], call("say")) == ["Done."]


NOT_OURS = [
    '{"error": "Upstream timed out."}',
    '{"result": "Accepted."}',
    error("Upstream timed out.", id="null"),
    DONE.replace("ID", "9999"),
    f'{{"jsonrpc": "2.0", "id": ID, "result": {{"structuredContent": {error("An old one.")}',
    f'{{"trace": [{DONE}, ',
]


@pytest.mark.parametrize(
    "response",
    [
        *((200, body) for body in NOT_OURS),
        *((200, f"data: {body}\n\n", EVENTS) for body in NOT_OURS),
        *((status, '{"error": "Upstream timed out."}') for status in (202, 303, 408, 502, 504)),
        (504, error("Upstream timed out.")),
    ],
    ids=str,
)
async def test_a_write_with_no_reply_that_says_how_it_ended_is_unknown(response):
    async with serving(first_call_gets(*response)) as (server, remote):
        assert (await outcomes(server), remote.calls) == (["unknown"], 1)


@pytest.mark.parametrize(
    "response",
    [
        (500, DONE),
        (400, DONE),
        (200, '{"id": ID, "result": {"content": "Done."}}'),
        (200, f"[{DONE}, {error('Another.', id='9999')}]"),
        (200, f'data: {{"error": "Slow."}}\n\ndata: {DONE}\n\n', EVENTS),
    ],
    ids=str,
)
async def test_a_result_with_our_id_is_the_result(response):
    async with serving(first_call_gets(*response)) as (server, remote):
        assert (await values([server], call("say")), remote.calls) == (["Done."], 1)


@pytest.mark.parametrize(
    "response",
    [
        (400, error("The training session is full.")),
        (400, error("Invalid session ID")),
        (400, error("The printer is not initialized.", id="null")),
        (400, "Booked, but the session could not be added to the calendar.", "text/plain"),
        (400, '{"error": "No stock."}'),
        (404, error("There is no such order.")),
        (403, '{"error": "Forbidden"}'),
        (429, "Slow down.", "text/plain"),
    ],
    ids=str,
)
async def test_a_refused_write_fails_is_sent_once_and_keeps_its_session(response):
    async with serving(first_call_gets(*response)) as (server, remote):
        found = await outcomes(server, call("say"), call("say", n=2))

        assert (found, remote.calls, remote.sessions) == (["error", "ok"], 2, 1)


@pytest.mark.parametrize(
    "response",
    [
        (404, ""),
        (404, error("Session not found", id='"server-error"')),
        (404, error("Session not found")),
        (400, error("Bad Request: No valid session \\u0049D provided", id="null")),
        (400, error("Bad Request: Server not initialized")),
        (400, "Bad Request: No valid session id provided", "text/plain"),
        (400, "Invalid session id\n", "text/plain"),
    ],
    ids=str,
)
async def test_a_write_that_was_refused_for_a_lost_session_is_sent_in_a_new_one(response):
    async with serving(first_call_gets(*response)) as (server, remote):
        assert (await outcomes(server), remote.calls, remote.sessions) == (["ok"], 2, 2)


async def test_a_session_that_is_lost_in_unusual_words_fails_one_call_and_is_then_renewed():
    async def respond(remote, request, message):
        is_lost = remote.calls and request.headers.get("mcp-session-id") == "s1"
        return web.Response(status=400, text="Who are you?") if is_lost else None

    async with serving(respond) as (server, remote):
        assert (await outcomes(server, call("say"), call("say", n=2)), remote.calls) == (["error", "ok"], 2)


async def test_a_refusal_stays_a_failure_while_another_request_gets_a_server_error():
    arrived = asyncio.Event()
    released = asyncio.Event()

    async def respond(remote, request, message):
        if message.get("method") == "prompts/get":
            return web.Response(status=502)
        if message.get("method") != "tools/call":
            return None
        arrived.set()
        await released.wait()
        return web.Response(body=raw_server.filled(error("No stock."), message))

    async with serving(respond) as (server, _):
        write = asyncio.create_task(outcomes(server))
        await arrived.wait()
        with pytest.raises(ToolError, match="failed"):
            await server.prompt("any")
        released.set()

        assert await write == ["error"]


@pytest.mark.parametrize(("replayed", "outcome"), [(DONE, "ok"), (DONE.replace("ID", "9999"), "unknown")])
async def test_a_stream_that_was_cut_in_an_event_is_resumed_and_only_our_reply_counts(replayed, outcome):
    sent = []

    async def respond(remote, request, message):
        sent.append(message)
        cut = f"id: 1\nretry: 1\ndata:\n\nid: 2\ndata: {DONE[:-5]}"
        return await first_call_gets(200, cut, EVENTS)(remote, request, message)

    async def resume(request):
        if request.headers.get("last-event-id") != "1":
            return web.Response(status=405)
        return web.Response(body=raw_server.filled(f"id: 2\ndata: {replayed}\n\n", sent[-1]), content_type=EVENTS)

    async with serving(respond, web.get("/mcp", resume)) as (server, remote):
        assert (await outcomes(server), remote.calls) == ([outcome], 1)


async def test_a_write_whose_stream_cannot_be_resumed_as_the_server_is_down_is_unknown():
    async def handle(request):
        if request.method != "POST":
            return web.Response(status=405)
        if (await request.json()).get("method") != "tools/call":
            return await streamable({})(request)
        listener.close()
        response = web.Response(text="id: 1\nretry: 1\ndata:\n\n", content_type=EVENTS)
        response.force_close()
        for connection in handler.connections:
            if connection is not request.protocol:
                connection.force_close()
        return response

    handler = web.Server(handle)
    listener = await asyncio.get_running_loop().create_server(handler, "127.0.0.1", 0)
    server = MCP(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/mcp", timeout=5)

    found = await outcomes(server)

    await server.close()
    await handler.shutdown()
    assert found == ["unknown"]


async def test_a_write_fails_plainly_if_its_new_connection_cannot_list_the_tools():
    async def respond(remote, request, message):
        is_listing_again = message.get("method") == "tools/list" and remote.sessions > 1
        return web.Response(status=502) if is_listing_again else None

    tokens = iter(range(100))
    async with serving(respond, headers=lambda ctx: {"X-Nonce": str(min(next(tokens), 1))}) as (server, remote):
        assert (await outcomes(server), remote.calls) == (["error"], 0)


async def test_a_write_that_waited_for_its_turn_while_the_server_died_is_sent_to_the_new_server(tmp_path):
    effects = tmp_path / "effects"

    async with connected("stdio", {"effects": str(effects)}, timeout=20) as server:
        (pid,) = await values([server], call("say"))
        unanswered = asyncio.create_task(outcomes(server, call("say", reply="Working...")))
        await until(lambda: len(lines(effects)) == 2)
        waiting = asyncio.create_task(outcomes(server))
        (client,) = server._router.pool._clients.values()
        await until(lambda: client.calls._write_lock._waiters)
        os.kill(int(pid), signal.SIGKILL)

        assert (await unanswered, await waiting, len(lines(effects))) == (["unknown"], ["ok"], 3)


async def test_a_write_that_never_gets_its_turn_is_a_plain_failure():
    async with connected("stdio", {}, timeout=0.5) as server:
        await offered([server])
        (client,) = server._router.pool._clients.values()
        await client.calls._write_lock.acquire()

        assert await outcomes(server) == ["error"]


async def test_a_write_whose_headers_timed_out_is_a_plain_failure():
    tokens = ["for the list"]

    def headers(ctx):
        if not tokens:
            raise TimeoutError
        return {"X-Token": tokens.pop()}

    async with serving(first_call_gets(200, DONE), headers=headers) as (server, remote):
        assert (await outcomes(server), remote.calls) == (["error"], 0)


@pytest.mark.parametrize("kind", ["stdio", "json", "events", "sse"])
@pytest.mark.parametrize(
    "template",
    [
        '{"jsonrpc": "2.0", "id": ID, "result": {"structuredContent": ROWS}}',
        '{"result": {"structuredContent": ROWS}, "jsonrpc": "2.0", "id": ID}',
    ],
)
async def test_a_reply_of_too_many_lists_is_unknown_but_a_text_of_them_is_not(kind, template, monkeypatch):
    monkeypatch.setattr(remote_json_limits, "MAX_CONTAINERS", 100)
    rows = str([[]] * 100)

    async with connected(kind, {}) as server:
        text, lists = await values(
            [server], *(call("say", reply=template.replace("ROWS", r)) for r in (f'["{rows}"]', rows))
        )

    assert text == [rows]
    assert re.search("Outcome unknown.*more than 100 JSON lists", lists)
