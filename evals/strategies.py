"""`make eval-strategies`: each strategy on a real model. It shows what happened, and checks the outcome in code.

A model wrote the tasks. They are a trial, and too few for a score.
"""

import argparse
import asyncio
import time
from pathlib import Path

from tierline import Agent, Budget, Knowledge, Research, Result, tool
from tierline.core import events

RESTOCK = "Check the stock of A-17 and of B-2. Then order 20 units of the one that has fewer."
STOCK = {"A-17": 31, "B-2": 4}


async def watch(agent: Agent, goal: str) -> Result:
    began = time.monotonic()
    async for event in agent.stream(goal):
        match event:
            case events.ModelFinished(reply):
                calls = "".join(f"{call.name} {call.arguments}" for call in reply.tool_calls)
                print(f"    {event.path}: {event.error or calls or reply.text!r}", flush=True)
            case events.ToolFinished():
                print(f"    {event.path}: <- {event.value!r:.300}", flush=True)
            case events.RunFinished(result=Result() as result):
                pass
    print(f"{agent.spec.strategy.name}: {result.status}, {result.steps} steps, {time.monotonic() - began:.0f} s")
    print(result.output or result.error, flush=True)
    return result


async def restock(model: str, strategy: str) -> None:
    orders = []

    @tool(effect="read")
    def stock(sku: str) -> int:
        """Count the units on hand."""
        return STOCK[sku]

    def order(sku: str, units: int) -> str:
        """Order stock from the supplier."""
        orders.append((sku, units))
        return f"Ordered {units} of {sku}."

    agent = Agent(model, tools=[stock, order], strategy=strategy, budget=Budget(steps=14), store=":memory:")
    result = await watch(agent, RESTOCK)
    print("pass" if result.status == "completed" and orders == [("B-2", 20)] else f"FAIL, with the orders {orders}")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("strategies", nargs="*", default=["react", "codeact", "plan"])
    parser.add_argument("--model", default="local")
    parser.add_argument("--research", nargs=2, metavar=("FOLDER", "QUESTION"), help="research this, and nothing else")
    flags = parser.parse_args()
    if flags.research:
        tools, small = [Knowledge(Path(flags.research[0]))], Research(breadth=2, rounds=2)
        agent = Agent(flags.model, tools=tools, strategy=small, budget=Budget(steps=12), store=":memory:")
        await watch(agent, flags.research[1])
    for strategy in () if flags.research else flags.strategies:
        await restock(flags.model, strategy)


if __name__ == "__main__":
    asyncio.run(main())
