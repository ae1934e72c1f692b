"""The runner: takes a session's lease, and runs it until its next stop, which is one attempt of a run.

However the attempt ends, the journal says how before the lease is released.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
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
    Event,
    HistoryImported,
    InputReceived,
    ResumeRequested,
    RunFinished,
    RunStarted,
    StepReopened,
    UndoRequested,
)
from tierline.core.liveness import is_dead, process_id
from tierline.core.messages import ModelBackend
from tierline.core.output import OutputSchema
from tierline.core.results import Result
from tierline.core.store import Store
from tierline.foundation.text.redaction import secrets_of_tenant, without_url_passwords
from tierline.governance.budget import Budget
from tierline.governance.telemetry import instrument_run
from tierline.orchestration.context import RunContext
from tierline.orchestration.journal import Journal, encode_event
from tierline.orchestration.kernel.compaction import ContextCompactor
from tierline.orchestration.kernel.crash_loops import alone_if_last_attempt, crash_loop_failure
from tierline.orchestration.kernel.event_bus import EventBus, EventQueue
from tierline.orchestration.kernel.loop import run_agent
from tierline.orchestration.kernel.model_override import ModelOverride
from tierline.orchestration.kernel.recovery import cancel_run, describe_writes
from tierline.orchestration.kernel.roles import CurrentRoles, RoleDirectory
from tierline.orchestration.kernel.scope import RunScope
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.state.failed_steps import FailedSteps
from tierline.orchestration.state.session_state import SessionState, session_full_message
from tierline.orchestration.workflows.step_locator import StepLocator
from tierline.orchestration.workflows.undo import describe_latest_undo, describe_undo, undo_writes, writes_of_run

LEASE_WAIT_SECONDS = 0.5  # Seconds to wait for a session that a command, or a run that is just ending, still holds.
CANCELLED = "the run was cancelled"
log = logging.getLogger("tierline.warnings")


@dataclass(frozen=True)
class UndoCommand:
    actor: str
    run: int | None = None  # By default the latest that was no undo.


@dataclass(frozen=True)
class RunRequest:
    """A new goal for a session or, without one, the rest of its run."""

    store: Store
    session: str
    agent: AgentSpec
    budget: Budget
    goal: InputReceived | None = None
    is_job: bool = False  # Whether a session that has been given this goal already is resumed instead.
    retry_failed: bool = False
    undo: UndoCommand | None = None
    new_budget: Budget | None = None
    user: str | None = None
    tenant: str | None = None  # Of a new session. One that exists must have the same.
    deps: Any = None
    model: ModelBackend | None = None  # In place of the agent's.
    model_was_chosen: bool = False  # Whether a host was asked, so that None is its choice and no oversight.
    seed: Sequence[Event] = ()  # The history and the values that are recorded before the goal.
    # A host's way to fill in the deps, model and budget, each time that the session has something to do.
    prepare: Callable[["RunRequest", SessionState], Awaitable["RunRequest"]] | None = None
    origin: dict[str, str] = field(default_factory=dict)
    roles: tuple[str, ...] | None = None  # The user's. By default as they last were.
    roles_for: RoleDirectory | None = None
    open_span: Callable[[int], str | None] = lambda run: None  # Opens the attempt's span, and names it.
    # A host is given each run as it starts. What a host cancels is left to go on elsewhere.
    host: Callable[[RunSupervisor], None] | None = None
    supervisor_type: type[RunSupervisor] = RunSupervisor  # A test tool may put subclasses in their place.
    context_type: type[RunContext] = RunContext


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
    if started := await _record_start(request, journal, failure):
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
        raise AgentStoppedError(f"{describe_undo(failed)} {failed[0].reason} Resume to try again.")
    return None


def run_to_undo(state: SessionState, run: int | None) -> int:
    if not state.last_goal_run:
        raise UsageError(f"Session {state.session} has not run yet, so there is nothing to undo.")
    if run is not None and not (type(run) is int and 0 < run <= state.run):
        raise UsageError(f"Session {state.session} has the runs 1 to {state.run}, and no run {run!r:.60}.")
    return run or state.last_goal_run


async def compact_session(request: RunRequest) -> Result:
    """Summarise the conversation of a session that is at rest. That is no run, so its status stays as it is."""
    async with _open_journal(request.store, request.session) as journal:
        state = journal.state
        check_session(state, request)
        if not state.run:
            raise UsageError(f"Session {request.session} has no conversation to compact yet.")
        if state.root.calls or state.root.workflow:
            raise UsageError(f"Session {request.session} is in the middle of a turn. Resume or cancel it first.")
        if not request.model and (problem := _missing_model(state)):
            raise UsageError(problem)
        supervisor = RunSupervisor(journal, EventBus(None), Budget(steps=None).with_tenant_caps(request.budget), None)
        supervisor.model_override = ModelOverride.of_run(request.agent, request.model)
        scope = RunScope(supervisor, RunContext, state.run_path, request.agent).for_agent(request.agent)

        async def summarise() -> None:
            with supervisor.branch(scope.path):
                await ContextCompactor(scope, state.root).summarise_all()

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
    has_answer = result.status == "completed" or (result.status == "waiting" and result.output is not None)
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
        if problem := _missing_setting(request, state, is_new_run=True):
            raise UsageError(problem)
        journal.create(request.agent.name, request.user, tenant=request.tenant)
    try:
        await take_commands(journal)
        if request.is_job and state.first_input:
            request = _resumed_job(request, journal)
        was_stopped = request.is_job and state.ending and state.status == "cancelled" and state.ending.actor != RUNTIME
        if not was_stopped and await _record_start(request, journal):
            await _supervise(request, journal, event_bus)
    except StoreError as error:  # This cannot be journalled. The run goes on from the last event that was.
        failed = Result(request.session, "failed", error=str(error), usage=state.usage, steps=state.steps)
        return RunFinished("failed", error=str(error)), failed
    assert state.ending
    return state.ending, state.result()


def _resumed_job(request: RunRequest, journal: Journal) -> RunRequest:
    state = journal.state
    assert request.goal
    assert state.first_input
    if encode_event(request.goal, journal.redactor)[0].text != state.first_input.text:
        raise UsageError(f"Session {state.session} was started with another goal. Give this job a session of its own.")
    return replace(request, goal=None, seed=(), roles=request.roles or None)


async def _record_start(request: RunRequest, journal: Journal, failure: str | None = None) -> bool:
    """Record the start of a new run, or of the next attempt of this one. Returns False if there is nothing to do."""
    state = journal.state
    if request.goal is not None and state.is_full:
        raise UsageError(session_full_message(state.session))
    if request.model:
        journal.redactor.add_agent_secrets(replace(request.agent, model=request.model))
    current_roles = await CurrentRoles.look_up(state, request.roles_for)
    undoes = _record_undo_request(request, journal)
    if not undoes:
        _record_goal(request, journal)
    is_new_run = bool(undoes) or _has_new_goal(state)
    if not is_new_run and state.status == "new":
        raise UsageError(f"Session {request.session} has nothing to do yet. Give it a goal.")
    reopened = [] if is_new_run else _steps_to_reopen(request, state)
    if not (is_new_run or reopened or state.retry_requested) and state.status == "completed":
        return False
    failure = failure or _missing_setting(request, state, is_new_run)
    if failure and not request.host:  # Its caller can put that right. A host has nobody to tell but the journal.
        raise UsageError(failure)
    for path in reopened:
        journal.record(StepReopened(), path)
    asked = _requested_start(request, state, is_new_run and not undoes)
    if undoes:  # It is for the user of the run that it undoes, whose tools its hooks are.
        user, roles = state.principals[undoes]
        asked = RunStarted(
            state.run + 1, user, roles=state.latest_roles if user == state.user else roles, undoes=undoes
        )
    has_lost_access = "user" in asked.roles and "user" not in current_roles.of(asked.user, asked.roles)
    roles = current_roles.of(asked.user, asked.roles if request.roles is None else request.roles)
    origin = request.origin if is_new_run or request.origin else state.origin
    current_roles.ask_again(journal)
    started = msgspec.structs.replace(
        asked,
        budget=request.new_budget.as_record() if request.new_budget else asked.budget,
        origin=None if origin == state.origin else origin,
        roles=asked.roles if has_lost_access else roles,
        trace=request.open_span(asked.run),
        displaces=state.status == "running" and not is_dead(request.store, state.process),
        process=process_id(request.store),
        listed=tuple(name for name in current_roles.by_name if name not in state.directory_users),
        has_deps=request.deps is not None,
        model=request.model.name if request.model else None,
    )
    journal.record(started, EventPath.of_run(asked.run))
    if has_lost_access:
        reason = f"{asked.user} no longer has the role user, so their run cannot go on. Give it back, or cancel."
        ending = RunFinished("failed", error=reason)
    elif failure:
        ending = RunFinished("failed", error=failure, cause="settings")
    else:
        return True
    journal.record(ending, state.run_path)
    await journal.flush()
    return False


def _has_new_goal(state: SessionState) -> bool:
    """The runtime's own notes are no request, such as one on a cancelled run, or the result of a background call."""
    if state.has_replied or state.status == "cancelled" or (state.undoes and not state.unfinished):
        return any(not message.nudge for message in state.root.inbox)
    return not state.unfinished and bool(state.root.inbox)


