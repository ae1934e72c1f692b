"""The slips that people make in their own backends, toolsets, strategies and channels."""

import signal
import sys
import time

import pexpect
import pytest

from tierline import Agent, Budget, Context, Plugin, Strategy, drive
from tierline.errors import UsageError
from tierline.events import SessionView
from tierline.models import ModelLimits, Reply, ToolCall, Usage
from tierline.testing import Scripted, call
from tierline.tools import BoundCall, Tool, ToolSpec

SPEC = ToolSpec("order", "Order one unit.", {"type": "object"})


class Endless:
    """It asks for another call for ever."""

    name = "endless"
    window = None
    secrets = ()
    limits = None
    requests = 0

    async def reply(self, request, listener):
        if self.limits:
            await listener.attempt(self.name, self.limits)
        self.requests += 1
        return Reply(tool_calls=(ToolCall("stock", {"sku": str(self.requests)}, "id"),), usage=Usage(1000, 10))


async def test_a_backend_that_reports_no_attempt_still_meets_the_budget(shop):
    result = await Agent(model := Endless(), tools=[shop.stock], budget=Budget(steps=3), store=":memory:").run("Go")

    assert (result.status, result.steps, model.requests) == ("limit", 3, 4)


async def test_a_reply_with_no_price_is_priced_as_its_attempt_said(shop):
    model = Endless()
    model.limits = ModelLimits(usd=lambda usage: usage.input_tokens / 100_000)

    result = await Agent(model, tools=[shop.stock], budget=Budget(usd=0.1), store=":memory:").run("Go")

    assert (result.cause, result.usage.usd) == ("usd", pytest.approx(model.requests / 100))


@pytest.mark.parametrize("secrets", ["sk-0123456789abcdef", ("sk-0123456789abcdef", None)])
async def test_a_secret_that_is_not_in_a_tidy_list_stays_out_of_the_journal(secrets):
    model = Scripted("The key is sk-0123456789abcdef")
    model.secrets = secrets

    assert "sk-0123" not in (await Agent(model, store=":memory:").run("Go")).output


@pytest.mark.parametrize("model", [Endless, [Endless()]])
def test_what_is_no_backend_is_refused_at_once(model):
    with pytest.raises(TypeError, match="instance of a model backend"):
        Agent(model, store=":memory:")


@pytest.mark.parametrize("spec", [ToolSpec("order", None, {}), ToolSpec("order", "Order.", "{}")])
def test_a_tool_whose_spec_has_the_wrong_types_is_refused(spec):
    with pytest.raises(UsageError, match="description of order must be text"):
        Tool(spec, lambda arguments: None)


async def test_an_event_that_cannot_be_applied_leaves_the_journal_sound():
    class Careless(Plugin):
        async def around_model(self, ctx, request, proceed):
            return await proceed(request.replace(tools=[ToolSpec("order", None, {})]))

    session = Agent(Scripted("Done."), plugins=[Careless()], store=":memory:").session()

    result = await session.run("Go")

    assert (result.status, "context.changed event could not be applied" in result.error) == ("failed", True)
    assert [event.seq for event in await session.events()][:3] == [1, 2, 3]


@pytest.mark.parametrize(
    ("bind", "status", "value"),
    [
        (lambda arguments: BoundCall(arguments, lambda ctx: "Ordered."), "ok", "Ordered."),
        (lambda arguments: "Ordered.", "error", "The bind function of order must be sync, and return a BoundCall."),
    ],
)
async def test_a_call_is_recorded_as_it_really_went(bind, status, value):
    agent = Agent(Scripted(call("order"), "Done."), tools=[Tool(SPEC, bind)], store=":memory:")

    (made,) = SessionView().load([event async for event in agent.stream("Go")]).calls

    assert (made.status, made.value) == (status, value)


@pytest.mark.parametrize(
    "choice", [lambda shop: [shop.stock], lambda shop: ["stock"], lambda shop: "stock", lambda shop: shop.stock]
)
async def test_a_subagents_tools_can_be_named_in_any_way(shop, choice):
    async def listed(ctx: Context, goal: str):
        return [tool.name for tool in await ctx.list_tools(ctx.subagent(tools=choice(shop)))]

    agent = Agent(Scripted(), tools=[shop.stock, shop.order], strategy=Strategy("listed", listed), store=":memory:")

    assert (await agent.run("Go")).output == ["stock"]


async def test_a_strategy_that_forgets_an_await_fails():
    async def hasty(ctx: Context, goal: str):
        return ctx.delegate("work", ctx.subagent(), goal)

    result = await Agent(Scripted("Done."), strategy=Strategy("hasty", hasty), store=":memory:").run("Go")

    assert (result.status, "an await is missing" in result.error) == ("failed", True)
    with pytest.raises(UsageError, match="its name"):
        Strategy(hasty)


async def test_a_view_refuses_a_second_session_and_drive_refuses_an_agent():
    agent, view = Agent(Scripted("Done."), store=":memory:"), SessionView()
    await drive(agent.session(), "Go", on_event=view.apply, on_question=print)

    with pytest.raises(UsageError, match="a SessionView of its own"):
        await drive(agent.session(), "Go", on_event=view.apply, on_question=print)
    with pytest.raises(TypeError, match=r"agent\.session\(\)"):
        await drive(agent, "Go", on_question=print)


PROMPTING = """
import asyncio
from tierline import Agent, Answer, Policy, drive
from tierline.testing import Scripted, call

def order() -> str:
    return "Ordered."

agent = Agent(Scripted(call("order"), "Done."), tools=[order], policy=Policy(ask=["order"]), store=":memory:")
asyncio.run(drive(agent.session(), "Go", on_question=lambda question: Answer(approve=input("Run it? ") == "y")))
"""


@pytest.mark.slow
def test_one_ctrl_c_ends_a_prompt_under_drive():
    with pexpect.spawn(sys.executable, ["-c", PROMPTING], timeout=60) as program:
        program.expect_exact("Run it? ")
        time.sleep(0.5)  # Until it is blocked in the read.
        program.sendintr()
        program.expect("KeyboardInterrupt")
        program.expect(pexpect.EOF)

    assert program.signalstatus == signal.SIGINT
