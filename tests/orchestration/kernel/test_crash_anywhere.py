"""The test of the kernel: an approval inside a composite, inside one of two parallel subagents, across any crash."""

import asyncio
import itertools
from collections import Counter

import pytest

from tests.support.crashes import CrashingStore, nth
from tierline import Agent, Context, Policy, TierlineError, ToolError, tool
from tierline.foundation.stores import open_store
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow

WRITES = {"reserve", "charge", "ship", "note", "audit"}


def brain(history):
    """One server plays all three agents, and tells them apart by their tasks."""
    done = [message for message in history if hasattr(message, "call_id")]
    script = {
        "Fulfil order 7": [[call("buyer", task="Buy"), call("clerk", task="File")], "All done."],
        "Buy": [call("checkout", order=7), "Bought."],
        "File": [[call("look"), call("note")], call("audit"), "Filed."],
    }[history[0].text]
    turn = len(history) - len(done) - 1
    return script[turn]


class World:
    def __init__(self, server, store):
        self.effects, self.server, self.store = Counter(), server, store

    def write(self, name):
        async def act() -> str:
            await asyncio.sleep(0)
            self.effects[name] += 1
            await asyncio.sleep(0)
            return f"{name} done"

        return tool(act, name=name)

    def session(self):
        """A new agent, as a new process would build it."""

        @tool(effect="read")
        async def look() -> str:
            return "seen"

        @tool(effect="composite")
        async def checkout(ctx: Context, order: int) -> list[str]:
            outcomes = [await ctx.record("receipt", lambda: f"R-{order}")]
            for name in ("reserve", "charge", "ship"):
                try:
                    outcomes.append(await ctx.call(name, self.write(name)))
                except ToolError as error:
                    outcomes.append(error.outcome)
            return outcomes

        buyer = Agent(self.server.model(), name="buyer", tools=[checkout])
        clerk = Agent(self.server.model(), name="clerk", tools=[look, self.write("note"), self.write("audit")])
        lead = Agent(self.server.model(), tools=[buyer, clerk], policy=Policy(ask=["charge"]), store=self.store)
        return lead.session("order-7")

    async def carry_on(self):
        """Do what an operator would, until the run completes or the process dies."""
        session = self.session()
        while not self.store.crashed:
            if not any(event.type == "input.received" for event in await session.events()):
                await session.run("Fulfil order 7")
            elif questions := await session.questions():
                assert [(question.tool, question.cause) for question in questions] == [("charge", "policy")]
                assert questions[0].path == "run1/turn1/call0/buyer/turn1/call0/charge"
                assert self.effects["charge"] == 0
                try:
                    await session.answer(questions[0].id, approve=True, by="approver")
                except TierlineError:
                    assert self.store.crashed
            elif (await session.resume()).status == "completed":
                return


async def check(world):
    session = world.session()
    events = await session.events()
    outcomes = {event.tool: event.outcome for event in events if event.type == "tool.finished"}
    assert (await session.result()).output == "All done."
    assert world.server.rejections == []
    for name in WRITES:
        assert (outcomes[name], world.effects[name]) in {("ok", 1), ("unknown", 1), ("unknown", 0)}
    assert max(Counter(event.path for event in events if event.type == "tool.finished").values()) == 1
    assert [event.actor for event in events if event.type == "question.answered"] == ["approver"]
    return {name: world.effects[name] for name in WRITES if outcomes[name] == "unknown"}


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def empty_store(request, tmp_path):
    url, numbers = request.param == "postgres" and request.getfixturevalue("postgres_url"), itertools.count()

    async def empty():
        store = open_store(url or (tmp_path / f"{next(numbers)}.db" if request.param == "sqlite" else ":memory:"))
        await store.remove(await store.acquire("order-7", lambda: None))
        return CrashingStore(store)

    return empty


@pytest.mark.parametrize("keep", [True, False], ids=["just after each event", "just before each event"])
async def test_a_crash_at_every_boundary_repeats_no_write_and_leaves_every_request_valid(empty_store, keep):
    with StrictProvider(brain) as server:
        world = World(server, CrashingStore())
        await world.carry_on()
        assert await check(world) == {}
        places = Counter((event.type, event.path) for event in await world.session().events())
        boundaries = [(place, number) for place, count in places.items() for number in range(count)]

        in_doubt = set()
        for boundary in boundaries:
            store = await empty_store()
            world = World(server, store)
            store.crash_at(nth(*boundary), keep=keep)
            await world.carry_on()
            assert store.crashed, boundary
            store.restart()
            await world.carry_on()
            in_doubt |= (await check(world)).items()

    assert len(boundaries) > 60
    # The sweep did reach the moments that matter: each write started, and either not run yet or run and not recorded.
    assert in_doubt >= {(name, 0 if keep else 1) for name in WRITES}


@pytest.mark.parametrize("stride", [4, 5, 7])
async def test_a_process_that_keeps_crashing_still_gets_to_the_end(stride):
    with StrictProvider(brain) as server:
        world = World(server, CrashingStore())
        for _ in range(100):
            world.store.restart()
            last = len(await world.store.read("order-7")) + stride
            world.store.crash_at(lambda record, last=last: record.seq > last)
            await world.carry_on()
            if not world.store.crashed:
                break
        await check(world)
