"""`Code`: the `run_code` tool. It is an ordinary composite tool, so each of a script's calls passes the gateway."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, cast

from annotated_types import MaxLen

from tierline.capabilities.code.limits import MAX_CODE, ScriptLimits
from tierline.capabilities.code.stubs import function_stub, tools_by_python_name
from tierline.capabilities.function_tools import to_tool, tool
from tierline.core.context import Context, InternalContext, Strategy
from tierline.core.errors import UsageError
from tierline.core.limits import TOOL_SEARCH_THRESHOLD
from tierline.core.tools import Tool, ToolLike, Toolset, disambiguate_names, index_by_name
from tierline.foundation.system.extras import require_extra

RUN_CODE = "run_code"
FUNCTIONS_PER_SEARCH = 8  # Functions that one search shows.
RUN_CODE_DESCRIPTION = (
    "Run a Python script. You get what it prints, and the value of its last expression. Variables last from script to "
    "script.\nIt is a subset of Python, with no files, network, yield, del, super() or decorated methods, and its "
    "clock stands still. It can import asyncio (gather, sleep), json, re, math, datetime, collections, itertools, "
    "functools, statistics, decimal, csv and random."
)
_FUNCTIONS_NOTE = (
    "The functions below exist already: neither import nor define them. Await each call. One that fails raises "
    "RuntimeError, or PermissionError if it is refused."
)


class Code:
    """The tool `run_code(code)`, in whose scripts these tools are async functions.

    Use it when a task takes many calls, or loops over their results. Policy still decides on each call.

    Args:
        tools: Functions, tools, toolsets and agents.
        seconds: How long one script may compute, and how long it may sleep. Its calls do not count.
        megabytes: Its memory, with the variables of earlier scripts. The arguments and results of its calls may take
            a quarter of that, and 64 MiB at least.
        calls: How many calls it may make.

    Example:
        agent = Agent(model, tools=[Code([stock, order], seconds=5)])
    """

    def __init__(
        self, tools: Sequence[ToolLike | Toolset] = (), *, seconds: float = 10, megabytes: int = 256, calls: int = 1000
    ) -> None:
        require_extra("code", "Running a model's scripts", "pydantic_monty")
        self._limits = ScriptLimits(seconds, megabytes, calls)
        self._own = list(index_by_name(to_tool(item) for item in tools if not isinstance(item, Toolset)).values())
        self._toolsets = [item for item in tools if isinstance(item, Toolset)]
        self._built: tuple[list[ToolLike], Tool] | None = None

    @property
    def secrets(self) -> list[str]:
        return [secret for holder in (*self._own, *self._toolsets) for secret in getattr(holder, "secrets", ())]

    async def tools(self, ctx: Context) -> Sequence[Tool]:
        """The tool `run_code`, with the functions that its toolsets offer now."""
        offered = [found for toolset in self._toolsets for found in await toolset.tools(ctx)]
        if not self._built or self._built[0] != offered:
            self._built = offered, self._run_code_tool(list(map(to_tool, offered)))
        return [self._built[1]]

    def as_strategy(self) -> Strategy:
        """CodeAct with these limits: the agent's tools become functions."""

        def present(tools: Sequence[Tool]) -> list[Tool]:
            # What acts on the conversation stays a tool, as does whatever was made for the model to call itself.
            direct = [found for found in tools if found.pinned]
            scripted = [found for found in tools if not found.pinned or found.effect == "composite"]
            return [self._run_code_tool(scripted), *direct]

        if self._own or self._toolsets:
            raise UsageError("As a strategy, Code takes the agent's tools. Give them to the Agent.")
        return Strategy("codeact", present=present)

    def _run_code_tool(self, more: Sequence[Tool]) -> Tool:
        functions = tools_by_python_name(index_by_name(disambiguate_names([*self._own, *more])).values())
        shown = functions
        if len(functions) > TOOL_SEARCH_THRESHOLD:
            shown = {"find_functions": _find_functions_tool(functions)}
            functions = functions | shown

        async def run_code(ctx: Context, code: Annotated[str, MaxLen(MAX_CODE)]) -> object:
            from tierline.capabilities.code.run_code import run_script  # Monty is slow to import.

            return await run_script(cast(InternalContext, ctx), code, functions, self._limits)

        guide = f"{RUN_CODE_DESCRIPTION}\n{_FUNCTIONS_NOTE}" if shown else RUN_CODE_DESCRIPTION
        description = "\n\n".join([guide, *(function_stub(name, found) for name, found in shown.items())])
        built = tool(run_code, effect="composite", name=RUN_CODE, description=description).as_tool()
        return replace(built, pinned=True, in_order=True)


def _find_functions_tool(functions: dict[str, Tool]) -> Tool:
    from tierline.capabilities.tool_index import ToolIndex, default_embedder

    index = ToolIndex([found.spec for found in functions.values()], default_embedder())
    names = {found.name: name for name, found in functions.items()}

    async def find_functions(query: str) -> str:
        matches = [names[match] for match in await index.search(query, FUNCTIONS_PER_SEARCH)]
        stubs = [function_stub(name, functions[name]) for name in matches]
        return "\n\n".join(stubs) or "No function matches. Try other words."

    count = len(functions)
    description = f"{count} more functions are defined. Get the signatures of some by saying what they should do."
    return tool(find_functions, effect="read", description=description).as_tool()
