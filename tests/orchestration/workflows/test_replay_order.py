"""A workflow takes the same turns on resume, and changed code is told from slow code, on any event loop."""

import asyncio
import contextvars
import time

import pytest
import uvloop

from tierline import Agent, Context, tool, workflow
from tierline.core import limits
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.testing import Scripted


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def run(request):
    with asyncio.Runner(loop_factory=request.param) as runner:
        yield runner.run
        assert "call_soon" not in vars(runner.get_loop())


@tool(effect="read")
async def quote(name: str, seconds: float = 0) -> str:
    await asyncio.sleep(seconds)
    return name


def session(function, store=None):
    return Agent(Scripted(), strategy=workflow(function, name="flow"), store=store or ":memory:").session("s")


async def in_tasks(work, depth):
    return (await asyncio.gather(in_tasks(work, depth - 1)))[0] if depth else await work


async def in_futures(work, depth):
    for _ in range(depth):
        work = asyncio.gather(work)
    await work
    return "A"


async def after_yields(work, depth):
    result = await work
    for _ in range(depth):
        await asyncio.sleep(0)
    return result


@pytest.mark.parametrize("deep", [in_tasks, in_futures, after_yields])
@pytest.mark.parametrize("delay", [0, 0.05])
def test_a_race_has_the_same_winner_however_deep_it_lies(run, deep, delay):
    winners = []

    async def flow(ctx: Context, goal: str):
        racing = [deep(ctx.call("a", quote, name="A"), 100), ctx.call("b", quote, name="B", seconds=delay)]
        winners.append([await one for one in asyncio.as_completed([*map(asyncio.create_task, racing)])])
        await ctx.confirm("ok", "Go on?")

    run((paused := session(flow)).run("go"))

    assert (run(paused.resume()).status, winners[1]) == ("waiting", winners[0])


def test_an_answer_that_is_slow_to_store_still_returns_before_a_later_result(run):
    winners, answering = [], []

    class SlowDisk(InMemoryStore):
        async def sync(self):
            synced.set()
            await asyncio.sleep(0.05)

    @tool(effect="read")
    async def late() -> str:
        answering.append(asyncio.create_task(paused.answer("q1", value="answer")))
        await synced.wait()
        return "result"

    async def flow(ctx: Context, goal: str):
        racing = [asyncio.create_task(ctx.ask("who", "Who?")), asyncio.create_task(ctx.call("late", late))]
        winners.append([await one for one in asyncio.as_completed(racing)])
        await ctx.confirm("ok", "Go on?")

    synced = asyncio.Event()
    run((paused := session(flow, SlowDisk())).run("go"))
    run(paused.resume())

    assert winners == [["answer", "result"]] * 2


async def by_gather(ctx, step):
    await asyncio.gather(step, ctx.call("other", quote, name="B"))


async def by_group(ctx, step):
    async with asyncio.TaskGroup() as group:
        group.create_task(step)


async def by_wait(ctx, step):
    await asyncio.wait([asyncio.create_task(step)])


async def by_map(ctx, step):
    await ctx.map("all", lambda ctx, item: step, [1])


def paused_and_renamed(run, wait):
    store = InMemoryStore()

    def release(key):
        async def flow(ctx: Context, goal: str):
            await wait(ctx, ctx.call(key, tool(quote, effect="write"), name="A"))
            await ctx.confirm("ok", "Go on?")

        return session(flow, store)

    run(release("old").run("go"))
    return run(release("new").resume())


@pytest.mark.parametrize("wait", [by_gather, by_group, by_wait, by_map])
def test_a_renamed_step_is_found_with_no_clock(run, wait, monkeypatch):
    monkeypatch.setattr(limits, "REPLAY_TIMEOUT", float("inf"))

    assert "it no longer makes its step 'old'" in paused_and_renamed(run, wait).error


def test_code_that_waits_for_something_else_for_ever_meets_the_limit(run, monkeypatch):
    async def beside_a_lock(ctx, step):
        other = asyncio.create_task(asyncio.Event().wait())
        await step
        other.cancel()

    monkeypatch.setattr(limits, "REPLAY_TIMEOUT", 0.05)

    assert "it no longer makes its step 'old'" in paused_and_renamed(run, beside_a_lock).error


@pytest.mark.parametrize("slow", ["sleep", "thread", "timeout", "executor", "foreign task"])
def test_slow_code_is_not_taken_for_changed_code(run, slow):
    async def flow(ctx: Context, goal: str):
        later = asyncio.create_task(ctx.call("later", quote, name="B", seconds=0.2))
        match slow:
            case "sleep":
                await asyncio.sleep(0.05)
            case "thread":
                await asyncio.to_thread(time.sleep, 0.05)
            case "timeout":
                await asyncio.wait([later], timeout=0.05)
            case "executor":
                await next(asyncio.as_completed([asyncio.get_running_loop().run_in_executor(None, time.sleep, 0.05)]))
            case "foreign task":
                async with asyncio.TaskGroup() as group:
                    group.create_task(asyncio.sleep(0.05), context=contextvars.Context())
        await ctx.call("sooner", quote, name="A")
        await later
        await ctx.confirm("ok", "Go on?")

    run((paused := session(flow)).run("go"))

    assert run(paused.resume()).status == "waiting"


def test_a_workflow_that_polls_without_sleeping_still_gets_its_results(run):
    async def flow(ctx: Context, goal: str):
        step = asyncio.create_task(ctx.call("a", quote, name="A"))
        while not step.done():
            await asyncio.sleep(0)
        return step.result()

    assert run(session(flow).run("go")).output == "A"


@pytest.mark.parametrize("fallback", [None, 0, 0.3])
def test_a_step_that_timed_out_does_so_again(run, fallback):
    async def flow(ctx: Context, goal: str):
        try:
            vendor = await asyncio.wait_for(ctx.call("slow", quote, name="A", seconds=0.15), 0.03)
        except TimeoutError:
            vendor = "nobody" if fallback is None else await ctx.call("other", quote, name="B", seconds=fallback)
        await ctx.confirm("ok", "Go on?")
        return vendor

    run((paused := session(flow)).run("go"))
    run(paused.answer("q1", True))

    assert run(paused.resume()).output == ("nobody" if fallback is None else "B")


def test_the_loop_still_takes_its_arguments_by_name(run):
    async def flow(ctx: Context, goal: str):
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        loop.call_later(
            delay=0, callback=lambda: loop.call_at(when=0, callback=lambda: loop.call_soon(callback=done.set))
        )
        return await loop.create_task(coro=done.wait())

    assert run(session(flow).run("go")).output is True
