"""A server's list, as tools. What it says of a tool can make rules stricter; only a trusted one can loosen them."""

import time
from dataclasses import dataclass, replace
from typing import Any

import mcp_types as types
import msgspec

from tierline.capabilities.mcp.calls import Call, UseCalls
from tierline.capabilities.mcp.connection import Listing
from tierline.capabilities.mcp.instructions import labelled
from tierline.capabilities.mcp.reading import reading_tools
from tierline.capabilities.mcp.results import LEFT_OUT, UNREADABLE
from tierline.capabilities.mcp.schemas import RETURNS, checker, shown, unwrapped
from tierline.capabilities.mcp.terms import Terms
from tierline.core.context import Context
from tierline.core.messages import ToolSpec
from tierline.core.tools import Effect, Invocation, Tool, qualified

MAX_DESCRIPTION = 10_000  # Characters.


@dataclass(frozen=True)
class Offered:
    listing: Listing
    tools: list[Tool]
    left_out: dict[str, list[str]]  # The names of tools, by the reason.

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self.listing.expires


def offers(use: UseCalls, terms: Terms, listing: Listing) -> Offered:
    tools: dict[str, Tool] = {}
    left_out: dict[str, list[str]] = {}
    for listed in (listed for listed in listing.tools if terms.wants(listed.name)):
        reason = (listed.meta or {}).get(LEFT_OUT)
        try:
            if not reason:
                tools[listed.name] = _tool(use, listed, terms)
        except (ValueError, TypeError):
            reason = UNREADABLE
        if reason:
            left_out.setdefault(reason, []).append(listed.name)
    for own in reading_tools(use, listing):
        if terms.wants(own.name) and own.name not in tools:
            spec = msgspec.structs.replace(own.spec, name=qualified(terms.name, own.name))
            labels = _labels(terms.untrusted)
            tools[own.name] = replace(own, spec=spec, source=terms.label, alias=own.name, labels=labels)
    instructions = labelled(terms.name, listing.instructions) if terms.shows_instructions else ""
    return Offered(listing, [replace(tool, instructions=instructions) for tool in tools.values()], left_out)


def _tool(use: UseCalls, listed: types.Tool, terms: Terms) -> Tool:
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
            lambda ctx: use(ctx, lambda calls: calls.begin(call(ctx))),
            resume=lambda ctx, state, form: use(ctx, lambda calls: calls.resume(call(ctx), state, form)),
        )

    description = (listed.description or "")[:MAX_DESCRIPTION]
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
