"""`make bench-fleet`: sessions with writes and approvals on three workers, while every part fails in its turn.

Postgres, Temporal and the workers are real processes on loopback, and the model is scripted. Afterwards it sends a
crowd of sessions to wait for a person. It exits with 1 if a promise is not kept.
"""

import argparse
import asyncio
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

from tierline import Agent, Caller, Context, Event, Hub, Plugin, Policy, tool
from tierline.core.errors import UsageError
from tierline.core.records import first_defect
from tierline.core.store import SessionSummary
from tierline.testing import Scripted, call
from tierline.testing.cluster.postgres import LocalPostgresServer
from tierline.testing.cluster.temporal import LocalTemporalServer

FAULTS = ("kill", "freeze", "postgres", "temporal", "kill", "freeze")
TAKEOVER, DEADLINE = 15.0, 300.0
CLERK, MANAGER = Caller("clerk"), Caller("manager", ["approver"])


def note(file: str, *words: object) -> None:
    with Path(file).open("a") as out:
        print(*words, file=out)


@tool(effect="read")
async def pick(ctx: Context) -> str:
    """Fetch the goods, which takes a while."""
    await asyncio.sleep(2)
    return "picked"


async def ship(ctx: Context) -> str:
    """Send them."""
    note("writes", ctx.session, "ship")
    note("ships", os.getpid())
    await asyncio.sleep(1)
    return "shipped"


async def pay(ctx: Context) -> str:
    """Pay the carrier."""
    note("writes", ctx.session, "pay")
    await asyncio.sleep(0.5)
    return "paid"


class Witness(Plugin):
    """A process hears only of the events that it stored itself."""

    async def on_event(self, event: Event) -> None:
        note("appends", os.getpid(), event.at.isoformat(), event.seq)


def brain(history):
    steps = ["pay"] if history[0].text == "Wait" else ["pick", "ship", "pick", "pay"]
    done = sum(hasattr(message, "call_id") for message in history)
    return call(steps[done]) if done < len(steps) else "Done."


agent = Agent(Scripted(brain), tools=[pick, ship, pay], policy=Policy(allow=["ship"], ask=["pay"]), plugins=[Witness()])


class Cluster:
    def __init__(self, folder: Path, postgres: LocalPostgresServer, temporal: LocalTemporalServer) -> None:
        self.folder, self.postgres, self.temporal = folder, postgres, temporal
        self.hub = Hub(agent, store=postgres.url(), temporal=temporal.address)
        self.workers: list[subprocess.Popen[bytes]] = []
        self.faults: list[tuple[datetime, str]] = []

    async def add_worker(self) -> None:
        command = [sys.executable, "-m", "tierline", "worker", "--agent", "chaos:agent"]
        settings = {"TIERLINE_STORE": self.postgres.url(), "TIERLINE_TEMPORAL": self.temporal.address}
        env = os.environ | settings | {"PYTHONPATH": str(Path(__file__).parent)}
        with tempfile.NamedTemporaryFile(dir=self.folder, prefix="log-", delete=False) as log:
            self.workers.append(worker := subprocess.Popen(command, cwd=self.folder, env=env, stderr=log))
        while b"Working for" not in (said := Path(log.name).read_bytes()):
            assert worker.poll() is None, said
            await asyncio.sleep(0.1)

    def end(self) -> None:
        for worker in self.workers:
            worker.kill()
            worker.wait()

    def lines(self, file: str) -> list[list[str]]:
        path = self.folder / file
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    async def strike(self, fault: str, ships: int) -> None:
        """Wait for a worker to be in the middle of a write, and then let it or a server fail."""
        await until(lambda: asyncio.sleep(0, len(self.lines("ships")) > ships))
        victim = next(worker for worker in self.workers if str(worker.pid) == self.lines("ships")[-1][0])
        self.faults.append((datetime.now(UTC), fault))
        if fault == "kill":
            victim.kill()
            await self.add_worker()
        elif fault == "freeze":
            victim.send_signal(signal.SIGSTOP)
            await until(self.at_rest)  # So all that it held has been taken over.
            victim.send_signal(signal.SIGCONT)
            await asyncio.sleep(3)  # Its calls return, and it tries to record them.
        elif fault == "postgres":
            await asyncio.to_thread(self.postgres.restart, crash=True, pause=2)
        else:
            self.temporal.stop()
            await asyncio.sleep(2)
            await asyncio.to_thread(self.temporal.start)

    async def approve(self) -> None:
        """For ever. Every tenth session is left to wait."""
        while True:
            for found, question in await self.hub.inbox(MANAGER):
                if not found.session.endswith("9"):
                    with suppress(UsageError):
                        await self.hub.answer(MANAGER, found.session, question.id, True)
            await asyncio.sleep(0.5)

    async def all(self) -> Sequence[SessionSummary]:
        return await self.hub.sessions(CLERK, 100_000)

    async def at_rest(self) -> bool:
        ends = {True: ("waiting",), False: ("completed", "failed", "limit", "cancelled")}
        return all(one.status in ends[one.session.endswith("9")] for one in await self.all())


async def until(condition: Callable[[], Awaitable[object]]) -> None:
    async with asyncio.timeout(DEADLINE):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.1)


