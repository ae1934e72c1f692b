"""The agents of the sessions in fixtures/approvals-*. They use only what the first release had.

To keep what a release stores: python -m tests.support.released_sessions tests/fixtures/approvals-RELEASE
"""

import asyncio
import sys
from pathlib import Path

from pydantic import BaseModel

from tierline import Agent, Context, Policy, workflow
from tierline.foundation.stores import archive
from tierline.testing import Scripted, call


class Line(BaseModel):
    sku: str
    unit: str = "piece"


def agents(orders, store=":memory:", *, rush=False):
    async def order(line: Line, rush: bool = rush) -> str:
        orders.append((line.sku, rush))
        if line.sku == "lost" and len(orders) == 1:
            raise TimeoutError
        return "Ordered."

    @workflow
    async def restock(ctx: Context, sku: str) -> str:
        await ctx.confirm("ok", "Restock?")
        await ctx.ask("where", "Where to?")
        return await ctx.call("buy", order, line={"sku": sku})

    lost = call("order", line={"sku": "lost"})
    once = Scripted(call("order", line={"sku": "A"}), "Done.")
    return {
        "approved": Agent(once, name="approved", tools=[order], policy=Policy(ask=["order"]), store=store),
        "repeated": Agent(Scripted(lost, lost, "Done."), name="repeated", tools=[order], store=store),
        "forked": Agent(Scripted(), name="forked", strategy=restock, store=store),
    }


async def keep(folder):
    folder.mkdir()
    for name in agents([]):
        agent = agents([])[name]
        await (session := agent.session(name)).run("A")
        await session.answer("q1", True, by="manager")
        if name != "approved":
            await session.resume()
        if name == "forked":
            await (session := await session.fork(id="fork")).answer("q2", value="Here", by="clerk")
            await session.resume()
        with (folder / f"{name}.jsonl").open("wb") as file:
            archive.write_archive(session.id, await agent.store.read(session.id), file)


if __name__ == "__main__":
    asyncio.run(keep(Path(sys.argv[1])))
