"""A user's program. Both type checkers must report the lines that end in `# error`, and no others."""

from dataclasses import dataclass
from typing import Any, Literal, assert_type

from pydantic import BaseModel

from tierline import (
    Agent,
    Answer,
    AnyEvent,
    Caller,
    Context,
    Event,
    Handoff,
    Hub,
    Model,
    Plugin,
    Result,
    Retry,
    Session,
    SessionInfo,
    drive,
    tool,
    workflow,
)
from tierline.testing import Scripted


@dataclass
class Deps:
    most: int


class Order(BaseModel):
    units: int


class Refusal(BaseModel):
    reason: str


@tool(effect="read")
def stock(sku: str) -> int:
    return len(sku)


async def find(ctx: Context[Deps], number: int) -> Order:
    return Order(units=min(number, ctx.deps.most))


def check(ctx: Context[Deps], order: Order) -> Order:
    if order.units > ctx.deps.most:
        raise Retry("Too many.")
    return order


async def log_order(order: Order) -> None:
    print(order)


def for_other_deps(ctx: Context[int], order: Order) -> Order:
    return order


agent = Agent(
    Scripted(),
    deps_type=Deps,
    output=Order,
    instructions=lambda ctx: f"Order at most {ctx.deps.most} for {ctx.tenant}.",
    tools=[stock, find],
    validators=[check, log_order],
)
assert_type(agent, Agent[Deps, Order])
assert_type(agent.session(), Session[Deps, Order])
assert_type(agent.replace(model="local"), Agent[Deps, Order])
assert_type(agent.replace(output=Refusal), Agent[Deps, Refusal])
assert_type(Agent(), Agent[Any, str])
assert_type(Agent(output=Order | Refusal), Agent[Any, Order | Refusal])
assert_type(Agent(output=list[Order], tools=[agent, Handoff(agent)]), Agent[Any, list[Order]])
assert_type(Agent(output=Literal["yes", "no"]).run_sync("Go").output, Literal["yes", "no"] | None)


async def results() -> None:
    result = await agent.run("Go", deps=Deps(3), history=[{"role": "user", "content": "Hi"}])
    assert_type(result, Result[Order])
    assert_type(agent.session().resume_sync(deps=Deps(3)).output, Order | None)
    assert_type(await drive(agent.session(), on_question=lambda _: Answer(approve=True)), Result[Order])
    assert_type((await Model().complete("Go", output=Order)).output, Order)
    assert result.output
    print(result.output.unitz)  # error
    await agent.run("Go", deps=42)  # error
    await agent.session().resume(deps="deps")  # error
    await Agent().run("Go", deps=42)


async def events() -> None:
    async for event in agent.stream("Go", deps=Deps(3)):
        if event.type == "text.delta":
            assert_type(event.text, str)
            print(event.txt)  # error
        elif event.type == "output.partial":
            assert_type(event.output, Order)
        elif event.type == "run.finished":
            assert_type(event.result.output, Order | None)
        elif event.type == "text.detla":  # error
            pass


@workflow
async def steps(ctx: Context[Deps], goal: str) -> None:
    assert_type(await ctx.call("a", stock, sku="A"), int)
    assert_type(await ctx.call("b", find, number=3), Any)
    assert_type(await ctx.call("c", "by_name", anything=3), Any)
    assert_type(await ctx.call("d", agent, task=goal), Any)
    assert_type(await ctx.run_tool("e", find, number=3), Order)
    assert_type(await ctx.complete("f", goal), str)
    assert_type(await ctx.complete("g", goal, output=list[Order]), list[Order])
    assert_type(await ctx.run_agent("h", goal, agent=agent), Order)
    assert_type(await ctx.run_agent("i", goal, output=Refusal), Refusal)
    assert_type(await ctx.record("j", lambda: goal), str)
    await ctx.call("k", stock, skuu="A")  # error
    await ctx.run_tool("l", find, number="3")  # error
    print(ctx.deps.mots)  # error


async def load_deps(session: SessionInfo) -> Deps:
    return Deps(len(session.id))


async def load_number(session: SessionInfo) -> int:
    return len(session.id)


async def hosted() -> None:
    hub = Hub(agent, deps_for=load_deps, on_question=lambda notice: print(notice.tenant))
    assert_type(await hub.result(Caller("clerk"), "s", output=Order), Result[Order])
    async for event in hub.follow(Caller("clerk"), "s"):
        if event.type == "question.asked":
            assert_type(event.prompt, str)
    async for typed in hub.follow(Caller("clerk"), "s", output=Order):
        if typed.type == "output.partial":
            assert_type(typed.output, Order)
    Hub(agent, deps_for=load_number)  # error


def mistakes() -> None:
    from tierline import Agnet as Agnet  # error
    from tierline.testing import Scriptd as Scriptd  # error

    print(Agnet, Scriptd)  # error: pyright
    Agent(deps_type=Deps, output=Order, validators=[for_other_deps])  # error
    Agent(deps_type=Deps, output=Refusal, validators=[check])  # error
    agent.replace(modle="local")  # error


class Narrowing(Plugin):
    async def on_event(self, event: AnyEvent) -> None:
        if event.type == "tool.finished":
            assert_type(event.tool, str)


class WrittenWithoutArguments(Plugin):
    async def on_event(self, event: Event) -> None:
        print(event.type)

    async def instructions(self, ctx: Context) -> str:
        return str(ctx.deps.anything)


def takes_any_agent(any_agent: Agent) -> Result:
    return any_agent.run_sync("Go")


takes_any_agent(agent)
