"""The tools that a model can see at its next step, and tool search for when there are too many to show.

Whether a call may run is the gateway's business. A tool that the search hides can still be called.
"""

import asyncio
import difflib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from tierline.capabilities.function_tools import to_tool, tool
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import ToolError
from tierline.core.event_path import EventPath
from tierline.core.events import RunFinished
from tierline.core.limits import MAX_CALLS
from tierline.core.messages import Request, ToolCall, ToolSpec
from tierline.core.plugin import Plugin, overrides
from tierline.core.tools import (
    READ_MORE,
    SEARCH_TOOLS,
    UNLISTED,
    BoundCall,
    Tool,
    Toolset,
    disambiguate_names,
    index_by_name,
)
from tierline.orchestration.state.conversation import Conversation
from tierline.orchestration.state.session_state import ToolCallState


class ToolRegistry:
    def __init__(self, spec: AgentSpec, conversation: Conversation, path: str, without: Collection[str] = ()) -> None:
        self._spec = spec
        self._conversation = conversation
        self._without = without
        self._sources: list[Toolset | Plugin] = [*spec.toolsets, *(p for p in spec.plugins if overrides(p, "tools"))]
        self._inherited_sources = [plugin for plugin in spec.inherited_plugins if overrides(plugin, "tools")]
        self._instruction_plugins = [plugin for plugin in spec.plugins if overrides(plugin, "instructions")]
        self._offered: list[Any] | None = None
        self._tools: dict[str, Tool] = {}
        self._aliases: dict[str, Tool] = {}
        self._tool_instructions: list[str] = []
        self._search = ToolSearch(path, spec.tool_search_threshold)
        self._read_more: Tool | None = None

    async def refresh(self, ctx: Context) -> None:
        if self.stale and len(self._sources) > 1:  # Side by side, as this is when servers start.
            lists = await asyncio.gather(*(source.tools(ctx) for source in self._sources))
        else:
            lists = [await source.tools(ctx) for source in self._sources]
        offered: list[Any] = [found for tools in lists for found in tools]
        for plugin in self._inherited_sources:  # The agent's own tools come first.
            taken = {to_tool(found).name for found in (*self._spec.tools, *offered)}
            offered += [found for found in await plugin.tools(ctx) if to_tool(found).name not in taken]
        if self._conversation.truncated_texts:  # Until something is cut, it would only cost tokens.
            self._read_more = self._read_more or _read_more_tool(self._conversation)
            offered.append(self._read_more)
        if offered != self._offered:
            self._offered = offered
            tools = disambiguate_names([*self._spec.tools, *map(to_tool, offered)], SEARCH_TOOLS)
            self._warn_of_unmatched_rules(ctx, tools)
            tools = [
                found for found in tools if not any(name in self._without for name in (found.name, *found.aliases))
            ]
            self._tool_instructions = list(dict.fromkeys(found.instructions for found in tools))
            shown = self._spec.strategy.present(tools)
            self._tools = index_by_name([*tools, *shown, *self._search.offer(shown)])
            self._aliases = {alias: found for found in tools for alias in found.aliases}

    def _warn_of_unmatched_rules(self, ctx: Context, tools: list[Tool]) -> None:
        """A misspelt rule guards nothing. What a subagent, script or workflow can call is not known here."""
        spec = self._spec
        hides = any(found.hides_calls for found in tools)
        complete = not (hides or spec.strategy.workflow or len(spec.team) > 1)
        for problem in spec.policy.lint(tools, complete=complete) if spec.policy else ():
            ctx.warn(problem)

    async def request(self, ctx: Context) -> Request:
        await self.refresh(ctx)
        output = self._spec.output
        inherited = [await plugin.instructions(ctx) for plugin in self._spec.inherited_plugins]
        advice = [await plugin.instructions(ctx) for plugin in self._instruction_plugins]
        dynamic = self._spec.dynamic_instructions
        own = await dynamic(ctx) if dynamic else self._spec.instructions
        parts = [own, *self._tool_instructions, *(text for text in inherited if text not in advice), *advice]
        instructions = "\n\n".join(filter(None, [*parts, output.instructions if output else None]))
        tools = self._search.visible(ctx)
        return Request(tuple(self._conversation.messages), instructions, tools, output.schema if output else None)

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, name: str) -> Tool | None:
        """The tool that has this name, or had it."""
        return self._tools.get(name) or self._aliases.get(name)

    def name_for(self, call: ToolCallState) -> str:
        """After a rollback, a recorded call's tool is here only under one of the aliases that it had then."""
        aliases = call.request.aliases if call.request else None
        return next((name for name in (call.tool, *(aliases or ())) if name in self), call.tool)

    @property
    def stale(self) -> bool:
        """Whether nothing has been offered yet, as when a run is resumed in the middle of a turn."""
        return self._offered is None

    def find(self, call: ToolCall, position: int) -> Tool:
        """The tool for a call. An impossible call gets a stand-in, and ends in the gateway like any other."""
        if position >= MAX_CALLS:
            return failing_tool(f"Not run: one reply may make {MAX_CALLS} calls at most.")
        if not (found := self.get(call.name)):
            names = difflib.get_close_matches(call.name[:200], self._tools, n=20, cutoff=0)
            have = f"The tools that you have include: {', '.join(names)}." if names else "You have no tools."
            return failing_tool(
                f"There is no tool named {call.name[:200]!r}. {have} "
                "If the task cannot be done without it, stop and say what you need."
            )
        return failing_tool(f"Not run. {call.problem}") if call.problem else found


