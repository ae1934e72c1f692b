"""An approval covers all that will run, is spent once, and counts only while its approver may give it."""

import math
from typing import Literal

import pytest
from pydantic import BaseModel, create_model

from tests.support.shop import of_type
from tierline import Agent, Caller, Context, Hub, Policy, Rule, SessionBusyError, tool, workflow
from tierline.core.errors import ForbiddenError
from tierline.core.schema_defaults import defaults_of
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.orchestration import session_client
from tierline.orchestration.journal import Journal
from tierline.testing import Scripted, call

CLERK, MANAGER = Caller("clerk", ["user", "buyer"]), Caller("manager", ["approver", "finance"])


def purging(store, ran, default):
    async def purge(table: str, dry_run: bool | None = default) -> None:
        ran.append(dry_run)

    model = Scripted(call("purge", table="orders"), "Done.")
    return Agent(model, tools=[purge], policy=Policy(ask=["purge"]), store=store).session("s")


@pytest.mark.parametrize(("then", "now"), [(True, False), (True, None), (math.inf, math.inf)])
async def test_the_default_that_was_shown_runs_after_a_release_changes_it(then, now):
    store, ran = InMemoryStore(), []
    await purging(store, ran, then).run("Tidy")
    await (session := purging(store, ran, now)).answer("q1", True)

    assert ((await session.resume()).status, ran) == ("completed", [then])


async def test_a_default_that_was_never_shown_is_asked_about():
    store, ran = InMemoryStore(), []
    await purging(store, ran, None).run("Tidy")
    await (session := purging(store, ran, False)).answer("q1", True)

    (again,) = (await session.resume()).questions

    assert (ran, '{"dry_run":false}' in again.prompt) == ([], True)
    await session.answer(again.id, True)
    assert ((await session.resume()).status, ran) == ("completed", [False])


async def test_a_default_inside_an_argument_is_shown_and_asked_about_again_when_it_changes():
    store, ran = InMemoryStore(), []

    def release(unit):
        line = create_model("Line", sku=(str, ...), unit=(str, unit))

        async def order(lines: list[line]) -> None:
            ran.append(lines[0].unit)

        model = Scripted(call("order", lines=[{"sku": "A"}]), "Done.")
        return Agent(model, tools=[order], policy=Policy(ask=["order"]), store=store).session("s")

    (first,) = (await release("piece").run("Order")).questions
    await release("pallet").answer(first.id, True)
    (again,) = (await release("pallet").resume()).questions

    assert ('{"lines[].unit":"piece"}' in first.prompt, "pallet" in again.prompt, ran) == (True, True, [])


def test_only_the_member_of_a_union_that_was_given_has_defaults():
    class Card(BaseModel):
        kind: Literal["card"]
        capture: bool = True

    class Transfer(BaseModel):
        kind: Literal["transfer"]
        instant: bool = False

    def pay(method: Card | Transfer | None, cents: int = 1): ...

    schema = tool(pay).as_tool().spec.parameters
    assert defaults_of(schema, {"method": {"kind": "transfer"}}) == {"cents": 1, "method.instant": False}


@pytest.mark.parametrize(
    ("how", "defaults"),
    [({"by": "noon"}, {"how.fee": 90}), ({}, {"how.fee": {"anyOf": [0, 90]}, "how.by": "evening"})],
)
def test_a_union_without_tags_shows_every_default_that_may_apply(how, defaults):
    standard = create_model("Standard", fee=(int, 0))
    express = create_model("Express", fee=(int, 90), by=(str, "evening"))

    def ship(how: standard | express, pair: tuple[standard, express] | None = None): ...

    schema = tool(ship).as_tool().spec.parameters
    assert defaults_of(schema, {"how": how}) == defaults
    assert defaults_of(schema, {"pair": [{"fee": 1}, {"by": "noon"}]}) == {"pair[].fee": 90}


async def test_a_fork_does_not_keep_an_edit_that_its_question_does_not_show():
    ran = []
    await (session := purging(InMemoryStore(), ran, True)).run("Tidy")
    await session.answer("q1", True, arguments={"table": "orders", "dry_run": False})

    await (fork := await session.fork()).answer("q1", True)

    assert ((await fork.resume()).status, ran) == ("completed", [True])


@workflow
async def sign_off(ctx: Context) -> bool:
    return await ctx.confirm("ok", "Order?")


@workflow
async def confirming(ctx: Context, goal: str) -> str:
    if await (ctx.call("sign", sign_off) if goal == "helper" else ctx.confirm("ok", "Order?")):
        await ctx.ask("where", "Where to?")
        await ctx.call("count", "stock", sku="A")
        await ctx.call("first", "order", sku="A")
        await ctx.call("second", "order", sku="B")
    return "Done."


@pytest.mark.parametrize("goal", ["own", "helper"])
@pytest.mark.parametrize("approve", [True, False])
async def test_a_fork_past_a_confirmation_asks_before_its_first_write(shop, goal, approve):
    session = Agent(Scripted(), strategy=confirming, tools=[shop.order, shop.stock], store=":memory:").session()
    await session.run(goal)
    await session.answer("q1", True)
    await session.resume()
    await (fork := await (await session.fork()).fork()).answer("q2", value="Here")

    (question,) = (await fork.resume()).questions

    assert (question.cause, "Order?" in question.prompt, shop.lookups, shop.orders) == ("fork", True, ["A"], [])
    with pytest.raises(ValueError, match="a person must answer"):
        await fork.answer(question.id, True, automatic=True)
    await fork.answer(question.id, approve)
    assert ((await fork.resume()).questions, len(shop.orders)) == ([], 2 if approve else 0)


