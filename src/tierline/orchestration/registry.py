"""What a model can see at its next step. Whether a call may run is the gateway's business."""

import asyncio
import difflib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tierline.capabilities.functions import to_tool, tool
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import ToolError
from tierline.core.limits import MAX_CALLS
from tierline.core.messages import Request, ToolCall, ToolSpec
from tierline.core.plugin import Plugin, overrides
from tierline.core.tools import Invocation, Tool, Toolset, by_name, told_apart
from tierline.orchestration.shortlist import SEARCH_TOOLS, Shortlist
from tierline.orchestration.thread import READ_MORE, Thread


class Registry:
    def __init__(self, spec: AgentSpec, thread: Thread, path: str, without: Collection[str] = ()) -> None:
        self._spec, self._thread, self._without = spec, thread, without
        self._sources: list[Toolset | Plugin] = [*spec.toolsets, *(p for p in spec.plugins if overrides(p, "tools"))]
        self._advisers = [plugin for plugin in spec.plugins if overrides(plugin, "instructions")]
        self._offered: list[Any] | None = None
        self._tools: dict[str, Tool] = {}
        self._tool_instructions: list[str] = []
        self._shortlist = Shortlist(path, spec.search_past)
        self._read_more: Tool | None = None

    async def refresh(self, ctx: Context) -> None:
        if self.stale and len(self._sources) > 1:  # Side by side, as this is when servers start.
            lists = await asyncio.gather(*(source.tools(ctx) for source in self._sources))
        else:
            lists = [await source.tools(ctx) for source in self._sources]
        offered: list[Any] = [found for tools in lists for found in tools]
        if self._thread.cut:  # Until something is cut, it would only cost tokens.
            self._read_more = self._read_more or _read_more(self._thread)
            offered.append(self._read_more)
        if offered != self._offered:
            self._offered = offered
            tools = told_apart([*self._spec.tools, *map(to_tool, offered)], SEARCH_TOOLS)
            self._report_idle_rules(ctx, tools)
            tools = [found for found in tools if found.name not in self._without]
            self._tool_instructions = list(dict.fromkeys(found.instructions for found in tools))
            shown = self._spec.strategy.present(tools)
            self._tools = by_name([*tools, *shown, *self._shortlist.offer(shown)])

    def _report_idle_rules(self, ctx: Context, tools: list[Tool]) -> None:
        """A misspelt rule guards nothing. What a subagent, script or workflow can call is not known here."""
        spec = self._spec
        hides = any(found.hides_calls for found in tools)
        complete = not (hides or spec.strategy.workflow or len(spec.team) > 1)
        for problem in spec.policy.idle(tools, complete=complete) if spec.policy else ():
            ctx.warn(problem)

    async def request(self, ctx: Context) -> Request:
        await self.refresh(ctx)
        output = self._spec.output
        advice = [await plugin.instructions(ctx) for plugin in self._advisers]
        parts = [self._spec.instructions, *self._tool_instructions, *advice]
        instructions = "\n\n".join(filter(None, [*parts, output.instructions if output else None]))
        tools = self._shortlist.visible(ctx)
        return Request(tuple(self._thread.messages), instructions, tools, output.schema if output else None)

    def __contains__(self, name: str) -> bool:
        return name in self._tools

    @property
    def stale(self) -> bool:
        """Whether nothing has been offered yet, as when a run is resumed in the middle of a turn."""
        return self._offered is None

    def find(self, call: ToolCall, position: int) -> Tool:
        """The tool for a call. An impossible call gets a stand-in, and ends in the gateway like any other."""
        if position >= MAX_CALLS:
            return _refusal(f"Not run: one reply may make {MAX_CALLS} calls at most.")
        if call.name not in self._tools:
            names = difflib.get_close_matches(call.name[:200], self._tools, n=20, cutoff=0)
            have = f"The tools that you have include: {', '.join(names)}." if names else "You have no tools."
            return _refusal(
                f"There is no tool named {call.name[:200]!r}. {have} "
                "If the task cannot be done without it, stop and say what you need."
            )
        return _refusal(f"Not run. {call.problem}") if call.problem else self._tools[call.name]


def gone(tool: str) -> str:
    return f"A call of {tool} was approved or under way, but that tool is gone. Bring it back, and resume."


def _refusal(message: str) -> Tool:
    def bind(arguments: dict[str, Any]) -> Invocation:
        raise ToolError(message)

    return Tool(ToolSpec("unavailable", "", {}), bind, "read")


def _read_more(thread: Thread) -> Tool:
    @tool(effect="read", name=READ_MORE)
    async def read_more(id: int, offset: int) -> str:
        """Read on in a text that was cut."""
        if id not in thread.cut:
            raise ToolError(f"No text was cut with id {id}. The ids are: {list(thread.cut)[-20:]}.")
        text = thread.cut[id]
        if not 0 <= offset < len(text):
            raise ToolError(f"The offset must be from 0 to {len(text) - 1}.")
        end = offset + thread.page - 100  # The footer has to fit, or this page would be cut in its turn.
        footer = (
            f"[To go on, use offset={end}. The text has {len(text):,} characters.]" if end < len(text) else "[End.]"
        )
        return f"{text[offset:end]}\n\n{footer}"

    return replace(read_more.as_tool(), pinned=True)
