"""The agents of the sessions in fixtures/strategies-*. They use only what the first release had.

To keep what a release stores: python -m tests.support.released_strategies tests/fixtures/strategies-RELEASE
"""

import asyncio
import json
import operator
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from tierline import Agent, Budget, Graph, Handoff, ModelError, Plan, Plugin, Policy, tool
from tierline.testing import Scripted, call


def pay(cents: int) -> str:
    return f"Paid {cents}."


@tool(effect="read")
async def look(url: str) -> str:
    return f"The sky at {url} is blue."


def planner(history):
    prompt = history[0].text
    if "The work has ended" in prompt:
        return "It is paid."
    if "Your step is" in prompt:
        return call("pay", cents=1) if len(history) == 1 else json.dumps({"result": "Paid.", "succeeded": True})
    return json.dumps({"steps": [{"id": 1, "task": "Pay"}]})


def researcher(looks, is_down):
    def reply(history):
        prompt = history[0].text
        if "Split this request" in prompt:
            return json.dumps({"questions": ["What colour is the sky?"]})
        if "Your question is" in prompt:
            return call("look", url=f"page{len(history)}") if len(history) < 2 * looks else "Blue."
        if "Write the report" in prompt:
            return ModelError("The server is down.", kind="transport") if is_down else "The sky is blue [1]."
        return json.dumps({"questions": []})

    return reply


def reader(history):
    """It reads three pages, and then pays. It sees only its latest messages."""
    last = history[-1].text
    if "Paid" in last:
        return "It is paid."
    page = next((number for number in (1, 2, 3) if f"page{number}" in last), 0)
    return call("pay", cents=1) if page == 3 else call("look", url=f"page{page + 1}")


@dataclass
class Bill:
    goal: str
    log: Annotated[list[str], operator.add] = field(default_factory=list)


def check(state):
    return {"log": ["Checked."]}


async def settle(ctx, state):
    return {"log": [await ctx.call("pay", pay, cents=2)]}


@dataclass
class Unpaid:
    reason: str


class Branding(Plugin):
    async def instructions(self, ctx):
        return "You work for north."

    async def tools(self, ctx):
        return [look]


def handing_over(store):
    """The successor is given nothing by the first agent's plugin, and answers in a type that is not its own."""
    model = Scripted(call("handoff_to_billing"), call("pay", cents=1), '{"reason": "Late."}')
    billing = Agent(model, name="billing", tools=[pay], policy=Policy(ask=["pay"]), output=Bill)
    return Agent(model, tools=[Handoff(billing)], plugins=[Branding()], output=Bill | Unpaid, store=store)


def agents(store=":memory:", *, is_down=False):
    def agent(model, **options):
        return Agent(Scripted(model), tools=[pay, look], policy=Policy(ask=["pay"]), store=store, **options)

    return {
        "plan": agent(planner, strategy="plan"),
        "plan-review": agent(planner, strategy=Plan(review=True)),
        "research": agent(researcher(1, is_down), strategy="research"),
        "research-budget": agent(researcher(99, is_down), strategy="research", budget=Budget(steps=7)),
        "graph": agent(
            planner, strategy=Graph(Bill, [check, settle], {"start": "check", "check": "settle", "settle": "end"})
        ),
        "compacted": agent(reader, keep_last=2),
        "handoff": handing_over(store),
    }


async def finish(session):
    result = await session.result()
    while True:
        for question in result.questions:
            await session.answer(question.id, True, by="manager")
        if (result := await session.resume()).status != "waiting":
            return result


async def keep(folder, store):
    def export(name, stage):
        words = ["export", name, "--store", store, "--output", folder / f"{name}.{stage}.jsonl"]
        subprocess.run([sys.executable, "-m", "tierline", *words], check=True)

    folder.mkdir()
    for name, agent in agents(store, is_down=True).items():
        await agent.session(name).run("Go")
        export(name, "stopped")
        await finish(agents(store)[name].session(name))
        export(name, "finished")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(keep(Path(sys.argv[1]), f"{scratch}/runs.db"))
