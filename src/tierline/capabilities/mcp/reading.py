"""A server's resources and prompts, as tools that only read. A server that has none costs no tokens for them."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any

from mcp.shared.exceptions import MCPError

from tierline.capabilities.functions import tool
from tierline.capabilities.mcp.calls import UseCalls
from tierline.capabilities.mcp.connection import Connection, Link, Listing, pages
from tierline.capabilities.mcp.content import content_of
from tierline.core.context import Context
from tierline.core.tools import Tool


def reading_tools(use: UseCalls, listing: Listing) -> Iterator[Tool]:
    async def ask(ctx: Context, request: Callable[[Link], Awaitable[Any]]) -> Any:
        return await use(ctx, lambda calls: calls.connection.ask(request))

    async def list_resources(ctx: Context) -> list[dict[str, Any]]:
        """List the server's resources, and the templates of further URIs."""
        found = await ask(ctx, _resources)
        shown = {"uri", "uri_template", "name", "description"}
        return [item.model_dump(mode="json", include=shown, exclude_none=True) for item in found]

    async def read_resource(ctx: Context, uri: str) -> object:
        """Read one of the server's resources."""
        return content_of((await ask(ctx, lambda link: link.client.read_resource(uri))).contents)

    async def get_prompt(ctx: Context, name: str, arguments: dict[str, str] | None = None) -> object:
        return await use(ctx, lambda calls: prompt(calls.connection, name, arguments or {}))

    if listing.has_resources:
        yield from (tool(function, effect="read").as_tool() for function in (list_resources, read_resource))
    if listing.prompts:
        lines = [
            f"{item.name}({', '.join(part.name for part in item.arguments or ())}): {item.description or '':.150}"
            for item in listing.prompts[:50]
        ]
        description = "\n".join(["Get one of the server's prompts:", *lines])
        yield tool(get_prompt, effect="read", description=description).as_tool()


async def prompt(connection: Connection, name: str, arguments: dict[str, str]) -> object:
    found = await connection.ask(lambda link: link.client.get_prompt(name, arguments))
    return content_of(message.content for message in found.messages)


async def _resources(link: Link) -> list[Any]:
    """A server may have only one of the two lists, and refuse the other."""
    try:
        found = await pages(link.client.list_resources, "resources", "uri")
    except MCPError:
        return await pages(link.client.list_resource_templates, "resource_templates", "uri_template")
    with suppress(MCPError):
        found += await pages(link.client.list_resource_templates, "resource_templates", "uri_template")
    return found
