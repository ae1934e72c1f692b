"""Mock MCP servers for replay. No real server is started: the tools are those that the recording shows."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import msgspec

from tierline.capabilities.builtin.todos import WRITE_TODOS
from tierline.capabilities.function_tools import to_tool
from tierline.capabilities.mcp.instructions import MCPInstructionBlock, find_instruction_blocks
from tierline.capabilities.mcp.settings import MCPToolSettings
from tierline.core import events as e
from tierline.core.context import Context
from tierline.core.event_path import EventPath
from tierline.core.json_schema import argument_validator
from tierline.core.messages import ToolSpec
from tierline.core.plugin import Plugin
from tierline.core.tools import READ_MORE, SEARCH_TOOLS, BoundCall, Tool, Toolset, qualified_name
from tierline.testing.replay.recording import conversation_key
from tierline.testing.replay.sequencer import ReplaySequencer

_IS_PROBING = ContextVar("probing", default=False)
_RUNTIME_TOOL_NAMES = (SEARCH_TOOLS, READ_MORE, "run_code", "find_functions")


class ReplayMCPServers:
    def __init__(self, sequencer: ReplaySequencer) -> None:
        self._sequencer = sequencer
        self._tools: dict[str, Tool] = {}
        events = sequencer.recording.events
        self._effects = {event.tool: event.effect for event in events if isinstance(event, e.ToolStarted)}
        self._requests = [event for event in events if isinstance(event, e.ToolRequested)]
        self._untrusted = {event.source.partition(" ")[0] for event in events if isinstance(event, e.ContextTainted)}
        self._requested = {event.tool for event in self._requests}

    async def tools(self, ctx: Context, settings: MCPToolSettings) -> Sequence[Tool]:
        name = settings.name
        if _IS_PROBING.get() and not name:
            return ()
        self._sequencer.uses_mock_servers = True
        prefix = qualified_name(name, "_")[:-1] if name else ""
        others = set() if name else await _other_tool_names(ctx)
        recorded = self.recorded_specs(ctx.path)
        specs = [spec for spec in recorded if spec.name.startswith(prefix) and spec.name not in others]
        instructions = self._instructions(ctx.path, name) if settings.shows_instructions else ""
        if instructions and not specs:  # A search hid all its tools, so the file has none to carry them.
            specs = [ToolSpec(qualified_name(name, "unseen"), "", {"type": "object", "properties": {}})]
        for spec in specs:
            known = self._tools.get(spec.name)
            if not known or (known.spec, known.instructions) != (spec, instructions):
                self._tools[spec.name] = self._tool(spec, spec.name.removeprefix(prefix), settings, instructions)
        return [self._tools[spec.name] for spec in specs]

    def _instructions(self, path: str, name: str) -> str:
        """A server's part of the recorded system prompt, together with those of other servers that adjoin it.

        Servers with no name cannot be told apart. If neighbours all carry the same text, it stands once and in order.
        """
        prompt = next((self._sequencer.recording.content[each.instructions] for each in self._contexts(path)), "")
        groups: list[list[MCPInstructionBlock]] = []
        for block in find_instruction_blocks(prompt):
            if groups and prompt[groups[-1][-1].end : block.start] == "\n\n":
                groups[-1].append(block)
            else:
                groups.append([block])
        own = [group for group in groups if any(block.server == name for block in group)]
        return "\n\n".join(prompt[group[0].start : group[-1].end] for group in own)

    def _contexts(self, path: str) -> list[e.ContextChanged]:
        """That of the next request at a path or, for a workflow, of those under it."""
        recording = self._sequencer.recording
        own = conversation_key(path)
        for event in self._sequencer.pending_events:
            if event.seq in recording.contexts and conversation_key(EventPath(event.path).parent) == own:
                return [recording.contexts[event.seq]]
        every = recording.contexts.values()
        latest = [each for each in every if conversation_key(each.path) == own][-1:]
        return latest or [each for each in every if EventPath(each.path).is_below(path)]

    def recorded_specs(self, path: str) -> list[ToolSpec]:
        """The tools of the next request at a path (for a workflow, of those under it). Then those called unseen."""
        content = self._sequencer.recording.content
        lists = (content[name] for name in dict.fromkeys(context.tools for context in self._contexts(path)))
        specs = {spec.name: spec for tools in lists for spec in msgspec.convert(tools, list[ToolSpec])}
        hidden = {"run_code", SEARCH_TOOLS} & specs.keys()
        called: dict[str, dict[str, Any]] = {}
        for call in self._requests:
            if call.tool not in specs and (call.path == path or (hidden and EventPath(call.path).is_below(path))):
                called.setdefault(call.tool, {}).update({name: {} for name in call.arguments})
        return [*specs.values(), *(ToolSpec(name, "", {"properties": names}) for name, names in called.items())]

    def _tool(self, spec: ToolSpec, alias: str, settings: MCPToolSettings, instructions: str) -> Tool:
        check = argument_validator(spec.name, spec.parameters)
        effect = self._effects.get(spec.name, "write" if spec.name in self._requested else "read")
        return Tool(
            spec,
            lambda arguments: BoundCall(check(arguments), _fail_if_called, resume=_fail_if_called),
            effect if settings.trusted else "write",
            None,
            labels=frozenset(("untrusted", "sends") if settings.untrusted or spec.name in self._untrusted else ()),
            source=settings.label,
            alias=alias,
            instructions=instructions,
        )


async def _other_tool_names(ctx: Context) -> set[str]:
    """The tools of a server with no name can be told only by their being nobody else's."""
    agent = ctx.subagent()
    token = _IS_PROBING.set(True)
    try:
        sources: list[Toolset | Plugin] = [*agent.toolsets, *agent.plugins]
        offered = [to_tool(found) for source in sources for found in await source.tools(ctx)]
    finally:
        _IS_PROBING.reset(token)
    return {*_RUNTIME_TOOL_NAMES, WRITE_TODOS, *(found.name for found in (*agent.tools, *offered))}


def _fail_if_called(*_: object) -> NoReturn:
    raise AssertionError("A replay runs no tool.")
