"""The Temporal worker. A session's lease decides who runs it, so an activity delivered twice still runs it once."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

from temporalio import activity
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from tierline.channels.hub import Hub
from tierline.channels.hub.code_recovery import CodeFailureRecovery
from tierline.channels.hub.engine import poll_due_sessions
from tierline.channels.hub.hosted_session import HostedSession
from tierline.channels.hub.signal_router import SignalRouter
from tierline.channels.temporal.client import NotHereError, TemporalEngine, TemporalUnavailableError
from tierline.channels.temporal.workflows import FiringWorkflow, SessionWorkflow
from tierline.channels.temporal_worker.schedules import create_scheduled_session
from tierline.core.errors import SessionBusyError, describe_error
from tierline.core.store import SessionSummary

T = TypeVar("T")
HEARTBEAT_SECONDS = 1.0
LEASE_SECONDS = 8.0  # How long to wait for a holder to let go or be given up. After that, it is the sweep's matter.
SWEEP_SECONDS = 1.0
REWAKE_SECONDS = 30.0  # Before a session that stays due, as in a backlog, is woken once more.
WAKES_AT_ONCE = 20
MISSING_SESSION_ATTEMPTS = 10  # Another worker's store may have the session, or it was removed.
log = logging.getLogger("tierline.warnings")


async def run_workers(
    hub: Hub, engine: TemporalEngine, slots: int, ready: Callable[[], None], stop: asyncio.Event
) -> None:
    """Run the sessions of the hub's agents, `slots` of each at once, until `stop` is set. Then drain."""
    client = await engine.client()
    with engine.errors():
        await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
    await hub.store.sessions(1)
    workers = [_build_worker(client, hub, engine.queue_of(agent), agent, slots) for agent in hub.agents]
    running = [asyncio.create_task(worker.run()) for worker in workers]
    others = [
        asyncio.create_task(_wake_due_sessions(hub, engine)),
        asyncio.create_task(_sweep_signals(hub, engine)),
        asyncio.create_task(stop.wait()),
    ]
    ready()
    others.append(asyncio.create_task(CodeFailureRecovery(hub.store, hub.runner, engine.wake).run()))
    try:
        await asyncio.wait([*running, *others], return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in others:
            task.cancel()
        closing = asyncio.gather(*(worker.shutdown() for worker in workers))
        await hub.runner.drain(hub.drain)
        await asyncio.wait([closing], timeout=5)  # Temporal may be down. It will find out by itself.
    with engine.errors():
        await asyncio.gather(*(task for task in (*running, *others) if task.done() and not task.cancelled()))


def _build_worker(client: Client, hub: Hub, queue: str, agent: str, slots: int) -> Worker:
    @activity.defn(name="advance")
    async def advance(session: str) -> float | None:
        running = asyncio.create_task(_advance_session(hub, session, agent))
        while not running.done():
            activity.heartbeat()
            # Temporal also cancels an attempt that it has lost sight of. While the lease stands, the run goes on.
            with suppress(asyncio.CancelledError):
                await asyncio.wait([running], timeout=HEARTBEAT_SECONDS)
        return time.time() if running.cancelled() else _result_or_redacted_error(running, session)

    @activity.defn(name="begin")
    async def begin_firing(template: str) -> str:
        beginning = asyncio.create_task(
            create_scheduled_session(hub.store, template, activity.info().workflow_id or "")
        )
        await asyncio.wait([beginning])
        return _result_or_redacted_error(beginning, template)

    pollers = PollerBehaviorSimpleMaximum(2)  # A worker that freezes takes a task with it for each poll that is open.
    return Worker(
        client,
        task_queue=queue,
        workflows=[SessionWorkflow, FiringWorkflow],
        activities=[advance, begin_firing],
        max_concurrent_activities=slots,
        max_cached_workflows=0,  # A cached workflow sticks to its worker, also to a dead one, and takes memory.
        max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_SECONDS),
        graceful_shutdown_timeout=timedelta(seconds=hub.drain + 5),
        disable_eager_activity_execution=True,
        workflow_task_poller_behavior=pollers,
        activity_task_poller_behavior=pollers,
    )


async def _advance_session(hub: Hub, session: str, agent: str) -> float | None:
    """Returns when the session is next due."""
    if not (found := await hub.store.summary(session)):
        raise NotHereError("It is not in this store. Unless it was removed, give each store its own --queue.")
    if found.agent != agent:  # It was erased, or its id is now another's. To try again would never help.
        return None
    deadline = time.monotonic() + LEASE_SECONDS
    while time.monotonic() < deadline:
        if activity.is_worker_shutdown():
            return time.time()
        with suppress(SessionBusyError):
            due = await hub.runner.advance(session, agent)
            return due.timestamp() if due else None
    return None


def _result_or_redacted_error(done: asyncio.Task[T], session: str) -> T:
    """An error's message may quote the session, so it goes to the log here, and Temporal gets only its type."""
    if not (error := done.exception()):
        return done.result()
    log.warning("Session %s cannot go on here: %s", session, describe_error(error))
    raise ApplicationError(
        "See the worker's log.",
        type=type(error).__name__,
        non_retryable=isinstance(error, NotHereError) and activity.info().attempt >= MISSING_SESSION_ATTEMPTS,
        category=ApplicationErrorCategory.BENIGN,  # Or the SDK would log it again, with a traceback.
    )


async def _sweep_signals(hub: Hub, engine: TemporalEngine) -> None:
    """As a hub does, but a session that takes one is woken through Temporal, and not in this process."""

    def open_session(found: SessionSummary) -> HostedSession:
        served = hub.agents.get(found.agent)
        return HostedSession(hub.store, found.session, served.spec if served else None, checked=found)

    async def wake(by: str, hosted: HostedSession) -> None:
        if hosted.agent:
            await hosted.host(by)
            await engine.wake(hosted.id, hosted.agent.name, hosted.tenant)

    await SignalRouter(hub.store, hub.agents, open_session).sweep(wake)


async def _wake_due_sessions(hub: Hub, engine: TemporalEngine) -> None:
    """Make up for the wake-ups that were lost between the journal and Temporal, or that nobody sent."""
    woken: dict[SessionSummary, float] = {}
    async for due in poll_due_sessions(hub.store, hub.agents, SWEEP_SECONDS, grace=SWEEP_SECONDS):
        woken = {found: woken[found] for found in due if time.monotonic() - woken.get(found, -1e9) < REWAKE_SECONDS}
        waiting = [found for found in due if found not in woken]
        with suppress(TemporalUnavailableError):  # The next sweep tries again.
            for start in range(0, len(waiting), WAKES_AT_ONCE):
                batch = waiting[start : start + WAKES_AT_ONCE]
                await asyncio.gather(*(engine.signal(found.session, found.agent, found.tenant) for found in batch))
                woken |= dict.fromkeys(batch, time.monotonic())
