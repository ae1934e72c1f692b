"""How a call ends, for each way in which a service can answer or fail to."""

import asyncio
import socket

import pytest
from aiohttp import web

from tests.support.openapi_services import document, recording_server
from tests.support.tool_runs import run_calls
from tierline import OpenAPI
from tierline.capabilities.openapi import client
from tierline.testing import call


async def ending(method, respond, **options):
    """The outcome, the value, and how many requests arrived."""
    async with recording_server(respond) as server:
        api = OpenAPI(document(f"{method} /items"), base_url=server.url, **options)
        ((outcome, value),) = await run_calls([api], call("op"))
    return outcome, value, len(server.requests)


def answering(**fields):
    async def respond(request):
        return web.Response(**fields)

    return respond


async def hang_up(request):
    request.transport.abort()
    await asyncio.Future()


async def never_answer(request):
    await asyncio.Future()


def streaming(content_type, chunk, then):
    async def respond(request):
        response = web.StreamResponse(headers={"Content-Type": content_type})
        await response.prepare(request)
        await response.write(chunk)
        await then(request)

    return respond


@pytest.mark.parametrize(
    ("fields", "value"),
    [
        ({"text": '{"a": 1}', "content_type": "application/hal+json"}, {"a": 1}),
        ({"text": "{", "content_type": "application/json"}, "{"),
        ({"text": "é", "charset": "latin-1"}, "é"),
        ({"status": 201, "headers": {"Location": "/items/1"}}, {"status": 201, "location": "/items/1"}),
    ],
)
async def test_a_success_gives_its_body(fields, value):
    assert await ending("POST", answering(**fields)) == ("ok", value, 1)


@pytest.mark.parametrize(
    ("status", "outcome"),
    {404: "error", 429: "error", 501: "error", 307: "error", 500: "unknown", 504: "unknown", 303: "unknown"}.items(),
)
async def test_the_status_of_a_write_decides_its_outcome(status, outcome):
    ended, message, requests = await ending("POST", answering(status=status, text="Why.", headers={"Location": "/b"}))

    assert (ended, f"answered {status}. Location: /b Why." in message, requests) == (outcome, True, 1)


@pytest.mark.parametrize(("method", "outcome"), [("POST", "unknown"), ("PUT", "error"), ("GET", "error")])
@pytest.mark.parametrize("respond", [hang_up, streaming("application/json", b"[", hang_up)])
async def test_a_lost_reply_is_never_asked_for_again(method, outcome, respond):
    assert (await ending(method, respond))[::2] == (outcome, 1)


@pytest.mark.slow
async def test_a_write_that_times_out_is_unknown():
    assert (await ending("POST", never_answer, timeout=1))[::2] == ("unknown", 1)


async def test_a_refused_connection_is_a_plain_error():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        api = OpenAPI(document("POST /items"), base_url=f"http://127.0.0.1:{closed.getsockname()[1]}")
        ((outcome, message),) = await run_calls([api], call("op"))

    assert (outcome, message.endswith("Nothing was sent.")) == ("error", True)


async def test_a_read_follows_redirects_only_inside_its_origin():
    async with recording_server() as other:

        async def redirect(request):
            return web.Response(status=302, headers={"Location": "/next" if request.path == "/items" else other.url})

        outcome, message, requests = await ending("GET", redirect, auth="key")

    assert (outcome, "Another origin" in message, requests, other.requests) == ("error", True, 2, [])


@pytest.mark.parametrize(("method", "outcome"), [("GET", "error"), ("POST", "ok")])
async def test_a_body_past_the_limit_is_not_read_to_its_end(method, outcome):
    ended, value, _ = await ending(method, streaming("text/plain", b"x" * (client.MAX_BYTES + 1), never_answer))

    assert (ended, "more than 4,000,000 bytes" in str(value)) == (outcome, True)


@pytest.mark.slow
async def test_a_stream_that_never_ends_gives_a_read_what_has_come_and_leaves_a_write_unknown(monkeypatch):
    monkeypatch.setattr(client, "MAX_STREAM_SECONDS", 0.5)
    respond = streaming("text/event-stream", b'event: tick\ndata: {"n": 1}\n\n', never_answer)

    assert await ending("GET", respond) == ("ok", {"events": [{"event": "tick", "data": {"n": 1}}], "ended": False}, 1)
    assert (await ending("POST", respond, timeout=1))[0] == "unknown"
