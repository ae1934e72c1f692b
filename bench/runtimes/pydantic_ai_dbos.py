"""Pydantic AI in a DBOS workflow on SQLite, with the tool as a step. It is here for the crashes, and is not timed."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dbos import DBOS, SetWorkflowID
from pydantic_ai import Agent, Tool
from pydantic_ai.durable_exec.dbos import DBOSDurability

from bench.job import STORE, Job, Run, lookup
from bench.runtimes.pydantic_ai import LIMITS, served


def configure() -> None:
    url = f"sqlite:///{STORE.resolve()}/dbos.db"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR", "enable_otlp": False})


@asynccontextmanager
async def build(job: Job) -> AsyncIterator[Run]:
    configure()

    @DBOS.step(name="lookup")
    async def step(key: str) -> str:
        """Look up a key."""
        return await lookup(key)

    agent = Agent(served(job), name="bench", tools=[Tool(step, name="lookup")], capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def workflow(prompt: str) -> str:
        return (await agent.run(prompt, usage_limits=LIMITS)).output

    async def run(session: str, prompt: str | None) -> str:
        if prompt is None:  # Launching DBOS has already restarted the interrupted workflow.
            return await (await DBOS.retrieve_workflow_async(session)).get_result()
        with SetWorkflowID(session):
            return await workflow(prompt)

    DBOS.launch()
    yield run
    DBOS.destroy()
