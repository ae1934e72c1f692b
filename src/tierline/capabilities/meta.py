"""Tools that act on the conversation and not on the world. They stay visible however many others there are."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

from annotated_types import MaxLen
from typing_extensions import TypedDict

from tierline.capabilities.functions import tool
from tierline.core.context import AgentSpec, Context, Described
from tierline.core.tools import Tool

WRITE_TODOS = "write_todos"
TODOS = "todos"  # The session's value that channels display.
MAX_TODOS = 100
MAX_TODO_TEXT = 500  # Characters.
MAX_OPTIONS = 20  # Of one question.


class Todo(TypedDict):
    text: Annotated[str, MaxLen(MAX_TODO_TEXT)]
    status: Literal["pending", "doing", "done"]


class Todos:
    """The tool `write_todos`, with which a model keeps a plan that channels display."""

    def as_tool(self) -> Tool:
        return self._tool

    @cached_property
    def _tool(self) -> Tool:
        async def write_todos(ctx: Context, todos: Annotated[list[Todo], MaxLen(MAX_TODOS)]) -> str:
            """Show the user your plan for a task of several steps. Send the whole list again whenever it changes."""
            ctx.set(TODOS, todos)
            return f"{sum(todo['status'] == 'done' for todo in todos)} of {len(todos)} done."

        return replace(tool(write_todos, effect="read", name=WRITE_TODOS).as_tool(), pinned=True)


class AskUser:
    """The tool `ask_user`, whose question waits in the journal like any other."""

    def as_tool(self) -> Tool:
        return self._tool

    @cached_property
    def _tool(self) -> Tool:
        async def ask_user(
            ctx: Context, question: str, options: Annotated[list[str], MaxLen(MAX_OPTIONS)] | None = None
        ) -> Any:
            """Ask the user what only they can know or decide.

            Args:
                options: Likely answers. The user may give another.
            """
            return await ctx.ask("answer", question, options=options or ())

        return replace(tool(ask_user, effect="composite").as_tool(), pinned=True)


class Handoff:
    """Tools named `handoff_to_NAME`, each of which passes the whole conversation to that agent for good.

    To hand back to an agent that is defined later, give a function that returns it.
    """

    def __init__(self, *agents: Described | Callable[[], Described]) -> None:
        self._agents = agents

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        return self._tools

    @property
    def successors(self) -> list[AgentSpec]:
        return [agent.spec for agent in self._resolved]

    @cached_property
    def _resolved(self) -> list[Described]:
        return [agent() if callable(agent) else agent for agent in self._agents]

    @cached_property
    def _tools(self) -> list[Tool]:
        return [_handoff(agent.spec.name, agent.description) for agent in self._resolved]


def _handoff(name: str, description: str) -> Tool:
    async def handoff(ctx: Context) -> str:
        ctx.hand_over(name)
        return f"The conversation is now with {name}."

    description = f"Pass this conversation to {name}, who then answers the user. {description}".strip()
    built = tool(handoff, effect="read", name=f"handoff_to_{name}", description=description).as_tool()
    return replace(built, pinned=True)
