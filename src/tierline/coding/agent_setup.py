"""An agent that is ready for sessions, with its store, budget and permissions.

Whatever is changed about it also goes into what those sessions record.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from tierline.capabilities.checkpoints import CheckpointPlugin
from tierline.capabilities.function_tools import to_tool
from tierline.capabilities.subagent import InheritedToolset
from tierline.coding.agent_builder import CodingAgentBuilder
from tierline.coding.project_options import ProjectOptions
from tierline.config import trust
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import UsageError
from tierline.core.events import RunStarted, SessionForked
from tierline.core.messages import ModelBackend
from tierline.core.records import erasure_event, resumable_records, to_event
from tierline.core.store import Store
from tierline.core.tools import Tool
from tierline.governance.budget import Budget
from tierline.governance.policy.modes import PermissionMode, PermissionModePolicy, validate_permission_mode
from tierline.orchestration.run_request import RunRequest
from tierline.orchestration.runner import no_session_error
from tierline.orchestration.strategies import resolve_strategy


@dataclass
class AgentSetup:
    """`assembly` holds the parts of a folder's agent. One written in Python has none."""

    project: ProjectOptions
    store: Store
    agent: AgentSpec
    budget: Budget
    permissions: PermissionModePolicy
    origin: dict[str, str]
    builder: CodingAgentBuilder | None = None

    def __post_init__(self) -> None:
        self._first_model = self.agent.model

    @property
    def checkpoints(self) -> CheckpointPlugin | None:
        return self.builder.checkpoints(self.agent.model.name) if self.builder else None

    def run_request(self, session: str) -> RunRequest:
        agent = replace(self.agent, plugins=(*self.agent.plugins, *filter(None, [self.checkpoints])))
        origin = {name: value for name, value in self.origin.items() if value}
        return RunRequest(self.store, session, agent, self.budget, origin=origin)

    def set_mode(self, mode: PermissionMode) -> None:
        trust.record_choice(self.origin.get("folder", self.agent.name), validate_permission_mode(mode))
        self.permissions.mode = mode
        self.origin["mode"] = mode

    def set_model(self, spec: str) -> None:
        config = self.builder.folder.config if self.builder else None
        model = self.project.other_model(self._first_model, spec, config)
        self._rebuild(model, self.origin.get("strategy"))
        if self.builder:
            self.budget = self.builder.budget(self.agent)
        self.origin |= self.project.model_origin(model, config, {})

    def adopt(self, session: str, origin: dict[str, str]) -> None:
        """Get ready for a stored session. A run can go on only where, and by the strategy with which, it began."""
        if origin and (folder := origin.get("folder")) != self.origin.get("folder"):
            where = f"in {folder}. Open it from there" if folder else "with an agent in Python. Name that with --agent"
            raise UsageError(f"Session {session} ran {where}.")
        if origin and origin.get("strategy", "") != self.origin.get("strategy", ""):
            self._rebuild(self.agent.model, origin.get("strategy"))
            self.origin["strategy"] = origin.get("strategy", "")

    async def tools(self) -> list[Tool]:
        context = cast(Context, ToolListingContext(self.project.warn))
        return [to_tool(found) for found in await InheritedToolset(self.agent, lambda _: True).tools(context)]

    def _rebuild(self, model: ModelBackend, strategy: str | None) -> None:
        if self.builder:
            self.agent = self.builder.agent(model, strategy)
        else:
            assert self.project.agent
            resolved = resolve_strategy(strategy) if strategy else self.project.agent.spec.strategy
            self.agent = replace(self.agent, model=model, strategy=resolved)


@dataclass(frozen=True)
class ToolListingContext:
    """As much of a Context as toolsets need to list their tools outside a run."""

    warn: Callable[[str], object]
    user: str | None = None
    deps: Any = None
    tenant: str | None = None
    session = ""

    def get(self, name: str, default: Any = None) -> Any:
        return default


async def read_origin(store: Store, session: str) -> dict[str, str]:
    """A session's origin. One that was forked from before its parent's first run has that of the parent."""
    if not (records := resumable_records(await store.read(session))):
        raise no_session_error(session)
    seen = {session}
    while not any(record.type == RunStarted.type for record in records):
        parents = [event.parent for event in map(to_event, records) if isinstance(event, SessionForked)]
        if not parents or parents[-1] in seen:
            return {}
        seen.add(parents[-1])
        if erasure_event(records := await store.read(parents[-1])):
            return {}
    starts = (cast(RunStarted, to_event(record)) for record in reversed(records) if record.type == RunStarted.type)
    # Some origin is returned of any session that has run, so that it is never taken for a new one.
    return next((start.origin for start in starts if start.origin), None) or {"model": ""}
