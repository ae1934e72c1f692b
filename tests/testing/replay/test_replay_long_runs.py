"""Replays of sessions with signals, background calls, retries and undo."""

import asyncio
import random
from datetime import UTC, datetime, timedelta
from importlib import import_module
from pathlib import Path

import msgspec
import pytest

from tests.support import released_failures
from tests.support.shop import Shop, Stall
from tierline import Agent, Context, ModelError, Policy, Reply, ToolError, tool, workflow
from tierline.core import limits
from tierline.core.errors import UsageError
from tierline.core.signals import StoredSignal
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.orchestration.session_client import SessionClient
from tierline.orchestration.signals import mailbox_address, new_signal
from tierline.testing import Scripted, call, replay
from tierline.testing.replay.sequencer import ReplaySequencer

DAY = timedelta(days=1)


@pytest.fixture(autouse=True)
def no_stalls(monkeypatch):
    """A replay that had to release a result out of turn would pass, but only after seconds."""
    monkeypatch.setattr(ReplaySequencer, "release_out_of_turn", lambda self: False)
    monkeypatch.setattr(import_module("tierline.testing.replay.runner"), "MAX_STALLS", 2)


def agent_of(function, **settings):
    return Agent(Scripted(), strategy=workflow(function, name="flow", **settings), store=":memory:")


def headline(file, agent):
    with pytest.raises(AssertionError) as raised:
        replay(file, agent)
    return str(raised.value).removeprefix(f"{file}: ").splitlines()[0]


def seller(stall=None, name="paid", timeout=DAY, output=int):
    async def flow(ctx: Context, goal: str):
        paid, _ = await asyncio.gather(
            ctx.wait("payment", name, output=output, timeout=timeout), ctx.call("pack", (stall or released()).tool)
        )
        return paid

    return agent_of(flow)


def released():
    stall = Stall()
    stall.release.set()
    return stall


@pytest.mark.parametrize("way", ["early", "in a pause", "meanwhile", "mailbox", "wrong type", "timeout", "cancel"])
async def test_a_signal_replays_however_it_came(way, export):
    stall = Stall() if way == "meanwhile" else released()
    timeout = 0.01 if way == "timeout" else DAY
    session = seller(stall, timeout=timeout).session()
    if way == "early":
        await session.signal("paid", 5)
    if way == "mailbox":
        await post_to_mailbox(session, new_signal("paid", 5, None))
    running = asyncio.create_task(session.run("Go"))
    if way == "meanwhile":
        await stall.entered.wait()
        await session.signal("other", 1)
        await session.signal("paid", 5)
        stall.release.set()
    result = await running
    if way == "cancel":
        await session.cancel()
    if way == "wrong type":
        await SessionClient(session._store, session.id).signal("paid", "much")
        await session.resume()
    if result.status == "waiting":
        await session.signal("paid", 5)
        result = await session.resume()
    file = await export(session)

    replay(file, seller(untouched := Stall(), timeout=timeout))

    assert (result.status, result.output, untouched.runs) == ("completed", None if way == "timeout" else 5, 0)
    for changed in (seller(name="settled", timeout=timeout), seller(timeout=2 * DAY), seller(timeout=None)):
        assert headline(file, changed).startswith("The wait at run1/turn1/payment differs")


