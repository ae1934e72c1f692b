"""A user's unread replies hold a bounded amount of memory, and cost nobody else anything."""

import asyncio
import json
import socket
import tracemalloc
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from tests.support.http_service import CALLERS, bearer, serving_http, token
from tests.support.shop import until
from tierline import Agent, Hub
from tierline.channels.http import middleware
from tierline.channels.http.view_changes import ViewChangeEncoder
from tierline.channels.hub.journal_reader import PAGE_BYTES
from tierline.channels.limits import asgi, memory_quota
from tierline.channels.limits.memory_quota import FREE_BYTES, MemoryClaim, MemoryQuota, MemoryQuotaError
from tierline.testing import Scripted

CLERK = CALLERS["clerk"]
LARGE = "word " * 1_600_000  # More than the buffers of a socket take.
A2A_TASK = {"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": "s:2"}}


@pytest.fixture
async def service(tmp_path, monkeypatch):
    monkeypatch.setattr(middleware, "QUOTA_BYTES", 20 << 20)
    async with serving_http(Agent(Scripted(lambda history: "Read."), store=tmp_path / "runs.db")) as service:
        await service.hub.send(CLERK, "s", LARGE)
        _ = [event async for event in service.hub.follow(CLERK, "s")]
        yield service


@pytest.fixture
def stall(service):
    """Sends a request whose reply is never read."""
    with ExitStack() as stack:

        def stall(path, body=None):
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect(("127.0.0.1", urlsplit(service.url).port))
            content = json.dumps(body) if body else ""
            lines = [
                f"{'POST' if body else 'GET'} {path} HTTP/1.1",
                "Host: localhost",
                f"Authorization: Bearer {token('clerk')}",
                "A2A-Version: 1.0",
                "Content-Type: application/json",
                f"Content-Length: {len(content)}",
            ]
            client.sendall("\r\n".join([*lines, "", content]).encode())

        yield stall


def quota_of(service):
    app = service.app.middleware_stack
    while not isinstance(app, middleware.AccessMiddleware):
        app = app.app
    return app._quotas["clerk"]


async def read_all(service, by="clerk"):
    async with service.http.get(f"{service.url}/v1/sessions/s/events", headers=bearer(by)) as reply:
        lines = (await reply.read()).splitlines()
    return [json.loads(line[6:])["seq"] for line in lines if line.startswith(b"data: ")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/sessions/s/events?until=never", None),
        ("/v1/sessions/s/events?until=never&view=true", None),
        ("/ag-ui", {"threadId": "s", "runId": "r", "messages": []}),
        ("/a2a/agent", A2A_TASK),
    ],
    ids=["rest", "view", "ag-ui", "a2a"],
)
async def test_stalled_readers_wait_for_room_and_another_user_does_not(service, stall, monkeypatch, path, body):
    monkeypatch.setattr(asgi, "CROWDED_STALL_SECONDS", 60)
    await service.post("/a2a/agent", {})  # It loads the SDK.
    tracemalloc.start()
    try:
        for _ in range(20):
            stall(path, body)
        await until(lambda: quota_of(service).memory.waiting == 19)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert held < 8 * len(LARGE)
    assert await read_all(service, by="root")


@pytest.mark.slow
async def test_a_stalled_reader_gives_way_to_one_that_reads(service, stall, monkeypatch):
    monkeypatch.setattr(asgi, "CROWDED_STALL_SECONDS", 0.5)
    await service.get("/v1/me")
    stall("/v1/sessions/s/events?until=never")
    await until(lambda: quota_of(service).memory._held)

    assert await read_all(service) == [event.seq for event in await service.hub.events(CLERK, "s")]
    await until(lambda: not quota_of(service).open)


