"""A shop to serve over MCP. Its effects are lines in the file `effects`, so that other processes can count them."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from tierline import Agent, Budget, Context, Policy, ToolError, WithFiles, serve_mcp, tool
from tierline.testing import Scripted, call

PNG, PDF = b"\x89PNG\r\n\x1a\n-pixels", b"%PDF-1.4 pages"
DELIVERY = {"type": "object", "properties": {"days": {"type": "integer", "minimum": 1}}, "required": ["days"]}


def effect(line):
    with Path("effects").open("a") as file:
        print(line, file=file)


@tool(effect="read")
def stock(sku: str) -> dict:
    """Count the units on hand."""
    if sku == "none":
        raise ToolError("There is no such SKU.")
    return {"sku": sku, "units": 7}


@tool(sends=True)
def order(sku: str, units: int = 1) -> str:
    """Order more."""
    effect(sku)
    return f"ordered {units} of {sku}"


@tool(effect="idempotent")
def wipe(sku: str) -> None:
    effect(sku)


@tool(effect="read")
def catalogue(length: int) -> WithFiles:
    return WithFiles("x" * length, [PNG, PDF])


@tool(effect="read")
def noisy() -> str:
    print("from print")
    print("from the first stdout", file=sys.__stdout__)
    os.write(1, b"from the descriptor\n")
    subprocess.run(["echo", "from a child"], check=True)
    return "quiet"


@tool(effect="read")
def count(ctx: Context) -> None:
    ctx.progress("one", done=1, total=2)
    ctx.progress("two", done=2, total=2)
    ctx.progress("again", done=1, total=2)


@tool
async def stall(sku: str) -> None:
    effect(sku)
    try:
        await asyncio.Event().wait()
    finally:
        effect(f"{sku} stopped")


@tool
def unsure() -> None:
    raise ToolError("the line went dead", outcome="unknown")


@tool
def ship(sku: str) -> None:
    effect(sku)
    os._exit(9)


@tool(effect="composite")
async def plan(ctx: Context) -> dict:
    carrier = await ctx.ask("carrier", "Which carrier?", options=["air", "sea"])
    delivery = await ctx.ask("delivery", "How soon?", schema=DELIVERY)
    return {"carrier": carrier, **delivery, "note": await ctx.complete("note", "Write a note.")}


class Branch:
    async def tools(self, ctx):
        return [tool(lambda: ctx.deps, effect="read", name="branch")]


def restock(messages):
    sku = messages[0].text
    return [call("order", sku=f"{sku}-1"), call("order", sku=f"{sku}-2")] if len(messages) == 1 else "Restocked."


buyer = Agent(Scripted(restock), name="buyer", description="Buys.", tools=[order], budget=Budget(steps=2))

if __name__ == "__main__":
    serve_mcp(
        [stock, order, wipe, catalogue, noisy, count, stall, unsure, ship, plan, Branch(), buyer],
        name="shop",
        instructions="Mind the stock.",
        port=int(sys.argv[1]) if sys.argv[1:] else None,
        policy=Policy(ask=["order", "ship"], deny=["wipe"]),
        model=Scripted("Handle with care."),
        store="journal.db",
        deps="Leeds",
    )
