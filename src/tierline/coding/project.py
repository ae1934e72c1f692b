"""Resolves the agent that a command runs: from flags, then what the session recorded, then the folder's file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, get_args

import msgspec

from tierline.capabilities.shell import SandboxKind
from tierline.coding.agent_builder import CodingAgentBuilder
from tierline.coding.agent_setup import AgentSetup
from tierline.coding.missing_model import MissingModel
from tierline.coding.permissions import build_permissions
from tierline.coding.project_options import ProjectOptions
from tierline.coding.released_agent import Version1AgentBuilder
from tierline.config import trust
from tierline.config.folder import ProjectFolder, read_folder, with_user_skills
from tierline.config.imports import load_object
from tierline.config.mcp_servers import EDITOR_SOURCE, MCPServerConfig
from tierline.config.tierline_toml import ProjectConfig, read_config
from tierline.core.errors import UsageError
from tierline.core.store import Store
from tierline.foundation.models.model import Model, provider_of
from tierline.foundation.stores import open_store
from tierline.governance.policy.modes import PermissionMode, PermissionModePolicy
from tierline.orchestration.agent import Agent
from tierline.orchestration.strategies import resolve_strategy

MAX_WARNINGS = 5


class CodingProject(ProjectOptions):
    """Reads the folder as far as it is trusted, and sets up the agent of a session."""

    def settings(self) -> ProjectConfig:
        """The folder's file, or the one that was named, as far as it is trusted."""
        config = read_config(self.file) if self.file else ProjectConfig()
        root = self.file.parent if self.file else self.folder
        needs_trust = trust.settings_needing_trust(ProjectFolder(root, self.file, config))
        return self._read_folder(self.file, None)[0].config if needs_trust else config

    def chosen_model(self) -> Model:
        """The model that a new session would get."""
        config = self.settings()
        return self._build_model(self.model or config.model, config.base_url, config, {})

    def start(self, store: Store, recorded: dict[str, str]) -> AgentSetup:
        """The agent for a new goal, in this folder. What an earlier run chose is used where nothing else is named."""
        if self.agent:
            return self._from_python_agent(self.agent, store, recorded)
        folder, trusted = self._read_folder(self.file, None)
        config = folder.config
        model: Model | MissingModel
        try:
            model = self._build_model(
                self.model or config.model or recorded.get("model"), config.base_url, config, recorded
            )
        except UsageError as error:
            if self.needs_model:
                raise
            model = MissingModel(str(error))
        strategy = self.strategy or config.strategy or recorded.get("strategy")
        return self._from_folder(folder, trusted, model, strategy, store, recorded)

    def resume(self, store: Store, session: str, recorded: dict[str, str]) -> AgentSetup:
        """The agent for the rest of a session, in the folder where it began."""
        if self.agent or not recorded:
            return self.start(store, recorded)
        if "folder" not in recorded:
            raise UsageError(
                f"Session {session} was run by an agent written in Python. Name it with --agent MODULE:NAME."
            )
        if not Path(recorded["folder"]).is_dir():
            raise UsageError(f"Session {session} ran in {recorded['folder']}, which is gone. Restore it.")
        at_origin = replace(self, folder=Path(recorded["folder"]))
        file = self.config or (Path(recorded["config"]) if "config" in recorded else None)
        folder, trusted = at_origin._read_folder(file, recorded)
        url = folder.config.base_url or ""  # The record has no query, so the file's URL serves if it is the same.
        same_url = url.partition("?")[0].rstrip("/") == recorded.get("base_url")
        model = self._build_model(self.model or recorded["model"], url if same_url else None, folder.config, recorded)
        return at_origin._from_folder(
            folder, trusted, model, self.strategy or recorded.get("strategy"), store, recorded
        )

    def _read_folder(self, path: Path | None, recorded: dict[str, str] | None) -> tuple[ProjectFolder, bool]:
        """The folder as far as it is trusted, and whether it uses trust. `recorded` comes with a resume."""
        config = read_config(path) if path else ProjectConfig()
        folder = read_folder(path.parent if path else self.folder, path, config)
        if self.config:
            trust.grant(folder, "named")
        if not (needing_trust := trust.settings_needing_trust(folder)):
            return folder, False
        began_trusted = recorded and (recorded.get("trusted") or recorded.get("tools"))
        if self.config or trust.is_granted(folder, "trusted") or (began_trusted and trust.is_granted(folder, "named")):
            return folder, True
        if self.consent(folder.root, needing_trust):
            trust.grant(folder, "trusted")
            return folder, True
        if recorded and recorded.get("tools"):  # Without them, the calls that wait would be lost.
            raise UsageError(
                f"{folder.root} is not trusted, and the run needs its tools. "
                "Run `tierline trust` there, or name its file with --config."
            )
        own_provider = provider_of(self.model or config.model or "") in map(str.lower, config.providers)
        if (config.base_url or own_provider) and not (self.base_url or recorded):  # The goal would go elsewhere.
            raise UsageError(f"{path} names a server but is not trusted. Run `tierline trust`, or give --base-url.")
        return trust.restrict_to_untrusted(folder), False

    def _mode_and_sandbox(self, subject: str, recorded: dict[str, str]) -> dict[str, str]:
        """The mode and sandbox that a flag names, now or earlier in the session. The file's are read anew each time."""
        choices: dict[str, str] = {}
        for name, known in (("mode", get_args(PermissionMode)), ("sandbox", get_args(SandboxKind))):
            if setting := getattr(self, name):
                if setting not in known:
                    raise UsageError(f"There is no {name} {setting!r:.40}. Choose from: {', '.join(known)}.")
                trust.record_choice(subject, setting)
            elif (setting := recorded.get(name)) and not (setting in known and trust.was_chosen(subject, setting)):
                self.warn(
                    f"The session names the {name} {setting:.40}, which you never chose. To use it, give --{name}."
                )
                continue
            if setting:
                choices[name] = setting
        return choices

    def _from_folder(
        self,
        folder: ProjectFolder,
        trusted: bool,
        model: Model | MissingModel,
        strategy: str | None,
        store: Store,
        recorded: dict[str, str],
    ) -> AgentSetup:
        config = folder.config
        chosen = self._mode_and_sandbox(str(self.folder), recorded)
        origin = {
            **self.model_origin(model, config, recorded),
            "fallback": " ".join(self._fallback_models(recorded)),
            "folder": self.folder,
            "config": folder.file,
            "trusted": trusted and "yes",
            "tools": " ".join(config.tools) or (trust.tool_sources(folder) and "yes"),
            "strategy": strategy,
            **chosen,
        }
        permissions = build_permissions(
            self, config.policy.build(), cast(PermissionMode, chosen.get("mode", config.mode))
        )
        sandbox = cast(SandboxKind, chosen.get("sandbox", config.sandbox))
        folder = with_user_skills(self._with_user_servers(folder))
        add_dirs = (*config.workspace.add_dirs, *map(str, self.add_dirs))
        workspace = msgspec.structs.replace(config.workspace, add_dirs=add_dirs)
        folder = replace(folder, config=msgspec.structs.replace(config, workspace=workspace))
        builder_type = Version1AgentBuilder if self.is_version_1 else CodingAgentBuilder
        builder = builder_type(folder, self.folder, store, permissions, sandbox)
        spec = builder.agent(model, strategy)
        serious = [problem for problem in builder.problems if not problem.minor]
        for problem in serious[:MAX_WARNINGS]:
            self.warn(str(problem))
        if len(serious) > MAX_WARNINGS:
            self.warn(f"And {len(serious) - MAX_WARNINGS} more. `tierline inspect` shows them all.")
        return AgentSetup(self, store, spec, builder.budget(spec), permissions, _to_origin(origin), builder)

    def _with_user_servers(self, folder: ProjectFolder) -> ProjectFolder:
        given = [MCPServerConfig(name, table, EDITOR_SOURCE, None) for name, table in self.servers.items()]
        # One of the folder's that gives way stays listed, so that its env file stays hidden.
        own = [one.adjusted({"enabled": False}) if one.name in self.servers else one for one in folder.servers]
        return replace(folder, servers=[*own, *given])

    def _from_python_agent(self, agent: Agent, store: Store, recorded: dict[str, str]) -> AgentSetup:
        """What the flags change about the agent is recorded, so that the session stays with that."""
        if self.config or self.sandbox:
            raise UsageError("--agent names a whole agent, so it does not go with --config or --sandbox.")
        mode = self._mode_and_sandbox(agent.name, recorded).get("mode")
        permissions = PermissionModePolicy(agent.policy, cast(PermissionMode, mode or "ask"))
        strategy = self.strategy or recorded.get("strategy")
        spec = replace(agent.spec, policy=permissions)
        if strategy:
            spec = replace(spec, strategy=resolve_strategy(strategy))
        named = self.model or recorded.get("model")
        same_provider = not self.model or provider_of(self.model) == provider_of(recorded.get("model", spec.model.name))
        base_url = self.base_url or (recorded.get("base_url") if same_provider else None)
        given = {"base_url": base_url, "fallback": self._fallback_models(recorded), "wire_log": self.wire_log}
        changes: dict[str, Any] = {name: value for name, value in given.items() if value}
        if named or changes:
            own = spec.model if isinstance(spec.model, Model) else None
            spec = replace(spec, model=own.replace(named, **changes) if own else Model(named, **changes))
        origin = {
            "model": named,
            "base_url": (base_url or "").partition("?")[0],
            "fallback": " ".join(self._fallback_models(recorded)),
            "mode": mode,
            "writes": "ask",  # Unlike in the library, which a replay has to know.
            "strategy": strategy,
        }
        return AgentSetup(self, store, spec, agent.budget, permissions, _to_origin(origin))


def load_agent(reference: str) -> Agent:
    agent = load_object(reference, Path.cwd())
    if not isinstance(agent, Agent):
        raise UsageError(f"{reference} is a {type(agent).__name__}, and --agent needs an Agent.")
    return agent


def choose_store(named: str | None, agent: Agent | None) -> Store:
    return agent.store if agent and not named else open_store(named)


def _to_origin(origin: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in origin.items() if value}
