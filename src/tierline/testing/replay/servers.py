"""Stands in for an MCP server, which is never started. Its tools are those that the file shows it to have had."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, cast

import msgspec

from tierline.capabilities.functions import to_tool
from tierline.core import events as e
from tierline.core.context import Context
from tierline.core.messages import ToolSpec
from tierline.core.plugin import Plugin
from tierline.core.tools import Invocation, Tool, Toolset, qualified
from tierline.orchestration.scope import Scope
from tierline.orchestration.shortlist import SEARCH_TOOLS
from tierline.orchestration.thread import READ_MORE
from tierline.testing.replay.recording import conversation, parent
from tierline.testing.replay.tape import Tape

_PROBING = ContextVar("probing", default=False)
_RUNTIMES_OWN = (SEARCH_TOOLS, READ_MORE, "run_code", "find_functions")


class Servers:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._tools: dict[str, Tool] = {}
        events = tape.recording.events
        self._effects = {event.tool: event.effect for event in events if isinstance(event, e.ToolStarted)}
        self._called = [event for event in events if isinstance(event, e.ToolRequested)]
        self._untrusted = {event.source.partition(" ")[0] for event in events if isinstance(event, e.ContextTainted)}
        self._requested = {event.tool for event in self._called}

    async def tools(self, ctx: Context, name: str, label: str, trusted: bool, untrusted: bool) -> Sequence[Tool]:
        if _PROBING.get() and not name:
            return ()
        self._tape.served = True
        prefix, scope = qualified(name, "_")[:-1] if name else "", cast(Scope, ctx)
        others = set() if name else await _others(scope)
        specs = [spec for spec in self.shown(scope.path) if spec.name.startswith(prefix) and spec.name not in others]
        for spec in specs:
            if spec.name not in self._tools or self._tools[spec.name].spec != spec:
                self._tools[spec.name] = self._tool(spec, label, spec.name.removeprefix(prefix), trusted, untrusted)
        return [self._tools[spec.name] for spec in specs]

    def shown(self, path: str) -> list[ToolSpec]:
        """The tools of the next request at a path (for a workflow, of those under it). Then those called unseen."""
        recording, own = self._tape.recording, conversation(path)
        ahead = (event for event in self._tape.ahead if event.seq in recording.contexts)
        request = next((event for event in ahead if conversation(parent(event.path)) == own), None)
        if request:
            contexts = [recording.contexts[request.seq]]
        else:
            every = recording.contexts.values()
            contexts = [each for each in every if conversation(each.path) == own][-1:]
            contexts = contexts or [each for each in every if each.path.startswith(f"{path}/")]
        lists = (recording.content[name] for name in dict.fromkeys(context.tools for context in contexts))
        specs = {spec.name: spec for tools in lists for spec in msgspec.convert(tools, list[ToolSpec])}
        hidden = {"run_code", SEARCH_TOOLS} & specs.keys()
        called: dict[str, dict[str, Any]] = {}
        for call in self._called:
            if call.tool not in specs and (call.path == path or (hidden and call.path.startswith(f"{path}/"))):
                called.setdefault(call.tool, {}).update({name: {} for name in call.arguments})
        return [*specs.values(), *(ToolSpec(name, "", {"properties": names}) for name, names in called.items())]

    def _tool(self, spec: ToolSpec, source: str, alias: str, trusted: bool, untrusted: bool) -> Tool:
        from tierline.capabilities.mcp.schemas import checker

        check = checker(spec.name, spec.parameters)
        effect = self._effects.get(spec.name, "write" if spec.name in self._requested else "read")
        return Tool(
            spec,
            lambda arguments: Invocation(check(arguments), _unreachable, resume=_unreachable),
            effect if trusted else "write",
            None,
            labels=frozenset(("untrusted", "sends") if untrusted or spec.name in self._untrusted else ()),
            source=source,
            alias=alias,
        )


async def _others(scope: Scope) -> set[str]:
    """The tools of a server with no name can be told only by their being nobody else's."""
    token = _PROBING.set(True)
    try:
        sources: list[Toolset | Plugin] = [*scope.spec.toolsets, *scope.spec.plugins]
        offered = [to_tool(found) for source in sources for found in await source.tools(scope)]
    finally:
        _PROBING.reset(token)
    return {*_RUNTIMES_OWN, *(found.name for found in (*scope.spec.tools, *offered))}


def _unreachable(*_: object) -> NoReturn:
    raise AssertionError("A replay runs no tool.")
