"""`RunRequest`: all that the runner is told about the attempt that it is to make."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tierline.core.context import AgentSpec
from tierline.core.events import (
    Event,
    InputReceived,
)
from tierline.core.messages import ModelBackend
from tierline.core.store import Store
from tierline.governance.budget import Budget
from tierline.orchestration.context import RunContext
from tierline.orchestration.kernel.roles import RoleDirectory
from tierline.orchestration.kernel.supervisor import RunSupervisor
from tierline.orchestration.state.session_state import SessionState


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
    # Gives what to record with a goal: notes for the model, which it reads first, and values of the session.
    goal_events: Callable[[SessionState], Awaitable[Sequence[Event]]] | None = None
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
