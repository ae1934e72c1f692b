"""`check_deploy`, which tries a store's sessions on new code before it is deployed."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tierline.core.errors import UsageError
from tierline.orchestration.deploy_check.report import DeployReport

if TYPE_CHECKING:
    from tierline.core.store import Store
    from tierline.orchestration.agent import Agent

POLICY_HISTORY = 1000


async def check_deploy(
    agents: Agent[Any, Any] | Iterable[Agent[Any, Any]],
    *,
    store: str | os.PathLike[str] | Store | None = None,
    sessions: Iterable[str] | None = None,
    deps: Any = None,
    history: int = POLICY_HISTORY,
) -> DeployReport:
    """Say which unfinished sessions would go on with these agents, and on which calls their policy now differs.

    It writes nothing, and calls no tool or model. The code of workflows runs between their recorded steps.

    Args:
        agents: One or several, as the new code defines them.
        store: The one that holds the sessions. By default the first agent's.
        sessions: The ids of the only ones to check. By default all that belong to the agents.
        deps: For workflows and toolsets that read `ctx.deps`.
        history: The policy is tried on the past calls of this many sessions, the latest. With 0, only on waiting calls.

    Example:
        report = await check_deploy(agent)
        assert report.ok, report
    """
    from tierline.foundation.stores import open_store
    from tierline.orchestration.agent import Agent
    from tierline.orchestration.deploy_check.store_check import StoreCheck
    from tierline.orchestration.deploy_check.unmigrated_store import without_migration

    listed = list(agents) if isinstance(agents, Iterable) else [agents]
    if not listed or not all(isinstance(agent, Agent) for agent in listed):
        raise UsageError("A check takes an Agent, or a list of them.")
    named = {agent.spec.name: agent for agent in listed}
    if twice := [agent.spec.name for agent in listed if named[agent.spec.name] is not agent]:
        raise UsageError(f"Two agents are named {twice[0]}. Give each its own, with name=.")
    if isinstance(sessions, str):
        raise UsageError("sessions must be a list. Write sessions=[...].")
    if type(history) is not int or history < 0:
        raise UsageError(f"history must be a whole number of sessions from 0, not {history!r:.60}.")
    async with without_migration(open_store(store or listed[0].store)) as readable:
        return await StoreCheck(readable, named, deps).run(None if sessions is None else list(sessions), history)
