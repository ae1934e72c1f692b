"""Tierline as it is by default, through its public names: validated, decided by policy, and journalled on disk."""

from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from bench.job import MAX_STEPS, STORE, Job, Run, lookup
from tierline import Agent, Budget, Model, tool

FILE = STORE / "runs.db"
BUDGET = Budget(steps=MAX_STEPS)


def spare(number: int) -> Callable[..., Any]:
    async def report(region: str, year: int, detailed: bool = False) -> str:
        return f"{region} {year} {detailed}"

    return tool(report, effect="read", name=f"report_{number}", description=f"Read report {number} for a region.")


def served(job: Job) -> Model:
    return Model("openai-chat:mock", base_url=job.url, api_key="none")


@asynccontextmanager
async def build(job: Job) -> AsyncIterator[Run]:
    tools = [tool(lookup, effect="write" if job.writes else "read"), *map(spare, range(1, job.tools))]
    agent = Agent(served(job), tools=tools, budget=BUDGET, store=FILE)

    async def run(session: str, prompt: str | None) -> str:
        events = (
            agent.stream(prompt, session=session) if prompt else agent.session(session).stream_resume(budget=BUDGET)
        )
        return "".join([event.text async for event in events if event.type == "text.delta"])

    yield run


async def check(job: Job) -> str | None:
    """Reads back the first and last journals, which verifies their chains, and finds every step in them."""
    if job.traced:
        return None
    agent = Agent(served(job), store=FILE)
    for session in {"s0", f"s{job.together * job.laps - 1}"}:
        found = Counter(event.type for event in await agent.session(session).events())
        if any(found[kind] != job.steps for kind in ("tool.decided", "tool.started", "tool.finished")):
            return f"the journal of {session} does not have {job.steps} calls: {dict(found)}"
    return None
