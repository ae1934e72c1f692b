"""Builds a folder's agent. Trust has been settled before this, so all that the folder still declares applies."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from tierline.capabilities.a2a import RemoteAgent
from tierline.capabilities.builtin.ask_user import AskUser
from tierline.capabilities.builtin.calculator import calculate
from tierline.capabilities.builtin.clock import now
from tierline.capabilities.builtin.todos import Todos
from tierline.capabilities.checkpoints import CheckpointPlugin
from tierline.capabilities.function_tools import to_tool
from tierline.capabilities.knowledge import Knowledge
from tierline.capabilities.mcp import MCP
from tierline.capabilities.memory import Memory
from tierline.capabilities.shell import SandboxKind
from tierline.capabilities.skills import Skills
from tierline.capabilities.subagent import task_tool
from tierline.capabilities.web import Web
from tierline.capabilities.workspace import Workspace
from tierline.capabilities.workspace.coding_toolset import CheckedWorkspace, CodingWorkspace
from tierline.coding.automatic_answers import AutomaticAnswers
from tierline.coding.environment import EnvironmentPlugin
from tierline.coding.hooks import hook_plugins, with_stop_hooks
from tierline.coding.instructions import ProjectInstructions
from tierline.coding.plan_mode import PlanModePlugin
from tierline.coding.prompts import BUILT_IN_AGENTS, SHORT_INSTRUCTIONS, coding_instructions
from tierline.coding.sandbox_access_plugin import SandboxAccessPlugin
from tierline.coding.subagents import build_subagent
from tierline.coding.unattended import UnattendedRunPlugin
from tierline.coding.workspace_builder import build_workspace
from tierline.config.compat.agent_files import AgentFile
from tierline.config.folder import ProjectFolder
from tierline.config.imports import load_object
from tierline.config.mcp_servers import MCPServerConfig
from tierline.config.tierline_toml import ProjectConfig, embedder_name
from tierline.core.context import REACT, AgentSpec
from tierline.core.errors import UsageError
from tierline.core.messages import ModelBackend
from tierline.core.plugin import Plugin
from tierline.core.store import Store
from tierline.core.tools import UNLISTED, ToolLike, Toolset
from tierline.foundation.files.user_files import FileProblem, UnusableFileError
from tierline.foundation.models.model import provider_of
from tierline.foundation.search.embeddings import Embedder
from tierline.foundation.stores.sqlite.store import SqliteStore
from tierline.foundation.system.dirs import user_data_dir
from tierline.governance.budget import Budget
from tierline.governance.policy.coding_policy import CodingAgentPolicy
from tierline.governance.policy.modes import PermissionModePolicy
from tierline.orchestration.agent import Agent
from tierline.orchestration.strategies import StrategyLike

CODING_STEPS = 300  # Work on code takes many small steps.
LOCAL_MODEL_TOOLS = ("read_file", "write_file", "edit_file")  # For the embedded model, whose prompt has to stay short.


class CodingAgentBuilder:
    """The parts of the agent that works in `root`. They outlast a change of model, and so do their processes."""

    _workspace_type: type[Workspace] = CodingWorkspace
    _local_workspace_type: type[Workspace] = CheckedWorkspace
    _built_in_agents: Sequence[AgentFile] = BUILT_IN_AGENTS
    _takes_long_input = True

    def __init__(
        self, folder: ProjectFolder, root: Path, store: Store, permissions: PermissionModePolicy, sandbox: SandboxKind
    ) -> None:
        self.folder = folder
        self.root = root
        self.permissions = permissions
        self.sandbox = sandbox
        self.problems = list(folder.problems)  # What had to be left out.
        if isinstance(permissions, CodingAgentPolicy):
            permissions.protects_files = bool(folder.config.workspace.protect)
        self.automatic = AutomaticAnswers(permissions, root)
        self._store = store
        self._skills = Skills.of(folder.skills)
        self._protected = [*_runtime_data_paths(store), *folder.unreadable]
        self._instructions = ProjectInstructions(folder, root, self.problems)
        self._workspaces: dict[tuple[type[Workspace], tuple[str, ...] | None], Workspace] = {}
        self._checkpoints: dict[Workspace, CheckpointPlugin] = {}

    def agent(self, model: ModelBackend, strategy: str | None) -> AgentSpec:
        config = self.folder.config
        default = self._coding_instructions() if _is_coding_agent(config, model.name) else SHORT_INSTRUCTIONS
        instructions = default if config.instructions is None else config.instructions
        tools: list[ToolLike | Toolset] = [
            self.workspace(model.name),
            *self._small_tools(model.name),
            *conversation_tools(config, model.name),
            *self._configured_tools,
        ]
        try:
            spec = Agent(
                model,
                instructions="\n\n".join(
                    filter(None, [instructions, config.extra_instructions, self._project_instructions])
                ),
                tools=tools,
                plugins=self._plugins(model.name),
                strategy=_resolve_strategy(strategy or REACT.name, config),
                keep_last=config.keep_last,
                tool_search_threshold=config.search_past,
                store=self._store,
            ).spec
        except TypeError as error:
            raise UsageError(f"{self.folder.file}: {error}") from None
        spec = replace(with_stop_hooks(spec), policy=self.permissions, takes_long_input=self._takes_long_input)
        agents = [
            (build_subagent(file, spec, self._skills, self._project_instructions, self.problems), file.description)
            for file in self.agents(model.name)
        ]
        return replace(spec, tools=(*spec.tools, task_tool(agents))) if agents else spec

    def agents(self, model: str) -> list[AgentFile]:
        return available_subagents(self.folder, model, self._built_in_agents)

    def budget(self, agent: AgentSpec) -> Budget:
        config = self.folder.config
        return config.budget.build(CODING_STEPS if _is_coding_agent(config, agent.model.name) else agent.strategy.steps)

    def workspace(self, model: str) -> Workspace:
        names = workspace_tools(self.folder.config, model)
        # The embedded model is measured on the plain tools, and their descriptions are shorter.
        kind = self._local_workspace_type if provider_of(model) == "local" else self._workspace_type
        if (kind, names) not in self._workspaces:
            self._workspaces[kind, names] = build_workspace(
                kind,
                self.folder,
                self.root,
                tools=names,
                sandbox=self.sandbox,
                runtime_data=_runtime_data_paths(self._store),
            )
        return self._workspaces[kind, names]

    def add_dir(self, path: str, model: str) -> Path:
        """It holds for the workspaces of other models too."""
        added = self.workspace(model).add_dir(path)
        for workspace in self._workspaces.values():
            workspace.add_dir(added)
        config = self.folder.config
        table = msgspec.structs.replace(config.workspace, add_dirs=(*config.workspace.add_dirs, str(added)))
        self.folder = replace(self.folder, config=msgspec.structs.replace(config, workspace=table))
        return added

    async def stop_processes(self) -> list[str]:
        """Returns what to tell the user."""
        shells = [workspace.shell for workspace in self._workspaces.values() if workspace.shell]
        return [note for shell in shells for note in await shell.stop_all()]

    def keep_workspaces_of(self, earlier: "CodingAgentBuilder") -> None:
        """Take them over, with their processes and temporary files, if their settings are the same."""
        if self._workspace_settings == earlier._workspace_settings:
            self._workspaces = earlier._workspaces

    @property
    def _workspace_settings(self) -> tuple[object, ...]:
        return self.folder.config.workspace, self.sandbox, self.folder.unreadable, self.folder.unwritable

    def checkpoints(self, model: str) -> CheckpointPlugin:
        if (workspace := self.workspace(model)) not in self._checkpoints:
            self._checkpoints[workspace] = CheckpointPlugin(
                workspace, self._protected, keep_days=self.folder.config.checkpoint_days
            )
        return self._checkpoints[workspace]

    def _coding_instructions(self) -> str:
        return coding_instructions(self.root)

    @cached_property
    def _project_instructions(self) -> str:
        return self._instructions.text

    def _has_coding_prompt(self, model: str) -> bool:
        return _is_coding_agent(self.folder.config, model) and self.folder.config.instructions is None

    def _small_tools(self, model: str) -> list[ToolLike]:
        """The coding agent has the date in its prompt and a shell, but programs and policies may name these."""
        is_served = isinstance(self.permissions, CodingAgentPolicy) and self.permissions.is_served
        if not is_served and self._has_coding_prompt(model) and self.workspace(model).shell:
            return [replace(to_tool(found), labels=frozenset([UNLISTED])) for found in (calculate, now)]
        return [calculate, now]

    def _plugins(self, model: str) -> list[Plugin]:
        workspace = self.workspace(model)
        environment = [EnvironmentPlugin()] if self._has_coding_prompt(model) else []
        unattended = [] if self.folder.config.ask_user else [UnattendedRunPlugin(self.automatic)]
        return [
            *unattended,
            *hook_plugins(self.folder, self.root, self.permissions, self.checkpoints(model)),
            *self._instructions.plugins(workspace),
            *environment,
            SandboxAccessPlugin(workspace, self.permissions, self.automatic),
            PlanModePlugin(self.permissions, self.automatic),
        ]

    @cached_property
    def _configured_tools(self) -> list[ToolLike | Toolset]:
        folder = self.folder
        tools: list[ToolLike | Toolset] = [self._skills] if folder.skills else []
        tools += _optional_tools(folder)
        tools += [load_object(reference, folder.root) for reference in folder.config.tools]
        for server in folder.enabled_servers:
            if toolset := _build_mcp_toolset(server, folder.root, self.problems):
                tools.append(toolset)
        return [*tools, *remote_agents(folder, self.problems)]


def stored_checkpoints(store: Store, origin: dict[str, str]) -> CheckpointPlugin | None:
    """Those of a session's folder, to restore from. That takes no settings: it touches only what was recorded."""
    if "folder" not in origin:
        return None
    return CheckpointPlugin(Workspace(origin["folder"], tools=()), _runtime_data_paths(store))


