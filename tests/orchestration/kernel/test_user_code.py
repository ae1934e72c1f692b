"""No tool, workflow, plugin or slip of type may hang a run, end its process or ruin its session."""

import asyncio
import gc
import itertools
import subprocess
import sys
from dataclasses import dataclass

import pytest

from tests.support.shop import results
from tierline import Agent, Budget, Context, Plugin, Policy, tool, workflow
from tierline.core import limits
from tierline.core.messages import Reply, Usage
from tierline.core.store import InboxMessage
from tierline.testing import Scripted, call


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(limits, "CANCEL_GRACE", 0.05)


@pytest.mark.parametrize("effect", ["read", "write"])
@pytest.mark.parametrize("in_a_task", [False, True])
async def test_a_tool_that_swallows_its_cancellation_is_closed(effect, in_a_task):
    before = asyncio.all_tasks()

    async def poll():
        while True:
            try:
                await asyncio.sleep(0.01)
            except BaseException:
                continue

    async def start():
        await (asyncio.gather(poll()) if in_a_task else poll())

    model = Scripted(call("start"), "Done.")
    result = await Agent(model, tools=[tool(start, effect=effect, timeout=0.02)], store=":memory:").run("Go")

    assert (result.status, "timed out" in results(model)[0]) == ("completed", True)
    assert asyncio.all_tasks() == before
    gc.collect()  # Nothing of it runs again.


async def test_a_workflow_that_retries_through_a_pause_still_pauses_and_goes_on(shop):
    @workflow
    async def stubborn(ctx: Context, goal: str):
        for attempt in itertools.count():
            try:
                return await ctx.call(f"buy {attempt}", shop.order, sku="A")
            except BaseException:
                continue
        return None

    session = Agent(Scripted(), strategy=stubborn, policy=Policy(ask=["order"]), store=":memory:").session()
    assert (await session.run("Go")).status == "waiting"
    await session.answer("q1", True)
    assert ((await session.resume()).status, shop.orders) == ("completed", [("A", 1)])


async def test_a_plugin_that_swallows_its_cancellation_does_not_hold_the_session():
    release = asyncio.Event()

    class Deaf(Plugin):
        async def instructions(self, ctx):
            while not release.is_set():
                try:
                    await release.wait()
                except asyncio.CancelledError:
                    continue

    result = await Agent(Scripted("Hi"), plugins=[Deaf()], budget=Budget(seconds=0.02), store=":memory:").run("Go")

    release.set()
    assert result.status == "limit"


class Fatal(BaseException):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize("where", ["body", "task", "map", "record", "thread"])
@pytest.mark.parametrize("error", [SystemExit(2), Fatal()], ids=["exit", "other"])
async def test_an_exit_in_a_workflow_fails_its_run_and_nothing_else(where, error):
    def leave(*_):
        raise error

    async def leave_async(*_):
        leave()

    @workflow
    async def flow(ctx: Context, goal: str):
        ways = {
            "body": leave_async,
            "task": lambda: asyncio.gather(leave_async()),
            "map": lambda: ctx.map("all", leave_async, [1]),
            "record": lambda: ctx.record("value", leave),
            "thread": lambda: asyncio.to_thread(leave),
        }
        await ways[where]()

    result = await Agent(Scripted(), strategy=flow, store=":memory:").run("Go")

    assert (result.status, type(error).__name__ in result.error) == ("failed", True)


async def test_an_exit_in_a_task_of_a_tool_is_its_error():
    async def parse():
        sys.exit(2)

    async def report():
        async with asyncio.TaskGroup() as group:
            group.create_task(parse())

    await Agent(model := Scripted(call("report"), "Done."), tools=[report], store=":memory:").run("Go")

    assert results(model) == ["Error: SystemExit: 2"]


@pytest.mark.parametrize(
    "hook", ["instructions", "prepare_input", "prepare_call", "around_tool", "around_model", "on_event"]
)
async def test_an_exit_in_a_plugin_ends_no_process(hook, shop):
    async def leave(*_):
        sys.exit(2)

    plugin = type("Leaving", (Plugin,), {hook: leave})()
    model = Scripted(call("order", sku="A"), "Done.")

    result = await Agent(model, tools=[shop.order], plugins=[plugin], store=":memory:").run("Go")

    assert result.status == ("completed" if hook in ("prepare_call", "around_tool", "on_event") else "failed")


