"""Decides what an attempt is for, and records its start: a new goal, an undo, or the rest of the last run."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from tierline.core.errors import (
    UsageError,
)
from tierline.core.event_path import EventPath
from tierline.core.events import (
    Event,
    HistoryImported,
    InputReceived,
    RunFinished,
    RunStarted,
    StepReopened,
    UndoRequested,
)
from tierline.core.liveness import is_dead, process_id
from tierline.orchestration.journal import Journal, encode_event
from tierline.orchestration.kernel.recovery import cancel_replaced_run, cancel_run, describe_writes
from tierline.orchestration.kernel.roles import CurrentRoles
from tierline.orchestration.run_request import RunRequest
from tierline.orchestration.state.failed_steps import FailedSteps
from tierline.orchestration.state.session_state import SessionState, session_full_message
from tierline.orchestration.workflows.undo import describe_latest_undo

log = logging.getLogger("tierline.warnings")


def resumed_job(request: RunRequest, journal: Journal) -> RunRequest:
    state = journal.state
    assert request.goal
    assert state.first_input
    if encode_event(request.goal, journal.redactor)[0].text != state.first_input.text:
        raise UsageError(f"Session {state.session} was started with another goal. Give this job a session of its own.")
    if state.run > 1:
        raise UsageError(
            f"Session {state.session} has had another goal, or an undo, since this job. Use a new session."
        )
    return replace(request, goal=None, seed=(), roles=request.roles or None)


async def record_start(request: RunRequest, journal: Journal, failure: str | None = None) -> bool:
    """Record the start of a new run, or of the next attempt of this one. Returns False if there is nothing to do."""
    state = journal.state
    if request.goal is not None and state.is_full:
        raise UsageError(session_full_message(state.session))
    if request.model:
        journal.redactor.add_agent_secrets(replace(request.agent, model=request.model))
    current_roles = await CurrentRoles.look_up(state, request.roles_for)
    added = await request.goal_events(state) if request.goal_events and request.goal is not None else ()
    undoes = _record_undo_request(request, journal)
    if not undoes:
        _record_goal(request, journal, added)
    is_new_run = bool(undoes) or _has_new_goal(state)
    if not is_new_run and state.status == "new":
        raise UsageError(f"Session {request.session} has nothing to do yet. Give it a goal.")
    reopened = [] if is_new_run else _steps_to_reopen(request, state)
    if not (is_new_run or reopened or state.retry_requested) and state.status == "completed":
        return False
    failure = failure or missing_setting(request, state, is_new_run)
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


def missing_setting(request: RunRequest, state: SessionState, is_new_run: bool) -> str | None:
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
    return None if has_model or (is_new_run and not state.background) else missing_model(state)


def missing_model(state: SessionState) -> str | None:
    if not state.model:
        return None
    return (
        f"This run has a model of its own ({state.model}), which is never stored. Give model= again, or model_for= to "
        "the Hub."
    )


def _record_goal(request: RunRequest, journal: Journal, added: Sequence[Event]) -> None:
    """A new request ends the last run, but for its background calls. The model is told of writes it has not seen."""
    state = journal.state
    if request.goal is not None and state.background and request.user != state.user:
        raise UsageError(
            f"Session {state.session} has background calls pending for the user {state.user!r}, which must not go on "
            "with another's rights. Give the same user=, or cancel the session first."
        )
    if request.goal is not None or (request.host and _is_superseded(state)):
        if state.unfinished and not state.has_replied:
            cancel_replaced_run(journal)
        if (workflow := state.root.workflow) and (writes := describe_writes(state, workflow.path)):
            journal.record(InputReceived(f"[The work on that request was stopped. {writes}]", nudge=True))
    if state.undoes and (request.goal is not None or _has_new_goal(state)) and (undone := describe_latest_undo(state)):
        journal.record(InputReceived(f"[A person asked for earlier work to be undone. {undone}]", nudge=True))
    for event in request.seed:
        if isinstance(event, HistoryImported) and (state.run or state.root.messages):
            raise UsageError(f"Session {state.session} has a conversation already. history= only seeds a new session.")
        journal.record(event, actor=request.user or "user")
    for note in (event for event in added if isinstance(event, InputReceived)):
        journal.record(note)
    if request.goal is not None:
        journal.record(request.goal, actor=request.user or "user")
    for value in (event for event in added if not isinstance(event, InputReceived)):
        journal.record(value)


def _is_superseded(state: SessionState) -> bool:
    """Whether a message has come for a run that cannot go on by itself. It is then a new goal."""
    ending = state.ending
    if not ending or ending.status not in ("limit", "failed") or state.awaits_mend:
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


def run_to_undo(state: SessionState, run: int | None) -> int:
    if not state.last_goal_run:
        raise UsageError(f"Session {state.session} has not run yet, so there is nothing to undo.")
    if run is not None and not (type(run) is int and 0 < run <= state.run):
        raise UsageError(f"Session {state.session} has the runs 1 to {state.run}, and no run {run!r:.60}.")
    run = run or state.last_goal_run
    if other := next((call for call in state.background.values() if run not in call.open_in_runs), None):
        raise UsageError(f"A call of {other.tool} is pending, and is no part of run {run}. Wait for it, or cancel it.")
    return run
