"""Pydantic AI. It persists with `StepPersistence` from its harness package."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from bench.job import MAX_STEPS, STORE, TIMEOUT, Job, Run, lookup, order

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


@asynccontextmanager
async def approval(job: Job) -> AsyncIterator[Run]:
    """A run ends at its question and is continued from its history, so the clerk's tool passes both along."""
    from pydantic_ai import ApprovalRequired, DeferredToolRequests, DeferredToolResults, RunContext, Tool
    from pydantic_ai.messages import ModelMessagesTypeAdapter

    async def advance(agent: Agent, prompt: str | None) -> str:
        saved, earlier = STORE / f"{agent.name}.json", {}
        if prompt is None:
            history = ModelMessagesTypeAdapter.validate_json(saved.read_bytes())
            approved = DeferredToolResults(approvals={call.tool_call_id: True for call in history[-1].tool_calls})
            earlier = {"message_history": history, "deferred_tool_results": approved}
        result = await agent.run(prompt, output_type=[str, DeferredToolRequests], **earlier)
        saved.write_bytes(result.all_messages_json())
        return result.output if isinstance(result.output, str) else "waiting"

    async def clerk(ctx: RunContext, task: str) -> str:
        """Hand a task to the clerk."""
        if (answer := await advance(inner, None if ctx.tool_call_approved else task)) == "waiting":
            raise ApprovalRequired
        return answer

    inner = Agent(served(job), name="clerk", tools=[lookup, Tool(order, requires_approval=True)])
    manager = Agent(served(job), name="manager", tools=[clerk])
    yield lambda session, prompt: advance(manager, prompt)
