"""The runner: takes a session's lease, and runs it until its next stop, which is one attempt of a run.

However the attempt ends, the journal says how before the lease is released.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import msgspec

from tierline.core.context import AgentSpec
from tierline.core.errors import SessionBusyError, StoreError, UsageError
from tierline.core.events import InputReceived, ResumeRequested, RunFinished, RunStarted
from tierline.core.liveness import is_dead, process_id
from tierline.core.results import Result
from tierline.core.store import Store
from tierline.governance.budget import Budget
from tierline.governance.telemetry import instrument_run
from tierline.orchestration.journal import Journal
from tierline.orchestration.kernel.compaction import ContextCompactor
from tierline.orchestration.kernel.crash_loops import alone_if_last_attempt, crash_loop_failure
from tierline.orchestration.kernel.event_bus import EventBus, EventQueue
from tierline.orchestration.kernel.loop import run_agent
from tierline.orchestration.kernel.recovery import cancel_run, describe_writes
from tierline.orchestration.kernel.roles import CurrentRoles, RoleDirectory
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.state.session_state import SessionState, session_full_message
from tierline.orchestration.workflows.context import RunContext

LEASE_WAIT_SECONDS = 0.5  # Seconds to wait for a session that a command, or a run that is just ending, still holds.
CANCELLED = "the run was cancelled"
log = logging.getLogger("tierline.warnings")


@dataclass(frozen=True)
class RunRequest:
    """A new goal for a session or, without one, the rest of its run."""

    store: Store
    session: str
    agent: AgentSpec
    budget: Budget
    goal: InputReceived | None = None
    new_budget: Budget | None = None
    user: str | None = None
    deps: Any = None
    origin: dict[str, str] = field(default_factory=dict)
    roles: tuple[str, ...] | None = None  # The user's. By default as they last were.
    roles_for: RoleDirectory | None = None
    open_span: Callable[[int], str | None] = lambda run: None  # Opens the stretch's span, and names it.
    # A host is given each run as it starts. What a host cancels is left to go on elsewhere.
    host: Callable[[RunSupervisor], None] | None = None
    supervisor_type: type[RunSupervisor] = RunSupervisor  # A test tool may put subclasses in their place.
    scope_type: type[RunContext] = RunContext


async def run_until_stop(job: RunRequest, stream: EventQueue | None = None) -> RunFinished:
    """Run until the next stop. Returns the last event, with the result attached."""
    async with _open_observed(job, stream) as held:
        ending, result = await _run_attempt(*held)
    return msgspec.structs.replace(ending, result=with_typed_output(result, job.agent))


async def run_if_due(job: RunRequest, stream: EventQueue | None = None) -> datetime | None:
    """Run until the next stop, but only if the session has something to do. Returns when it next has."""
    async with _open_observed(job, stream) as (job, journal, observers):
        state = journal.state
        check_agent(state, job.agent)
        async with alone_if_last_attempt(state):
            await take_commands(journal)
            if ending := crash_loop_failure(state):
                log.warning("Session %s: %s", state.session, ending.error)
                journal.record(ending, f"run{state.run}")
                await journal.flush()
            if state.schedule.is_due and await _record_start(job, journal):
                await journal.flush()  # So that a start which kills the process is counted.
                await _supervise(job, journal, observers)
            else:
                await journal.repair_summary()
        due = state.schedule.due
        return min(due, datetime.now(UTC)) if due and state.schedule.is_due else due


async def compact_session(job: RunRequest) -> Result:
    """Summarise the conversation of a session that is at rest. That is no run, so its status stays as it is."""
    async with _open_journal(job.store, job.session) as journal:
        state = journal.state
        check_agent(state, job.agent)
        if not state.run:
            raise UsageError(f"Session {job.session} has no conversation to compact yet.")
        if state.root.calls or state.root.workflow:
            raise UsageError(f"Session {job.session} is in the middle of a turn. Resume or cancel it first.")
        run = RunSupervisor(journal, EventBus(None), Budget(steps=None), None)
        scope = RunContext(run, f"run{state.run}", job.agent).for_agent(job.agent)

        async def summarise() -> None:
            with run.branch(scope.path):
                await ContextCompactor(scope, state.root).summarise_all()

        ending = await run.supervise(summarise)
        await journal.flush()
    return Result(job.session, ending.status, error=ending.error, usage=state.usage, steps=state.steps)


async def take_commands(journal: Journal) -> None:
    """Act on the inbox of a session that is not running."""
    await journal.take_inbox()
    if actor := journal.state.cancelled_by:
        cancel_run(journal, CANCELLED, actor)
        await journal.flush()


def check_agent(state: SessionState, agent: AgentSpec) -> None:
    if state.seq and state.agent != agent.name:
        raise UsageError(
            f"Session {state.session} belongs to the agent {state.agent!r}, not {agent.name!r}. "
            "Open it with that agent, or use another session id."
        )


def no_session_error(session: str) -> UsageError:
    return UsageError(f"There is no session {session} in this store. Check the id and the store.")


def with_typed_output(result: Result, agent: AgentSpec) -> Result:
    if result.status == "completed" and agent.output:
        return msgspec.structs.replace(result, output=agent.output.load(result.output))
    return result


async def _run_attempt(job: RunRequest, journal: Journal, observers: EventBus) -> tuple[RunFinished, Result]:
    state = journal.state
    check_agent(state, job.agent)
    if not state.seq:
        if job.goal is None:
            raise no_session_error(job.session)
        journal.create(job.agent.name, job.user)
    try:
        await take_commands(journal)
        if await _record_start(job, journal):
            await _supervise(job, journal, observers)
    except StoreError as error:  # This cannot be journalled. The run goes on from the last event that was.
        failed = Result(job.session, "failed", error=str(error), usage=state.usage, steps=state.steps)
        return RunFinished("failed", error=str(error)), failed
    assert state.ending
    return state.ending, state.result()


async def _record_start(job: RunRequest, journal: Journal) -> bool:
    """Record the start of a new run, or of the next stretch of this one. Returns False if there is nothing to do."""
    state = journal.state
    if job.goal is not None and state.is_full:
        raise UsageError(session_full_message(state.session))
    current = await CurrentRoles.look_up(state, job.roles_for)
    if job.goal is not None or (job.host and _is_superseded(state)):
        if state.unfinished:
            cancel_run(journal, "a new request replaced the run")
        if (task := state.root.workflow) and (made := describe_writes(state, f"{task.path}/")):
            journal.record(InputReceived(f"[The work on that request was stopped. {made}]", nudge=True))
    if job.goal is not None:
        journal.record(job.goal, actor=job.user or "user")
    # The runtime's own note on a cancelled run is no request.
    requests = [message for message in state.root.inbox if not (message.nudge and state.status == "cancelled")]
    fresh = not state.unfinished and bool(requests)
    if not fresh and state.status == "new":
        raise UsageError(f"Session {job.session} has nothing to do yet. Give it a goal.")
    if not fresh and state.status == "completed":
        return False
    asked = _requested_start(job, state, fresh)
    budget = asdict(job.new_budget) if job.new_budget else asked.budget
    origin = job.origin if fresh or job.origin else state.origin
    changed = None if origin == state.origin else origin
    roles = current.of(asked.user, asked.roles if job.roles is None else job.roles)
    has_lost_access = "user" in asked.roles and "user" not in current.of(asked.user, asked.roles)
    current.ask_again(journal)
    started = msgspec.structs.replace(
        asked,
        budget=budget,
        origin=changed,
        roles=asked.roles if has_lost_access else roles,
        trace=job.open_span(asked.run),
        displaces=state.status == "running" and not is_dead(job.store, state.process),
        process=process_id(job.store),
        listed=tuple(name for name in current.by_name if name not in state.directory_users),
    )
    journal.record(started, f"run{asked.run}")
    if has_lost_access:
        reason = f"{asked.user} no longer has the role user, so their run cannot go on. Give it back, or cancel."
        journal.record(RunFinished("failed", error=reason), f"run{asked.run}")
        await journal.flush()
    return not has_lost_access


def _is_superseded(state: SessionState) -> bool:
    """Whether a message has come for a run that cannot go on by itself. It is then a new goal."""
    ending = state.ending
    return bool(ending and ending.status in ("limit", "failed") and any(m.seq > ending.seq for m in state.root.inbox))


def _requested_start(job: RunRequest, state: SessionState, fresh: bool) -> RunStarted:
    """Whom the stretch is for, and on what terms: as the goal says, or the last queued message, or as before."""
    if job.goal is not None:
        return RunStarted(state.run + 1, job.user)
    if not fresh:
        return RunStarted(state.run, state.user, roles=state.latest_roles, without=state.without)
    messages = [message for message in state.root.inbox if not message.nudge] or state.root.inbox
    named = next((message for message in reversed(messages) if message.roles or message.actor != "user"), None)
    user = named.actor if named else state.user
    if job.host and state.owner:  # The owner can read and steer the run, so it must not have the rights of another.
        named = next((one for one in reversed(messages) if one.actor == state.owner), None)
        user = state.owner
    roles = (named and named.roles) or (state.latest_roles if user == state.user else ())
    return RunStarted(state.run + 1, user, messages[-1].budget, roles=roles, without=messages[-1].without)


async def _supervise(job: RunRequest, journal: Journal, observers: EventBus) -> None:
    state = journal.state
    run = job.supervisor_type(journal, observers, Budget(**state.budget) if state.budget else job.budget, job.deps)
    scope = job.scope_type(run, f"run{state.run}", job.agent).for_agent(job.agent)
    if job.host:
        job.host(run)
    try:
        ending = await run.supervise(lambda: run_agent(scope))
    except asyncio.CancelledError:
        if job.host:
            journal.record(ResumeRequested())  # Tells the next host that this was no crash.
        else:
            cancel_run(journal, CANCELLED)
        await journal.flush()
        raise
    if state.cancelled_by or ending.status == "cancelled":
        cancel_run(journal, CANCELLED, state.cancelled_by or "runtime")
    else:
        journal.record(msgspec.structs.replace(ending, seconds=round(run.seconds, 3)), scope.path)
    await journal.flush()


@asynccontextmanager
async def _open_observed(
    job: RunRequest, stream: EventQueue | None
) -> AsyncIterator[tuple[RunRequest, Journal, EventBus]]:
    observers = EventBus(stream)
    try:
        async with _open_journal(job.store, job.session) as journal:
            journal.on_stored = observers.publish_stored
            for agent in job.agent.team.values():
                journal.redactor.learn_of(agent)
            for plugin in job.agent.plugins:
                observers.add(plugin, "")
            with instrument_run(job.agent, journal) as watch:
                yield replace(job, agent=watch.agent, open_span=watch.begin), journal, observers
    finally:
        await observers.close()


@asynccontextmanager
async def _open_journal(store: Store, session: str) -> AsyncIterator[Journal]:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + LEASE_WAIT_SECONDS
    async with AsyncExitStack() as stack:
        while True:
            try:
                journal = await stack.enter_async_context(Journal.open(store, session))
                break
            except SessionBusyError:
                if loop.time() > deadline:
                    raise
                await asyncio.sleep(0.02)
        yield journal