async def test_a_signal_that_was_kept_during_a_run_is_still_in_time_months_later(export, monkeypatch):
    deadline = datetime.now(UTC) + DAY

    def make(stall):
        async def flow(ctx: Context, goal: str):
            await ctx.call("pack", stall.tool)
            return await ctx.wait("payment", "paid", timeout=deadline)

        return agent_of(flow)

    session = make(stall := Stall()).session()
    running = asyncio.create_task(session.run("Go"))
    await stall.entered.wait()
    await session.signal("paid", 5)
    stall.release.set()
    assert (await running).output == 5

    class Later(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + 90 * DAY

    for module in ("orchestration.journal", "testing.replay.runner"):
        monkeypatch.setattr(import_module(f"tierline.{module}"), "datetime", Later)
    replay(await export(session), make(Stall()))


async def post_to_mailbox(session, signal):
    payload = msgspec.json.encode(signal)
    stored = StoredSignal(signal.key, mailbox_address(None, signal.name), None, "bank", payload, signal.expires)
    await session._store.signals.add(stored, signal.sent)


def busy_desk(chance, background=True):
    """With `chance`, each tool and each reply takes a random number of turns of the event loop."""

    async def dawdle():
        assert chance, "A replay ran this."
        for _ in range(chance.choice([0, 3, 10, 30, 100])):
            await asyncio.sleep(0)

    @tool(effect="read", background=background, untrusted=True)
    async def fetch(page: int) -> str:
        await dawdle()
        return f"page {page}"

    @tool(background=True)
    async def refund(order: int) -> str:
        await dawdle()
        return "Refunded."

    @tool(effect="read")
    async def look(step: int) -> int:
        await dawdle()
        return step

    @workflow(background=True)
    async def collect(ctx: Context) -> int:
        await ctx.call("look", look, step=0)
        return await ctx.wait("payment", "paid")

    async def research(history):
        await dawdle()
        return call("fetch", page=9) if len(history) == 1 else "Found."

    async def brain(history):
        await dawdle()
        if not any(isinstance(message, Reply) for message in history):
            return [call("fetch", page=1), call("researcher", task="Look"), call("collect"), call("refund", order=1)]
        if chance.random() < 0.05:
            raise ModelError("Overloaded.", kind="transport")
        return call("look", step=len(history)) if len(history) < 16 and chance.random() < 0.5 else "So far."

    async def instructions(ctx: Context) -> str:
        if chance:  # A result may come after the loop has read its inbox, and before it asks the model.
            await dawdle()
        return "Be brief."

    researcher = Agent(Scripted(research), name="researcher", tools=[fetch]).as_tool(background=True)
    tools = [fetch, refund, look, collect, researcher]
    return Agent(
        Scripted(brain), instructions=instructions, tools=tools, policy=Policy(ask=["refund"]), store=":memory:"
    )


@pytest.mark.parametrize("seed", range(6))
async def test_background_results_replay_wherever_they_arrived_and_across_runs(seed, export):
    chance = random.Random(seed)
    session = busy_desk(chance).session()
    running = asyncio.create_task(session.run("Go"))
    for _ in range(chance.randrange(20, 300)):
        await asyncio.sleep(0)
    await session.send("Hello?")
    result = await running
    while result.status != "completed":
        if result.questions and chance.random() < 0.5:
            await session.answer(result.questions[0], chance.random() < 0.5)
        if result.waiting_for and chance.random() < 0.5:
            await session.signal("paid", 5)
        result = await (session.run("Any news?") if chance.random() < 0.4 else session.resume())
    fork = await session.fork(chance.randrange(10, len(await session.events())))
    await fork.resume()

    for each in (session, fork):
        replay(await export(each), busy_desk(None))

    assert "run1/turn1/call" in headline(await export(session), busy_desk(None, background=False))


def counter(retries, failures=()):
    errors = iter(failures)

    @tool(effect="read", retries=retries)
    async def count() -> int:
        if error := next(errors, None):
            raise error
        return 7

    async def flow(ctx: Context, goal: str):
        counts = await ctx.map("all", lambda ctx, _: ctx.call("count", count), [1], return_exceptions=True)
        return str(counts[0])

    return agent_of(flow)


async def test_retries_and_reopened_steps_replay_with_no_backoff(export, monkeypatch):
    monkeypatch.setattr(limits, "RETRY_DELAY", 0)
    session = counter(2, [OSError("down")] * 4).session()
    outputs = [(await session.run("Go")).output, (await session.resume(retry_failed=True)).output]
    monkeypatch.setattr(limits, "RETRY_DELAY", 1000)
    file = await export(session)

    replay(file, counter(2))

    assert outputs == ["OSError: down", "7"]
    assert "is tool.retrying at run1/turn1/all.0.count. Now: tool.finished" in headline(file, counter(1))


def undoer(shop, *, by_itself, has_hook=True):
    @tool
    def cancel(sku: str, result: str) -> None:
        shop.orders.remove((sku, 1))

    order = tool(shop.order, undo=cancel) if has_hook else shop.order

    async def flow(ctx: Context, goal: str):
        for sku in ctx.deps["skus"]:
            await ctx.call(sku, order, sku=sku)
        if by_itself:
            raise ToolError("The carrier refused.")
        await ctx.wait("payment", "paid")

    strategy = workflow(flow, undo_on_failure=by_itself)
    return Agent(Scripted(), strategy=strategy, policy=Policy(ask=["cancel"]), store=":memory:")


@pytest.mark.parametrize("by_itself", [False, True])
async def test_an_undo_replays_with_no_hook_and_differs_once_its_hook_is_gone(by_itself, shop, export):
    deps = {"skus": ["A", "B"]}
    session = undoer(shop, by_itself=by_itself).session()
    result = await session.run("Go", deps=deps)
    if not by_itself:
        result = await session.undo(deps=deps)
    while result.questions:
        await session.answer(result.questions[0], True)
        result = await session.resume(deps=deps)
    file = await export(session)

    replay(file, undoer(Shop(), by_itself=by_itself), deps=deps)

    assert ([item.status for item in result.undo], shop.orders) == (["undone", "undone"], [])
    with pytest.raises(AssertionError, match=r"The undo at \S+/%undo1 differs"):
        replay(file, undoer(Shop(), by_itself=by_itself, has_hook=False), deps=deps)
    with pytest.raises(UsageError, match="Give replay deps="):
        replay(file, undoer(Shop(), by_itself=by_itself))


async def test_an_undo_or_a_retry_that_follows_a_crash_is_no_part_of_the_attempt_that_crashed(shop, export):
    def make():
        async def flow(ctx: Context, goal: str):
            await ctx.call("order", tool(shop.order, undo=lambda: None), sku="A")
            await ctx.map("all", lambda ctx, _: ctx.record("fail", lambda: 1 / 0), [1], return_exceptions=True)
            await ctx.wait("payment", "paid")

        return agent_of(flow)

    session = make().session()
    await session.run("Go")
    undone, retried = [await session.fork(len(await session.events()) - 1) for _ in range(2)]
    await undone.undo()
    await retried.resume(retry_failed=True)

    for each in (undone, retried):
        replay(await export(each), make())


async def test_a_session_that_outlived_a_bad_deploy_replays_on_the_code_that_was_put_back(shop, export):
    def version(key):
        async def flow(ctx: Context, goal: str):
            await ctx.call(key, shop.order, sku="A")
            return await ctx.wait("payment", "paid")

        return Agent(Scripted(), strategy=workflow(flow), store=store)

    store = InMemoryStore()
    await version("order").run("Go", session="s")
    failed = await version("buy").session("s").resume()
    session = version("order").session("s")
    await session.signal("paid", 5)
    await session.resume()

    replay(file := await export(session), version("order"))

    assert (failed.cause, "Now: tool.requested at run1/turn1/buy" in headline(file, version("buy"))) == ("code", True)


@pytest.mark.parametrize("name", released_failures.NAMES)
def test_an_export_of_the_release_replays_though_its_code_had_failed_it(name):
    file = Path(__file__).parents[2] / f"fixtures/failures-06fc7a2/{name}.jsonl"

    replay(file, released_failures.agent(name))

    if name not in ("bug", "raised"):
        assert headline(file, released_failures.agent(name, is_changed=True))
