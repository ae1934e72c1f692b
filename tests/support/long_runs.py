"""An agent with a background call, a wait, a retry and an undo. Its model goes by the last message, in any process.

As a script's module, it has `desk` and `batch` for `--agent`, which note their effects in the file `effects`.
"""

import asyncio
from pathlib import Path

from tierline import Agent, Context, Policy, ToolError, tool, workflow
from tierline.testing import Scripted, call

CALLS = {
    "Refund": call("refund", order="A-17"),
    "Sell": call("sell", order="A-17"),
    "Track": call("track", order="A-17"),
    "Reserve": [call("reserve", order="A-17"), call("email", order="A-17")],
    "Release": call("release", order="A-17"),
    "Look": call("stock"),
    "Stall": call("stall"),
    "Gamble": call("gamble"),
}


def brain(past):
    last = past[-1].text
    if last in CALLS:
        return CALLS[last]
    if last.startswith("Status: pending"):
        return "It is pending."
    return "Not yet." if last == "News?" else f"Result: {last.splitlines()[-1]}"


def desk_agent(note, **options):
    @tool(background=True)
    def refund(order: str) -> str:
        note("refund")
        return "refunded"

    async def wait_for_payment(ctx: Context, order: str) -> int:
        return await ctx.wait("payment", f"paid:{order}", output=int, trusted=True)

    def release(order: str) -> None:
        note("release")

    def settle() -> None:
        note("settle")

    @tool(undo=release)
    def reserve(order: str) -> str:
        note("reserve")
        return "reserved"

    @tool(undo=settle)
    def gamble() -> str:
        raise TimeoutError

    def email(order: str) -> str:
        return "sent"

    @tool(effect="read")
    async def stall() -> None:
        await asyncio.Event().wait()

    errors = [ConnectionError("no line")]

    @tool(effect="read", retries=1)
    def stock() -> str:
        if errors:
            raise errors.pop()
        return "seven"

    sell = workflow(wait_for_payment, name="sell")
    track = workflow(wait_for_payment, name="track", background=True)
    tools = [refund, sell, track, reserve, release, gamble, email, stock, stall]
    policy = Policy(
        allow=["sell", "track", "reserve", "gamble", "email", "stock", "stall", "settle"], ask=["refund", "release"]
    )
    return Agent(Scripted(*[brain] * 50), name="desk", tools=tools, policy=policy, **options)


def batch_agent(is_mended, **options):
    """A workflow that completes without its step, until that is mended."""

    @tool(effect="read")
    def fetch() -> str:
        if not is_mended():
            raise ToolError("The site is down.")
        return "page"

    @workflow
    async def collect(ctx: Context, goal: str) -> str:
        try:
            return f"Got the {await ctx.call('fetch', fetch)}."
        except ToolError:
            return "Got nothing."

    return Agent(Scripted(), name="batch", strategy=collect, **options)


def _note_in_file(effect):
    with Path("effects").open("a") as file:
        print(effect, file=file)


desk = desk_agent(_note_in_file)
batch = batch_agent(Path("mended").exists)
