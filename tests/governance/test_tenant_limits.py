"""Caps and rates are each tenant's own, on every store."""

import asyncio
from collections import Counter
from datetime import UTC, datetime

import pytest
import time_machine

from tests.support.shop import Stall, until
from tierline import Agent, Budget, Handoff, Policy, Reply, Rule
from tierline.models import ModelLimits, Usage
from tierline.testing import Scripted, call


class Metered:
    """Each reply costs a dollar, and one may cost two."""

    name = "metered"
    window = None
    secrets = ()

    async def reply(self, request, listener):
        await listener.attempt(self.name, ModelLimits(lambda usage: usage.output_tokens / 100, 200, min_tokens=200))
        await asyncio.sleep(0.01)
        return Reply("Done.", usage=Usage(10, 100))


@pytest.fixture(params=["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def store(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return ":memory:" if request.param == "memory" else tmp_path / "store.db"


@pytest.mark.slow
@pytest.mark.parametrize("cap", ["tenant_usd_per_day", "tenant_usd_per_month"])
async def test_a_tenants_cap_holds_for_many_users_at_once_and_leaves_the_neighbours_theirs(store, cap):
    agent = Agent(Metered(), budget=Budget(**{cap: 6}, usd_per_day=50), store=store)
    tenants = ["north", "south"] * 12

    ran = await asyncio.gather(
        *(agent.run("Go", user=f"user-{at // 2}", tenant=name) for at, name in enumerate(tenants))
    )

    assert Counter(zip(tenants, (result.cause for result in ran), strict=True)) == {
        (tenant, cause): count for tenant in ("north", "south") for cause, count in [(None, 5), (cap, 7)]
    }


async def test_a_day_ends_at_midnight_and_a_month_on_the_first(store):
    agent = Agent(Metered(), budget=Budget(tenant_usd_per_day=3, tenant_usd_per_month=4), store=store)
    causes = []
    for month, day in [(1, 1), (1, 1), (1, 1), (1, 31), (1, 31), (2, 1)]:
        with time_machine.travel(datetime(2031, month, day, 12, tzinfo=UTC)):
            causes.append((await agent.run("Go", tenant="north")).cause)

    assert causes == [None, None, "tenant_usd_per_day", None, "tenant_usd_per_month", None]


async def test_a_request_that_one_cap_refuses_spends_nothing_of_another():
    agent = Agent(Metered(), budget=Budget(tenant_usd_per_day=2.5, tenant_usd_per_month=1))
    assert (await agent.run("Go", tenant="north")).cause == "tenant_usd_per_month"

    assert (await agent.run("Go", tenant="north", budget=Budget(tenant_usd_per_month=9))).status == "completed"


@pytest.mark.parametrize("cap", ["usd_per_day", "tenant_usd_per_day", "tenant_usd_per_month"])
async def test_a_runs_own_budget_does_not_lift_a_shared_cap(cap):
    agent = Agent(Metered(), budget=Budget(**{cap: 1}))

    assert (await agent.run("Go", user="clerk", tenant="north", budget=Budget(steps=5))).cause == cap


async def test_a_larger_budget_on_resume_does_not_lift_the_tenants_cap():
    session = Agent(Metered(), budget=Budget(tenant_usd_per_day=1)).session(tenant="north")
    await session.run("Go")

    assert (await session.resume(budget=Budget(steps=99))).cause == "tenant_usd_per_day"


async def test_users_of_one_name_have_a_daily_cap_in_each_tenant():
    agent = Agent(Metered(), budget=Budget(usd_per_day=2.5))

    ran = [await agent.run("Go", user="clerk", tenant=tenant) for tenant in ("north", "north", "south", None)]

    assert [result.cause for result in ran] == [None, "usd_per_day", None, None]


@pytest.mark.parametrize("rate", [{"per_minute": 1}, {"at_once": 1}])
async def test_one_tenant_does_not_use_up_anothers_rate(rate):
    stall = Stall("read")
    agent = Agent(
        Scripted(call("stall"), "Done."), tools=[stall.tool], policy=Policy(rules=[Rule("limit", tool="stall", **rate)])
    )

    runs = [asyncio.create_task(agent.run("Go", tenant=tenant)) for tenant in ("north", "north", "south")]
    await until(lambda: stall.runs == 2)
    await asyncio.sleep(0.05)

    assert stall.runs == 2
    for run in runs:
        run.cancel()
    await asyncio.wait(runs)


async def test_a_cap_that_was_given_to_a_run_outlasts_a_new_budget_on_resume():
    session = Agent(Metered()).session(tenant="north")
    await session.run("Go", budget=Budget(tenant_usd_per_day=1))

    assert (await session.resume(budget=Budget(steps=99))).cause == "tenant_usd_per_day"
    assert (await session.resume(budget=Budget(tenant_usd_per_day=9))).status == "completed"


async def test_a_tenant_with_no_credit_gets_no_request():
    agent = Agent(Metered(), budget=Budget(tenant_usd_per_month=50))

    result = await agent.run("Go", tenant="north", budget=Budget(tenant_usd_per_month=0))

    assert (result.cause, result.steps) == ("tenant_usd_per_month", 0)


async def test_a_cap_on_an_agent_that_is_not_the_first_is_not_ignored_in_silence(caplog):
    billing = Agent(Metered(), name="billing", budget=Budget(tenant_usd_per_day=1))

    await Agent(Scripted(call("handoff_to_billing")), tools=[Handoff(billing)]).run("Go", tenant="north")

    assert "The caps on tenants of billing do not apply" in caplog.text
