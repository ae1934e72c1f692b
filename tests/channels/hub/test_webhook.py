"""The webhook, against a receiver on loopback that verifies with the specification's own library."""

import asyncio
import base64
import os
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from standardwebhooks import Webhook

from tests.support import temporal
from tests.support.installed_command import TIERLINE, tierline
from tests.support.mcp_http_process import serving
from tests.support.shop import until
from tierline import Agent, Caller, Hub, Policy
from tierline.channels.hub import notifier
from tierline.channels.hub.webhook import QuestionWebhook
from tierline.core.errors import UsageError
from tierline.testing import Scripted, call

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
AGENTS = '''
from tierline import Agent, Policy
from tierline.testing import Scripted, call

def order(sku: str) -> str:
    """Order more."""
    return "ordered"

model = Scripted(call("order", sku="A-17"), "Ordered.")
buyer = Agent(model, name="buyer", tools=[order], policy=Policy(ask=["order"]), store="runs.db")
'''


class WebhookReceiver:
    """`replies` are for the first requests: a status, "hang", or bytes that are not HTTP."""

    def __init__(self):
        self.replies = []
        self.requests = []
        self.payloads = []
        self.server = RawTestServer(self.handle, host="127.0.0.1")

    def url(self, credentials=""):
        return f"http://{credentials}127.0.0.1:{self.server.port}/hook/hush-path?key=hush-query"

    async def handle(self, request):
        self.payloads.append(Webhook(SECRET).verify(await request.read(), dict(request.headers)))
        self.requests.append(request)
        reply = self.replies.pop(0) if self.replies else 204
        if reply == "hang":
            await asyncio.Event().wait()
        if isinstance(reply, bytes):
            request.transport.write(reply)
            request.transport.close()
            return web.Response()
        return web.Response(status=reply, headers={"Location": "/elsewhere"})


@pytest.fixture
async def receiver():
    receiver = WebhookReceiver()
    async with receiver.server:
        yield receiver


@pytest.fixture
async def waiting(shop, monkeypatch):
    """An agent whose session "s" waits for an approval."""
    monkeypatch.setattr(notifier, "FIRST_RETRY_SECONDS", 0.01)
    model = Scripted(call("order", sku="Ä-17 \u2028", units=3))
    agent = Agent(model, name="buyer", tools=[shop.order], policy=Policy(ask=["order"]), store=":memory:")
    await agent.run("Order", session="s", user="clerk", tenant="north")
    return agent


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TIERLINE_WEBHOOK_SECRET", SECRET)
    Path("agents.py").write_text(AGENTS)


@pytest.mark.parametrize("secret", [SECRET, SECRET.removeprefix("whsec_"), SECRET.rstrip("=") + "\n"])
async def test_a_question_is_posted_with_a_signature_that_the_library_accepts(waiting, receiver, secret):
    async with Hub(waiting, on_question=QuestionWebhook(receiver.url("hooks:hush%40word@"), secret).post):
        pass

    (request,), (payload,) = receiver.requests, receiver.payloads
    data = payload["data"]
    assert payload == {"type": "question.asked", "timestamp": data["asked_at"], "data": data}
    assert (data["session"], data["owner"], data["tenant"], data["agent"]) == ("s", "clerk", "north", "buyer")
    assert data["question"]["arguments"] == {"sku": "Ä-17 \u2028", "units": 3}
    assert (request.method, request.path_qs, request.content_type) == (
        "POST",
        "/hook/hush-path?key=hush-query",
        "application/json",
    )
    assert request.headers["webhook-id"] == data["id"]
    assert request.headers["authorization"] == "Basic " + base64.b64encode(b"hooks:hush@word").decode()


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (500, "answered 500"),
        (404, "answered 404"),
        (307, "Redirects are not followed"),
        (b"hush-reply\r\n\r\n", "did not answer"),
        (b"", "did not answer"),
    ],
)
async def test_anything_but_2xx_is_logged_without_the_urls_keys_and_sent_again(waiting, receiver, caplog, reply, words):
    receiver.replies = [reply]
    async with Hub(waiting, on_question=QuestionWebhook(receiver.url("hush-user:hush@"), SECRET).post):
        await until(lambda: len(receiver.payloads) == 2)

    assert receiver.payloads[0] == receiver.payloads[1]
    assert [request.path for request in receiver.requests] == ["/hook/hush-path"] * 2
    assert (words in caplog.text, "hush" in caplog.text) == (True, False)


