"""The agents of the sessions in fixtures/failures-*, each of which failed or lost a call because of its code.

They use only what the first release had. To keep what a release stores:
python -m tests.support.released_failures tests/fixtures/failures-RELEASE
"""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

from tierline import Agent, Context, Policy, ToolError, workflow
from tierline.testing import Scripted, call

NAMES = ["bug", "raised", "reworded", "renamed", "shortened", "strategy", "asked", "approved", "step"]


def pay(cents: int) -> str:
    return f"Paid {cents}."


def agent(name, store=":memory:", *, is_changed=False):
    """With `is_changed`, as it was during one attempt, until that deploy was rolled back."""

    async def flow(ctx: Context, goal: str):
        await ctx.complete("draft", "Write it well." if is_changed and name == "reworded" else "Write it.")
        if is_changed and name == "shortened":
            return None
        await ctx.call("charge" if is_changed and name == "renamed" else "pay", "pay", cents=5)
        if name == "raised":
            raise ToolError("The carrier refused.")
        return {}["total"] if name == "bug" else "Done."

    tools = [] if is_changed and name in ("asked", "approved", "step") else [pay]
    options = {"tools": tools, "policy": Policy(ask=["pay"]), "store": store}
    if name in ("asked", "approved"):
        return Agent(Scripted(call("pay", cents=5), "Done."), **options)
    strategy = workflow(flow, name="other" if is_changed and name == "strategy" else "flow")
    return Agent(Scripted("A draft."), strategy=strategy, **options)


async def keep(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        store = f"{scratch}/runs.db"
        for name in NAMES:
            session = agent(name, store).session(name)
            await session.run("Go")
            if name == "approved":
                await session.answer("q1", approve=True, by="clerk")
            await agent(name, store, is_changed=True).session(name).resume()
            for question in await session.questions():
                await session.answer(question.id, approve=True, by="clerk")
            await session.resume()
            export = ["export", name, "--store", store, "--output", str(folder / f"{name}.jsonl")]
            await asyncio.to_thread(subprocess.run, [sys.executable, "-m", "tierline", *export], check=True)


if __name__ == "__main__":
    asyncio.run(keep(Path(sys.argv[1])))
