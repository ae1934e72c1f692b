"""What plan and research do, a user's own strategy can do with public names alone."""

import pytest

from tierline import Agent, Budget, Context, Policy, Strategy, workflow
from tierline.errors import BudgetShareError
from tierline.events import SessionView
from tierline.testing import Scripted, call


async def test_a_strategy_delegates_under_its_own_policy_and_hears_what_the_user_adds(shop):
    async def careful(ctx: Context, goal: str):
        worker = ctx.subagent()
        offered = [tool.name for tool in await ctx.list_tools(worker)]
        await ctx.with_policy(Policy(ask=["order"])).delegate("work", worker, f"Do this: {goal}", title="The order")
        calls = [(made.tool, made.outcome) for made in ctx.tool_calls("work")]
        return {"offered": offered, "calls": calls, "request": await ctx.receive_messages("again")}

    model = Scripted(call("order", sku="A", units=3), "Ordered.")
    session = Agent(model, tools=[shop.order], strategy=Strategy("careful", careful), store=":memory:").session()
    (question,) = (await session.run("Order A")).questions
    await session.send("And be quick")
    await session.answer(question.id, approve=True)

    result = await session.resume()

    assert result.output == {"offered": ["order"], "calls": [["order", "ok"]], "request": "Order A\n\nAnd be quick"}
    assert [step.title for step in SessionView().load(await session.events()).steps] == ["The order"]


async def test_a_spent_share_of_the_budget_is_an_error_of_its_own_and_the_run_goes_on(shop):
    async def frugal(ctx: Context, goal: str):
        try:
            return await ctx.with_budget_share(0.5, spare_steps=1).delegate("work", ctx.subagent(), goal)
        except BudgetShareError:
            return "Out of steps."

    model = Scripted(call("order", sku="A", units=3), "Ordered.")
    agent = Agent(
        model, tools=[shop.order], strategy=Strategy("frugal", frugal), budget=Budget(steps=2), store=":memory:"
    )

    assert (await agent.run("Order A")).output == "Out of steps."


async def test_a_child_workflow_that_has_returned_is_not_entered_again_and_a_halt_can_be_resumed():
    entries, is_ready = [], False

    async def child(ctx: Context):
        entries.append(ctx.path)
        return "made"

    @workflow
    async def flow(ctx: Context, goal: str):
        made = await ctx.run_child("part", child)
        if not is_ready:
            await ctx.halt("The supplier's key is missing.")
        return [made, ctx.step_status("part"), ctx.step_status("other")]

    session = Agent(Scripted("Unused."), strategy=flow, store=":memory:").session()
    halted = await session.run("Go")
    is_ready = True

    assert (halted.status, halted.error) == ("failed", "The supplier's key is missing.")
    assert ((await session.resume()).output, entries) == (["made", "finished", "new"], ["run1/turn1/part"])


@pytest.mark.parametrize("use", [lambda ctx: ctx.conversation(), lambda ctx: ctx.with_budget_share(2)])
async def test_a_misuse_is_named(use):
    @workflow
    async def flow(ctx: Context):
        use(ctx)

    session = Agent(Scripted(call("flow"), "Done."), tools=[flow], store=":memory:").session()
    await session.run("Go")

    (failed,) = SessionView().load(await session.events()).calls
    assert failed.value.startswith(("Only the workflow that is an agent's strategy", "A share of the budget is"))
