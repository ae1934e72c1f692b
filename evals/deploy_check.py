"""The time and the memory that `tierline check` takes for many waiting sessions in a SQLite file.

    python evals/deploy_check.py [SESSIONS]

Each check runs in a process of its own, as the command does.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pydantic import BaseModel

from tierline import Agent, Context, Policy, tool, workflow
from tierline.testing import Scripted, call

SESSIONS = 10_000
AT_ONCE = 50


class Payment(BaseModel):
    cents: int


@tool(effect="read")
async def stock(order: str) -> int:
    return 7


@tool
async def reserve(order: str) -> str:
    return "reserved"


def shop(key: str, *, has_new_read: bool = False) -> Agent:
    @workflow
    async def sell(ctx: Context, order: str) -> str:
        await ctx.call("stock", stock, order=order)
        if has_new_read:
            await ctx.call("again", stock, order=order)
        await ctx.call(key, reserve, order=order)
        await ctx.wait("payment", f"paid:{order}", output=Payment)
        return "Sold."

    return Agent(Scripted(), name="shop", strategy=sell)


unchanged = shop("reserve")
changed = shop("hold", has_new_read=True)
plain = Agent(
    Scripted(lambda _: call("reserve", order="A")), name="desk", tools=[reserve], policy=Policy(ask=["reserve"])
)


async def fill(agent: Agent, sessions: int) -> None:
    for start in range(0, sessions, AT_ONCE):
        numbers = range(start, min(sessions, start + AT_ONCE))
        results = await asyncio.gather(*(agent.run(f"order-{number}") for number in numbers))
        assert {result.status for result in results} == {"waiting"}


def measure(name: str, store: Path) -> None:
    command = [sys.executable, "-m", "tierline", "check", "--agent", f"deploy_check:{name}", "--store", str(store)]
    start = time.perf_counter()
    with subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        summary = next(line for line in process.stdout.read().splitlines() if "unfinished" in line)
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - start
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{name:10} {seconds:5.1f} s  {cpu:5.1f} s of CPU  {usage.ru_maxrss / 1024:4.0f} MB  {summary}", flush=True)


def main() -> None:
    sessions = int(sys.argv[1]) if sys.argv[1:] else SESSIONS
    with tempfile.TemporaryDirectory() as folder:
        for agent, names in ((unchanged, ["unchanged", "changed"]), (plain, ["plain"])):
            store = Path(folder, f"{agent.name}.db")
            asyncio.run(fill(agent.replace(store=store), sessions))
            for name in names:
                measure(name, store)


if __name__ == "__main__":
    main()
