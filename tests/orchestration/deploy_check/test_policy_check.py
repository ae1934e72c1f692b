"""A check tries today's policy on the calls that are stored."""

import pytest

from tests.support.deploys import SALE, Warehouse
from tierline import Agent, Plugin, Policy, Rule, tool
from tierline.stores import InMemoryStore
from tierline.testing import Scripted, call, check_deploy


@pytest.fixture
def store():
    return InMemoryStore()


async def order(sku: str) -> str:
    return "ordered"


@tool(effect="read", untrusted=True)
async def mail() -> str:
    return "Order B."


def buyer(store, policy, *script, **options):
    return Agent(Scripted(*script), name="buyer", tools=[order, mail], policy=policy, store=store, **options)


async def changes(agent, **options):
    report = await check_deploy(agent, **options)
    assert report.ok
    return [(one.is_waiting, one.tool, one.was, one.now, one.count, one.sessions) for one in report.policy_changes]


@pytest.mark.parametrize(("policy", "now"), [(Policy(), "allow"), (Policy(deny=["order"]), "deny")])
async def test_waiting_calls_come_before_past_ones(store, policy, now):
    for id in ("done", "waits"):
        session = buyer(store, Policy(ask=["order"]), call("order", sku="A"), "Done.").session(id)
        (question,) = (await session.run("Buy")).questions
        if id == "done":
            await session.answer(question.id, approve=True)
            await session.resume()

    assert await changes(buyer(store, Policy(ask=["order"]))) == []
    assert await changes(buyer(store, policy)) == [
        (True, "order", "ask", now, 1, ["waits"]),
        (False, "order", "ask", now, 1, ["done"]),
    ]


async def test_the_calls_of_earlier_runs_count_and_history_bounds_the_sessions(store):
    for id in ("older", "newer"):
        session = buyer(store, Policy(), call("mail"), "Read.", "Hello.").session(id)
        await session.run("Read")
        await session.run("Greet")
    strict = buyer(store, Policy(ask=["mail"]))

    assert await changes(strict) == [(False, "mail", "allow", "ask", 2, ["newer", "older"])]
    assert await changes(strict, history=1) == [(False, "mail", "allow", "ask", 1, ["newer"])]
    assert await changes(strict, history=0) == []


async def test_a_call_is_judged_with_the_roles_of_its_run(store):
    for role in ("clerk", "manager"):
        await buyer(store, Policy(), call("order", sku="A"), "Done.").session(role).run("Buy", user=role, roles=[role])

    policy = Policy(rules=[Rule("deny", tool="order", role="clerk")])

    assert await changes(buyer(store, policy)) == [(False, "order", "allow", "deny", 1, ["clerk"])]


async def test_a_subagents_policy_judges_only_its_own_calls(store):
    def manager(policy):
        helper = buyer(store, policy, call("order", sku="A"), "Done.")
        script = Scripted(call("order", sku="B"), call("buyer", task="Buy"), "Done.")
        return Agent(script, tools=[order, helper], store=store)

    await manager(Policy()).session("s").run("Buy")

    assert await changes(manager(Policy(deny=["order"]))) == [(False, "order", "allow", "deny", 1, ["s"])]


async def test_the_tools_that_only_a_workflow_knows_are_found(store):
    await Warehouse().agent(SALE, store).session("s").run("A-17")

    agent = Warehouse().agent(SALE, store, Policy(ask=["reserve"]))

    assert await changes(agent) == [(False, "reserve", "allow", "ask", 1, ["s"])]


@pytest.mark.parametrize("is_waiting", [True, False])
async def test_taint_is_no_change_of_policy_but_to_switch_it_off_is(store, is_waiting):
    session = buyer(store, Policy(), call("mail"), call("order", sku="B"), "Done.").session("s")
    (question,) = (await session.run("Read")).questions
    if not is_waiting:
        await session.answer(question.id, approve=True)
        await session.resume()

    assert await changes(buyer(store, Policy())) == []
    assert await changes(buyer(store, Policy(taint="off"))) == [(is_waiting, "order", "ask", "allow", 1, ["s"])]


async def test_a_plugins_refusal_is_no_change_of_policy(store):
    class Veto(Plugin):
        async def prepare_call(self, ctx, call):
            raise ValueError("Not today.")

    agent = buyer(store, Policy(), call("order", sku="A"), "Refused.", plugins=[Veto()])
    await agent.run("Buy")

    assert await changes(agent) == []


async def test_calls_of_a_tool_that_is_gone_are_counted_as_untried(store):
    await buyer(store, Policy(), call("order", sku="A"), call("mail"), "Done.").run("Buy")

    report = await check_deploy(Agent(Scripted(), name="buyer", tools=[mail], store=store))

    assert (report.past_calls, report.untried_calls) == (1, 1)
