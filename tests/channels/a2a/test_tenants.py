"""A2A keeps tenants apart, for the SDK's own client."""

import pytest
from a2a.utils import errors

from tests.support.a2a_client import output, peer, phase
from tests.support.http_service import serving_http
from tests.support.tenants import NORTH, SECRET, buyer, each_neighbour, identify, settled, stored


@pytest.fixture
async def service(shop):
    async with serving_http(buyer(shop), identify) as service:
        yield service


@each_neighbour
async def test_a_neighbours_task_and_context_are_as_none(service, neighbour):
    async with peer(service.url, "north-admin") as owner, peer(service.url, neighbour) as client:
        task = await owner.say(SECRET)
        await settled(service.hub, NORTH, task.context_id)
        before = await stored(service.hub.store, task.context_id)

        for request in (client.get, client.cancel, lambda task: client.say("no", to=task)):
            with pytest.raises(errors.TaskNotFoundError):
                await request(task)
        with pytest.raises(errors.InvalidRequestError if "approver" in neighbour else errors.TaskNotFoundError):
            await client.say("Mine", context=task.context_id)
        async with peer(service.url, neighbour, streaming=True) as subscriber:
            with pytest.raises(errors.TaskNotFoundError):
                await anext(subscriber.subscribe(task))
        assert [*(await client.list()).tasks, *(await client.list(context_id=task.context_id)).tasks] == []

        assert await stored(service.hub.store, task.context_id) == before
        assert output(await owner.say("yes", to=task)) == "Ordered."


async def test_one_message_id_starts_a_task_for_each_tenant(service):
    tasks = []
    for by in ("north-user", "south-user", "none-user"):
        async with peer(service.url, by) as client:
            tasks.append(await client.say(by, id="message-1"))

    assert [phase(task) for task in tasks] == ["input_required"] * 3
    assert [(await service.hub.store.summary(task.context_id)).tenant for task in tasks] == ["north", "south", None]
