import asyncio
import threading

import pytest

from tests.support.crashes import CrashingStore
from tests.support.shop import Stall, of_type, results
from tierline import Agent, Context, Policy, ToolError, tool
from tierline.testing import Scripted, call


@pytest.fixture
def store():
    store = CrashingStore()
    store.crash_at(lambda record: record.type == "tool.finished")
    return store


async def crash(session, store):
    result = await session.run("go")
    assert (result.status, result.error, (await session.result()).status) == ("failed", "killed", "interrupted")
    store.restart()


@pytest.mark.parametrize("effect", ["read", "idempotent"])
async def test_a_call_that_is_safe_to_repeat_runs_again_with_the_same_key(store, effect):
    keys = []

    @tool(effect=effect)
    def put(ctx: Context):
        keys.append(ctx.idempotency_key)

    agent = Agent(Scripted(call("put"), call("put"), "ok"), tools=[put], store=store)
    await crash(agent.session("s"), store)
    await agent.session("s").resume()
    await Agent(Scripted(call("put"), "ok"), tools=[put], store=":memory:").run("go", session="s")

    assert keys[0] == keys[1]
    assert (len(keys), len(set(keys))) == (4, 3)


async def test_a_read_that_keeps_killing_its_process_is_given_up(store, shop):
    session = Agent(model := Scripted(call("stock", sku="A"), "ok"), tools=[shop.stock], store=store).session()
    await crash(session, store)
    for _ in range(2):
        store.crash_at(lambda record: record.type == "tool.finished")
        await session.resume()
        store.restart()

    assert ((await session.resume()).status, len(shop.lookups)) == ("completed", 3)
    assert "interrupted 3 times" in results(model)[0]


async def test_an_interrupted_write_is_unknown_and_a_repeat_waits_for_a_person(store, shop):
    model = Scripted(*[call("order", sku="A")] * 3, call("order", sku="B"), "ok")
    session = Agent(model, tools=[shop.order], policy=Policy(allow=["order"]), store=store).session()
    await crash(session, store)

    (question,) = (await session.resume()).questions
    assert results(model)[0].startswith("Error: Outcome unknown: order was interrupted")
    assert (question.cause, shop.orders) == ("unknown_outcome", [("A", 1)])
    assert question.prompt.startswith('Nobody knows whether this earlier call took effect: order {"sku":"A"}')
    with pytest.raises(ValueError, match="a person must answer"):
        await session.answer(question.id, approve=True, automatic=True)

    await session.answer(question.id, approve=False)
    (question,) = (await session.resume()).questions  # A "no" must not open the way for the next repeat.
    await session.answer(question.id, approve=True)
    assert ((await session.resume()).status, shop.orders) == ("completed", [("A", 1), ("A", 1), ("B", 1)])


async def test_a_new_goal_after_a_crash_closes_the_open_write_as_unknown(store, shop):
    model = Scripted([call("order", sku="A"), call("stock", sku="A")], call("order", sku="A"))
    session = Agent(model, tools=[shop.order, shop.stock], store=store).session()
    await crash(session, store)

    result = await session.run("Try again")

    assert ([question.cause for question in result.questions], shop.orders) == (["unknown_outcome"], [("A", 1)])
    assert [text.split(":")[1][:22] for text in results(model)] == [" Outcome unknown", " Cancelled and not run"]


@pytest.mark.parametrize("now", ["read", "gone"])
async def test_a_write_stays_a_write_when_the_code_changes_under_it(store, shop, now):
    model = Scripted(call("order", sku="A"), "ok")
    await crash(Agent(model, tools=[shop.order], store=store).session("s"), store)
    await (
        Agent(model, tools=[tool(shop.order, effect="read")] if now == "read" else [], store=store)
        .session("s")
        .resume()
    )
    assert (len(shop.orders), "Outcome unknown" in results(model)[0]) == (1, True)


