"""Hosted sessions that failed because of their code go on by themselves, and no others do."""

import asyncio

import pytest

from tests.support.deploys import SALE, Warehouse, payment, reserve, step
from tierline import Agent, Caller, Hub, ToolError
from tierline.channels.hub import code_recovery
from tierline.channels.hub.code_recovery import CodeFailureRecovery
from tierline.stores import InMemoryStore
from tierline.testing import Scripted

CLERK = Caller("clerk")
RENAMED = [reserve("hold"), payment(), step("ship")]


@pytest.fixture
def store():
    return InMemoryStore()


async def until_status(store, status, id="s"):
    async with asyncio.timeout(30):
        while (found := await store.summary(id)).status != status or found.due or await store.held(id):
            await asyncio.sleep(0.005)


async def fail_by_code(store):
    """The session is paid for, and then meets code that has renamed its first step."""
    agent = Warehouse().agent(SALE, store)
    async with Hub(agent) as hub:
        await hub.send(CLERK, "s", "A-17")
        await until_status(store, "waiting")
    await agent.session("s").signal("paid", {"cents": 5})
    async with Hub(Warehouse().agent(RENAMED, store)):
        await until_status(store, "failed")


def recovery_of(agent, **options):
    """That of a new process, which runs nothing by itself."""
    hub = Hub(agent, **options)
    woken = []

    async def wake(session, agent, tenant):
        woken.append(session)

    return CodeFailureRecovery(hub.store, hub.runner, wake), woken


@pytest.mark.parametrize(
    ("steps", "options"), [(SALE, {}), (RENAMED, {"renamed": {"reserve": "hold"}})], ids=["rollback", "mend"]
)
async def test_a_new_hub_resumes_it(store, steps, options):
    await fail_by_code(store)
    shop = Warehouse()

    async with Hub(shop.agent(steps, store, **options)):
        await until_status(store, "completed")

    assert shop.log == ["ship"]


async def test_one_that_is_still_broken_gets_no_event(store):
    await fail_by_code(store)
    before = await store.read("s")
    recovery, woken = recovery_of(Warehouse().agent(RENAMED, store))

    await recovery.look()

    assert (woken, await store.read("s")) == ([], before)


async def test_one_that_an_old_worker_fails_later_is_found(store):
    recovery, woken = recovery_of(Warehouse().agent(SALE, store))
    await recovery.look()
    await fail_by_code(store)

    await recovery.look()
    await recovery.look()

    assert woken == ["s"]


@pytest.mark.parametrize(("delays", "tries"), [((0, 0, 0), 3), (code_recovery.RETRY_DELAYS, 1)])
async def test_two_versions_do_not_pass_it_back_and_forth(store, monkeypatch, delays, tries):
    monkeypatch.setattr(code_recovery, "RETRY_DELAYS", delays)
    await fail_by_code(store)
    recovery, woken = recovery_of(Warehouse().agent(SALE, store))
    old = Hub(Warehouse().agent(RENAMED, store))

    for _ in range(5):
        await recovery.look()
        await old.runner.advance("s", "shop")

    assert len(woken) == tries


async def test_a_bug_in_code_that_the_check_leaves_out_is_tried_once(store, monkeypatch):
    monkeypatch.setattr(code_recovery, "RETRY_DELAYS", (0, 0, 0))
    agent = Agent(Scripted(), instructions=lambda ctx: {}["missing"], store=store)
    async with Hub(agent) as hub:
        await hub.send(CLERK, "s", "Hello")
        await until_status(store, "failed")
    recovery, woken = recovery_of(agent)

    for _ in range(3):
        await recovery.look()
        await hub.runner.advance("s", agent.name)

    assert woken == ["s"]


async def test_a_process_does_not_try_what_has_failed_on_its_own_code(store):
    hub = Hub(Agent(Scripted(), instructions=lambda ctx: {}["missing"], store=store))
    async with hub:
        await hub.send(CLERK, "s", "Hello")
        await until_status(store, "failed")
    before = await store.read("s")

    await CodeFailureRecovery(store, hub.runner, hub.engine.wake).look()

    assert await store.read("s") == before


async def test_the_check_gets_the_sessions_deps(store):
    async def reserve_from_deps(ctx, shop):
        await ctx.call("reserve", shop.reserve, sku=ctx.deps)

    await fail_by_code(store)
    agent = Warehouse().agent([reserve_from_deps, payment()], store)

    for sku, expected in (("B-2", []), ("A-17", ["s"])):
        recovery, woken = recovery_of(agent, deps_for=lambda session, sku=sku: sku)
        await recovery.look()
        assert woken == expected


async def test_one_that_is_held_is_tried_at_the_next_look(store):
    await fail_by_code(store)
    recovery, woken = recovery_of(Warehouse().agent(SALE, store))
    lease = await store.acquire("s", lambda: None)
    await recovery.look()
    await store.release(lease)

    await recovery.look()

    assert woken == ["s"]


async def test_sessions_that_were_cancelled_failed_otherwise_or_are_not_hosted_are_left(store):
    async def refuse(ctx, shop):
        raise ToolError("Sold out.")

    agent = Warehouse().agent(SALE, store)
    await fail_by_code(store)
    await agent.session("s").cancel()
    await agent.session("local").run("A-17")
    assert (await Warehouse().agent(RENAMED, store).session("local").resume()).cause == "code"
    async with Hub(Warehouse().agent([refuse], store)) as hub:
        await hub.send(CLERK, "refused", "A-17")
        await until_status(store, "failed", "refused")
    recovery, woken = recovery_of(agent)

    await recovery.look()

    assert woken == []
