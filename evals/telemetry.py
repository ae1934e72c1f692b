"""What telemetry adds to a step, as ratios in one run: off, and on with a collector that answers or never does."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

from tierline import Agent, Budget, tool
from tierline.testing import Scripted, call

STEPS, RUNS = 40, 15


@tool(effect="read")
async def echo(number: int) -> int:
    return number


async def step_seconds() -> float:
    agent = Agent(
        Scripted(*(call("echo", number=n) for n in range(STEPS)), "Done."),
        tools=[echo],
        store=":memory:",
        budget=Budget(steps=None),
    )
    times = []
    for _ in range(RUNS):
        start = time.perf_counter()
        await agent.run("Go")
        times.append(time.perf_counter() - start)
    return min(times) / STEPS


class Collector(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.end_headers()


def measure(name: str, base: float | None, **settings: str) -> float:
    env = {key: value for key, value in os.environ.items() if not key.startswith("OTEL_")} | settings
    printed = subprocess.run(
        [sys.executable, __file__, "once"], env=env, capture_output=True, text=True, check=True
    ).stdout
    step, ended = map(float, printed.split())
    print(f"{name:20} {step * 1e6:5.0f} µs a step ({step / (base or step):.1f}x), exit in {time.time() - ended:.1f} s")
    return step


if __name__ == "__main__" and sys.argv[1:]:
    print(asyncio.run(step_seconds()), time.time())
elif __name__ == "__main__":
    off = measure("off", None)
    with HTTPServer(("127.0.0.1", 0), Collector) as live:
        threading.Thread(target=live.serve_forever, daemon=True).start()
        measure("on, live collector", off, OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{live.server_port}")
        live.shutdown()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        measure("on, silent collector", off, OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{silent.getsockname()[1]}")
