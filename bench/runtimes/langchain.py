"""LangChain's `create_agent`, which is a LangGraph graph. It persists with LangGraph's SQLite checkpointer.

The variant keeps messages in a `DeltaChannel`, in place of whole snapshots.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Annotated, Any

from langchain.agents import AgentState, create_agent
from langchain_core.messages import AIMessageChunk
from langchain_openai import ChatOpenAI

from bench.job import MAX_STEPS, STORE, Job, Run, lookup, order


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


@asynccontextmanager
async def approval(job: Job) -> AsyncIterator[Run]:
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langgraph.types import Command

    inner = create_agent(served(job), [lookup, order], middleware=[HumanInTheLoopMiddleware({"order": True})])

    async def clerk(task: str) -> str:
        """Hand a task to the clerk."""
        return (await inner.ainvoke({"messages": [{"role": "user", "content": task}]}))["messages"][-1].content

    async with checkpointer() as saver:
        manager = create_agent(served(job), [clerk], checkpointer=saver)

        async def run(session: str, prompt: str | None) -> str:
            approve = Command(resume={"decisions": [{"type": "approve"}]})
            given = {"messages": [{"role": "user", "content": prompt}]} if prompt else approve
            state = await manager.ainvoke(given, {"configurable": {"thread_id": session}})
            return "waiting" if "__interrupt__" in state else state["messages"][-1].content

        yield run