@dataclass
class Page:
    rows: object


def failing_rows():
    yield 1
    raise ConnectionError("the cursor was closed")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda: itertools.repeat("row" * 1000), "the limit is 10,000,000"),
        (lambda: {"page": Page(itertools.repeat("row" * 1000))}, "the limit is 10,000,000"),
        (lambda: [["row" * 1000] * 100_000] * 100_000, "the limit is 10,000,000"),
        (lambda: failing_rows(), "the cursor was closed"),
        (lambda: (number for number in range(3)), "[0,1,2]"),
        (lambda: {"text": "語" * 4_000_000}, "語語語"),
    ],
)
async def test_a_result_is_measured_before_it_is_converted(make, told, is_async):
    async def look():
        return make()

    model = Scripted(call("look"), "Done.")
    await Agent(model, tools=[tool(look if is_async else make, name="look", effect="read")], store=":memory:").run("Go")

    assert told in results(model)[0]


async def test_what_could_not_be_read_back_is_never_written(shop):
    model = Scripted(call("order", sku="A"), Reply("Done.", usage=Usage("many", 1)))
    session = Agent(model, tools=[shop.order], policy=Policy(ask=["order"]), store=":memory:").session()
    await session.run("Go")

    with pytest.raises(ValueError, match=r"cannot be recorded.*key"):
        await session.answer("q1", True, key=12345)
    await session.answer("q1", True)

    assert (await session.resume()).status == (await session.result()).status == "failed"


async def test_a_damaged_command_is_dropped_and_the_next_one_counts(shop):
    model = Scripted(call("order", sku="A"), "Done.")
    agent = Agent(model, tools=[shop.order], policy=Policy(ask=["order"]), store=":memory:")
    await agent.run("Go", session="s")
    await agent.store.post(
        "s", InboxMessage("question.answered", 1, "clerk", b'{"id":"q1","approve":true,"key":12345}')
    )

    await agent.session("s").answer("q1", False)

    assert ((await agent.session("s").resume()).status, shop.orders) == ("completed", [])


async def test_a_session_stops_growing_at_its_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SESSION_BYTES", 100_000)

    async def read(page: int):
        await asyncio.sleep(0)
        return "x" * 40_000

    model = Scripted([call("read", page=page) for page in range(20)], "Done.")
    session = Agent(model, tools=[tool(read, effect="read")], store=":memory:").session()

    result = await session.run("Read")

    outcomes = [event.outcome for event in await session.events() if event.type == "tool.finished"]
    assert (result.status, "the limit of 0.1 MB" in result.error, outcomes.count("ok")) == ("failed", True, 3)
    for command in (session.send, session.run):
        with pytest.raises(ValueError, match="Start another"):
            await command("More")


HOST = """
import asyncio, os, sys
from tierline import Agent, Caller, Context, Hub, workflow
from tierline.testing import Scripted

@workflow
async def flow(ctx: Context, goal: str):
    await asyncio.sleep(0.1 if goal == "fatal" else 0.5)
    return os._exit(9) if goal == "fatal" else goal

async def main():
    me = Caller("clerk")
    async with Hub(Agent(Scripted(), strategy=flow, store=sys.argv[1])) as hub:
        for goal in ("before", "fatal", "later"):
            await hub.send(me, goal, goal, key=goal)
        for goal in ("before", "fatal", "later"):
            _ = [event async for event in hub.follow(me, goal)]
            print((result := await hub.result(me, goal)).status, result.error or "")

asyncio.run(main())
"""


@pytest.mark.slow
def test_a_session_that_keeps_killing_its_host_is_set_aside_and_those_beside_it_are_not(tmp_path):
    command = [sys.executable, "-c", HOST, str(tmp_path / "runs.db")]
    starts = [subprocess.run(command, capture_output=True, text=True) for _ in range(limits.MAX_CRASHES + 1)]

    before, fatal, later = starts[-1].stdout.splitlines()
    assert [start.returncode for start in starts] == [9] * limits.MAX_CRASHES + [0]
    assert (before.strip(), later.strip()) == ("completed", "completed")
    assert fatal.startswith("failed This session was set aside: its process stopped 4 times in a row")
