"""The OpenAI Agents SDK on Chat Completions, with tracing off. It persists with `SQLiteSession`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, nullcontext

from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    Runner,
    RunState,
    SQLiteSession,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

from bench.job import MAX_STEPS, STORE, TIMEOUT, Job, Run, lookup, order

set_tracing_disabled(True)


def served(job: Job) -> OpenAIChatCompletionsModel:
    return OpenAIChatCompletionsModel("mock", AsyncOpenAI(base_url=job.url, api_key="none", timeout=TIMEOUT))


@asynccontextmanager
async def build(job: Job) -> AsyncIterator[Run]:
    agent = Agent(name="bench", model=served(job), tools=[function_tool(lookup)])

    async def run(session: str, prompt: str | None) -> str:
        with closing(SQLiteSession(session, STORE / "agents.db")) if job.persist else nullcontext() as store:
            events = Runner.run_streamed(agent, prompt or [], max_turns=MAX_STEPS, session=store).stream_events()
            raw = (event.data async for event in events if event.type == "raw_response_event")
            return "".join([data.delta async for data in raw if data.type == "response.output_text.delta"])

    yield run


@asynccontextmanager
async def approval(job: Job) -> AsyncIterator[Run]:
    tools, saved = [function_tool(lookup), function_tool(order, needs_approval=True)], STORE / "state.json"
    clerk = Agent(name="clerk", model=served(job), tools=tools)
    manager = Agent(name="manager", model=served(job), tools=[clerk.as_tool("clerk", "Hand a task to the clerk.")])

    async def run(session: str, prompt: str | None) -> str:
        if prompt:
            result = await Runner.run(manager, prompt)
            saved.write_text(result.to_state().to_string())
            return "waiting" if result.interruptions else "ended"
        state = await RunState.from_string(manager, saved.read_text())
        state.approve(*state.get_interruptions())
        return (await Runner.run(manager, state)).final_output

    yield run
