"""Resolves the agent that a command runs: from flags, then what the session recorded, then the folder's file."""

import json
import os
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
from tierline.config.folder import ProjectFolder
from tierline.config.imports import load_object
from tierline.config.loader import ConfigLoader, personal_file
from tierline.config.mcp_servers import EDITOR_SOURCE, MCPServerConfig
from tierline.config.merged_policy import build_policy
from tierline.config.tierline_toml import CONFIG_FILE_NAME, ProjectConfig
from tierline.config.unused_files import describe_unused
from tierline.core.errors import UsageError
from tierline.core.store import Store
from tierline.foundation.files.user_files import is_folder
from tierline.foundation.models.model import Model, provider_of
from tierline.foundation.models.settings import ReasoningEffort
from tierline.foundation.stores import open_store
from tierline.governance.policy.modes import PermissionMode, PermissionModePolicy
from tierline.orchestration.agent import Agent
from tierline.orchestration.strategies import resolve_strategy

MAX_WARNINGS = 5


class CodingProject(ProjectOptions):
    """Reads the folder as far as it is trusted, and sets up the agent of a session."""

    def settings(self) -> ProjectConfig:
        """Those of all the tierline.toml files that hold here, as far as each is trusted."""
        loader = self._loader(self.file, {})
        folders = (loader.usable_part(folder) for folder in loader.project_folders)
        if any(trust.settings_needing_trust(ProjectFolder(one.root, one.file, one.config)) for one in folders):
            return self._read_folder(loader, None)[0].config
        return replace(self, consent=lambda *_: False)._read_folder(loader, None)[0].config

    def fingerprint(self, recorded: dict[str, str]) -> tuple[object, ...]:
        """It changes when `resume` would find other settings, skills or agents for a session, and is cheap."""
        if self.agent or "folder" not in recorded:
            return ()
        return self._at_origin(recorded)[1].fingerprint()

    def chosen_model(self) -> Model:
        """The model that a new session would get."""
        config = self.settings()
        return self._build_model(self.model or config.model, config.base_url, config, {})

    def start(self, store: Store, recorded: dict[str, str]) -> AgentSetup:
        """The agent for a new goal, in this folder. What an earlier run chose is used where nothing else is named."""
        return self._with_recorded_options(recorded)._start(store, recorded)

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
        project, loader = self._at_origin(recorded)
        project = project._with_recorded_options(recorded)
        folder, origin = project._read_folder(loader, recorded)
        url = folder.config.base_url or ""  # The record has no query, so the file's URL serves if it is the same.
        same_url = url.partition("?")[0].rstrip("/") == recorded.get("base_url")
        spec = self.model or recorded["model"]
        model = project._build_model(spec, url if same_url else None, folder.config, recorded)
        return project._from_folder(folder, origin, model, self.strategy or recorded.get("strategy"), store, recorded)

    def _start(self, store: Store, recorded: dict[str, str]) -> AgentSetup:
        if self.agent:
            return self._from_python_agent(self.agent, store, recorded)
        folder, origin = self._read_folder(self._loader(self.file, recorded), None)
        config = folder.config
        # The personal file's model is only for sessions that have none yet.
        is_projects = any("model" in table for file, table in folder.tables.items() if file != personal_file())
        spec = self.model or (config.model if is_projects else None) or recorded.get("model") or config.model
        model: Model | MissingModel
        try:
            model = self._build_model(spec, config.base_url, config, recorded)
        except UsageError as error:
            if self.needs_model:
                raise
            model = MissingModel(str(error))
        strategy = self.strategy or config.strategy or recorded.get("strategy")
        return self._from_folder(folder, origin, model, strategy, store, recorded)

    def _loader(self, file: Path | None, recorded: dict[str, str]) -> ConfigLoader:
        return ConfigLoader(
            self.folder,
            file,
            is_named=bool(self.config),
            is_served=self.is_served,
            attended=self.attended,
            is_version_1=self.is_version_1,
            model=self.model or recorded.get("model"),
            base_url=self.base_url or (None if self.model else recorded.get("base_url")),
        )

    def _at_origin(self, recorded: dict[str, str]) -> tuple["CodingProject", ConfigLoader]:
        project = replace(self, folder=Path(recorded["folder"]), is_served=self.is_served or "served" in recorded)
        default = str(project.folder / CONFIG_FILE_NAME)
        was_named = "named" in recorded or recorded.get("config", default) != default
        if "config" in recorded and not self.config and (was_named or recorded.get("tools")):
            return project, replace(project._loader(Path(recorded["config"]), recorded), is_named=was_named)
        return project, project._loader(project.file, recorded)

    def _with_recorded_options(self, recorded: dict[str, str]) -> "CodingProject":
        """With the effort and the added folders that the session had."""
        effort = recorded.get("effort") if recorded.get("effort") in get_args(ReasoningEffort) else None
        for folder in self.add_dirs:
            trust.record_choice(str(self.folder), str(folder))
        add_dirs = list(self.add_dirs)
        for name in _recorded_folders(recorded):
            if not (os.path.isabs(name) and trust.was_chosen(str(self.folder), name)):  # noqa: PTH117
                self.warn(f"The session names {name:.200}, which you never added. To use it, give --add-dir.")
            elif not is_folder(Path(name)):
                self.warn(f"The session's folder {name} is gone, so it is left out.")
            else:
                add_dirs.append(Path(name))
        return replace(self, effort=self.effort or effort, add_dirs=tuple(dict.fromkeys(add_dirs)))

    def _read_folder(
        self, loader: ConfigLoader, recorded: dict[str, str] | None
    ) -> tuple[ProjectFolder, dict[str, object]]:
        """All that holds, as far as it is trusted, and what to record of that. `recorded` comes with a resume."""
        settled = [self._settle_trust(loader, folder, recorded) for folder in loader.project_folders]
        own, is_trusted = settled[-1]
        origin: dict[str, object] = {
            "config": own.file,
            "named": loader.is_named and "yes",
            "trusted": is_trusted and trust.settings_needing_trust(own) and "yes",
            "tools": " ".join(own.config.tools) or (trust.tool_sources(own) and "yes"),
        }
        return loader.merge(settled), origin

    def _settle_trust(
        self, loader: ConfigLoader, found: ProjectFolder, recorded: dict[str, str] | None
    ) -> tuple[ProjectFolder, bool]:
        """What applies of one folder, and whether it is trusted."""
        folder = loader.usable_part(found)
        is_own = loader.is_own(found)
        if self.config:
            trust.grant(folder, "named")
        began_trusted = recorded and (recorded.get("trusted") or recorded.get("tools"))
        is_named = self.config or (began_trusted and trust.is_granted(folder, "named"))
        has_trust = is_own and bool(is_named or trust.is_granted(folder, "trusted"))
        if trust.is_completely_trusted(folder):
            return folder, True
        if not trust.settings_awaiting_trust(folder, has_trust=has_trust):
            return folder, has_trust
        if self.consent(folder.root, trust.settings_awaiting_trust(found, has_trust=has_trust)):
            trust.grant(folder, "trusted")
            return folder, True
        if has_trust:
            return trust.restrict_claude_settings(folder), True
        if is_own:
            self._check_runs_untrusted(folder, recorded)
        return trust.restrict_to_untrusted(folder), False

    def _check_runs_untrusted(self, folder: ProjectFolder, recorded: dict[str, str] | None) -> None:
        if recorded and recorded.get("tools") and trust.settings_needing_trust(folder):  # Its calls would be lost.
            raise UsageError(
                f"{folder.root} is not trusted, and the run needs its tools. "
                "Run `tierline trust` there, or name its file with --config."
            )
        config = folder.config
        own_provider = provider_of(self.model or config.model or "") in map(str.lower, config.providers)
        if (config.base_url or own_provider) and not (self.base_url or recorded):  # The goal would go elsewhere.
            raise UsageError(
                f"{folder.file} names a server but is not trusted. Run `tierline trust`, or give --base-url."
            )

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
        folder_origin: Mapping[str, object],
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
            **folder_origin,
            "add_dirs": self.add_dirs and json.dumps([str(path) for path in self.add_dirs]),
            "effort": self.effort,
            "strategy": strategy,
            **chosen,
        }
        permissions = build_permissions(
            self, build_policy(folder), cast(PermissionMode, chosen.get("mode", config.mode))
        )
        sandbox = cast(SandboxKind, chosen.get("sandbox", config.sandbox))
        folder = self._with_user_servers(folder)
        add_dirs = tuple(dict.fromkeys((*config.workspace.add_dirs, *map(str, self.add_dirs))))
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
        if folder.uses_personal_files and (unused := describe_unused(folder, attended=self.attended)):
            self.warn(unused)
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
        if self.allow or self.add_dirs:
            raise UsageError("--agent names a whole agent, so give it its rules and folders in Python, not by a flag.")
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
        changes |= self._effort_setting()
        if named or changes:
            own = spec.model if isinstance(spec.model, Model) else None
            spec = replace(spec, model=own.replace(named, **changes) if own else Model(named, **changes))
        origin = {
            "model": named,
            "base_url": (base_url or "").partition("?")[0],
            "fallback": " ".join(self._fallback_models(recorded)),
            "mode": mode,
            "effort": self.effort,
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


def _recorded_folders(recorded: dict[str, str]) -> list[str]:
    try:
        return msgspec.json.decode(recorded.get("add_dirs", "[]"), type=list[str])
    except msgspec.DecodeError:
        raise UsageError(f"The session's record of --add-dir is damaged: {recorded['add_dirs']!r:.80}") from None


def _to_origin(origin: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in origin.items() if value}
