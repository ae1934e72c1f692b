"""Runs sessions until they next stop, for a server or a worker. What it leaves unfinished is as after a crash."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any

from tierline.channels.hub.session_settings import SessionSettings
from tierline.core import events as e
from tierline.core.context import AgentSpec
from tierline.core.store import Store
from tierline.orchestration.agent import Agent
from tierline.orchestration.kernel.event_bus import EventQueue
from tierline.orchestration.kernel.roles import RoleDirectory
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.run_request import RunRequest
from tierline.orchestration.runner import run_if_due


@dataclass(frozen=True)
class ServedAgent:
    """An agent that is served. `run_request` gives the request that runs it in a session."""

    run_request: Callable[[str], RunRequest]
    description: str = ""

    @classmethod
    def of(cls, agent: Agent, store: Store, deps: Any = None) -> "ServedAgent":
        return cls(partial(RunRequest, store, agent=agent.spec, budget=agent.budget, deps=deps), agent.description)

    @property
    def spec(self) -> AgentSpec:
        return self.run_request("").agent

    @property
    def name(self) -> str:
        return self.spec.name


@dataclass
class BufferedDeltas:
    """What a request to a model has streamed so far, for a reader who comes late."""

    start_seq: int
    deltas: list[e.Event] = field(default_factory=list)


class LiveEventPublisher(EventQueue):
    """Passes a run's live events to the store's watchers. The run never waits for any of them."""

    def __init__(self, store: Store, session: str) -> None:
        super().__init__()
        self.buffers: dict[str, BufferedDeltas] = {}  # By turn.
        self.supervisor: RunSupervisor | None = None
        self._store = store
        self._session = session

    def push(self, event: e.Event) -> None:
        if not event.seq:
            if buffer := self.buffers.get(event.path):
                buffer.deltas.append(event)
            self._store.announce(self._session, event)
        elif isinstance(event, e.ModelStarted):
            self.buffers[event.path] = BufferedDeltas(event.seq)
        elif isinstance(event, e.ModelFinished):
            self.buffers.pop(event.path, None)


class HubSessionRunner:
    def __init__(
        self,
        agents: Mapping[str, ServedAgent],
        roles_for: RoleDirectory | None = None,
        settings: SessionSettings | None = None,
    ) -> None:
        self.prepare = settings.apply if settings else None
        self.agents = agents
        self.roles_for = roles_for
        self._running: dict[asyncio.Task[Any], LiveEventPublisher] = {}
        self._publishers: dict[str, LiveEventPublisher] = {}
        self._draining = False
        self.code_failures: dict[str, int] = {}  # By session, the `seq` of one on this code. The recovery takes them.

    def buffered_deltas(self, session: str) -> dict[str, BufferedDeltas]:
        publisher = self._publishers.get(session)
        return publisher.buffers if publisher else {}

    async def advance(self, session: str, agent: str) -> datetime | None:
        """Returns when the session is next due. It ends in a cancellation if `drain` leaves its run."""
        request = self.agents[agent].run_request(session)
        task = asyncio.current_task()
        assert task
        publisher = self._running[task] = LiveEventPublisher(request.store, session)

        def host(supervisor: RunSupervisor) -> None:
            publisher.supervisor = supervisor
            self._publishers[session] = publisher
            if self._draining:
                supervisor.drain()

        try:
            return await run_if_due(
                replace(request, host=host, roles_for=self.roles_for, prepare=self.prepare), publisher
            )
        finally:
            del self._running[task]
            if publisher.supervisor and publisher.supervisor.state.failed_by_code:
                self.code_failures[session] = publisher.supervisor.state.last_ending_seq
            if self._publishers.get(session) is publisher:
                del self._publishers[session]

    async def drain(self, seconds: float) -> None:
        """Give the runs a third of the time to reach a stop, and their writes the rest."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        await self._wait(seconds / 3)
        self._draining = True
        for publisher in self._running.values():
            if publisher.supervisor:
                publisher.supervisor.drain()
        await self._wait(deadline - loop.time())
        if tasks := [task for task in self._running if task.cancel()]:
            await asyncio.wait(tasks)
        self._draining = False

    async def _wait(self, seconds: float) -> None:
        if self._running:
            await asyncio.wait(self._running, timeout=max(0, seconds))
