"""A server's list, as tools. What it says of a tool can make rules stricter; only a trusted one can loosen them."""

import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import mcp_types as types
import msgspec

from tierline.capabilities.mcp.calls import Call, Calls, UseCalls
from tierline.capabilities.mcp.connection import Listing
from tierline.capabilities.mcp.instructions import labelled
from tierline.capabilities.mcp.reading import reading_tools
from tierline.capabilities.mcp.results import LEFT_OUT, UNREADABLE
from tierline.capabilities.mcp.schemas import RETURNS, checker, shown, unwrapped
from tierline.capabilities.mcp.taint import LABELS, call_meta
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
    stated_labels = (listed.meta or {}).get(LABELS)
    labels = _labels(terms.untrusted or bool(hints.open_world_hint)) | frozenset(stated_labels or ())

    def bind(arguments: dict[str, Any]) -> Invocation:
        arguments = check(arguments)

        async def send(ctx: Context, work: Callable[[Calls, Call], Awaitable[object]]) -> object:
            tainted = threading.Event()  # It is set on the connections' thread, which must not wait for a journal.
            meta = call_meta(ctx, server_marks_results=stated_labels is not None)
            call = Call(
                listed.name, arguments, effect != "write", effect == "read", terms.timeout, ctx, meta, tainted.set
            )
            try:
                return await use(ctx, lambda calls: work(calls, call))
            finally:  # An error can carry text as a result can.
                if tainted.is_set() and "untrusted" not in labels:
                    ctx.distrust(f"the result of {name} at {ctx.path}, which its server marked as untrusted")

        return Invocation(
            arguments,
            lambda ctx: send(ctx, Calls.begin),
            resume=lambda ctx, state, form: send(ctx, lambda calls, call: calls.resume(call, state, form)),
        )

    description = (listed.description or "")[:MAX_DESCRIPTION]
    return Tool(
        ToolSpec(name, description, shown(listed.input_schema)),
        bind,
        effect,
        None,  # `Calls` keeps the time, which must not run while a call waits for its turn.
        returns=lambda: unwrapped((listed.meta or {}).get(RETURNS)),
        labels=labels,
        source=terms.label,
        alias=listed.name,
    )


def _labels(open_world: bool) -> frozenset[str]:
    return frozenset(("untrusted", "sends") if open_world else ())