def _steps_to_reopen(request: RunRequest, state: SessionState) -> list[str]:
    if request.retry_failed or state.retry_requested:
        failed = FailedSteps(state)
        if failed.acted_on:
            keys = ", ".join(EventPath(path).key for path in failed.acted_on[:10])
            log.warning("Session %s: writes followed the failure of these steps, so it stands: %s", state.session, keys)
        return failed.retryable
    was_interrupted = request.is_job and state.status == "cancelled"  # As by Ctrl-C.
    return FailedSteps(state, only_cancelled=True).retryable if was_interrupted else []


def _record_undo_request(request: RunRequest, journal: Journal) -> int | None:
    """Returns the run to undo, if a new run is to do so. An undo that has not finished just goes on."""
    state = journal.state
    if request.undo:
        run = run_to_undo(state, request.undo.run)
        if not (state.unfinished and state.undoes == run):
            journal.record(UndoRequested(run), actor=request.undo.actor)
    asked = state.undo_request
    if not asked or request.goal is not None or (state.unfinished and state.undoes == asked.run):
        return None
    if state.unfinished or state.background:
        cancel_run(journal, "the run is being undone", asked.actor)
    return asked.run


def _missing_setting(request: RunRequest, state: SessionState, is_new_run: bool) -> str | None:
    """Why the run cannot go on as it was meant to. Its deps and its own model are not stored, so must come again."""
    agent = request.agent
    tenant = state.tenant if state.seq else request.tenant
    if not agent.serves(tenant):
        return agent.tenant_refusal(tenant)
    if agent.needs_deps and request.deps is None:
        return (
            f"The agent {agent.name} has a deps_type, and was given no deps. They are never stored, so give deps= to "
            "each run and resume, or deps_for= to the Hub."
        )
    has_model = request.model or request.model_was_chosen
    return None if has_model or (is_new_run and not state.background) else _missing_model(state)


