"""The `ask_user` tool. It acts only on the conversation, and stays visible however many tools there are."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any

from annotated_types import MaxLen

from tierline.capabilities.function_tools import tool
from tierline.core.context import Context
from tierline.core.tools import Tool

MAX_OPTIONS = 20  # Of one question.


class AskUser:
    """The tool `ask_user`, with which a model asks a person. The run waits until the question is answered.

    Example:
        agent = Agent(model, tools=[AskUser(), order])
    """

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
