"""The server of raw_server.py as an `MCP`, on stdio and on each kind of HTTP."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager, suppress

from aiohttp import web

from tests.support.mcp_client import raw_server
from tierline import MCP


def on_stdio(setup=None, **options):
    return MCP(command=[sys.executable, "-IS", raw_server.__file__, json.dumps(setup or {})], **options)


@asynccontextmanager
async def listening(*routes):
    """Serves these routes on loopback, and gives the URL."""
    app = web.Application()
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def as_event(body):
    return b"".join(b"data: " + line + b"\r\n" for line in body.split(b"\n")) + b"\r\n"


def streamable(setup, kind="json", first=None):
    """A handler of POSTs. `first` handles `server/discover`."""

    async def post(request):
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        if first and message["method"] == "server/discover":
            return await first(request)
        body = raw_server.answer(setup, message)
        if kind == "events":
            response = web.Response(body=b"\xef\xbb\xbf" + as_event(body), content_type="text/event-stream")
        else:
            response = web.Response(body=body, content_type="application/json" if kind == "json" else "text/plain")
        response.enable_compression()
        return response

    return post


def legacy_sse(setup):
    replies = asyncio.Queue()

    async def stream(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"event: endpoint\ndata: /messages\n\n")
        with suppress(ConnectionError):
            while True:
                await response.write(as_event(await replies.get()))
        return response

    async def post(request):
        if "id" in (message := await request.json()):
            replies.put_nowait(raw_server.answer(setup, message))
        return web.Response(status=202, text="Accepted")

    return [web.get("/mcp", stream), web.post("/messages", post)]


@asynccontextmanager
async def connected(kind, setup=None, first=None, **options):
    """`kind` is stdio, sse, or streamable HTTP that answers in json, events or text."""
    setup = setup or {}
    routes = legacy_sse(setup) if kind == "sse" else [web.post("/mcp", streamable(setup, kind, first))]
    async with listening(*routes) as url:
        server = on_stdio(setup, **options) if kind == "stdio" else MCP(f"{url}/mcp", **options)
        try:
            yield server
        finally:
            await server.close()
