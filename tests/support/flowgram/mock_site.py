"""A site on loopback that says what it was asked, and a model's server beside it."""

import asyncio
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support.wire import says


class FlowGramMockSite:
    def __init__(self):
        self.requests, self.headers, self.over = [], [], asyncio.Event()

    async def handle(self, request):
        form = request.content_type == "multipart/form-data"
        seen = {
            "method": request.method,
            "path": request.path,
            "query": dict(request.query),
            "type": request.content_type if request.body_exists else None,
            "body": dict(await request.post()) if form else await request.text(),
            "note": request.headers.get("X-Note"),
        }
        self.requests.append(seen)
        self.headers.append(request.headers)
        match request.path:
            case "/v1/chat/completions":
                return self._answer(await request.json())
            case "/drop":
                request.transport.close()
            case "/silent":
                await self.over.wait()
            case "/away":
                return web.Response(status=302, headers={"Location": request.query["to"]})
            case "/large":
                return web.Response(body=b"x" * 5_000_000)
            case "/coded":
                return web.Response(body=b"a-bc", content_type="text/plain", charset=request.query["charset"])
            case "/mirror":
                return web.Response(text=f"{request.headers.get('Authorization')} {request.query.get('api_key')}")
        return web.json_response(seen, status=404 if request.path == "/missing" else 200, headers={"X-Site": "here"})

    def _answer(self, asked):
        said = " ".join([asked["model"], str(asked.get("temperature")), *(it["content"] for it in asked["messages"])])
        if asked.get("stream"):
            return web.Response(text="".join(says(said)), content_type="text/event-stream")
        return web.json_response({"choices": [{"message": {"role": "assistant", "content": said}}]})


@asynccontextmanager
async def open_site():
    site, app = FlowGramMockSite(), web.Application()
    app.router.add_route("*", r"/{rest:[\s\S]*}", site.handle)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    site.host = f"127.0.0.1:{runner.addresses[0][1]}"
    site.url = f"http://{site.host}"
    try:
        yield site
    finally:
        site.over.set()
        await runner.cleanup()
