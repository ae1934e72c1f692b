"""The HTTP service on real uvicorn, in the test's own event loop, with a token for each of four callers."""

import asyncio
import json
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass

import aiohttp

from tierline import Caller, Hub, http_app
from tierline.channels.common.server_socket import bind_server_socket
from tierline.channels.http.server import DrainingServer

CALLERS = {
    "clerk": Caller("clerk"),
    "other": Caller("other"),
    "manager": Caller("manager", ["approver"]),
    "root": Caller("root", ["admin"]),
}


def token(name):
    return f"token-of-{name}"


def bearer(name):
    return {"Authorization": f"Bearer {token(name)}"} if name else {}


async def identify(given):
    return next((caller for name, caller in CALLERS.items() if given == token(name)), None)


@dataclass
class RunningHTTPService:
    url: str
    hub: Hub
    app: object
    http: aiohttp.ClientSession

    async def ask(self, method, path, body=None, *, by="clerk", headers=()):
        """The status and the JSON of the reply."""
        async with self.http.request(method, self.url + path, json=body, headers=bearer(by) | dict(headers)) as reply:
            return reply.status, await reply.json(content_type=None)

    async def get(self, path, **options):
        return await self.ask("GET", path, **options)

    async def post(self, path, body=None, **options):
        return await self.ask("POST", path, body, **options)

    async def stream(self, session, query="", *, by="clerk", headers=()):
        url = f"{self.url}/v1/sessions/{session}/events{query}"
        async with self.http.get(url, headers=bearer(by) | dict(headers), raise_for_status=True) as reply:
            async for line in reply.content:
                if line.startswith(b"data: "):
                    yield json.loads(line[6:])

    async def settled(self, session, *, by="clerk"):
        """The session's object, once it is at rest."""
        _ = [event async for event in self.stream(session, "?until=pause", by=by)]
        return (await self.get(f"/v1/sessions/{session}", by=by))[1]


class _EmbeddedServer(DrainingServer):
    def capture_signals(self):
        return nullcontext()


@asynccontextmanager
async def serving_http(hub, access=identify, *, wrap=lambda app: app, **options):
    """`hub` may be an agent or a list of them. `wrap` gives the app to serve, such as one that mounts ours."""
    hub = hub if isinstance(hub, Hub) else Hub(hub, drain=0.3)
    app = http_app(hub, access, **options)
    server = _EmbeddedServer(wrap(app), hub)
    with bind_server_socket("127.0.0.1", 0) as listener:
        url, serving = f"http://127.0.0.1:{listener.getsockname()[1]}", asyncio.create_task(server.serve([listener]))
        try:
            async with aiohttp.ClientSession() as http:
                yield RunningHTTPService(url, hub, app, http)
        finally:
            server.should_exit = True
            await serving