async def test_a_receiver_that_is_down_is_named_by_its_host_alone(waiting, caplog):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unused.getsockname()[1]}"
        async with Hub(waiting, on_question=QuestionWebhook(f"http://hush:hush@{host}/hush?hush", SECRET).post):
            pass

    assert f"The webhook at http://{host} did not answer (Connection refused)." in caplog.text
    assert "hush" not in caplog.text


@pytest.mark.parametrize(
    "url", ["", "hush", "ftp://127.0.0.1/hush", "http:///hush", "http://127.0.0.1:hush", "http://["]
)
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(UsageError, match="--webhook needs a URL") as refusal:
        QuestionWebhook(url, SECRET)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize("secret", ["whsec_", "whsec_hush", "hush! " * 8, "hüsh" * 9, "whsec_" + "hush" * 22])
def test_a_bad_secret_is_refused_and_not_repeated(secret):
    with pytest.raises(UsageError, match="24 to 64 bytes in base64") as refusal:
        QuestionWebhook("http://127.0.0.1/hook", secret)
    assert "hush" not in str(refusal.value)


@pytest.mark.slow
def test_serve_does_not_start_without_a_secret(folder, monkeypatch):
    monkeypatch.delenv("TIERLINE_WEBHOOK_SECRET")
    refused = tierline("serve", "--port", "0", "--agent", "agents:buyer", "--webhook", "http://127.0.0.1/hook")
    assert (refused.returncode, "export TIERLINE_WEBHOOK_SECRET=whsec_" in refused.stderr) == (2, True)


@pytest.mark.slow
async def test_serve_posts_again_after_a_kill_during_the_post_and_never_after_that(folder, receiver):
    async def start(stack):
        command = (TIERLINE, "serve", "--port", "0", "--agent", "agents:buyer", "--webhook", receiver.url())
        return await asyncio.to_thread(stack.enter_context, serving(*command))

    async def stop(server, ending):
        server.process.send_signal(ending)
        await asyncio.to_thread(server.process.wait)
        assert "hush" not in server.said.read_text()

    exec(AGENTS, names := {})
    receiver.replies = ["hang"]
    with ExitStack() as stack:
        server = await start(stack)
        await names["buyer"].run("Order", session="cut short")
        await until(lambda: receiver.payloads)
        await stop(server, signal.SIGKILL)
        await names["buyer"].run("Order", session="while down")
        for _ in range(2):  # A server that is told to stop first delivers what waits.
            server = await start(stack)
            await until(lambda: len(receiver.payloads) >= 3)
            await stop(server, signal.SIGTERM)

    first, *later = receiver.payloads
    assert (sorted(one["data"]["session"] for one in later), first in later) == (["cut short", "while down"], True)


@pytest.mark.slow
async def test_a_worker_posts_the_questions_that_it_asks(folder, receiver):
    place = {"temporal": temporal.server().address, "queue": f"test-{os.urandom(4).hex()}"}
    flags = ["--temporal", place["temporal"], "--queue", place["queue"], "--webhook", receiver.url()]
    exec(AGENTS, names := {})
    with subprocess.Popen([TIERLINE, "worker", "--agent", "agents:buyer", *flags]) as worker:
        try:
            async with Hub(names["buyer"], **place) as hub:
                await hub.send(Caller("clerk", tenant="north"), "s", "Order")
                await until(lambda: receiver.payloads)
            worker.terminate()
            assert await asyncio.to_thread(worker.wait) == 0
        finally:
            worker.kill()

    assert [(one["data"]["session"], one["data"]["tenant"]) for one in receiver.payloads] == [("s", "north")]
