"""Strands Agents, with the whole history kept. It persists a snapshot after each message.

By default it opens a client for every request, which is slower, so it is given one to share.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from openai import AsyncOpenAI
from strands import Agent, tool
from strands.models.openai import OpenAIModel
from strands.session import SnapshotSessionManager
from strands.storage import LocalFileStorage

from bench.job import STORE, TIMEOUT, Job, Run, lookup, order

PLAIN = {"callback_handler": None, "context_manager": False}


def served(job: Job) -> OpenAIModel:
    return OpenAIModel(model_id="mock", client=AsyncOpenAI(base_url=job.url, api_key="none", timeout=TIMEOUT))


def snapshots(session: str) -> SnapshotSessionManager:
    return SnapshotSessionManager(session, storage=LocalFileStorage(str(STORE)), save_latest_on="message")


@asynccontextmanager
async def build(job: Job) -> AsyncIterator[Run]:
    model, tools = served(job), [tool(lookup)]

    async def run(session: str, prompt: str | None) -> str:
        agent = Agent(model, tools=tools, session_manager=snapshots(session) if job.persist else None, **PLAIN)
        return "".join([event["data"] async for event in agent.stream_async(prompt) if "data" in event])

    yield run


@asynccontextmanager
async def approval(job: Job) -> AsyncIterator[Run]:
    from strands.hooks import BeforeToolCallEvent

    def ask(event: BeforeToolCallEvent) -> None:
        if event.tool_use["name"] == "order" and event.interrupt("approval") != "yes":
            event.cancel_tool = "Denied."

    clerk, saved = Agent(served(job), name="clerk", tools=[tool(lookup), tool(order)], **PLAIN), STORE / "interrupt"
    clerk.hooks.add_callback(BeforeToolCallEvent, ask)

    async def run(session: str, prompt: str | None) -> str:
        manager = Agent(served(job), tools=[clerk.as_tool()], session_manager=snapshots(session), **PLAIN)
        if prompt:
            (interrupt,) = (await manager.invoke_async(prompt)).interrupts
            saved.write_text(interrupt.id)
            return "waiting"
        answer = {"interruptResponse": {"interruptId": saved.read_text(), "response": "yes"}}
        return str(await manager.invoke_async([answer])).strip()

    yield run