def _missing_model(state: SessionState) -> str | None:
    if not state.model:
        return None
    return (
        f"This run has a model of its own ({state.model}), which is never stored. Give model= again, or model_for= to "
        "the Hub."
    )


def _record_goal(request: RunRequest, journal: Journal) -> None:
    """A new request ends the last run, but for its background calls. The model is told of writes it has not seen."""
    state = journal.state
    if request.goal is not None and state.background and request.user != state.user:
        raise UsageError(
            f"Session {state.session} has background calls pending for the user {state.user!r}, which must not go on "
            "with another's rights. Give the same user=, or cancel the session first."
        )
    if request.goal is not None or (request.host and _is_superseded(state)):
        if state.unfinished and not state.has_replied:
            cancel_run(journal, "a new request replaced the run", spare=state.outlasts_run)
        if (workflow := state.root.workflow) and (writes := describe_writes(state, workflow.path)):
            journal.record(InputReceived(f"[The work on that request was stopped. {writes}]", nudge=True))
    if state.undoes and (request.goal is not None or _has_new_goal(state)) and (undone := describe_latest_undo(state)):
        journal.record(InputReceived(f"[A person asked for earlier work to be undone. {undone}]", nudge=True))
    for event in request.seed:
        if isinstance(event, HistoryImported) and (state.run or state.root.messages):
            raise UsageError(f"Session {state.session} has a conversation already. history= only seeds a new session.")
        journal.record(event, actor=request.user or "user")
    if request.goal is not None:
        journal.record(request.goal, actor=request.user or "user")


def _is_superseded(state: SessionState) -> bool:
    """Whether a message has come for a run that cannot go on by itself. It is then a new goal."""
    ending = state.ending
    if not ending or ending.status not in ("limit", "failed") or state.failed_by_code:  # That one waits for a deploy.
        return False
    return any(message.seq > ending.seq and not message.nudge for message in state.root.inbox)


def _requested_start(request: RunRequest, state: SessionState, is_new_run: bool) -> RunStarted:
    """Whom the attempt is for, and on what terms: as the goal says, or the last queued message, or as before."""
    if request.goal is not None:
        return RunStarted(state.run + 1, request.user)
    if not is_new_run:
        return RunStarted(state.run, state.user, roles=state.latest_roles, without=state.without)
    messages = [message for message in state.root.inbox if not message.nudge] or state.root.inbox
    named = next((message for message in reversed(messages) if message.roles or message.actor != "user"), None)
    user = named.actor if named and not state.background else state.user
    if request.host and state.owner:  # The owner can read and steer the run, so it must not have the rights of another.
        named = next((one for one in reversed(messages) if one.actor == state.owner), None)
        user = state.owner
    roles = (named and named.actor == user and named.roles) or (state.latest_roles if user == state.user else ())
    return RunStarted(state.run + 1, user, messages[-1].budget, roles=roles, without=messages[-1].without)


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
        else:  # Its caller has stopped this run, and not the background calls of earlier ones.
            cancel_run(
                journal, CANCELLED, spare=lambda at: state.outlasts_run(at) and not EventPath(at).is_within(scope.path)
            )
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
