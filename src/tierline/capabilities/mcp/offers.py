"""A server's list, as tools. What it says of a tool can make rules stricter; only a trusted one can loosen them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import mcp_types as types
import msgspec

from tierline.capabilities.mcp.calls import Call, Calls
from tierline.capabilities.mcp.connection import Listing
from tierline.capabilities.mcp.host import on_host
from tierline.capabilities.mcp.reading import reading_tools
from tierline.capabilities.mcp.schemas import RETURNS, checker, shown, unwrapped
from tierline.core.context import Context
from tierline.core.messages import ToolSpec
from tierline.core.tools import Effect, Invocation, Tool, qualified
from tierline.core.values import well_formed

MAX_DESCRIPTION = 10_000  # Characters.


@dataclass(frozen=True)
class Terms:
    """What the user has said of a server."""

    name: str
    label: str
    wanted: Callable[[str], bool]
    trusted: bool
    untrusted: bool
    timeout: float | None


def offers(calls: Calls, listing: Listing, terms: Terms) -> tuple[list[Tool], list[str]]:
    """Return the tools, and the names of those that had to be left out."""
    tools: dict[str, Tool] = {}
    dropped = set(listing.dropped)
    for listed in listing.tools:
        try:
            if terms.wanted(listed.name) and listed.name not in tools:
                tools[listed.name] = _tool(calls, listed, terms)
        except (ValueError, TypeError):
            dropped.add(listed.name)
    for own in reading_tools(calls.connection, listing):
        if terms.wanted(own.name) and own.name not in tools:
            spec = msgspec.structs.replace(own.spec, name=qualified(terms.name, own.name))
            labels = _labels(terms.untrusted)
            tools[own.name] = replace(own, spec=spec, source=terms.label, alias=own.name, labels=labels)
    return list(tools.values()), sorted(filter(terms.wanted, dropped))


def _tool(calls: Calls, listed: types.Tool, terms: Terms) -> Tool:
    hints = listed.annotations or types.ToolAnnotations()
    effect: Effect = "write"
    if terms.trusted:
        effect = "read" if hints.read_only_hint else "idempotent" if hints.idempotent_hint else "write"
    name = qualified(terms.name, listed.name)
    check = checker(name, listed.input_schema)

    def bind(arguments: dict[str, Any]) -> Invocation:
        arguments = check(arguments)

        def call(ctx: Context) -> Call:
            return Call(listed.name, arguments, effect != "write", effect == "read", terms.timeout, ctx)

        return Invocation(
            arguments,
            lambda ctx: on_host(calls.begin(call(ctx))),
            resume=lambda ctx, state, form: on_host(calls.resume(call(ctx), state, form)),
        )

    description = well_formed(listed.description or listed.title or "")[:MAX_DESCRIPTION]
    return Tool(
        ToolSpec(name, description, shown(listed.input_schema)),
        bind,
        effect,
        None,  # `Calls` keeps the time, which must not run while a call waits for its turn.
        returns=lambda: unwrapped((listed.meta or {}).get(RETURNS)),
        labels=_labels(terms.untrusted or bool(hints.open_world_hint)),
        source=terms.label,
        alias=listed.name,
    )


def _labels(open_world: bool) -> frozenset[str]:
    return frozenset(("untrusted", "sends") if open_world else ())
