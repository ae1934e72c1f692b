"""A hub rebuilds a session's deps, model and budget whenever it runs, and gives its conversation back."""

from functools import partial

import pytest
from pydantic import BaseModel

from tierline import Agent, Budget, Caller, Context, Handoff, Hub, ModelError, Policy, SessionInfo
from tierline.errors import ConflictError, ForbiddenError, NotFoundError, UsageError
from tierline.orchestration.admin.retention import prune_sessions
from tierline.testing import Scripted, StrictProvider, call

CLERK = Caller("clerk", tenant="north")
MANAGER = Caller("manager", ["approver"], tenant="north")
EARLIER = [{"role": "user", "content": "I am in Oslo."}, {"role": "assistant", "content": "Noted."}]


def pay(ctx: Context[list]) -> str:
    ctx.deps.append("paid")
    return "Paid."


def payer(model=None):
    return Agent(model or Scripted(call("pay"), "Done."), tools=[pay], policy=Policy(ask=["pay"]), deps_type=list)


async def settled(hub, after, caller=CLERK):
    async for _ in hub.follow(caller, "s", after):
        pass
    return await hub.result(caller, "s")


async def test_deps_are_loaded_for_the_owner_at_each_attempt_also_by_another_hub():
    agent = payer()
    asked = []
    made = []

    async def deps_for(session):
        asked.append(session)
        made.append([])
        return made[-1]

    async with Hub(agent, deps_for=deps_for) as hub:
        await settled(hub, await hub.send(CLERK, "s", "Pay"))
    async with Hub(agent, deps_for=deps_for) as hub:
        await settled(hub, await hub.answer(MANAGER, "s", "q1", approve=True))

    assert (asked, made) == ([SessionInfo("s", "clerk", "north", "agent")] * 2, [[], ["paid"]])


async def test_a_key_is_rotated_under_a_waiting_run_and_neither_key_is_stored():
    keys = ["first-key-0123456789", "second-key-0123456789"]
    with StrictProvider(call("pay"), "Done.") as old, StrictProvider(call("pay"), "Done.") as new:
        models = iter([old.model(api_key=keys[0]), new.model(api_key=keys[1])])
        async with Hub(payer(Scripted()), deps=[], model_for=lambda session: next(models)) as hub:
            await settled(hub, await hub.send(CLERK, "s", "Pay"))
            result = await settled(hub, await hub.answer(MANAGER, "s", "q1", approve=True))
            journal = repr(await hub.events(CLERK, "s"))

    assert (result.output, len(old.requests), len(new.requests)) == ("Done.", 1, 1)
    assert [key for key in keys if key in journal] == []


@pytest.mark.parametrize("outage", [ConnectionError("postgresql://app:hunter2@db/south is down"), None])
async def test_deps_that_cannot_be_loaded_fail_the_run_and_keep_its_approval(outage, caplog):
    paid = []
    supply = iter([[], outage, paid])

    def deps_for(session):
        if isinstance(deps := next(supply), Exception):
            raise deps
        return deps

    async with Hub(payer(), deps_for=deps_for) as hub:
        await settled(hub, await hub.send(CLERK, "s", "Pay"))
        failed = await settled(hub, await hub.answer(MANAGER, "s", "q1", approve=True))
        resumed = await settled(hub, await hub.resume(CLERK, "s"))

    assert (failed.status, failed.cause, "db/south" in failed.error) == ("failed", "settings", False)
    assert (("db/south is down" if outage else "no deps") in caplog.text, "hunter2" in caplog.text) == (True, False)
    assert (resumed.status, paid) == ("completed", ["paid"])


async def test_a_first_message_outlasts_a_failure_to_load_the_model(caplog):
    models = iter([5, None])
    async with Hub(Agent(Scripted(lambda past: past[-1].text)), model_for=lambda session: next(models)) as hub:
        failed = await settled(hub, await hub.send(CLERK, "s", "Echo"))
        resumed = await settled(hub, await hub.resume(CLERK, "s"))

    assert (failed.cause, "model must be" in caplog.text, resumed.output) == ("settings", True, "Echo")


async def test_each_tenant_can_have_its_own_budget(shop):
    agent = Agent(Scripted(call("stock", sku="A"), "Seven."), tools=[shop.stock])
    async with Hub(agent, budget_for=lambda session: Budget(steps=1) if session.tenant == "north" else None) as hub:
        assert (await settled(hub, await hub.send(CLERK, "s", "Count"))).cause == "steps"


