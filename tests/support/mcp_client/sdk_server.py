"""A real server on the official SDK: python sdk_server.py ERA [TRANSPORT PORT]. Its effects are lines in $EFFECTS."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Literal

import mcp_types as types
from mcp.server.mcpserver import Context, Elicit, Image, MCPServer, Resolve
from mcp.shared.exceptions import MCPError
from pydantic import BaseModel

server = MCPServer("shop", log_level="CRITICAL")
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def effect(text):
    with Path(os.environ["EFFECTS"]).open("a") as file:
        print(text, file=file)


class Ok(BaseModel):
    approve: bool


class Delivery(BaseModel):
    units: int
    speed: Literal["slow", "fast"] = "slow"


def confirm(sku: str):
    return Elicit(f"Order {sku}?", Ok)


def details():
    return Elicit("How?", Delivery)


@server.tool()
def order(sku: str, ok: Annotated[Ok, Resolve(confirm)]) -> str:
    effect(f"order {sku}" if ok.approve else "no order")
    return f"ordered {sku}"


@server.tool()
def ship(ok: Annotated[Ok, Resolve(lambda: Elicit("Ship?", Ok))], how: Annotated[Delivery, Resolve(details)]) -> str:
    return f"{how.units} {how.speed}"


@server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
def stock(sku: str) -> Delivery:
    return Delivery(units=7)


@server.tool()
async def slow(ctx: Context, seconds: float) -> int:
    await ctx.report_progress(1, 2, "Halfway")
    await asyncio.sleep(seconds)
    return os.getpid()


@server.tool()
def die() -> None:
    effect("died")
    os._exit(1)


@server.tool()
def fail() -> None:
    raise ValueError("no")


@server.tool()
def big(size: int) -> str:
    return "x" * size


@server.tool()
def picture():
    return [Image(data=PNG, format="png"), Image(data=b"<svg/>", format="svg+xml")]


@server.tool()
def spawn() -> int:
    return subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 300"], stdin=subprocess.DEVNULL).pid


@server.tool()
async def grow(ctx: Context) -> None:
    server.add_tool(lambda: "here", name="grown")
    await (ctx.notify_tools_changed() if ctx.protocol_version >= "2026" else ctx.session.send_tool_list_changed())
    await asyncio.sleep(0.2)


@server.resource("shop://hours")
def hours() -> str:
    return "9 to 5"


@server.prompt()
def greet(name: str) -> str:
    return f"Greet {name}."


if __name__ == "__main__":
    era, *rest = sys.argv[1:]
    if era == "legacy":  # A client then falls back to the handshake.

        async def unknown(*_):
            raise MCPError(types.METHOD_NOT_FOUND, "Method not found")

        server._lowlevel_server.add_request_handler("server/discover", types.RequestParams, unknown)
    transport, options = (rest[0], {"host": "127.0.0.1", "port": int(rest[1])}) if rest else ("stdio", {})
    server.run(transport, **options)
