"""A store without `notes` or `ledger` does all else, and what needs them is refused by name."""

from types import SimpleNamespace

import pytest

from tests.support.http_service import serving_http
from tests.support.minimal_store import MinimalStore
from tests.support.records import NOON
from tests.support.shop import results
from tierline import Agent, Budget, Memory, Policy, Rule
from tierline.channels.mcp_server.client_taint import MCPClientScope, MCPClientTaintTracker
from tierline.errors import UsageError
from tierline.orchestration.admin import retention, store_copy
from tierline.stores import InMemoryStore, Store
from tierline.testing import Scripted, StrictProvider, call


@pytest.fixture(params=["inherits", "only fits"])
def store(request):
    store = MinimalStore()
    if request.param == "inherits":
        return store
    return SimpleNamespace(**{name: getattr(store, name) for name in vars(MinimalStore) if not name.startswith("_")})


def buyer(shop, store):
    model = Scripted(call("order", sku="A-17"), "Ordered.")
    return Agent(model, tools=[shop.order], policy=Policy(ask=["order"]), store=store)


async def copy(source, target):
    outcomes = [one.outcome async for one in store_copy.copy_sessions(source, target)]
    return outcomes, await store_copy.copy_notes(source, target), await store_copy.copy_ledger(source, target)


def test_a_subclass_is_a_store_though_its_optional_parts_raise():
    assert isinstance(MinimalStore(), Store)
    with pytest.raises(UsageError, match="MinimalStore has no `notes`"):
        _ = MinimalStore().notes


def test_a_store_that_lacks_a_required_method_is_refused_with_its_name():
    members = {name: None for name in vars(MinimalStore) if not name.startswith("_") and name != "erase"}
    with pytest.raises(UsageError, match=r"lacks erase\."):
        Agent(Scripted(), store=SimpleNamespace(**members))


async def test_a_run_goes_through_an_approval_and_can_be_forked_and_erased(store, shop):
    session = buyer(shop, store).session("s")
    paused = await session.run("Top up A-17")
    assert (paused.status, shop.orders) == ("waiting", [])

    await session.answer(paused.questions[0].id, approve=True)
    assert ((await session.resume()).output, shop.orders) == ("Ordered.", [("A-17", 1)])

    fork = await session.fork()
    await retention.erase_session(store, "s", by="manager", reason="On request")
    assert ((await store.summary("s")).status, (await fork.result()).output) == ("erased", "Ordered.")


async def test_a_hub_serves_it(store, shop):
    async with serving_http(buyer(shop, store)) as service:
        await service.post("/v1/sessions/s/messages", {"text": "Top up A-17"})
        assert (await service.settled("s"))["status"] == "waiting"


async def test_a_daily_cap_fails_the_run_before_any_request(store):
    model = Scripted("Hello.")

    result = await Agent(model, budget=Budget(usd_per_day=1), store=store).run("Hi")

    assert (result.status, model.requests) == ("failed", [])
    assert "has no `ledger`, which usd_per_day" in result.error


@pytest.mark.parametrize("rate", ["requests_per_minute", "tokens_per_minute"])
async def test_a_models_rate_fails_the_run_before_any_request(store, rate):
    with StrictProvider("Hello.") as provider:
        result = await Agent(provider.model(**{rate: 100_000}), store=store).run("Hi")

    assert (result.status, provider.requests) == ("failed", [])
    assert "has no `ledger`" in result.error


async def test_a_call_with_a_rate_is_not_run(store, shop):
    model = Scripted(call("order", sku="A-17"), "Done.")
    policy = Policy(rules=[Rule("limit", tool="order", per_minute=30)])

    await Agent(model, tools=[shop.order], policy=policy, store=store).run("Top up A-17")

    assert shop.orders == []
    assert "has no `ledger`" in results(model)[0]


async def test_each_memory_tool_says_what_is_missing(store):
    model = Scripted([call("remember", text="Likes tea."), call("recall"), call("forget", number=1)], "Done.")

    await Agent(model, tools=[Memory()], store=store).run("Remember")

    assert ["has no `notes`. Memory needs them" in text for text in results(model)] == [True] * 3


@pytest.mark.parametrize(("method", "path"), [("GET", "/v1/memory"), ("DELETE", "/v1/memory/1")])
async def test_the_memory_routes_say_what_is_missing(shop, method, path):
    async with serving_http(buyer(shop, MinimalStore())) as service:
        status, body = await service.ask(method, path)

    assert (status, "has no `notes`" in str(body)) == (400, True)


async def test_an_mcp_client_whose_taint_cannot_be_stored_is_never_taken_for_clean(store):
    tracker = MCPClientTaintTracker(store, None)
    scope = MCPClientScope("a client", is_stored=True)

    with pytest.raises(UsageError, match="has no `notes`"):
        await tracker.source(scope)
    with pytest.raises(UsageError, match="has no `notes`"):
        await tracker.mark(scope, "s")


async def test_its_sessions_are_copied_out_and_in(store, shop):
    await buyer(shop, store).run("Top up A-17", session="s")
    full = InMemoryStore()
    back = MinimalStore()

    assert await copy(store, full) == await copy(full, back) == (["copied"], 0, 0)
    assert await back.read("s") == await store.read("s")


async def test_a_copy_into_it_never_drops_notes_or_spending_in_silence(store):
    full = InMemoryStore()
    await full.notes.add("ada", "key", "Tea.", NOON)
    await full.ledger.book("usd", 2, limit=9, since=0, at=5)

    assert await copy(full, InMemoryStore()) == ([], 1, 1)
    with pytest.raises(UsageError, match="has no `notes`"):
        await store_copy.copy_notes(full, store)
    with pytest.raises(UsageError, match="has no `ledger`"):
        await store_copy.copy_ledger(full, store)
