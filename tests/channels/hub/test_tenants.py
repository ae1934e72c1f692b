"""The hub keeps each caller to their tenant, on every store."""

import asyncio
import inspect

import pytest

from tests.channels.hub.test_reused_ids import remove
from tests.support.shop import Stall, until
from tests.support.tenants import CALLERS, NEIGHBOURS, NORTH, OPERATOR, SOUTH, buyer, settled, start, stored
from tierline import Agent, Budget, Caller, Hub
from tierline.channels.hub import engine, question_inbox
from tierline.channels.hub.hosted_session import HostedSession
from tierline.core.errors import ConflictError, ForbiddenError, NotFoundError, UsageError
from tierline.core.events import InputReceived
from tierline.foundation.stores import open_store
from tierline.testing import Scripted, call


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def store(request, tmp_path):
    if request.param == "postgres":
        return open_store(request.getfixturevalue("postgres_url"))
    return open_store(":memory:" if request.param == "memory" else tmp_path / "runs.db")


@pytest.fixture
async def hub(shop, store):
    async with Hub(buyer(shop, store=store), drain=0) as hub:
        yield hub


@pytest.fixture
async def memory_hub(shop):
    async with Hub(buyer(shop), drain=0) as hub:
        yield hub


ON_A_SESSION = {
    "send": lambda hub, caller, id: hub.send(caller, id, "Mine"),
    "answer": lambda hub, caller, id: hub.answer(caller, id, "q1", approve=False),
    "cancel": lambda hub, caller, id: hub.cancel(caller, id),
    "resume": lambda hub, caller, id: hub.resume(caller, id, budget=Budget(steps=9)),
    "signal": lambda hub, caller, id: hub.signal(caller, "paid", session=id),
    "undo_plan": lambda hub, caller, id: hub.undo_plan(caller, id),
    "undo": lambda hub, caller, id: hub.undo(caller, id),
    "fork": lambda hub, caller, id: hub.fork(caller, id, id="copy"),
    "result": lambda hub, caller, id: hub.result(caller, id),
    "changed_budget": lambda hub, caller, id: hub.changed_budget(caller, id, {"steps": 9}),
    "messages": lambda hub, caller, id: hub.messages(caller, id),
    "values": lambda hub, caller, id: hub.values(caller, id),
    "events": lambda hub, caller, id: hub.events(caller, id),
    "reader": lambda hub, caller, id: hub.reader(caller, id),
    "follow": lambda hub, caller, id: anext(hub.follow(caller, id)),
    "batches": lambda hub, caller, id: anext(hub.batches(caller, id, 0, "pause")),
    "summary": lambda hub, caller, id: hub.summary(caller, id),
}


def test_every_method_that_takes_a_caller_and_a_session_is_tried_with_a_neighbours():
    methods = {name: inspect.signature(method) for name, method in inspect.getmembers(Hub, inspect.isfunction)}
    taking = {name for name, signature in methods.items() if {"caller", "session"} <= signature.parameters.keys()}
    assert {name for name in taking if not name.startswith("_")} == ON_A_SESSION.keys()


async def test_to_a_neighbour_of_the_same_name_a_session_is_as_none_whatever_their_role(hub, store):
    assert (await start(hub, NORTH, "s")).status == "waiting"
    before = await stored(store, "s", "copy")

    for caller in map(CALLERS.get, NEIGHBOURS):
        for name, method in ON_A_SESSION.items():
            role = {"send": "user", "signal": "admin"}.get(name)
            refusal = ForbiddenError if role and role not in caller.roles else NotFoundError
            with pytest.raises(refusal, match=r"^You have no session s\. Check|takes the role (user|signaller)"):
                await method(hub, caller, "s")
        assert (await hub.sessions(caller), await hub.inbox(caller)) == ([], [])

    assert await stored(store, "s", "copy") == before


