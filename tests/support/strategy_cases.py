"""One job under each strategy: look at the stock, and order. One scripted model plays every part."""

import json
import operator
from dataclasses import dataclass, field
from typing import Annotated

from tierline import Context, Graph, ToolError, workflow
from tierline.testing import call

GOAL = "Top up A-17"
ANSWER = "The stock was 7 [1]."
SCRIPT = """
import asyncio
units = await stock("A-17")
async def buy(sku):
    try:
        return await order(sku, units=3)
    except (PermissionError, RuntimeError) as error:
        return str(error)
await buy("A-17")
"""


def is_result(message):
    return hasattr(message, "call_id")


def brain(way):
    def reply(history):
        asked = next(
            message.text
            for message in reversed(history)
            if not hasattr(message, "tool_calls") and not is_result(message)
        )
        since = [
            message
            for message in history[max(at for at, m in enumerate(history) if m.text == asked) :]
            if is_result(message)
        ]
        if "Plan the work" in asked:
            steps = [{"id": 1, "task": "Count"}, {"id": 2, "task": "Buy", "needs": [1]}]
            return json.dumps({"steps": [] if "work that is left" in asked else steps})
        if "Split this request" in asked:
            return json.dumps({"questions": ["What is in stock?"]})
        if "leave open" in asked and "Write the report" not in asked:
            return json.dumps({"questions": []})
        if "Write the report" in asked or "The work has ended" in asked or asked.startswith("Sum up"):
            return ANSWER
        calls = [call("stock", sku="A-17"), call("order", sku="A-17", units=3)]
        if "Your step is" in asked:
            calls = calls[:1] if "Your step is 1" in asked else calls[1:]
        elif way == "codeact":
            calls = [call("run_code", code=SCRIPT)]
        answer = json.dumps({"result": ANSWER, "succeeded": True}) if "Your step is" in asked else ANSWER
        return calls[len(since)] if len(since) < len(calls) else answer

    return reply


async def buy(ctx):
    try:
        return await ctx.call("buy", "order", sku="A-17", units=3)
    except ToolError as error:
        return error.outcome


@workflow
async def flow(ctx: Context, goal: str) -> str:
    units = await ctx.call("count", "stock", sku="A-17")
    return await ctx.complete("sum", f"Sum up {await ctx.complete('note', f'Sum up {units}')} {await buy(ctx)}")


@dataclass
class Restock:
    goal: str
    log: Annotated[list[str], operator.add] = field(default_factory=list)
    answer: str = ""


async def count(ctx, state):
    return {"log": [str(await ctx.call("count", "stock", sku="A-17"))]}


async def note(ctx, state):
    return {"log": [await ctx.complete("note", f"Sum up {state.goal}")]}


async def purchase(ctx, state):
    return {"log": [await buy(ctx)]}


async def conclude(ctx, state):
    return {"answer": await ctx.complete("sum", f"Sum up {state.log}")}


GRAPH = Graph(
    Restock,
    [count, note, purchase, conclude],
    {"start": ["count", "note"], "count": "purchase", ("note", "purchase"): "conclude", "conclude": "end"},
    output="answer",
)
WAYS = {name: name for name in ("react", "codeact", "plan", "research")} | {"workflow": flow, "graph": GRAPH}
