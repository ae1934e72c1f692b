"""Tierline as it is by default, through its public names: validated, decided by policy, and journalled on disk."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from bench.job import MAX_STEPS, STORE, Job, Run, lookup, order
from tierline import Agent, Budget, Model, Policy, tool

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
        text = []
        async for event in events:
            if event.type == "text.delta":
                text.append(event.text)
        return "".join(text) if event.result.status == "completed" else event.result.status

    yield run


@asynccontextmanager
async def stop_short(job: Job) -> AsyncIterator[Run]:
    """Leaves a session that lacks only its answer. Over HTTP, 10,000 steps would send 50 GB."""
    from tierline.testing import Scripted, call

    def next_call(history: Sequence[object]) -> object:
        model.requests.clear()
        return call("lookup", key=f"k{len(history) // 2 + 1}")

    model = Scripted(next_call)
    agent = Agent(model, tools=[tool(lookup, effect="read")], budget=Budget(steps=job.steps), store=FILE)

    async def run(session: str, prompt: str | None) -> str:
        return (await agent.run(prompt, session=session)).status

    yield run


@asynccontextmanager
async def approval(job: Job) -> AsyncIterator[Run]:
    clerk = Agent(served(job), name="clerk", tools=[lookup, order], policy=Policy(ask=["order"]))
    manager = Agent(served(job), tools=[clerk], store=FILE)

    async def run(session: str, prompt: str | None) -> str:
        if prompt:
            return (await manager.run(prompt, session=session)).status
        stopped = manager.session(session)
        (question,) = await stopped.questions()
        await stopped.answer(question.id, approve=True)
        return (await stopped.resume()).output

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
