"""The ready-made objects that the examples in docstrings may name, and the code that runs an example."""

import ast
import asyncio
import contextlib
import inspect
import json
import re
import time
import uuid
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import pytest
from pydantic import BaseModel

from tierline import Admin, Agent, Caller, Context, Handoff, Hub, Plugin, Policy, Strategy, Todos, tool
from tierline.core.records import decode_event
from tierline.events import (
    Event,
    ReasoningDelta,
    SessionView,
    StepChanged,
    TextDelta,
    TextReset,
    TodosChanged,
    ToolProgress,
    WarningIssued,
)
from tierline.models import UserMessage
from tierline.stores import InMemoryStore
from tierline.testing import Scripted, call
from tierline.tools import Toolset

ORDER = '{"sku": "A-17", "units": 3}'  # It serves as a text and as an `Order`.
FLOWGRAM = {
    "nodes": [{"id": "start", "type": "start", "data": {}}, {"id": "end", "type": "end", "data": {}}],
    "edges": [{"sourceNodeID": "start", "targetNodeID": "end"}],
}
FILES = {
    "README.md": "This is not a store. " * 10,
    "handbook/returns.md": "# Returns\n\nReturns are free for 30 days.\n",
    "skills/refund/SKILL.md": "---\nname: refund\ndescription: Refund an order.\n---\nCheck the date first.\n",
    "restock.json": json.dumps(FLOWGRAM),
}
LIVE_EVENTS = [
    TextDelta("Seven", "agent"),
    ReasoningDelta("Count them.", "agent"),
    TextReset("agent"),
    ToolProgress("Counting"),
    WarningIssued("The server is down."),
]


class Order(BaseModel):
    sku: str
    units: int


@dataclass
class Deps:
    orders: dict


@tool(effect="read")
def stock(sku: str) -> int:
    """Count the units on hand."""
    return 7


def order(sku: str, units: int = 1) -> str:
    """Order more."""
    return f"Ordered {units} of {sku}."


async def identify(token):
    return None


def script(messages):
    last = messages[-1]
    if isinstance(last, UserMessage) and last.text.startswith("Order "):
        return call("order", sku="A-17", units=3)
    if isinstance(last, UserMessage) and last.text.startswith("How many"):
        return call("stock", sku="A-17")
    return ORDER


CONSTANTS = {
    "Deps": Deps,
    "Order": Order,
    "caller": Caller("clerk", tenant="north"),
    "callers_by_token": {},
    "date": date,
    "identify": identify,
    "load_deps": lambda session: Deps({}),
    "order": order,
    "pytest": pytest,
    "re": re,
    "schema": {"type": "object", "properties": {"sku": {"type": "string"}}},
    "stock": stock,
    "supplier": SimpleNamespace(order=lambda arguments: "Ordered."),
    "time": time,
    "timedelta": timedelta,
    "uuid": uuid,
}
MADE_AFRESH = {
    "admin",
    "agent",
    "change",
    "ctx",
    "event",
    "hub",
    "list_orders",
    "model",
    "question",
    "session",
    "store",
}


def write_files(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def names_in(code):
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


async def run_example(code, names, subject, served_model):
    """Run the code in `names`, and then put to use what it defines. `subject` is what its docstring is about."""
    used = names_in(code)
    model = served_model if re.search(r"\bmodel\.", code) else Scripted(script)
    store = InMemoryStore()
    agent = Agent(model, tools=[stock, order], policy=Policy(ask=["order"]), store=store)
    names |= CONSTANTS | {"model": model, "store": store, "agent": agent, "admin": Admin(store, tenant="north")}
    if used & {"admin", "agent", "hub", "question", "session", "store"}:
        names["session"] = agent.session("ticket-7", tenant="north")
        (names["question"],) = (await names["session"].run("Order A-17", user="clerk")).questions
        await names["admin"].add_note("clerk", "Orders from the north depot.")
    if "list_orders" in used:
        names["list_orders"] = _langchain_tool()
    if "change" in used and code.startswith("if "):
        names["change"] = await _change_for(subject)
    if "event" in used and code.startswith("if "):
        names["event"] = _event_of(subject)

    async with contextlib.AsyncExitStack() as stack:
        if "hub" in used:
            names["hub"] = await stack.enter_async_context(Hub(agent, drain=0))
        if "ctx" in _compile(code).co_names:  # Not as a parameter.
            await _run_in_workflow(code, names, agent)
        elif _compile(code).co_flags & inspect.CO_COROUTINE:
            await _execute(code, names)
        else:
            await asyncio.to_thread(exec, code, names)  # It may block, as `run_sync` does.

    for name in re.findall(r"^class (\w+)", code, re.MULTILINE):
        await _use_extension(names[name](), agent, code)


async def _use_extension(extension, agent, code):
    """The methods of a plugin, a toolset or a backend run only when an agent has it."""
    if isinstance(extension, Plugin):
        agent = agent.replace(plugins=[extension])
    elif isinstance(extension, Toolset):
        agent = agent.replace(tools=[extension])
    elif hasattr(extension, "reply"):
        agent = agent.replace(model=extension)
    result = await agent.run("How many A-17?")
    assert result.status == "completed" or result.error in code, result.error


def _compile(code):
    return compile(code, "<example>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


async def _execute(code, names):
    outcome = eval(_compile(code), names)
    if inspect.iscoroutine(outcome):
        await outcome


async def _run_in_workflow(code, names, agent):
    async def example(ctx: Context, goal: str) -> str:
        await _execute(code, names | {"ctx": ctx})
        return "Done."

    session = agent.replace(strategy=Strategy("example", example), policy=None).session()
    result = await session.run("Go.", user="clerk")
    for question in result.questions:
        await session.answer(question.id, approve=True, value=next(iter(question.options), None))
        result = await session.resume()
    assert result.status == "completed" or result.wake_at, result.error


def _event_of(kind) -> Event:
    lines = (Path(__file__).parents[1] / "fixtures/events-1.jsonl").read_text("utf-8").splitlines()
    stored = [one for one in map(json.loads, lines) if one["type"] == kind.type]
    events = [decode_event(one["type"], one["version"], json.dumps(one["payload"]).encode()) for one in stored]
    return next(event for event in [*events, *LIVE_EVENTS] if isinstance(event, kind))


async def _change_for(subject):
    kind = {"StepView": StepChanged, "TodoItem": TodosChanged}.get(subject.__name__, subject)
    counter = Agent(Scripted("Seven."), name="counter")
    buyer = Agent(Scripted(lambda messages: call("order", sku="A-17")), name="buyer", tools=[order])
    model = Scripted(
        ["I will count.", call("write_todos", todos=[{"text": "Count", "status": "doing"}])],
        call("counter", task="Count A-17"),
        call("handoff_to_buyer"),
    )
    agent = Agent(model, tools=[Todos(), counter, Handoff(buyer)], policy=Policy(ask=["order"]), store=":memory:")
    view = SessionView()
    changes = [change async for event in agent.stream("Top up A-17") for change in view.apply(event)]
    return next(change for change in changes if isinstance(change, kind) and getattr(change, "delta", True))


def _langchain_tool():
    from langchain_core.tools import InjectedToolArg
    from langchain_core.tools import tool as langchain_tool

    @langchain_tool
    def list_orders(customer: Annotated[str, InjectedToolArg]) -> list[str]:
        """List a customer's orders."""
        return []

    return list_orders