def would_lose_work(call: ToolCallState) -> bool:
    """Whether a question, an approval or a workflow's progress would be lost, if the call failed for lack of a tool."""
    if call.result:
        return False
    asked, answer = (call.elicitation, call.elicitation_answer) if call.elicitation else (call.asked, call.answer)
    return call.effect == "composite" or bool(asked and not call.effect and (answer is None or answer.approve))


def missing_tool_failure(tool: str) -> RunFinished:
    remedy = f'aliases=["{tool}"]'
    reason = (
        f"A call of {tool} is waiting, approved or under way, but that tool is gone. Bring it back or, if it was "
        f"renamed, give it {remedy}. Then resume."
    )
    return RunFinished("failed", error=reason, cause="code", remedy=remedy)


def failing_tool(message: str) -> Tool:
    def bind(arguments: dict[str, Any]) -> BoundCall:
        raise ToolError(message)

    return Tool(ToolSpec("unavailable", "", {}), bind, "read")


def _read_more_tool(conversation: Conversation) -> Tool:
    @tool(effect="read", name=READ_MORE)
    async def read_more(id: int, offset: int) -> str:
        """Read on in a text that was cut."""
        if id not in conversation.truncated_texts:
            raise ToolError(f"No text was cut with id {id}. The ids are: {list(conversation.truncated_texts)[-20:]}.")
        text = conversation.truncated_texts[id]
        if not 0 <= offset < len(text):
            raise ToolError(f"The offset must be from 0 to {len(text) - 1}.")
        end = (
            offset + conversation.max_result_chars - 100
        )  # The footer has to fit, or this page would be cut in its turn.
        footer = (
            f"[To go on, use offset={end}. The text has {len(text):,} characters.]" if end < len(text) else "[End.]"
        )
        return f"{text[offset:end]}\n\n{footer}"

    return replace(read_more.as_tool(), pinned=True)


TOOLS_PER_SEARCH = 5  # Tools that one search adds.


class ToolSearch:
    """For one conversation. What was found is a value of the session, so it is the same after a resume."""

    def __init__(self, path: str, threshold: int | None) -> None:
        self._key = "tools found" if EventPath(path).is_root else f"tools found in {path}"[-200:]
        self._threshold = threshold
        self._hidden: dict[str, ToolSpec] = {}
        self._pinned: tuple[ToolSpec, ...] = ()

    def offer(self, tools: Sequence[Tool]) -> list[Tool]:
        """Take a new list of tools. Returns the search tool, if they need one."""
        tools = [found for found in tools if UNLISTED not in found.labels]
        loose = {found.name: found.spec for found in tools if not found.pinned}
        self._hidden = loose if self._threshold is not None and len(loose) > self._threshold else {}
        search = [self._search()] if self._hidden else []
        self._pinned = tuple(found.spec for found in [*tools, *search] if found.name not in self._hidden)
        return search

    def visible(self, ctx: Context) -> tuple[ToolSpec, ...]:
        if not self._hidden:
            return self._pinned
        return (*self._pinned, *(self._hidden[name] for name in ctx.get(self._key, []) if name in self._hidden))

    def _search(self) -> Tool:
        from tierline.capabilities.tool_index import ToolIndex, default_embedder

        hidden = self._hidden
        index = ToolIndex(list(hidden.values()), default_embedder())

        async def search_tools(ctx: Context, query: str) -> str:
            names = await index.search(query, TOOLS_PER_SEARCH)
            known = [name for name in ctx.get(self._key, []) if name not in names]
            # In the order of finding, so that the list only grows, until the oldest have to make room.
            kept = known[max(0, len(known) + len(names) - max(self._threshold or 0, 2 * TOOLS_PER_SEARCH)) :]
            ctx.set(self._key, sorted([*kept, *names], key=[*ctx.get(self._key, []), *names].index))
            lines = [f"{name}: {hidden[name].description:.200}" for name in names]
            return "\n".join(["You can now call:", *lines]) if names else "No tool matches. Try other words."

        description = f"You have {len(hidden)} more tools. Find those that you need by saying what they should do."
        return replace(
            tool(search_tools, effect="read", name=SEARCH_TOOLS, description=description).as_tool(), pinned=True
        )
