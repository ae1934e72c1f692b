"""An agent that is ready for sessions, with its store, budget and permissions.

Whatever is changed about it also goes into what those sessions record.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

from tierline.capabilities.checkpoints import CheckpointPlugin
from tierline.capabilities.function_tools import to_tool
from tierline.capabilities.subagent import InheritedToolset
from tierline.coding.agent_builder import CodingAgentBuilder
from tierline.coding.automatic_answers import AutomaticAnswers
from tierline.coding.environment import EnvironmentPlugin, environment_events
from tierline.coding.plan_mode import PlanModePlugin
from tierline.coding.project_options import ProjectOptions
from tierline.config import trust
from tierline.core.context import AgentSpec, Context
from tierline.core.errors import UsageError
from tierline.core.events import Event, RunStarted, SessionForked
from tierline.core.messages import ModelBackend
from tierline.core.records import erasure_event, resumable_records, to_event
from tierline.core.store import Store
from tierline.core.tools import Tool
from tierline.foundation.models.model import Model
from tierline.foundation.models.settings import ReasoningEffort
from tierline.governance.budget import Budget
from tierline.governance.policy.modes import PermissionMode, PermissionModePolicy, validate_permission_mode
from tierline.orchestration.run_request import RunRequest
from tierline.orchestration.runner import no_session_error
from tierline.orchestration.session_client import model_note
from tierline.orchestration.state.session_state import SessionState
from tierline.orchestration.strategies import resolve_strategy

AGENT_VERSION = "2"  # Of the prompts and tools. A session that records none had version 1, which a replay must rebuild.


@dataclass
class AgentSetup:
    """`builder` holds the parts of a folder's agent. One written in Python has none."""

    project: ProjectOptions
    store: Store
    agent: AgentSpec
    budget: Budget
    permissions: PermissionModePolicy
    origin: dict[str, str]
    builder: CodingAgentBuilder | None = None

    def __post_init__(self) -> None:
        self._first_model = self.agent.model
        self.automatic = self.builder.automatic if self.builder else AutomaticAnswers(self.permissions, None)
        self.automatic.attended = self.project.attended
        self.notes: list[str] = []  # For the model, with the next goal.
        if self.builder and not self.project.is_version_1:
            allowed = json.dumps(self.project.allow) if self.project.allow else ""
            self.origin |= {
                "version": AGENT_VERSION,
                "allow": allowed,
                "attended": "yes" if self.project.attended else "",
                "served": "yes" if self.project.is_served else "",
            }

    def approve_all(self) -> None:
        """As `--yes` asks."""
        self.automatic.yes = True
        if self.builder:
            self.origin["yes"] = "yes"

    @property
    def checkpoints(self) -> CheckpointPlugin | None:
        return self.builder.checkpoints(self.agent.model.name) if self.builder else None

    def run_request(self, session: str) -> RunRequest:
        agent = replace(self.agent, plugins=(*self.agent.plugins, *filter(None, [self.checkpoints])))
        origin = {name: value for name, value in self.origin.items() if value}
        return RunRequest(self.store, session, agent, self.budget, origin=origin, goal_events=self._goal_events)

    async def _goal_events(self, state: SessionState) -> list[Event]:
        events: list[Event] = []
        for plugin in self.agent.plugins:
            if isinstance(plugin, EnvironmentPlugin) and self.builder:
                events += await environment_events(
                    self.builder.root, state, self.builder.workspace(self.agent.model.name)
                )
            elif isinstance(plugin, PlanModePlugin):
                events += plugin.goal_events(state)
        events += map(model_note, self.notes)
        self.notes = []
        return events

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

    def set_effort(self, effort: str) -> None:
        if effort not in get_args(ReasoningEffort):
            raise UsageError(f"There is no effort {effort!r:.40}. Choose from: {', '.join(get_args(ReasoningEffort))}.")
        if not (isinstance(model := self.agent.model, Model) and isinstance(self._first_model, Model)):
            raise UsageError(f"The model {model.name} has no setting for effort.")
        level = cast(ReasoningEffort, effort)
        self._rebuild(model.replace(reasoning=level), self.origin.get("strategy"))
        self._first_model = self._first_model.replace(reasoning=level)
        self.project = replace(self.project, effort=effort)
        self.origin["effort"] = effort

    def add_dir(self, path: str) -> Path:
        if not self.builder:
            raise UsageError("An agent written in Python chooses its own folders, with Workspace(add_dirs=...).")
        added = self.builder.add_dir(path, self.agent.model.name)
        trust.record_choice(self.origin["folder"], str(added))
        self.project = replace(self.project, add_dirs=tuple(dict.fromkeys((*self.project.add_dirs, added))))
        self.origin["add_dirs"] = json.dumps(list(map(str, self.project.add_dirs)))
        return added

    def continue_from(self, earlier: "AgentSetup") -> None:
        """Take over from the setup of older settings."""
        assert self.builder
        assert earlier.builder
        self.builder.keep_workspaces_of(earlier.builder)
        self._first_model = earlier._first_model
        self._rebuild(earlier.agent.model, self.origin.get("strategy"))
        self.origin |= {name: earlier.origin.get(name, "") for name in ("model", "base_url")}
        self.project = earlier.project
        self.notes = earlier.notes
        if self.builder.sandbox == earlier.builder.sandbox:  # They were given with that sandbox in mind.
            self.automatic.session_rules = earlier.automatic.session_rules
        if earlier.automatic.yes:
            self.approve_all()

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