@pytest.mark.slow
async def test_a_reader_that_takes_nothing_for_long_is_dropped(service, stall, monkeypatch):
    monkeypatch.setattr(asgi, "CROWDED_STALL_SECONDS", 0.1)
    monkeypatch.setattr(asgi, "STALL_SECONDS", 0.5)
    await service.get("/v1/me")
    stall("/v1/sessions/s/events?until=never")
    await until(lambda: quota_of(service).open)

    await until(lambda: not quota_of(service).open)

    assert not service.hub._subscriptions


@pytest.mark.slow
async def test_a_large_reply_is_refused_while_others_are_unread(service, stall):
    agent = Agent(Scripted(LARGE), name="talker")
    service.hub.add(agent)
    await service.post("/v1/sessions/t/messages", {"text": "Go", "agent": "talker"})
    _ = [event async for event in service.hub.follow(CLERK, "t")]
    stall("/v1/sessions/t")
    await until(lambda: quota_of(service).memory.unsent)

    statuses = [(await service.get("/v1/sessions/t", by=name))[0] for name in ("clerk", "root")]

    assert statuses == [429, 200]


@pytest.mark.slow
async def test_a_long_session_comes_in_pages_with_each_event_once(tmp_path):
    async with Hub(Agent(Scripted(lambda history: "Read."), store=tmp_path / "runs.db")) as hub:
        for _ in range(12):
            await hub.send(CLERK, "s", "a" * (PAGE_BYTES // 4))
            _ = [event async for event in hub.follow(CLERK, "s")]

        batches = [batch async for batch in hub.batches(CLERK, "s", 0, "pause")]

        assert [event for batch in batches for event in batch] == await hub.events(CLERK, "s")
        assert max(sum(len(getattr(event, "text", "")) for event in batch) for batch in batches) <= PAGE_BYTES


@pytest.mark.slow
async def test_a_view_is_charged_for_a_message_until_the_model_has_it(service):
    async def held_at(seq):
        claim = MemoryClaim(MemoryQuota(1 << 30))
        view = ViewChangeEncoder(await service.hub.reader(CLERK, "s", claim))
        await view.skip_to(seq)
        await view.claim_memory()
        return sum(claim.quota._held.values())

    seqs = {event.type: event.seq for event in await service.hub.events(CLERK, "s")}

    assert await held_at(seqs["input.received"]) >= len(LARGE)
    assert await held_at(seqs["input.delivered"]) == 0


async def test_the_oldest_claim_never_waits_and_the_next_gets_what_it_frees():
    quota = MemoryQuota(4 * FREE_BYTES)
    oldest = MemoryClaim(quota)
    later = MemoryClaim(quota)
    await oldest.hold("page", 2 * FREE_BYTES)
    await later.hold("page", 2 * FREE_BYTES)

    growing = asyncio.create_task(later.hold("more", FREE_BYTES))
    await oldest.hold("more", 9 * FREE_BYTES)
    await until(lambda: quota.waiting)
    oldest.release()

    await growing


async def test_a_claim_that_finds_no_room_gives_up(monkeypatch):
    monkeypatch.setattr(memory_quota, "WAIT_SECONDS", 0)
    quota = MemoryQuota(2 * FREE_BYTES)
    await MemoryClaim(quota).hold("page", 2 * FREE_BYTES)

    with pytest.raises(MemoryQuotaError):
        await MemoryClaim(quota).hold("page", 2 * FREE_BYTES)


@pytest.mark.parametrize(("unsent", "pieces"), [(0, 64), (3 * FREE_BYTES, 0)])
async def test_a_large_event_goes_out_in_pieces_or_ends_its_stream_if_too_much_is_unread(unsent, pieces):
    quota = MemoryQuota(8 * FREE_BYTES)
    quota.unsent = unsent
    sent = []

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent.append(message)

    async with asgi.enforce_request_limits({"method": "GET", "headers": []}, receive, send, MemoryClaim(quota), 1) as (
        _,
        reply,
    ):
        await reply({"type": "http.response.body", "body": bytes(4 * FREE_BYTES), "more_body": True})
        await asyncio.sleep(0.01)
        assert pieces

    assert (len(sent), quota.unsent) == (pieces, unsent)