def workspace_tools(config: ProjectConfig, model: str) -> tuple[str, ...] | None:
    if config.workspace.tools is None and provider_of(model) == "local":
        return LOCAL_MODEL_TOOLS
    return config.workspace.tools


def available_subagents(
    folder: ProjectFolder, model: str, built_in: Sequence[AgentFile] = BUILT_IN_AGENTS
) -> list[AgentFile]:
    own = {agent.name.casefold() for agent in folder.agents}
    offered = built_in if _is_coding_agent(folder.config, model) else ()
    return [*folder.agents, *(agent for agent in offered if agent.name not in own)]


def conversation_tools(config: ProjectConfig, model: str) -> list[Todos | AskUser]:
    default = provider_of(model) != "local"  # The embedded model's prompt has to stay short.
    switches: list[tuple[bool | None, Todos | AskUser]] = [(config.todos, Todos()), (config.ask_user, AskUser())]
    return [tool for wanted, tool in switches if (default if wanted is None else wanted)]


def remote_agents(folder: ProjectFolder, problems: list[FileProblem]) -> Iterator[RemoteAgent]:
    for name, table in folder.config.a2a.items():
        try:
            token = os.environ.get(table.token_env, "").strip() if table.token_env else None
            if token == "":
                raise UsageError("Set the variable that its token_env names.")
            yield RemoteAgent(table.url, name=name, description=table.description, token=token, timeout=table.timeout)
        except UsageError as error:
            problems.append(folder.problem_with("a2a", f"The remote agent {name} cannot be used. {error}", name))


