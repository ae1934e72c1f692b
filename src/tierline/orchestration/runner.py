"""The runner: takes a session's lease, and runs it until its next stop, which is one attempt of a run.

However the attempt ends, the journal says how before the lease is released.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import msgspec

from tierline.core.context import AgentSpec
from tierline.core.errors import (
    AgentStoppedError,
    NotFoundError,
    SessionBusyError,
    StoreError,
    UsageError,
    describe_error,
)
from tierline.core.event_path import EventPath
from tierline.core.events import (
    RUNTIME,
    ResumeRequested,
    RunFinished,
)
from tierline.core.output import OutputSchema
from tierline.core.results import Result
from tierline.core.store import Store
from tierline.foundation.text.redaction import secrets_of_tenant, without_url_passwords
from tierline.governance.budget import Budget
from tierline.governance.telemetry import instrument_run
from tierline.orchestration.context import RunContext
from tierline.orchestration.journal import Journal
from tierline.orchestration.kernel.compaction import ContextCompactor
from tierline.orchestration.kernel.crash_loops import alone_if_last_attempt, crash_loop_failure
from tierline.orchestration.kernel.event_bus import EventBus, EventQueue
from tierline.orchestration.kernel.loop import run_agent
from tierline.orchestration.kernel.model_override import ModelOverride
from tierline.orchestration.kernel.recovery import cancel_run
from tierline.orchestration.kernel.scope import RunScope
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.run_request import RunRequest
from tierline.orchestration.run_start import missing_model, missing_setting, record_start, resumed_job
from tierline.orchestration.state.session_state import SessionState
from tierline.orchestration.workflows.step_locator import StepLocator
from tierline.orchestration.workflows.undo import describe_undo, undo_writes, writes_of_run

LEASE_WAIT_SECONDS = 0.5  # Seconds to wait for a session that a command, or a run that is just ending, still holds.
CANCELLED = "the run was cancelled"
log = logging.getLogger("tierline.warnings")


async def run_until_stop(request: RunRequest, stream: EventQueue | None = None) -> RunFinished:
    """Run until the next stop. Returns the last event, with the result attached."""
    async with _open_observed(request, stream) as held:
        ending, result = await _run_attempt(*held)
    return msgspec.structs.replace(ending, result=with_typed_output(result, request.agent.output))


async def run_if_due(request: RunRequest, stream: EventQueue | None = None) -> datetime | None:
    """Run until the next stop, but only if the session has something to do. Returns when it next has."""
    async with _open_observed(request, stream) as (request, journal, event_bus):
        state = journal.state
        check_session(state, request)
        async with alone_if_last_attempt(state):
            await take_commands(journal)
            if ending := crash_loop_failure(state):
                log.warning("Session %s: %s", state.session, ending.error)
                journal.record(ending, state.run_path)
                await journal.flush()
            if not (state.schedule.is_due and await _run_hosted(request, journal, event_bus)):
                await journal.repair_summary()
        due = state.schedule.due
        return min(due, datetime.now(UTC)) if due and state.schedule.is_due else due


async def _run_hosted(request: RunRequest, journal: Journal, event_bus: EventBus) -> bool:
    """Returns whether the run started. If its settings cannot be had, it fails, with nothing spent."""
    failure = None
    try:
        request = await request.prepare(request, journal.state) if request.prepare else request
    except Exception as error:  # Its words are the application's, and may name a database or another tenant.
        failure = f"The run's deps, model or budget could not be loaded ({type(error).__name__}). The log says why."
        reason = without_url_passwords(journal.redactor.redact(describe_error(error)))
        log.warning("Session %s: its settings could not be loaded: %.2000s", journal.state.session, reason)
    if started := await record_start(request, journal, failure):
        await journal.flush()  # So that a start which kills the process is counted.
        await _supervise(request, journal, event_bus)
    ending = journal.state.ending
    if ending and ending.status == "failed":  # No caller is there to see it.
        log.warning("Session %s failed: %s", journal.state.session, ending.error)
    return started


async def run_goal(scope: RunScope) -> Any:
    """The work of a run: the agent's conversation or, if that is its goal, an undo."""
    state = scope.state
    if not state.undoes:
        return await run_agent(scope)
    undos = state.undos.get(scope.path)
    if undos and undos[-1].end and state.last_ending_seq < undos[-1].end.seq:  # A crash came just before the end.
        items = undos[-1].end.items
    else:
        locator = StepLocator(scope.journal.store, state, scope.supervisor.deps, RunContext).start_at_root(scope.spec)
        items = await undo_writes(scope, writes_of_run(state, state.undoes), locator)
    if failed := [item for item in items if item.status in ("failed", "unknown")]:
        raise AgentStoppedError(f"{describe_undo(failed)} Resume to try again.")
    return None


