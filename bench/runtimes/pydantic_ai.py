"""Pydantic AI. It persists with `StepPersistence` from its harness package."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from bench.job import MAX_STEPS, STORE, TIMEOUT, Job, Run, lookup

LIMITS = UsageLimits(request_limit=MAX_STEPS)


def served(job: Job) -> OpenAIChatModel:
    provider = OpenAIProvider(base_url=job.url, api_key="none")
    return OpenAIChatModel("mock", provider=provider, settings={"timeout": TIMEOUT})


@asynccontextmanager
async def build(job: Job) -> AsyncIterator[Run]:
    store, capabilities = None, []
    if job.persist:
        from pydantic_ai_harness.step_persistence import SqliteStepStore, StepPersistence, continue_run

        store = SqliteStepStore(database=str(STORE / "steps.db"))
        capabilities.append(StepPersistence(store=store))
    agent = Agent(served(job), name="bench", tools=[lookup], capabilities=capabilities)

    async def run(session: str, prompt: str | None) -> str:
        text: list[str] = []

        async def collect(context: object, events: AsyncIterator[object]) -> None:
            async for event in events:
                if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                    text.append(event.delta.content_delta)
                elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    text.append(event.part.content)

        history = None
        if store and (earlier := await store.list_runs(conversation_id=session)):
            history = await continue_run(store, run_id=earlier[-1].run_id)
        await agent.run(
            prompt, message_history=history, conversation_id=session, usage_limits=LIMITS, event_stream_handler=collect
        )
        return "".join(text)

    yield run
