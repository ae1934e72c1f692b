"""The `write_todos` tool. It acts only on the conversation, and stays visible however many tools there are."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal

from annotated_types import MaxLen
from typing_extensions import TypedDict

from tierline.capabilities.function_tools import tool
from tierline.core.context import Context
from tierline.core.tools import Tool

WRITE_TODOS = "write_todos"
TODOS = "todos"  # The session's value that channels display.
MAX_TODOS = 100
MAX_TODO_TEXT = 500  # Characters.


class Todo(TypedDict):
    text: Annotated[str, MaxLen(MAX_TODO_TEXT)]
    status: Literal["pending", "doing", "done"]


class Todos:
    """The tool `write_todos`, with which a model keeps a plan that channels display.

    Example:
        agent = Agent(model, tools=[Todos(), stock, order])
    """

    def as_tool(self) -> Tool:
        return self._tool

    @cached_property
    def _tool(self) -> Tool:
        async def write_todos(ctx: Context, todos: Annotated[list[Todo], MaxLen(MAX_TODOS)]) -> str:
            """Show the user your plan for a task of several steps. Send the whole list again whenever it changes."""
            ctx.set(TODOS, todos)
            return f"{sum(todo['status'] == 'done' for todo in todos)} of {len(todos)} done."

        return replace(tool(write_todos, effect="read", name=WRITE_TODOS).as_tool(), pinned=True)
