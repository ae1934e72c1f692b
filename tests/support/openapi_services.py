"""OpenAPI documents of a few lines, and a server on loopback that keeps the requests that it gets."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from aiohttp import web


def document(route="GET /items", *, top=(), **operation):
    """One operation, whose id is `op`."""
    method, path = route.split()
    paths = {path: {method.lower(): {"operationId": "op"} | operation}}
    return {"openapi": "3.0.3", "servers": [{"url": "http://127.0.0.1:1"}], "paths": paths} | dict(top)


def body(schema, media_type="application/json", *, required=True, **content):
    return {"required": required, "content": {media_type: {"schema": schema} | content}}


def parameter(name, location, schema=None, **fields):
    return {"name": name, "in": location, "schema": schema or {"description": "Any value."}} | fields


@asynccontextmanager
async def recording_server(respond=None):
    """`respond` is an async function of a request. By default the answer is 204."""
    requests = []

    async def handle(request):
        seen = SimpleNamespace(method=request.method, target=request.raw_path, headers=request.headers)
        seen.body = await request.text()
        requests.append(seen)
        return await respond(request) if respond else web.Response(status=204)

    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{runner.addresses[0][1]}", requests=requests)
    finally:
        await runner.cleanup()