def _is_coding_agent(config: ProjectConfig, model: str) -> bool:
    """Whether this is the coding agent: it sees files, and its model can take a longer prompt."""
    return provider_of(model) != "local" and () not in (config.workspace.read, config.workspace.tools)


def _resolve_strategy(name: str, config: ProjectConfig) -> str | StrategyLike:
    if not (config.review_plan and name.strip().lower() == "plan"):
        return name
    from tierline.orchestration.strategies.plan import Plan

    return Plan(review=True)


def _runtime_data_paths(store: Store) -> list[Path]:
    return [user_data_dir(), store.path] if isinstance(store, SqliteStore) else [user_data_dir()]


def _optional_tools(folder: ProjectFolder) -> Iterator[ToolLike | Toolset]:
    config = folder.config
    if config.memory and config.memory.enabled:
        yield Memory(embedder=build_embedder(config.memory.embedder, config))
    if config.web and config.web.enabled:
        yield Web(config.web.search_url, config.web.allow_private)
    if (documents := folder.knowledge) and (table := config.knowledge):
        guarded = [Path(os.path.realpath(path)) for path in folder.unreadable]
        hidden = [glob.escape(str(path.relative_to(documents))) for path in guarded if documents in path.parents]
        described: dict[str, Any] = {"description": table.description} if table.description else {}
        knowledge = Knowledge(
            documents,
            embedder=build_embedder(table.embedder, config),
            mask=table.mask,
            rerank=table.rerank,
            store=table.store,
            exclude=[*table.exclude, *hidden],
            **described,
        )
        yield knowledge
        if table.answer:
            yield knowledge.answer_tool()


def build_embedder(setting: str | bool, config: ProjectConfig) -> Embedder | str | None:
    """A server is the one that `[providers]` gives. A local one stays a name, for Knowledge to ask for its extra."""
    name = embedder_name(setting)
    return Embedder(name, providers=config.providers) if name and provider_of(name) != "local" else name


def _build_mcp_toolset(server: MCPServerConfig, root: Path, problems: list[FileProblem]) -> Toolset | None:
    try:
        return MCP(**server.arguments(root))
    except (UnusableFileError, UsageError) as error:
        problem = (error if isinstance(error, UnusableFileError) else server.unusable(str(error))).problem
    if server.table.required:
        raise UsageError(str(problem))
    problems.append(problem)
    return None
