"""Gives a hosted session its deps, model and budget, afresh each time that it runs or goes on."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tierline.capabilities.function_tools import call_sync_or_async
from tierline.core.messages import ModelBackend
from tierline.core.type_variables import DepsT
from tierline.governance.budget import Budget
from tierline.orchestration.callbacks import MaybeAwaitable
from tierline.orchestration.run_request import RunRequest
from tierline.orchestration.run_settings import checked_budget, checked_model
from tierline.orchestration.state.session_state import SessionState

SETTINGS_TIMEOUT = 60.0  # Seconds. The session is held meanwhile, so it could not even be cancelled.


@dataclass(frozen=True)
class SessionInfo:
    """The session that a hub is about to run, as `deps_for`, `model_for` and `budget_for` are told of it.

    Attributes:
        id: The session's id.
        user: Its owner, whoever sent the last message or answer.
        tenant: The tenant that it belongs to.
        agent: The name of the agent that it was created for.

    Example:
        def budget_for(session: SessionInfo) -> Budget:
            return Budget(tenant_usd_per_day=50 if session.tenant == "north" else 5)

        hub = Hub(agent, budget_for=budget_for)
    """

    id: str
    user: str | None
    tenant: str | None
    agent: str


DepsLoader = Callable[[SessionInfo], MaybeAwaitable[DepsT]]
ModelChooser = Callable[[SessionInfo], MaybeAwaitable[ModelBackend | str | None]]
BudgetChooser = Callable[[SessionInfo], MaybeAwaitable[Budget | None]]


@dataclass(frozen=True)
class SessionSettings:
    deps_for: DepsLoader[Any] | None = None
    model_for: ModelChooser | None = None
    budget_for: BudgetChooser | None = None

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            if not (function is None or callable(function)):
                raise TypeError(f"{name} must be a function of the session, not {type(function).__name__}.")

    async def apply(self, request: RunRequest, state: SessionState) -> RunRequest:
        session = _session_info(state)
        async with asyncio.timeout(SETTINGS_TIMEOUT):
            request = replace(request, deps=await self.deps(state, request.deps))
            if self.model_for:
                model = checked_model(await call_sync_or_async(self.model_for, session))
                request = replace(request, model=model, model_was_chosen=True)
            return replace(request, budget=await self.budget(session, request.budget))

    async def deps(self, state: SessionState, shared: Any) -> Any:
        if not self.deps_for:
            return shared
        async with asyncio.timeout(SETTINGS_TIMEOUT):
            return await call_sync_or_async(self.deps_for, _session_info(state))

    async def budget(self, session: SessionInfo, of_agent: Budget) -> Budget:
        if not self.budget_for:
            return of_agent
        async with asyncio.timeout(SETTINGS_TIMEOUT):
            budget = checked_budget(await call_sync_or_async(self.budget_for, session))
        return budget.within(of_agent) if budget else of_agent


def _session_info(state: SessionState) -> SessionInfo:
    return SessionInfo(state.session, state.owner or state.user, state.tenant, state.agent)
