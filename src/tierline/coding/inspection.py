"""Reports what a folder would give its agent once trusted. It starts and imports nothing, and needs no model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tierline.capabilities.knowledge import Knowledge
from tierline.capabilities.memory import Memory
from tierline.capabilities.skills import Skills
from tierline.capabilities.web import Web
from tierline.capabilities.workspace import Workspace
from tierline.coding.agent_builder import (
    available_subagents,
    build_embedder,
    conversation_tools,
    remote_agents,
    workspace_tools,
)
from tierline.config import trust
from tierline.config.folder import ProjectFolder, read_agents_md, read_folder, with_user_skills
from tierline.config.tierline_toml import ConfigFileError, ProjectConfig, read_config, table_lines
from tierline.core.errors import UsageError
from tierline.foundation.files.user_files import FileProblem, UnusableFileError
from tierline.foundation.models.providers.catalogue import ProviderCatalogue
from tierline.foundation.system.extras import require_extra


@dataclass(frozen=True)
class FolderInspection:
    folder: ProjectFolder
    tools: list[str]  # Those from the folder's own code are given as module:name. A server's are not known yet.
    instruction_files: list[Path]
    awaiting_trust: list[str]
    problems: list[FileProblem]


def inspect_folder(file: Path | None, *, named: bool) -> FolderInspection:
    problems: list[FileProblem] = []
    config = ProjectConfig()
    if file:
        try:
            config = read_config(file)
        except ConfigFileError as error:
            problems.append(FileProblem(file, None, f"No run can start, because {error.reason}"))
    folder = read_folder(file.parent if file else Path.cwd(), file, config)
    awaiting = [] if named or trust.is_granted(folder, "trusted") else trust.settings_needing_trust(folder)
    folder = with_user_skills(folder)
    problems += folder.problems
    for server in folder.enabled_servers:
        try:
            server.arguments(folder.root)
        except UnusableFileError as error:
            problems.append(error.problem)
    if not awaiting:  # Only then are its patterns tried.
        _check_table(folder, problems, "policy", config.policy.build)
    tools = _tool_names(folder, problems)
    return FolderInspection(folder, tools, list(read_agents_md(Path.cwd(), problems)), awaiting, problems)


def _tool_names(folder: ProjectFolder, problems: list[FileProblem]) -> list[str]:
    config = folder.config
    names = []
    check = partial(_check_table, folder, problems)
    model = config.model or ProviderCatalogue(config.providers).default()[0]
    check("workspace", lambda: names.extend(_build_workspace(config, model).names))
    names += ["calculate", "now"]
    names += [tool.as_tool().name for tool in conversation_tools(config, model)]
    names += [tool.name for tool in Skills.of(folder.skills).offered]
    if available_subagents(folder, model):
        names.append("task")
    if (memory := config.memory) and memory.enabled:
        names += ["remember", "recall", "forget"]
        check("memory", lambda: Memory(embedder=build_embedder(memory.embedder, config)))
    if (web := config.web) and web.enabled:
        names += ["web_fetch", "web_search"] if web.search_url else ["web_fetch"]
        check("web", lambda: Web(web.search_url, web.allow_private))
    if (documents := folder.knowledge) and config.knowledge:
        names += ["search_knowledge", "answer_question"] if config.knowledge.answer else ["search_knowledge"]
        check("knowledge", lambda: Knowledge(documents, embedder=None))
    if servers := folder.enabled_servers:
        try:
            require_extra("mcp", "Every MCP server", "mcp")
        except UsageError as error:
            problems.append(FileProblem(servers[0].file, None, str(error)))
    return [*names, *(remote.name for remote in remote_agents(folder, problems)), *config.tools]


def _build_workspace(config: ProjectConfig, model: str) -> Workspace:
    table = config.workspace
    tools = workspace_tools(config, model)
    return Workspace(Path.cwd(), read=table.read, write=table.write, tools=tools, sandbox=config.sandbox)


def _check_table(folder: ProjectFolder, problems: list[FileProblem], table: str, build: Callable[[], object]) -> None:
    try:
        build()
    except UsageError as error:
        assert folder.file  # Only a setting can be wrong.
        problems.append(FileProblem(folder.file, table_lines(folder.file).get(table), str(error)))