async def test_a_tenants_admin_cannot_raise_the_tenants_cap():
    async with Hub(Agent(Scripted("Hi."))) as hub:
        await settled(hub, await hub.send(CLERK, "s", "Hi"))
        with pytest.raises(ForbiddenError, match="tenant's caps"):
            await hub.resume(Caller("boss", ["admin"], "north"), "s", budget=Budget(tenant_usd_per_day=1000))


def test_deps_and_deps_for_are_not_both_taken():
    with pytest.raises(UsageError, match="not both"):
        Hub(payer(), deps=[], deps_for=list)


async def test_history_and_values_seed_a_hosted_session_once():
    async with Hub(Agent(Scripted(lambda _: "Oslo."))) as hub:
        for _ in range(2):
            await settled(hub, await hub.send(CLERK, "s", "Where?", history=EARLIER, values={"plan": "gold"}, key="k"))

        assert [message.text for message in await hub.messages(CLERK, "s")] == [
            "I am in Oslo.",
            "Noted.",
            "Where?",
            "Oslo.",
        ]
        assert await hub.values(CLERK, "s") == {"plan": "gold"}
        with pytest.raises(ConflictError, match="only seed"):
            await hub.send(CLERK, "s", "Again", history=EARLIER)
        for read in (hub.messages, hub.values):
            with pytest.raises(NotFoundError):
                await read(Caller("clerk", ["admin"], "south"), "s")


class Note(BaseModel):
    text: str


async def test_a_follower_gets_typed_partials_and_the_result_is_typed_on_request():
    async with Hub(Agent(Scripted('{"text": "It is late."}'), output=Note)) as hub:
        after = await hub.send(CLERK, "s", "Go")
        partials = [event.output async for event in hub.follow(CLERK, "s", after) if event.type == "output.partial"]

        assert partials[-1] == (await hub.result(CLERK, "s", output=Note)).output == Note(text="It is late.")
        assert (await hub.result(CLERK, "s")).output == {"text": "It is late."}


async def test_a_model_for_that_chooses_none_leaves_each_agent_its_own():
    billing = Agent(Scripted("", "Billing here."), name="billing")
    async with Hub(
        Agent(Scripted(call("handoff_to_billing")), tools=[Handoff(billing)]), model_for=lambda _: None
    ) as hub:
        assert (await settled(hub, await hub.send(CLERK, "s", "Hi"))).output == "Billing here."


async def test_a_hosted_run_that_fails_is_logged(caplog):
    async with Hub(Agent(Scripted(ModelError("The key was revoked.", kind="auth")))) as hub:
        await settled(hub, await hub.send(CLERK, "s", "Hi"))

    assert caplog.messages == ["Session s failed: The key was revoked."]


@pytest.mark.parametrize(("limits", "cause"), [({"steps": 1}, "steps"), ({"tokens": 5}, "tokens")])
async def test_the_limits_that_budget_for_does_not_name_stay(shop, limits, cause):
    agent = Agent(Scripted(call("stock", sku="A"), "Seven."), tools=[shop.stock], budget=Budget(**limits))
    async with Hub(agent, budget_for=lambda session: Budget(tenant_usd_per_month=100)) as hub:
        assert (await settled(hub, await hub.send(CLERK, "s", "Count"))).cause == cause


@pytest.mark.parametrize("through_hub", [False, True])
async def test_an_answer_that_is_given_the_question_itself_never_approves_a_later_one_of_its_id(shop, through_hub):
    agent = Agent(
        Scripted(lambda past: call("order", sku=past[0].text)), tools=[shop.order], policy=Policy(ask=["order"])
    )
    session = agent.session("s", tenant="north")
    (shown,) = (await session.run("A")).questions
    assert [pruned.session async for pruned in prune_sessions(agent.store, ["s"], ["waiting"], None)] == ["s"]
    (later,) = (await session.run("B")).questions

    async with Hub(agent) as hub:
        answer = partial(hub.answer, MANAGER, "s") if through_hub else session.answer
        with pytest.raises(UsageError, match="another one now"):
            await answer(shown, True)
        assert (later.id, await session.questions()) == (shown.id, [later])
        await answer(later, False)
        assert later not in await session.questions()
