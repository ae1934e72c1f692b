"""`make bench-service`: many streaming sessions at once on one `tierline serve`, also with a `kill -9` half-way.

The model is a loopback server of Chat Completions. It holds its first replies until every session has asked for one.
Each session streams some text, makes a write, and streams its answer. It exits with 1 if a promise is not kept.
"""

import argparse
import asyncio
import json
import os
import re
import resource
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from tierline.foundation.stores import open_store

WORDS, MAX_MIB = 40, 300
TOKEN = secrets.token_hex(16)
AGENT = '''
import os
from tierline import Agent, Context, Model, Policy

async def order(ctx: Context) -> str:
    """Order more."""
    with open("orders", "a") as file:
        print(ctx.session, file=file)
    return "ordered"

model = Model("openai-chat:mock", base_url=os.environ["MOCK"], api_key="none")
agent = Agent(model, tools=[order], policy=Policy(allow=["order"]), store="runs.db")
'''


class Mock:
    def __init__(self, sessions: int) -> None:
        self.sessions, self.requests = sessions, 0
        self.all_asked, self.half_done = asyncio.Event(), asyncio.Event()

    async def complete(self, request: web.Request) -> web.StreamResponse:
        first = (await request.json())["messages"][-1]["role"] == "user"
        self.requests += 1
        if self.requests == self.sessions:
            self.all_asked.set()
        if self.requests == self.sessions * 3 // 2:
            self.half_done.set()
        await self.all_asked.wait()
        call = {"index": 0, "id": "c", "function": {"name": "order", "arguments": "{}"}}
        choices = [{"delta": {"content": f"word{n} "}} for n in range(WORDS)]
        choices.append({"delta": {"tool_calls": [call] * first}, "finish_reason": "tool_calls" if first else "stop"})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            for choice in choices:
                await response.write(b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode())
                await asyncio.sleep(0.1)
            await response.write(b"data: [DONE]\n\n")
        return response


class Service:
    def __init__(self, folder: str, mock: str) -> None:
        self.folder, self.mock, self.port, self.peak, self.cpu = folder, mock, "0", 0, 0.0

    async def start(self) -> None:
        command = [Path(sys.executable).with_name("tierline"), "serve", "--agent", "served:agent", "--port", self.port]
        env = os.environ | {"MOCK": self.mock, "TIERLINE_TOKEN": TOKEN, "XDG_DATA_HOME": self.folder}
        self.process = await asyncio.create_subprocess_exec(*command, cwd=self.folder, env=env, stderr=subprocess.PIPE)
        self.port = (await self.process.stderr.readline()).decode().strip().rpartition(":")[2]

    async def kill(self) -> None:
        own = Path(f"/proc/{self.process.pid}")
        self.peak = max(self.peak, int(re.search(r"VmHWM:\s+(\d+)", (own / "status").read_text())[1]) >> 10)
        self.cpu += sum(map(int, (own / "stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")
        self.process.kill()
        await self.process.wait()


async def client(http: aiohttp.ClientSession, id: str) -> tuple[list[int], int]:
    """The ids of the events that it got, and the number of deltas. It retries as any client would."""
    seen, deltas, sent = [], 0, False
    while True:
        with suppress(aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
            if not sent:
                async with http.post(f"{id}/messages", json={"text": "Order"}, headers={"Idempotency-Key": id}):
                    sent = True
            async with http.get(f"{id}/events", headers={"Last-Event-ID": str(seen[-1] if seen else 0)}) as reply:
                async for line in reply.content:
                    seen += [int(line[4:])] if line.startswith(b"id: ") and line.endswith(b"\n") else []
                    deltas += line == b"event: text.delta\n"
            return seen, deltas
        await asyncio.sleep(0.5)


async def trial(sessions: int, *, crash: bool) -> bool:
    mock, app, ids = Mock(sessions), web.Application(), [f"s{n}" for n in range(sessions)]
    app.router.add_post("/chat/completions", mock.complete)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "served.py").write_text(AGENT)
        async with TestServer(app) as server:
            await (service := Service(folder, str(server.make_url("")))).start()
            options = {"connector": aiohttp.TCPConnector(limit=0), "headers": {"Authorization": f"Bearer {TOKEN}"}}
            url, began = f"http://127.0.0.1:{service.port}/v1/sessions/", time.monotonic()
            try:
                async with aiohttp.ClientSession(url, raise_for_status=True, **options) as http:
                    clients = asyncio.gather(*(client(http, id) for id in ids))
                    if crash:
                        await mock.half_done.wait()
                        await service.kill()
                        await service.start()
                    got = await clients
            finally:
                await service.kill()
        seconds, store = time.monotonic() - began, open_store(f"{folder}/runs.db")
        stored = [[record.seq for record in await store.read(id)] for id in ids]
        writes = Counter(Path(folder, "orders").read_text().split())
        completed = sum(one.status == "completed" for one in await store.sessions(sessions))
    wrong, twice = sum(seen != own for (seen, _), own in zip(got, stored, strict=True)), writes.total() - len(writes)
    print(
        f"{'kill -9' if crash else 'plain  '}: {completed} of {sessions} completed in {seconds:.0f} s, "
        f"{service.cpu:.0f} s of CPU, {service.peak} MiB at most. {sum(map(len, stored))} events and "
        f"{sum(deltas for _, deltas in got)} deltas; {wrong} streams lost or repeated an event. "
        f"{len(writes)} writes, {twice} twice."
    )
    return (completed, wrong, twice) == (sessions, 0, 0) and service.peak < MAX_MIB


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=1000)
    sessions = parser.parse_args().sessions
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.exit(not all([await trial(sessions, crash=crash) for crash in (False, True)]))


if __name__ == "__main__":
    asyncio.run(main())
