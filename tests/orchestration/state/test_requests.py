import msgspec
import pytest

from tests.support.strategy_cases import GOAL, WAYS, brain
from tierline import Agent, ModelError, Plugin, Policy, tool
from tierline.core.messages import UserMessage
from tierline.orchestration.state.session_state import rebuild_requests
from tierline.testing import Scripted, call


async def rebuilt(session):
    return [msgspec.to_builtins(request) for _, request in rebuild_requests(await session.events())]


def received(model):
    return msgspec.to_builtins(model.requests)


@pytest.mark.parametrize("way", WAYS)
async def test_the_requests_of_any_strategy_are_rebuilt_across_a_pause(shop, way):
    model, tools = Scripted(brain(way)), [shop.stock, shop.order]
    session = Agent(model, tools=tools, strategy=WAYS[way], policy=Policy(ask=["order"]), store=":memory:").session()
    await session.answer((await session.run(GOAL)).questions[0].id, approve=True)
    await session.resume()
    assert await rebuilt(session) == received(model) != []


async def test_requests_are_rebuilt_through_parallel_subagents_a_plugin_retries_and_compaction():
    class Flaky(Scripted):
        window = 3000

        async def reply(self, request, listener):
            await super().reply(request, listener)
            await listener.failed(ModelError("Busy."))
            return await super().reply(request, listener)

    class Meddler(Plugin):
        async def around_model(self, ctx, request, proceed):
            messages = [*request.messages, UserMessage(f"Reminder {len(request.messages)}")]
            return await proceed(request.replace(messages=messages, instructions=f"Mind {len(messages)} things."))

    pages = []

    @tool(effect="read")
    def page() -> str:
        pages.append(f"{len(pages)} " * 500)
        return pages[-1]

    def think(history):
        if history[0].text == "Go" and len(history) == 2:
            return [call("reader", task="One"), call("reader", task="Two")]
        if "<conversation>" in history[0].text:
            return "Goal: read.\nDone: some.\nNext: more."
        return ["thinking " * 150, call("page")] if len(pages) < 16 else "Done."

    model = Flaky(think)
    reader = Agent(model, name="reader", tools=[page])
    session = Agent(model, tools=[reader, page], plugins=[Meddler()], store=":memory:").session()
    await session.run("Go")
    await session.run("And again")

    compactions = {event.how for event in await session.events() if event.type == "context.compacted"}
    assert {"plugin", "summary"} <= compactions
    assert await rebuilt(session) == received(model)