async def settled(hub, session="s"):
    _ = [event async for event in hub.follow(CLERK, session)]
    return await hub.result(CLERK, session)


@pytest.mark.parametrize("goal", ["own", "helper"])
async def test_a_user_cannot_fork_past_a_confirmation_even_after_a_cancel(shop, goal):
    async with Hub(Agent(Scripted(), strategy=confirming, tools=[shop.order], store=":memory:")) as hub:
        await hub.send(CLERK, "s", goal)
        await hub.answer(MANAGER, "s", (await settled(hub)).questions[0].id, True)
        await settled(hub)
        await hub.cancel(CLERK, "s")

        with pytest.raises(ForbiddenError, match="would count a second time"):
            await hub.fork(CLERK, "s")
        fork = await hub.fork(Caller("root", ["admin"]), "s")
        assert (await hub.events(CLERK, fork))[-1].actor == "root"


async def test_an_answer_that_its_holder_does_not_read_is_not_acknowledged(monkeypatch):
    monkeypatch.setattr(session_client, "RECEIPT_SECONDS", 0.02)
    store, ran = InMemoryStore(), []
    await (session := purging(store, ran, True)).run("Tidy")

    async with Journal.open(store, "s"):
        for approve in (True, False):
            with pytest.raises(SessionBusyError, match="not confirmed"):
                await session.answer("q1", approve)

    await session.resume()
    assert [answer.approve for answer in await of_type(session, "question.answered")] == [True]


def directory(roles):
    async def roles_for(name):
        return roles.get(name)

    return roles_for


@pytest.mark.parametrize("left", [["approver"], ["finance"], None], ids=str)
async def test_an_approval_that_is_not_yet_spent_lapses_with_its_approvers_role(shop, left):
    roles = {"manager": list(MANAGER.roles)}
    model = Scripted([call("order", sku="A"), call("order", sku="B")], "Done.")
    policy = Policy(rules=[Rule("ask", tool="order", approver="finance")])
    async with Hub(Agent(model, tools=[shop.order], policy=policy), roles_for=directory(roles)) as hub:
        await hub.send(CLERK, "s", "Order")
        await settled(hub)
        await hub.answer(MANAGER, "s", "q2", True)  # It waits for the first call.
        await settled(hub)
        roles["manager"] = left

        await hub.answer(Caller("other", MANAGER.roles), "s", "q1", True)

        (again,) = (await settled(hub)).questions
        assert (shop.orders, again.arguments, "has since lost the role" in again.prompt) == (
            [("A", 1)],
            {"sku": "B"},
            True,
        )


def buying(shop):
    model = Scripted(call("stock", sku="A"), call("order", sku="A"), "Done.")
    policy = Policy(ask=["stock"], rules=[Rule("deny", tool="order", unless_role="buyer")])
    return Agent(model, tools=[shop.order, shop.stock], policy=policy, store=":memory:")


@pytest.mark.parametrize(
    ("now", "status", "orders"),
    [(["user", "buyer", "new"], "completed", 1), (["user"], "completed", 0), (None, "failed", 0)],
)
async def test_a_waiting_run_goes_on_with_the_roles_that_its_user_has_today(shop, now, status, orders):
    roles = {"clerk": list(CLERK.roles)}
    async with Hub(buying(shop), roles_for=directory(roles)) as hub:
        await hub.send(CLERK, "s", "Order")
        await settled(hub)
        roles["clerk"] = now

        await hub.answer(MANAGER, "s", "q1", True)

        assert ((await settled(hub)).status, len(shop.orders)) == (status, orders)


@pytest.mark.parametrize("command", ["resume", "send", "answer"])
async def test_without_a_directory_the_users_latest_command_says_what_roles_they_have(shop, command):
    demoted = Caller("clerk")
    async with Hub(buying(shop)) as hub:
        await hub.send(CLERK, "s", "Order")
        await settled(hub)

        if command == "answer":
            await hub.answer(demoted, "s", "q1", False)
        else:
            await (hub.resume(demoted, "s") if command == "resume" else hub.send(demoted, "s", "Go on"))
            await settled(hub)
            await hub.answer(MANAGER, "s", "q1", True)

        assert ((await settled(hub)).status, shop.orders) == ("completed", [])


@pytest.mark.parametrize(("roles", "orders"), [(None, 1), ([], 0)])
async def test_a_program_gives_the_users_present_roles_on_resume(shop, roles, orders):
    await (session := buying(shop).session()).run("Order", user="clerk", roles=["buyer"])
    await session.answer("q1", True, by="clerk", roles=["finance"])

    assert ((await session.resume(roles=roles)).status, len(shop.orders)) == ("completed", orders)


@pytest.mark.parametrize("has_namesake", [False, True])
async def test_an_approval_for_a_session_that_is_removed_meanwhile_reaches_no_other(has_namesake):
    class SlowPost(InMemoryStore):
        async def post(self, session, letter):
            await self.remove(await self.acquire("s", lambda: None))
            if has_namesake:
                await purging(self, ran, False).run("Purge for good")
            return await super().post(session, letter)

    store, ran = SlowPost(), []
    await (session := purging(store, ran, True)).run("Tidy")

    with pytest.raises(ValueError, match="did not take the answer"):
        await session.answer("q1", True)

    assert (await of_type(session, "question.answered"), len(await session.questions())) == ([], has_namesake)
    assert len(await store.sessions(10)) == has_namesake
