"""Builds tools from an MCP server's listing of tools, resources and prompts.

What a server says of a tool can make rules stricter, but only a trusted server can loosen them. Resources and
prompts become read-only tools, and a server that has none costs no tokens for them.
"""

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import mcp_types as types
import msgspec
from mcp.shared.exceptions import MCPError

from tierline.capabilities.function_tools import tool
from tierline.capabilities.mcp.connections.connection import MCPConnection, MCPServerListing, MCPSession, list_all_pages
from tierline.capabilities.mcp.connections.pool import MCPOfferedTools
from tierline.capabilities.mcp.connections.router import MCPConnectionRouter
from tierline.capabilities.mcp.connections.tool_calls import MCPCallManager, MCPToolCall
from tierline.capabilities.mcp.instructions import wrap_instructions
from tierline.capabilities.mcp.protocol.content import convert_content
from tierline.capabilities.mcp.protocol.results import LEFT_OUT_KEY, UNREADABLE_REASON
from tierline.capabilities.mcp.protocol.schemas import OUTPUT_SCHEMA_KEY, unwrap_output_schema
from tierline.capabilities.mcp.settings import MCPToolSettings
from tierline.capabilities.mcp.taint import LABELS_KEY, call_meta
from tierline.core.context import Context
from tierline.core.json_schema import argument_validator, schema_for_model
from tierline.core.messages import ToolSpec
from tierline.core.tools import BoundCall, Effect, Tool, qualified_name

MAX_DESCRIPTION = 10_000  # Characters.


def _resource_and_prompt_tools(router: MCPConnectionRouter, listing: MCPServerListing) -> Iterator[Tool]:
    async def send_request(ctx: Context, request: Callable[[MCPSession], Awaitable[Any]]) -> Any:
        return await router.use(ctx, lambda calls: calls.connection.request(request))

    async def list_resources(ctx: Context) -> list[dict[str, Any]]:
        """List the server's resources, and the templates of further URIs."""
        found = await send_request(ctx, _list_all_resources)
        shown = {"uri", "uri_template", "name", "description"}
        return [item.model_dump(mode="json", include=shown, exclude_none=True) for item in found]

    async def read_resource(ctx: Context, uri: str) -> object:
        """Read one of the server's resources."""
        return convert_content((await send_request(ctx, lambda session: session.client.read_resource(uri))).contents)

    async def get_prompt(ctx: Context, name: str, arguments: dict[str, str] | None = None) -> object:
        return await router.use(ctx, lambda calls: fetch_prompt(calls.connection, name, arguments or {}))

    if listing.has_resources:
        yield from (tool(function, effect="read").as_tool() for function in (list_resources, read_resource))
    if listing.prompts:
        lines = [
            f"{item.name}({', '.join(part.name for part in item.arguments or ())}): {item.description or '':.150}"
            for item in listing.prompts[:50]
        ]
        description = "\n".join(["Get one of the server's prompts:", *lines])
        yield tool(get_prompt, effect="read", description=description).as_tool()


async def fetch_prompt(connection: MCPConnection, name: str, arguments: dict[str, str]) -> object:
    found = await connection.request(lambda session: session.client.get_prompt(name, arguments))
    return convert_content(message.content for message in found.messages)


async def _list_all_resources(session: MCPSession) -> list[Any]:
    """A server may have only one of the two lists, and refuse the other."""
    try:
        found = await list_all_pages(session.client.list_resources, "resources", "uri")
    except MCPError:
        return await list_all_pages(session.client.list_resource_templates, "resource_templates", "uri_template")
    with suppress(MCPError):
        found += await list_all_pages(session.client.list_resource_templates, "resource_templates", "uri_template")
    return found


def build_tools(router: MCPConnectionRouter, settings: MCPToolSettings, listing: MCPServerListing) -> MCPOfferedTools:
    tools: dict[str, Tool] = {}
    left_out: dict[str, list[str]] = {}
    for listed in (listed for listed in listing.tools if settings.includes(listed.name)):
        reason = (listed.meta or {}).get(LEFT_OUT_KEY)
        try:
            if not reason:
                tools[listed.name] = _build_tool(router, listed, settings)
        except (ValueError, TypeError):
            reason = UNREADABLE_REASON
        if reason:
            left_out.setdefault(reason, []).append(listed.name)
    for extra in _resource_and_prompt_tools(router, listing):
        if settings.includes(extra.name) and extra.name not in tools:
            spec = msgspec.structs.replace(extra.spec, name=qualified_name(settings.name, extra.name))
            labels = _open_world_labels(settings.untrusted)
            tools[extra.name] = replace(extra, spec=spec, source=settings.label, alias=extra.name, labels=labels)
    instructions = wrap_instructions(settings.name, listing.instructions) if settings.shows_instructions else ""
    return MCPOfferedTools(listing, [replace(tool, instructions=instructions) for tool in tools.values()], left_out)


def _build_tool(router: MCPConnectionRouter, listed: types.Tool, settings: MCPToolSettings) -> Tool:
    hints = listed.annotations or types.ToolAnnotations()
    effect = _effect(hints) if settings.trusted else "write"
    name = qualified_name(settings.name, listed.name)
    check = argument_validator(name, listed.input_schema)
    declared_labels = (listed.meta or {}).get(LABELS_KEY)
    labels = _open_world_labels(settings.untrusted or bool(hints.open_world_hint)) | frozenset(declared_labels or ())

    def bind(arguments: dict[str, Any]) -> BoundCall:
        arguments = check(arguments)

        async def send(ctx: Context, work: Callable[[MCPCallManager, MCPToolCall], Awaitable[object]]) -> object:
            tainted = threading.Event()  # It is set on the connections' thread, which must not wait for a journal.
            meta = call_meta(ctx, server_marks_results=declared_labels is not None)
            call = MCPToolCall(listed.name, arguments, effect, settings.timeout, ctx, meta, on_taint=tainted.set)
            try:
                return await router.use(ctx, lambda calls: work(calls, call))
            finally:  # An error can carry text as a result can.
                if tainted.is_set() and "untrusted" not in labels:
                    ctx.mark_untrusted(f"the result of {name} at {ctx.path}, which its server marked as untrusted")

        return BoundCall(
            arguments,
            lambda ctx: send(ctx, MCPCallManager.begin),
            resume=lambda ctx, state, form: send(ctx, lambda calls, call: calls.resume(call, state, form)),
        )

    description = (listed.description or "")[:MAX_DESCRIPTION]
    return Tool(
        ToolSpec(name, description, schema_for_model(listed.input_schema)),
        bind,
        effect,
        None,  # `MCPCallManager` keeps the time, which must not run while a call waits for the write lock.
        returns=lambda: unwrap_output_schema((listed.meta or {}).get(OUTPUT_SCHEMA_KEY)),
        labels=labels,
        source=settings.label,
        alias=listed.name,
    )


def _effect(hints: types.ToolAnnotations) -> Effect:
    if hints.read_only_hint:
        return "read"
    return "idempotent" if hints.idempotent_hint else "write"


def _open_world_labels(open_world: bool) -> frozenset[str]:
    return frozenset(("untrusted", "sends") if open_world else ())