@pytest.mark.parametrize(
    ("finding", "told", "reconciled", "next_status"),
    [
        ("order 12 exists", "order 12 exists", [True], "completed"),
        (None, "Error: order was interrupted, and a check shows no effect.", [False], "completed"),
        (OSError("offline"), "Error: Outcome unknown", [], "waiting"),
    ],
)
async def test_a_reconcile_hook_asks_the_outside_system(store, finding, told, reconciled, next_status):
    seen = []

    def look_up(ctx: Context, sku: str):
        seen.append((ctx.idempotency_key, sku))
        if isinstance(finding, Exception):
            raise finding
        return finding

    @tool(reconcile=look_up)
    def order(ctx: Context, sku: str, units: int):
        seen.append((ctx.idempotency_key, sku))

    model = Scripted(call("order", sku="A", units=1), call("order", sku="B", units=1), "ok")
    session = Agent(model, tools=[order], store=store).session()
    await crash(session, store)

    assert (await session.resume()).status == next_status
    assert results(model)[0].startswith(told)
    assert [event.happened for event in await of_type(session, "tool.reconciled")] == reconciled
    assert seen[0] == seen[1]
    assert [sku for _, sku in seen].count("A") == 2


@pytest.mark.slow
async def test_where_a_holder_may_only_be_frozen_no_trace_of_its_write_proves_nothing(postgres_url):
    stall = Stall(reconcile=lambda: None)
    agent = Agent(Scripted(call("stall"), call("stall"), "Done."), tools=[stall.tool], store=postgres_url)
    frozen = asyncio.create_task(agent.run("Pay", session="s"))
    await stall.entered.wait()
    await agent.store.release(await agent.store.acquire("s", lambda: None, force=True))

    result = await agent.session("s").resume()
    stall.release.set()

    assert ([asked.cause for asked in result.questions], stall.runs) == (["unknown_outcome"], 1)
    assert (await frozen).status == "failed"


@pytest.mark.parametrize("hook", [{}, {"reconcile": lambda: None}], ids=["no hook", "not there yet"])
async def test_a_write_that_times_out_is_unknown_and_holds_back_the_next_one_of_its_turn(hook):
    stall = Stall(timeout=0.01, **hook)
    session = Agent(Scripted([call("stall"), call("stall")]), tools=[stall.tool]).session()

    result = await session.run("go")

    assert ([question.cause for question in result.questions], stall.runs) == (["unknown_outcome"], 1)
    assert [event.outcome for event in await of_type(session, "tool.finished")] == ["unknown"]


async def test_a_sync_read_that_times_out_is_an_ordinary_error():
    release = threading.Event()
    hang = tool(lambda: release.wait(), name="hang", effect="read", timeout=0.01)
    result = await Agent(model := Scripted(call("hang"), call("hang"), "ok"), tools=[hang]).run("go")
    release.set()
    assert (result.status, results(model)) == (
        "completed",
        ["Error: hang timed out. Try a smaller request, or another way."] * 2,
    )


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError("bad sku"), "completed"),
        (TimeoutError(), "waiting"),
        (ToolError("no reply", outcome="unknown"), "waiting"),
    ],
)
async def test_a_write_that_raises_is_in_doubt_only_if_it_could_not_see_the_end(error, status):
    def pay():
        raise error

    assert (await Agent(Scripted(call("pay"), call("pay"), "ok"), tools=[pay]).run("go")).status == status


async def test_a_writes_start_and_its_approval_are_synced_before_it_runs_and_a_reads_start_is_not(shop):
    class Disk(CrashingStore):
        synced = ()

        async def sync(self):
            await asyncio.sleep(0.001)
            self.synced = [record.type for record in await self.read("s")]

    store, seen = Disk(), []

    def note():
        seen.append(store.synced[-1:])

    tools = [tool(note, name="look", effect="read"), tool(note, name="pay")]
    session = Agent(
        Scripted(call("look"), call("pay"), "ok"), tools=tools, policy=Policy(ask=["pay"]), store=store
    ).session("s")
    await session.run("go")
    await session.answer("q1", approve=True)
    assert store.synced[-1] == "question.answered"
    await session.resume()
    assert seen == [(), ["tool.started"]]


async def test_a_writer_that_has_lost_its_lease_starts_nothing_more(shop):
    stall = Stall("read")
    agent = Agent(Scripted([call("stall"), call("order", sku="A")]), tools=[stall.tool, shop.order])
    running = asyncio.create_task(agent.run("go", session="s"))
    await stall.entered.wait()

    await agent.store.acquire("s", lambda: None, force=True)
    before = await agent.session("s").events()
    stall.release.set()

    result = await running
    assert (result.status, "taken over" in result.error) == ("failed", True)
    assert (shop.orders, await agent.session("s").events()) == ([], before)
