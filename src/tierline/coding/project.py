"""Resolves the agent that a command runs: from flags, then what the session recorded, then the folder's file."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast, get_args

import msgspec

from tierline.capabilities.shell import SandboxKind
from tierline.coding.agent_builder import CodingAgentBuilder
from tierline.coding.agent_setup import AgentSetup
from tierline.coding.missing_model import MissingModel
from tierline.config import trust
from tierline.config.folder import ProjectFolder, read_folder, with_user_skills
from tierline.config.imports import load_object
from tierline.config.mcp_servers import EDITOR_SOURCE, MCPServerConfig
from tierline.config.tierline_toml import CONFIG_FILE_NAME, MCPServerTable, ProjectConfig, read_config
from tierline.core.errors import UsageError
from tierline.core.messages import ModelBackend
from tierline.core.store import Store
from tierline.foundation.models.model import Model, provider_of
from tierline.foundation.stores import open_store
from tierline.governance.policy.modes import PermissionMode, PermissionModePolicy
from tierline.orchestration.agent import Agent
from tierline.orchestration.strategies import resolve_strategy

MAX_WARNINGS = 5


@dataclass(frozen=True)
class CodingProject:
    """What the flags name. `consent` is asked about a folder that is not trusted, with the settings that need it."""

    consent: Callable[[Path, list[str]], bool]
    model: str | None = None
    base_url: str | None = None
    config: Path | None = None
    agent: Agent | None = None
    strategy: str | None = None
    fallback: tuple[str, ...] = ()
    wire_log: str | None = None
    warn: Callable[[str], object] = logging.getLogger("tierline.warnings").warning
    folder: Path = field(default_factory=Path.cwd)
    mode: PermissionMode | None = None
    sandbox: SandboxKind | None = None
    servers: Mapping[str, MCPServerTable] = field(default_factory=dict)  # The user's own, so they need no trust.
    needs_model: bool = True  # If not, one that cannot be set up fails only the call that turns to it.

    def __post_init__(self) -> None:
        object.__setattr__(self, "folder", Path(os.path.realpath(self.folder)))  # Trust and sessions go by this path.

    @property
    def file(self) -> Path | None:
        return self.config or (self.folder / CONFIG_FILE_NAME if (self.folder / CONFIG_FILE_NAME).exists() else None)

    def settings(self) -> ProjectConfig:
        """The folder's file, or the one that was named, as far as it is trusted."""
        config = read_config(self.file) if self.file else ProjectConfig()
        needs_trust = trust.settings_needing_trust(
            ProjectFolder(self.file.parent if self.file else self.folder, self.file, config)
        )
        return self._read(self.file, None)[0].config if needs_trust else config

    def chosen_model(self) -> Model:
        """The model that a new session would get."""
        config = self.settings()
        return self._model(self.model or config.model, config.base_url, config, {})

    def start(self, store: Store, recorded: dict[str, str]) -> AgentSetup:
        """The agent for a new goal, in this folder. What an earlier run chose is used where nothing else is named."""
        if self.agent:
            return self._from_code(self.agent, store, recorded)
        folder, trusted = self._read(self.file, None)
        config = folder.config
        model: Model | MissingModel
        try:
            model = self._model(self.model or config.model or recorded.get("model"), config.base_url, config, recorded)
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
        there = replace(self, folder=Path(recorded["folder"]))
        file = self.config or (Path(recorded["config"]) if "config" in recorded else None)
        folder, trusted = there._read(file, recorded)
        url = folder.config.base_url or ""  # The record has no query, so the file's URL serves if it is the same.
        same_url = url.partition("?")[0].rstrip("/") == recorded.get("base_url")
        model = self._model(self.model or recorded["model"], url if same_url else None, folder.config, recorded)
        return there._from_folder(folder, trusted, model, self.strategy or recorded.get("strategy"), store, recorded)

    def other_model(self, first: ModelBackend, spec: str, config: ProjectConfig | None) -> Model:
        """The model to go on with in place of the first one, whose server only a model of its provider gets."""
        if isinstance(first, Model) and provider_of(spec) == provider_of(first.name):
            return first.replace(spec)
        config = config if config and config.model else ProjectConfig(providers=config.providers if config else {})
        return replace(self, base_url=None)._model(spec, config.base_url, config, {})

    def model_origin(
        self, model: Model | MissingModel, config: ProjectConfig | None, recorded: dict[str, str]
    ) -> dict[str, str]:
        # A provider of the file's own is looked up again each time, or its new key could go to its old server.
        own = config and provider_of(model.name) in map(str.lower, config.providers)
        named = self.base_url or (config and config.base_url) or recorded.get("base_url")
        return {"model": model.name, "base_url": (model.base_url or "") if named or not own else ""}

    def _read(self, path: Path | None, recorded: dict[str, str] | None) -> tuple[ProjectFolder, bool]:
        """The folder as far as it is trusted, and whether it uses trust. `recorded` comes with a resume."""
        folder = read_folder(path.parent if path else self.folder, path, read_config(path) if path else ProjectConfig())
        if self.config:
            trust.grant(folder, "named")
        if not (powers := trust.settings_needing_trust(folder)):
            return folder, False
        began_trusted = recorded and (recorded.get("trusted") or recorded.get("tools"))
        if self.config or trust.is_granted(folder, "trusted") or (began_trusted and trust.is_granted(folder, "named")):
            return folder, True
        subject = folder.root
        config = folder.config
        if self.consent(subject, powers):
            trust.grant(folder, "trusted")
            return folder, True
        if recorded and recorded.get("tools"):  # Without them, the calls that wait would be lost.
            raise UsageError(
                f"{subject} is not trusted, and the run needs its tools. "
                "Run `tierline trust` there, or name its file with --config."
            )
        own_provider = provider_of(self.model or config.model or "") in map(str.lower, config.providers)
        if (config.base_url or own_provider) and not (self.base_url or recorded):  # The goal would go elsewhere.
            raise UsageError(f"{path} names a server but is not trusted. Run `tierline trust`, or give --base-url.")
        return trust.restrict_to_untrusted(folder), False

    def _model(
        self, spec: str | None, configured_url: str | None, config: ProjectConfig, recorded: dict[str, str]
    ) -> Model:
        provider = provider_of(spec or "")
        # A URL and settings go with the provider that they were given for, so no key reaches another's server.
        other = config.model and provider != provider_of(config.model)
        if other or provider == "local":
            configured_url = None
        recorded_url = recorded.get("base_url") if provider == provider_of(recorded.get("model", "-")) else None
        settings = {} if other else msgspec.to_builtins(config.model_settings)
        if config.model not in (None, spec):  # These are facts about one model.
            settings |= {"price": None, "window": None, "base_model": None}
        return Model(
            spec,
            base_url=self.base_url or configured_url or recorded_url,
            fallback=self._fallback(recorded) or config.fallback,
            wire_log=self.wire_log,
            providers=config.providers,
            **settings,
        )

    def _fallback(self, recorded: dict[str, str]) -> tuple[str, ...]:
        return self.fallback or tuple(recorded.get("fallback", "").split())

    def _chosen(self, place: str, recorded: dict[str, str]) -> dict[str, str]:
        """The mode and sandbox that a flag names, now or earlier in the session. The file's are read anew each time."""
        choices: dict[str, str] = {}
        for name, known in (("mode", get_args(PermissionMode)), ("sandbox", get_args(SandboxKind))):
            if setting := getattr(self, name):
                if setting not in known:
                    raise UsageError(f"There is no {name} {setting!r:.40}. Choose from: {', '.join(known)}.")
                trust.record_choice(place, setting)
            elif (setting := recorded.get(name)) and not (setting in known and trust.was_chosen(place, setting)):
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
        chosen = self._chosen(str(self.folder), recorded)
        origin = {
            **self.model_origin(model, config, recorded),
            "fallback": " ".join(self._fallback(recorded)),
            "folder": self.folder,
            "config": folder.file,
            "trusted": trusted and "yes",
            "tools": " ".join(config.tools) or (trust.tool_sources(folder) and "yes"),
            "strategy": strategy,
            **chosen,
        }
        permissions = PermissionModePolicy(config.policy.build(), cast(PermissionMode, chosen.get("mode", config.mode)))
        sandbox = cast(SandboxKind, chosen.get("sandbox", config.sandbox))
        assembly = CodingAgentBuilder(
            with_user_skills(self._with_servers(folder)), self.folder, store, permissions, sandbox
        )
        spec = assembly.agent(model, strategy)
        serious = [problem for problem in assembly.problems if not problem.minor]
        for problem in serious[:MAX_WARNINGS]:
            self.warn(str(problem))
        if len(serious) > MAX_WARNINGS:
            self.warn(f"And {len(serious) - MAX_WARNINGS} more. `tierline inspect` shows them all.")
        return AgentSetup(self, store, spec, assembly.budget(spec), permissions, _to_origin(origin), assembly)

    def _with_servers(self, folder: ProjectFolder) -> ProjectFolder:
        given = [MCPServerConfig(name, table, EDITOR_SOURCE, None) for name, table in self.servers.items()]
        # One of the folder's that gives way stays listed, so that its env file stays hidden.
        own = [one.adjusted({"enabled": False}) if one.name in self.servers else one for one in folder.servers]
        return replace(folder, servers=[*own, *given])

    def _from_code(self, agent: Agent, store: Store, recorded: dict[str, str]) -> AgentSetup:
        """What the flags change about the agent is recorded, so that the session stays with that."""
        if self.config or self.sandbox:
            raise UsageError("--agent names a whole agent, so it does not go with --config or --sandbox.")
        mode = self._chosen(agent.name, recorded).get("mode")
        permissions = PermissionModePolicy(agent.policy, cast(PermissionMode, mode or "ask"))
        strategy = self.strategy or recorded.get("strategy")
        spec = replace(
            agent.spec, policy=permissions, strategy=resolve_strategy(strategy) if strategy else agent.spec.strategy
        )
        named = self.model or recorded.get("model")
        same = not self.model or provider_of(self.model) == provider_of(recorded.get("model", spec.model.name))
        base_url = self.base_url or (recorded.get("base_url") if same else None)
        given = {"base_url": base_url, "fallback": self._fallback(recorded), "wire_log": self.wire_log}
        changes: dict[str, Any] = {name: value for name, value in given.items() if value}
        if named or changes:
            own = spec.model if isinstance(spec.model, Model) else None
            spec = replace(spec, model=own.replace(named, **changes) if own else Model(named, **changes))
        origin = {
            "model": named,
            "base_url": (base_url or "").partition("?")[0],
            "fallback": " ".join(self._fallback(recorded)),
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
