"""One hub behind every channel. Each is spoken to over its own wire."""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager

import pytest

from tests.support.flowgram.documents import document, end, start, use
from tests.support.http_service import CALLERS, bearer, identify, serving_http
from tests.support.shop import Stall, until
from tests.support.telegram_bot import bot_on
from tests.support.telegram_mock import MockTelegram
from tierline import Agent, Hub, Policy, add_flowgram
from tierline.channels.hub import auth
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow
IDS = {"clerk": 11, "other": 22, "root": 33}


class Channels:
    def __init__(self, service, telegram=None):
        self.service, self.telegram = service, telegram

    async def _stream(self, path, body, by):
        url, headers = self.service.url + path, bearer(by) | {"A2A-Version": "1.0"}
        async with self.service.http.post(url, json=body, headers=headers) as reply:
            return [json.loads(line[6:]) async for line in reply.content if line.startswith(b"data: ")]

    def _ag_ui(self, agent, thread, by, **given):
        return self._stream(f"/ag-ui/{agent}", {"threadId": thread, "runId": "r", "messages": []} | given, by)

    def _a2a(self, agent, text, by, **given):
        message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": text}]} | given
        request = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": {"message": message}}
        return self._stream(f"/a2a/{agent}", request, by)

    async def begin(self, channel):
        match channel:
            case "ag-ui":
                return await self._ag_ui("buyer", "t", "clerk", messages=[{"id": "m", "role": "user", "content": "Go"}])
            case "a2a":
                return await self._a2a("buyer", "Go", "clerk")
            case "flowgram":
                drawn = document([start(), use("buy", "order", sku="A-17", units=3), end()])
                return await self.service.post("/api/task/run", {"schema": json.dumps(drawn)})
            case "telegram":
                return self.telegram.say(IDS["clerk"], "Go")

    async def approve(self, channel, session, by):
        match channel:
            case "http":
                await self.service.post(f"/v1/sessions/{session.session}/questions/q1", {"approve": True}, by=by)
            case "ag-ui":
                resume = [{"interruptId": "q1", "status": "resolved", "payload": True}]
                await self._ag_ui(session.agent, session.session, by, resume=resume)
            case "a2a":
                request = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": {}}
                _, listed = await self.service.post(f"/a2a/{session.agent}", request, headers={"A2A-Version": "1.0"})
                await self._a2a(session.agent, "yes", by, taskId=listed["result"]["tasks"][0]["id"])
            case "telegram":
                self.telegram.say(IDS["root"], "/inbox")
                card = await self.telegram.shows(IDS["root"], "Approve order?")
                await self.telegram.toast(self.telegram.press(IDS[by], card, "Approve"))


@asynccontextmanager
async def everywhere(agent):
    add_flowgram(hub := Hub(agent, drain=0.3))
    users = {id: CALLERS[name] for name, id in IDS.items()}
    async with MockTelegram() as telegram, serving_http(hub) as service, bot_on(hub, telegram, users):
        yield Channels(service, telegram)


@pytest.mark.parametrize("raised", ["ag-ui", "a2a", "flowgram", "telegram"])
@pytest.mark.parametrize("answered", ["http", "ag-ui", "a2a", "telegram"])
async def test_a_question_of_one_channel_is_approved_in_any_other_and_only_with_the_role(shop, raised, answered):
    model = Scripted(call("order", sku="A-17", units=3), "Done.")
    agent = Agent(model, name="buyer", tools=[shop.order], policy=Policy(ask=["order"]), store=":memory:")
    async with everywhere(agent) as channels:
        hub, root = channels.service.hub, CALLERS["root"]
        await channels.begin(raised)
        while not (inbox := await hub.inbox(root)):
            await asyncio.sleep(0.01)
        ((session, _),) = inbox
        await channels.service.settled(session.session)

        for by in ("other", "clerk", "root"):
            assert len(await hub.inbox(root)) == 1
            await channels.approve(answered, session, by)
        assert (await channels.service.settled(session.session))["status"] == "completed"
        actors = [event.actor for event in await hub.events(root, session.session) if event.type == "question.answered"]
    assert (actors, shop.orders) == (["root"], [("A-17", 3)])


@pytest.mark.parametrize("channel", ["ag-ui", "a2a"])
async def test_a_stream_whose_token_is_revoked_says_so_and_tells_nothing_more(monkeypatch, channel):
    monkeypatch.setattr(auth, "RECHECK_SECONDS", 0)
    stall, revoked = Stall("read"), []

    async def access(given):
        return None if revoked else await identify(given)

    agent = Agent(Scripted(call("stall"), "Secret."), name="buyer", tools=[stall.tool], store=":memory:")
    async with serving_http(agent, access) as service:
        reading = asyncio.create_task(Channels(service).begin(channel))
        await stall.entered.wait()
        await until(lambda: service.hub._subscriptions)
        revoked.append(True)
        stall.release.set()
        heard = await reading
    assert ("no longer valid" in str(heard[-1]), "Secret" in str(heard)) == (True, False)