async def test_each_role_holds_in_its_own_tenant_and_the_operators_in_all(hub):
    owners = {"n": NORTH, "n2": Caller("other", tenant="north"), "s": SOUTH, "none": Caller("clerk")}
    for session, owner in owners.items():
        await start(hub, owner, session)

    async def reached(caller):
        listed = sorted(one.session for one in await hub.sessions(caller))
        return " ".join(listed), " ".join(sorted(one.session for one, _ in await hub.inbox(caller)))

    assert {name: await reached(caller) for name, caller in CALLERS.items()} == {
        "north-user": ("n", "n"),
        "north-approver": ("", "n n2"),
        "north-admin": ("n n2", "n n2"),
        "south-user": ("s", "s"),
        "south-approver": ("", "s"),
        "south-admin": ("s", "s"),
        "north-signaller": ("", ""),
        "south-signaller": ("", ""),
        "none-user": ("none", "none"),
        "none-approver": ("", "none"),
        "root": ("n n2 none s", "n n2 none s"),
    }
    await hub.answer(CALLERS["north-approver"], "n", "q1", approve=True)
    assert (await settled(hub, NORTH, "n")).output == "Ordered."


async def test_a_session_that_the_operator_writes_to_or_forks_stays_its_tenants(hub):
    await start(hub, NORTH, "s")
    await hub.answer(OPERATOR, "s", "q1", approve=True)
    await settled(hub, NORTH, "s")
    await start(hub, OPERATOR, "s", "More")
    await hub.fork(OPERATOR, "s", id="copy")

    assert {(one.session, one.tenant, one.owner) for one in await hub.sessions(NORTH)} == {
        ("s", "north", "clerk"),
        ("copy", "north", "clerk"),
    }


async def test_an_operator_with_the_owners_name_does_not_lend_the_run_their_roles(memory_hub):
    hub, namesake = memory_hub, Caller("clerk", ["admin"])
    await start(hub, NORTH, "s")
    await hub.answer(namesake, "s", "q1", approve=True)
    await settled(hub, NORTH, "s")
    await hub.resume(namesake, "s")
    await start(hub, namesake, "s", "More")

    events = await hub.events(NORTH, "s")
    assert {(event.user, event.roles) for event in events if event.type == "run.started"} == {("clerk", ("user",))}
    assert [event.actor for event in events if event.type == "input.received"] == ["clerk", "operator:clerk"]


async def test_of_tenants_that_create_one_id_at_once_one_gets_it_and_the_other_leaves_no_trace(hub):
    for number in range(4):
        callers = [NORTH, SOUTH][:: 1 if number % 2 else -1]
        sending = [hub.send(caller, f"s{number}", caller.tenant) for caller in callers]
        outcomes = await asyncio.gather(*sending, return_exceptions=True)

        (winner,) = [caller for caller, outcome in zip(callers, outcomes, strict=True) if isinstance(outcome, int)]
        assert any(isinstance(outcome, NotFoundError) for outcome in outcomes)
        await settled(hub, winner, f"s{number}")
        events = await hub.events(winner, f"s{number}")
        assert [event.text for event in events if event.type == "input.received"] == [winner.tenant]


async def test_a_command_that_was_checked_does_not_reach_a_neighbour_who_has_taken_the_id_since(hub, store):
    await start(hub, SOUTH, "s")
    hosted = HostedSession(store, "s", checked=await hub.summary(SOUTH, "s"))
    await remove(store)
    await start(hub, NORTH, "s")
    before = await stored(store, "s", "copy")

    for command in (
        lambda: hosted.post_message(InputReceived("Mine"), "clerk"),
        lambda: hosted.answer("q1", approve=False),
        lambda: hosted.request_cancel("clerk", None),
        lambda: hosted.fork_as(SOUTH, None, "copy"),
        hosted.events,
        hosted.result,
    ):
        with pytest.raises(NotFoundError):
            await command()
    assert await stored(store, "s", "copy") == before


async def test_a_fork_with_a_key_is_not_taken_for_a_neighbours_fork_of_that_id(memory_hub):
    await start(memory_hub, NORTH, "n")
    await start(memory_hub, SOUTH, "s")
    await memory_hub.fork(NORTH, "n", id="copy", key="k")
    with pytest.raises(ConflictError):
        await memory_hub.fork(SOUTH, "s", id="copy", key="k")


async def test_one_idempotency_key_gives_each_tenant_its_own_id_and_others_the_one_that_they_had(memory_hub):
    ids = [memory_hub.new_id(caller, "k") for caller in (Caller("clerk"), NORTH, SOUTH)]
    assert (ids[0], len(set(ids))) == ("7840b84a2493a74838f7", 3)