async def compact_session(request: RunRequest, focus: str = "") -> Result:
    """Summarise the conversation of a session that is at rest. That is no run, so its status stays as it is."""
    async with _open_journal(request.store, request.session) as journal:
        state = journal.state
        check_session(state, request)
        if not state.run:
            raise UsageError(f"Session {request.session} has no conversation to compact yet.")
        if state.root.calls or state.root.workflow:
            raise UsageError(f"Session {request.session} is in the middle of a turn. Resume or cancel it first.")
        if not request.model and (problem := missing_model(state)):
            raise UsageError(problem)
        supervisor = RunSupervisor(journal, EventBus(None), Budget(steps=None).with_tenant_caps(request.budget), None)
        supervisor.model_override = ModelOverride.of_run(request.agent, request.model)
        scope = RunScope(supervisor, RunContext, state.run_path, request.agent).for_agent(request.agent)

        async def summarise() -> None:
            with supervisor.branch(scope.path):
                await ContextCompactor(scope, state.root).summarise_all(focus)

        with secrets_of_tenant(state.tenant):
            ending = await supervisor.supervise(summarise)
        await journal.flush()
    return Result(request.session, ending.status, error=ending.error, usage=state.usage, steps=state.steps)


async def take_commands(journal: Journal) -> None:
    """Act on the inbox of a session that is not running."""
    await journal.take_inbox()
    if actor := journal.state.cancelled_by:
        cancel_run(journal, CANCELLED, actor)
        await journal.flush()


def record_interruption(journal: Journal, actor: str = RUNTIME) -> None:
    """Cancel this run, and not the background calls of earlier ones."""
    state = journal.state
    run = state.run_path
    cancel_run(journal, CANCELLED, actor, spare=lambda at: state.outlasts_run(at) and not EventPath(at).is_within(run))


def check_session(state: SessionState, request: RunRequest) -> None:
    """To a request that names a tenant, another's session is as none, but for its id being taken."""
    if state.seq and request.tenant not in (None, state.tenant):
        raise NotFoundError(f"The tenant {request.tenant} has no session {state.session}, and the id is taken.")
    check_agent(state, request.agent)


def check_agent(state: SessionState, agent: AgentSpec) -> None:
    if state.seq and state.agent != agent.name:
        raise UsageError(
            f"Session {state.session} belongs to the agent {state.agent!r}, not {agent.name!r}. "
            "Open it with that agent, or use another session id."
        )


def no_session_error(session: str) -> NotFoundError:
    return NotFoundError(f"There is no session {session} in this store. Check the id and the store.")


def with_typed_output(result: Result, output: OutputSchema | None) -> Result:
    """An answer from before its type was changed may no longer fit. The rest of the result can still be read."""
    has_answer = result.status == "completed" or result.output is not None
    if not (has_answer and output) or (result.output is None and result.undo is not None):
        return result
    try:
        return msgspec.structs.replace(result, output=output.load(result.output))
    except UsageError as error:
        log.warning("Session %s: its answer is in `raw_output`, and `output` is None. %s", result.session, error)
        return msgspec.structs.replace(result, output=None, raw_output=result.output)


async def _run_attempt(request: RunRequest, journal: Journal, event_bus: EventBus) -> tuple[RunFinished, Result]:
    state = journal.state
    check_session(state, request)
    if not state.seq:
        if request.goal is None:
            raise no_session_error(request.session)
        if problem := missing_setting(request, state, is_new_run=True):
            raise UsageError(problem)
        journal.create(request.agent.name, request.user, tenant=request.tenant)
    try:
        await take_commands(journal)
        if request.is_job and state.first_input:
            request = resumed_job(request, journal)
        was_stopped = request.is_job and state.ending and state.status == "cancelled" and state.ending.actor != RUNTIME
        if not was_stopped and await record_start(request, journal):
            await _supervise(request, journal, event_bus)
    except StoreError as error:  # This cannot be journalled. The run goes on from the last event that was.
        failed = Result(request.session, "failed", error=str(error), usage=state.usage, steps=state.steps)
        return RunFinished("failed", error=str(error)), failed
    assert state.ending
    return state.ending, state.result()


async def _supervise(request: RunRequest, journal: Journal, event_bus: EventBus) -> None:
    state = journal.state
    budget = Budget(**state.budget).with_tenant_caps(request.budget) if state.budget else request.budget
    supervisor = request.supervisor_type(journal, event_bus, budget, request.deps)
    supervisor.model_override = ModelOverride.of_run(request.agent, request.model)
    scope = RunScope(supervisor, request.context_type, state.run_path, request.agent).for_agent(request.agent)
    if request.host:
        request.host(supervisor)
    try:
        with secrets_of_tenant(state.tenant):
            ending = await supervisor.supervise(lambda: run_goal(scope))
    except asyncio.CancelledError:
        if request.host:
            journal.record(ResumeRequested())  # Tells the next host that this was no crash.
        else:
            record_interruption(journal)
        await journal.flush()
        raise
    if state.cancelled_by or ending.status == "cancelled":
        cancel_run(journal, CANCELLED, state.cancelled_by or "runtime")
    else:
        journal.record(msgspec.structs.replace(ending, seconds=round(supervisor.seconds, 3)), scope.path)
    await journal.flush()


@asynccontextmanager
async def _open_observed(
    request: RunRequest, stream: EventQueue | None
) -> AsyncIterator[tuple[RunRequest, Journal, EventBus]]:
    event_bus = EventBus(stream)
    try:
        async with _open_journal(request.store, request.session) as journal:
            journal.on_stored = event_bus.publish_stored
            for agent in request.agent.team.values():
                journal.redactor.add_agent_secrets(agent)
            for plugin in request.agent.plugins:
                event_bus.add(plugin, "")
            with instrument_run(request.agent, journal) as watch:
                yield replace(request, agent=watch.agent, open_span=watch.open_span), journal, event_bus
    finally:
        await event_bus.close()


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
