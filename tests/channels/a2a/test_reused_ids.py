from contextlib import aclosing

import pytest

from tests.channels.hub.test_reused_ids import OTHER, remove
from tests.support.a2a_client import peer
from tests.support.http_service import serving_http
from tests.support.shop import until
from tierline import Agent, Policy
from tierline.foundation.stores import open_store
from tierline.testing import Scripted, call


async def test_an_a2a_subscription_ends_with_an_error_when_its_id_is_used_again(tmp_path, shop):
    store = open_store(tmp_path / "runs.db")
    model = Scripted(lambda history: call("order", sku=history[-1].text, units=1))
    agent = Agent(model, tools=[shop.order], policy=Policy(ask=["order"]), store=store)
    async with serving_http(agent) as service, peer(f"{service.url}/a2a/agent", streaming=True) as client:
        first, *_ = [event async for event in client.stream("Hello", context="s")]
        await until(lambda: not service.hub.runner._running)
        async with aclosing(client.subscribe(first.task)) as updates:
            await anext(updates)
            await remove(store)
            await service.hub.send(OTHER, "s", "Secret")

            with pytest.raises(Exception, match="It was removed"):
                await anext(updates)
