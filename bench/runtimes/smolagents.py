"""The `ToolCallingAgent` of smolagents. It is synchronous, so each run gets a thread. It has no store."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from smolagents import ChatMessageStreamDelta, LogLevel, OpenAIModel, ToolCallingAgent, tool

from bench.job import MAX_STEPS, TIMEOUT, Job, Run, look_up


@tool
def lookup(key: str) -> str:
    """Look up a key.

    Args:
        key: The key.
    """
    return look_up(key)


@asynccontextmanager
async def build(job: Job) -> AsyncIterator[Run]:
    model = OpenAIModel("mock", api_base=job.url, api_key="none", client_kwargs={"timeout": TIMEOUT})

    def answer(prompt: str | None) -> str:
        agent = ToolCallingAgent(
            [lookup], model, max_steps=MAX_STEPS, stream_outputs=True, verbosity_level=LogLevel.OFF
        )
        events = agent.run(prompt, stream=True)
        return "".join(event.content or "" for event in events if isinstance(event, ChatMessageStreamDelta))

    with ThreadPoolExecutor(job.together) as pool:

        async def run(session: str, prompt: str | None) -> str:
            return await asyncio.wrap_future(pool.submit(answer, prompt))

        yield run
