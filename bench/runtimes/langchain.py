"""LangChain's `create_agent`, which is a LangGraph graph. It persists with LangGraph's SQLite checkpointer.

The variant keeps messages in a `DeltaChannel`, in place of whole snapshots.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Annotated, Any

from langchain.agents import AgentState, create_agent
from langchain_core.messages import AIMessageChunk
from langchain_openai import ChatOpenAI

from bench.job import MAX_STEPS, STORE, Job, Run, lookup


def served(job: Job) -> ChatOpenAI:
    return ChatOpenAI(model="mock", base_url=job.url, api_key="none", use_responses_api=False)


def checkpointer() -> Any:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    return AsyncSqliteSaver.from_conn_string(str(STORE / "graph.db"))


def delta_state() -> type:
    from langgraph.channels.delta import DeltaChannel
    from langgraph.graph.message import add_messages

    def fold(state: list[object], writes: list[list[object]]) -> list[object]:
        return add_messages(state, [message for write in writes for message in write])

    class State(AgentState):
        messages: Annotated[list, DeltaChannel(fold)]

    return State


@asynccontextmanager
async def build(job: Job) -> AsyncIterator[Run]:
    async with checkpointer() if job.persist else nullcontext() as saver:
        schema = delta_state() if job.variant else None
        agent = create_agent(served(job), [lookup], checkpointer=saver, state_schema=schema)

        async def run(session: str, prompt: str | None) -> str:
            state = {"messages": [{"role": "user", "content": prompt}]} if prompt else None
            config = {"recursion_limit": MAX_STEPS, "configurable": {"thread_id": session}}
            events = agent.astream(state, config, stream_mode="messages")
            return "".join([chunk.content async for chunk, _ in events if isinstance(chunk, AIMessageChunk)])

        yield run
