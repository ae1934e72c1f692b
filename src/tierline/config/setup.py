"""An agent that is ready for sessions. Whatever is changed about it also goes into what those sessions record."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from tierline.capabilities.checkpoints import Checkpoints
from tierline.capabilities.delegate import Subset
from tierline.capabilities.functions import to_tool
from tierline.config import trust
from tierline.config.assembly import Assembly
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import UsageError
from tierline.core.events import RunStarted, SessionForked
from tierline.core.messages import Provider
from tierline.core.records import erasure, live, unseal
from tierline.core.store import Store
from tierline.core.tools import Tool
from tierline.governance.budget import Budget
from tierline.governance.modes import Mode, Permissions, checked_mode
from tierline.orchestration.drive import Job, no_session
from tierline.orchestration.strategies import find

if TYPE_CHECKING:
    from tierline.config.project import Project


@dataclass
class Setup:
    """`assembly` holds the parts of a folder's agent. One written in Python has none."""

    project: Project
    store: Store
    agent: AgentSpec
    budget: Budget
    permissions: Permissions
    origin: dict[str, str]
    assembly: Assembly | None = None

    def __post_init__(self) -> None:
        self._first_model = self.agent.model

    @property
    def checkpoints(self) -> Checkpoints | None:
        return self.assembly.checkpoints(self.agent.model.name) if self.assembly else None

    def job(self, session: str) -> Job:
        agent = replace(self.agent, plugins=(*self.agent.plugins, *filter(None, [self.checkpoints])))
        origin = {name: value for name, value in self.origin.items() if value}
        return Job(self.store, session, agent, self.budget, origin=origin)

    def set_mode(self, mode: Mode) -> None:
        trust.choose(self.origin.get("folder", self.agent.name), checked_mode(mode))
        self.permissions.mode = self.origin["mode"] = mode

    def set_model(self, spec: str) -> None:
        config = self.assembly.folder.config if self.assembly else None
        model = self.project.other_model(self._first_model, spec, config)
        self._rebuild(model, self.origin.get("strategy"))
        self.budget = self.assembly.budget(self.agent) if self.assembly else self.budget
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
        listing = Subset(self.agent, lambda _: True).tools(cast(Context, Outside(self.project.warn)))
        return [to_tool(found) for found in await listing]

    def _rebuild(self, model: Provider, strategy: str | None) -> None:
        if self.assembly:
            self.agent = self.assembly.agent(model, strategy)
        else:
            assert self.project.agent
            way = find(strategy) if strategy else self.project.agent.spec.strategy
            self.agent = replace(self.agent, model=model, strategy=way)


@dataclass(frozen=True)
class Outside:
    """As much of a Context as toolsets need to list their tools outside a run."""

    warn: Callable[[str], object]
    user: str | None = None
    deps: Any = None
    session = ""

    def get(self, name: str, default: Any = None) -> Any:
        return default


async def recorded(store: Store, session: str) -> dict[str, str]:
    """A session's origin. One that was forked from before its parent's first run has that of the parent."""
    if not (records := live(await store.read(session))):
        raise no_session(session)
    seen = {session}
    while not any(record.type == RunStarted.type for record in records):
        parents = [event.parent for event in map(unseal, records) if isinstance(event, SessionForked)]
        if not parents or parents[-1] in seen:
            return {}
        seen.add(parents[-1])
        if erasure(records := await store.read(parents[-1])):
            return {}
    starts = (cast(RunStarted, unseal(record)) for record in reversed(records) if record.type == RunStarted.type)
    # Some origin is returned of any session that has run, so that it is never taken for a new one.
    return next((start.origin for start in starts if start.origin), None) or {"model": ""}
