"""After a prune an id is free again. Whoever still reads the old session sees nothing of the new one."""

import asyncio

import pytest

from tests.support.http_service import CALLERS, bearer, serving_http
from tests.support.shop import until
from tierline import Agent, Hub
from tierline.channels.hub.runner import BufferedDeltas
from tierline.core import events as e
from tierline.core.errors import NotFoundError
from tierline.foundation.stores import open_store
from tierline.orchestration.admin.retention import erase_session, hold_lease
from tierline.testing import Scripted

CLERK, OTHER, _, ROOT = CALLERS.values()


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path / "runs.db")


@pytest.fixture
async def hub(store):
    async with Hub(Agent(Scripted(lambda history: f"You said: {history[-1].text}"), store=store)) as hub:
        yield hub


async def say(hub, caller, *texts, session="s"):
    for text in texts:
        await hub.send(caller, session, text)
        _ = [event async for event in hub.follow(caller, session)]
    await until(lambda: not hub.runner._running)


async def remove(store, session="s"):
    async with hold_lease(store, session, force=True) as lease:
        await store.remove(lease)


async def caught_up(hub, caller=CLERK):
    """A stream that has been given all there is, and has not been asked for more."""
    stream = hub.follow(caller, "s", until="never")
    while (await anext(stream)).type != "run.finished":
        pass
    return stream


@pytest.mark.parametrize(("reader", "successor"), [(CLERK, OTHER), (CLERK, CLERK), (ROOT, OTHER)])
@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.slow
async def test_a_stream_ends_when_its_id_is_used_again(hub, store, reader, successor, turns):
    await say(hub, CLERK, "Hello")
    stream = await caught_up(hub, reader)

    await remove(store)
    await say(hub, successor, *["Secret"] * turns)

    assert [event async for event in stream] == []


async def test_a_stream_ends_when_a_fork_of_its_session_takes_the_id(hub, store):
    await say(hub, CLERK, "Hello")
    await hub.fork(CLERK, "s", 1, id="copy")
    await say(hub, CLERK, "One", "Two", session="copy")
    stream = await caught_up(hub)

    await remove(store)
    await hub.fork(CLERK, "copy", id="s")

    assert [event async for event in stream] == []


async def test_a_stream_ends_with_the_erasure_of_its_session(hub, store):
    await say(hub, CLERK, "Hello")
    stream = await caught_up(hub)

    await erase_session(store, "s", by="root", reason="Asked for")

    assert [event.type async for event in stream] == ["session.erased"]


async def test_a_live_event_of_a_later_session_is_not_shown(hub, store):
    await say(hub, CLERK, "Hello")
    stream = await caught_up(hub)

    await remove(store)
    store.announce("s", e.ToolProgress("Secret"))

    assert [event async for event in stream] == []


async def test_the_draft_of_a_later_session_is_not_shown(hub, store, monkeypatch):
    await say(hub, CLERK, "Hello")
    journal = await hub.reader(CLERK, "s")

    await remove(store)
    await say(hub, OTHER, "Secret")
    monkeypatch.setattr(
        hub.runner, "buffered_deltas", lambda session: {"": BufferedDeltas(99, [e.TextDelta("Secret", "agent")])}
    )

    with pytest.raises(NotFoundError, match="removed"):
        await anext(hub.batches(CLERK, journal, 0, "never"))


@pytest.mark.parametrize("protocol", ["rest", "ag-ui"])
async def test_an_http_stream_ends_with_an_error_when_its_id_is_used_again(store, protocol):
    release = asyncio.Event()

    class Waiting(Scripted):
        async def reply(self, request, listener):
            if request.messages[-1].text == "Wait":
                await release.wait()
            return await super().reply(request, listener)

    async with serving_http(Agent(Waiting(lambda history: history[-1].text), store=store)) as service:
        await service.hub.send(CLERK, "s", "Wait")
        if protocol == "rest":
            opening = service.http.get(f"{service.url}/v1/sessions/s/events?until=never", headers=bearer("root"))
        else:
            body = {"threadId": "s", "runId": "r", "messages": []}
            opening = service.http.post(f"{service.url}/ag-ui", json=body, headers=bearer("root"))
        async with opening as reply:
            await reply.content.readline()
            await remove(store)
            release.set()
            await service.hub.send(OTHER, "s", "Secret")
            rest = await reply.text()

    assert "Secret" not in rest
    assert "It was removed" in rest