async def upheaval(cluster: Cluster, sessions: int, faults: Sequence[str], takeover: float) -> bool:
    began, approver = time.monotonic(), asyncio.create_task(cluster.approve())
    for number, fault in enumerate(faults):
        ships = len(cluster.lines("ships"))
        for id in range(number, sessions, len(faults)):
            await cluster.hub.send(CLERK, f"s{id}", "Deliver")
        await cluster.strike(fault, ships + sessions // len(faults) // 2)
        await until(cluster.at_rest)
    approver.cancel()
    print(f"{sessions} sessions through {', '.join(faults)} in {time.monotonic() - began:.0f} s")
    return await judge(cluster, sessions, takeover)


async def judge(cluster: Cluster, sessions: int, takeover: float) -> bool:
    authors = {(at, int(seq)): pid for pid, at, seq in cluster.lines("appends")}
    takeovers: dict[str, list[float]] = defaultdict(list)
    flawed = mixed = unknown = 0
    heard = len(authors)
    for found in (summaries := await cluster.all()):
        flawed += bool(first_defect(await cluster.hub.store.read(found.session)))
        stretch: set[str] | None = None  # The processes that wrote the stretch which is open.
        for event in await cluster.hub.events(CLERK, found.session):
            if event.type == "run.started":
                if stretch is not None:
                    at, fault = max(fault for fault in cluster.faults if fault[0] < event.at)
                    takeovers[fault].append((event.at - at).total_seconds())
                stretch = set()
            if author := authors.pop((event.at.isoformat(), event.seq), None):
                mixed += stretch is not None and len(stretch := stretch | {author}) > 1
            unknown += getattr(event, "outcome", None) == "unknown"
            stretch = None if event.type == "run.finished" else stretch
    statuses, writes = Counter(one.status for one in summaries), Counter(map(tuple, cluster.lines("writes")))
    twice, slowest = writes.total() - len(writes), max(itertools.chain(*takeovers.values()), default=0)
    print(f"  {dict(statuses)}; {len(writes)} writes, {twice} twice, {unknown} of unknown outcome")
    allowed = {(one.session, "ship") for one in summaries}
    allowed |= {(one.session, "pay") for one in summaries if not one.session.endswith("9")}
    missing, unapproved = max(0, len(allowed - writes.keys()) - unknown), len(writes.keys() - allowed)
    print(f"  {missing} writes are missing, and {unapproved} ran without approval")
    print(f"  {flawed} chains fail to verify; {mixed} events from a worker that had been replaced")
    print(f"  {len(authors)} of {heard} events that a worker took for stored are in no journal")
    for fault, times in takeovers.items():
        print(f"  {fault}: {len(times)} sessions taken over, after {min(times):.1f} to {max(times):.1f} s")
    # A run that saw nothing, or whose faults hit nothing, would keep every promise.
    tried = heard > 0 and takeovers.keys() >= {fault for _, fault in cluster.faults} & {"kill", "freeze"}
    ended = statuses["completed"] + statuses["waiting"] == sessions
    return tried and ended and not any((twice, missing, unapproved, flawed, mixed, authors)) and slowest < takeover


async def crowd(cluster: Cluster, sessions: int) -> bool:
    """Waiting sessions are rows in Postgres, and nothing in Temporal or in a worker."""
    client, live = await cluster.hub.engine.client(), [w for w in cluster.workers if w.poll() is None]

    async def all_closed() -> bool:
        running = (
            await client.count_workflows("ExecutionStatus = 'Running' AND WorkflowId STARTS_WITH 'tierline/'")
        ).count
        return not running and all(one.status != "running" for one in await cluster.all())

    sizes = []
    for part in range(4):
        for id in range(part, sessions, 4):
            await cluster.hub.send(CLERK, f"w{id}", "Wait")
        await until(all_closed)
        status = (Path(f"/proc/{worker.pid}/status").read_text() for worker in live)
        sizes.append(max(int(re.search(r"VmRSS:\s+(\d+)", text)[1]) >> 10 for text in status))
    waiting = sum(one.status == "waiting" and one.session[0] == "w" for one in await cluster.all())
    print(f"{waiting} sessions wait, with no workflow open. The largest worker after each quarter: {sizes} MiB")
    return waiting == sessions and sizes[-1] < 1.2 * sizes[0]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=200)
    parser.add_argument("--waiting", type=int, default=1000)
    parser.add_argument("--faults", nargs="+", choices=sorted(set(FAULTS)), default=FAULTS)
    parser.add_argument("--untimed", action="store_true", help="let a takeover take as long as it does")
    flags = parser.parse_args()
    with ExitStack() as started:
        (folder := Path(started.enter_context(tempfile.TemporaryDirectory()))).chmod(0o711)
        servers = LocalPostgresServer(folder / "postgres"), LocalTemporalServer(folder / "temporal")
        for server in servers:
            started.callback(server.stop)
            server.start()
        started.callback((cluster := Cluster(folder, *servers)).end)
        await asyncio.gather(*(cluster.add_worker() for _ in range(3)))
        try:
            kept = await upheaval(cluster, flags.sessions, flags.faults, DEADLINE if flags.untimed else TAKEOVER)
            kept &= not flags.waiting or await crowd(cluster, flags.waiting)
        finally:
            said = Counter(re.sub(r"\b[sw]\d+", "S", line) for log in folder.glob("log-*") for line in log.open())
            print(
                *(f"{count:5} {line:.200}".rstrip() for line, count in said.most_common(8)), sep="\n", file=sys.stderr
            )
    sys.exit(not kept)


if __name__ == "__main__":
    asyncio.run(main())
