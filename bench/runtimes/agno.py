"""Agno. It persists to SQLite, with a checkpoint after each batch of tools, which is the most that it offers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from agno.agent import Agent
from agno.models.openai import OpenAIChat

from bench.job import STORE, TIMEOUT, Job, Run, lookup, order


def served(job: Job) -> OpenAIChat:
    return OpenAIChat(id="mock", base_url=job.url, api_key="none", timeout=TIMEOUT)


def database() -> Any:
    from agno.db.sqlite import SqliteDb

    return SqliteDb(db_file=str(STORE / "agno.db"))


@asynccontextmanager
async def build(job: Job) -> AsyncIterator[Run]:
    storage = {"db": database(), "add_history_to_context": True, "checkpoint": "tool-batch"} if job.persist else {}
    agent = Agent(id="bench", model=served(job), tools=[lookup], telemetry=False, **storage)

    async def run(session: str, prompt: str | None) -> str:
        if prompt is None:
            saved = await agent.aget_session(session)
            events = agent.acontinue_run(run_id=saved.runs[-1].run_id, session_id=session, stream=True)
        else:
            events = agent.arun(prompt, session_id=session, stream=True)
        return "".join([event.content or "" async for event in events if event.event in ("RunContent", "RunError")])

    yield run


@asynccontextmanager
async def approval(job: Job) -> AsyncIterator[Run]:
    from agno.team import Team
    from agno.tools import tool

    tools, db = [lookup, tool(requires_confirmation=True)(order)], database()
    clerk = Agent(id="clerk", name="clerk", model=served(job), tools=tools, db=db, telemetry=False)
    team = Team(id="manager", model=served(job), members=[clerk], db=db, telemetry=False)

    async def run(session: str, prompt: str | None) -> str:
        if prompt:
            return "waiting" if (await team.arun(prompt, session_id=session)).is_paused else "ended"
        paused = await team.aget_last_run_output(session_id=session)
        (requirement,) = paused.active_requirements
        requirement.confirm()
        return (await team.acontinue_run(run_id=paused.run_id, requirements=[requirement], session_id=session)).content

    yield run