async def test_one_tenants_many_questions_do_not_hide_anothers(hub, monkeypatch):
    monkeypatch.setattr(question_inbox, "MAX_SESSIONS", 2)
    for session, caller in [("s", SOUTH), ("none", Caller("clerk")), ("n1", NORTH), ("n2", NORTH)]:
        await start(hub, caller, session)

    for name, session in [("south-approver", "s"), ("south-user", "s"), ("none-approver", "none")]:
        assert [one.session for one, _ in await hub.inbox(CALLERS[name])] == [session]


async def test_an_agent_for_some_tenants_is_as_none_to_the_others(shop):
    async with Hub([buyer(shop, name="private", tenants=["north"]), buyer(shop, name="public")], drain=0) as hub:
        callers = {"n": NORTH, "s": CALLERS["south-admin"], "none": Caller("clerk"), "root": OPERATOR}
        for session, caller in callers.items():
            await hub.send(caller, session, "Go")
        assert [(await hub.summary(OPERATOR, id)).agent for id in callers] == ["private", "public", "public", "public"]
        assert list(hub.agents_for(OPERATOR)) == ["public", "private"]

        for agent in ("private", "misspelt"):
            with pytest.raises(NotFoundError, match=rf"^There is no agent '{agent}' here\. There is: public\.$"):
                await hub.send(SOUTH, "new", "Go", agent=agent)
        with pytest.raises(ForbiddenError, match="has no tenant"):
            await hub.send(OPERATOR, "new", "Go", agent="private")
        assert await hub.store.summary("new") is None


async def test_a_tenant_that_an_agent_no_longer_serves_can_read_its_sessions_and_not_go_on(shop):
    store = open_store(":memory:")
    async with Hub(buyer(shop, store=store)) as hub:
        await start(hub, SOUTH, "s")

    async with Hub(buyer(shop, store=store, tenants=["north"])) as hub:
        assert (await hub.result(SOUTH, "s")).status == "waiting"
        with pytest.raises(ConflictError, match="not served here"):
            await hub.send(SOUTH, "s", "More")
        with pytest.raises(NotFoundError, match="No agent here serves you"):
            await hub.send(SOUTH, "new", "Go")

        await hub.answer(CALLERS["south-admin"], "s", "q1", approve=True)
        assert ((await settled(hub, SOUTH, "s")).status, shop.orders) == ("failed", [])


async def test_one_tenant_cannot_take_all_the_slots_for_runs(monkeypatch):
    monkeypatch.setattr(engine, "MAX_RUNS", 4)
    monkeypatch.setattr(engine, "SWEEP_SECONDS", 0.02)
    stall = Stall("read")
    model = Scripted(lambda history: call("stall") if history[0].text == "Stall" else "At once.", "Done.")
    async with Hub(Agent(model, tools=[stall.tool], store=":memory:"), drain=0) as hub:
        for id in "abcde":
            await hub.send(NORTH, id, "Stall")
        await until(lambda: stall.runs >= 2)

        async with asyncio.timeout(30):
            assert ((await start(hub, SOUTH, "s", "Go")).output, stall.runs) == ("At once.", 2)
        stall.release.set()
        assert [(await settled(hub, NORTH, id)).output for id in "abcde"] == ["Done."] * 5


async def test_the_sweep_finds_a_session_behind_another_tenants_backlog(store, monkeypatch):
    monkeypatch.setattr(engine, "MAX_RUNS", 2)
    for session, tenant in [("n1", "north"), ("n2", "north"), ("n3", "north"), ("s", "south"), ("z", None)]:
        await (hosted := HostedSession(store, session)).create("agent", "clerk", tenant=tenant)
        await hosted.post_message(InputReceived("Go"), "clerk")

    due = await anext(engine.poll_due_sessions(store, ["agent"], 0))

    assert [one.session for one in due] == ["n1", "s", "z", "n2"]


@pytest.mark.parametrize("tenant", ["", " ", "a\x1fb", 7, "x" * 1000])
def test_a_tenant_has_to_be_a_name(tenant):
    with pytest.raises(UsageError, match="A tenant must be"):
        Caller("clerk", tenant=tenant)
