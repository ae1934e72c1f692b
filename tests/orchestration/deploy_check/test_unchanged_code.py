"""On unchanged code, a session would go on from wherever a crash may have left it, and the policy decides the same."""

import asyncio

import pytest

from tests.support import released_strategies
from tests.support.released_strategies import finish, look, pay
from tierline import Agent, Context, Handoff, Plugin, Policy, ToolError, tool, workflow
from tierline.orchestration.state.session_state import SessionState
from tierline.stores import InMemoryStore
from tierline.testing import Scripted, call, check_deploy

ASKS = Policy(ask=["pay"])


@workflow
async def busy_order(ctx: Context, goal: str) -> str:
    await ctx.map("rows", lambda item, page: item.call("look", look, url=page), ["a", "b", "c"], limit=2)
    await asyncio.wait_for(ctx.confirm("extra", "Anything else?"), 60)
    await asyncio.gather(ctx.call("pay", pay, cents=1), ctx.sleep("nap", 0.001), ctx.complete("note", "Write"))
    await ctx.wait("late", "never", timeout=0.001)
    return str(await ctx.confirm("ok", f"Done at {await ctx.now('now')}?"))


@workflow(undo_on_failure=True)
async def failing_order(ctx: Context) -> None:
    await ctx.call("hold", tool(pay, name="hold", undo=pay), cents=1)
    raise ToolError("Sold out.")


class Wrapper(Plugin):
    async def around_run(self, ctx, proceed):
        return await proceed()


def agents(store):
    def agent(*script, **options):
        return Agent(Scripted(*script), **({"tools": [pay, look], "policy": ASKS, "store": store} | options))

    shared = [Wrapper()]
    billing = agent(call("pay", cents=1), "Paid.", name="billing", plugins=shared)
    released = released_strategies.agents(store)
    return {name: released[name] for name in ("plan-review", "research", "graph", "compacted")} | {
        "workflow": agent("Written.", strategy=busy_order),
        "undo": agent(call("failing_order"), "Sorry.", tools=[failing_order]),
        "background": agent(call("pay", cents=1), "Asked.", "Paid.", tools=[tool(pay, background=True)]),
        "script": agent(call("run_code", code="await look(url='a')\nawait pay(cents=1)"), "Paid.", strategy="codeact"),
        "handoff": agent(call("handoff_to_billing"), tools=[Handoff(billing)], plugins=shared),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", agents(":memory:"))
async def test_every_prefix_of_a_journal_would_go_on(name):
    whole = InMemoryStore()
    agent = agents(whole)[name]
    await agent.session("s").run("Go")
    assert (await finish(agent.session("s"))).status == "completed"
    records = await whole.read("s")
    state = SessionState()

    for length, record in enumerate(records, 1):
        state.apply_record(record)
        store = InMemoryStore()
        await store.append(await store.acquire("s", lambda: None), records[:length], summary=state.summary())

        report = await check_deploy(agent, store=store)

        assert (report.findings, report.policy_changes, report.untried_calls) == ([], [], 0), (record.type, report)
        assert report.verdicts["goes_on"] == state.unfinished
    assert report.past_calls
