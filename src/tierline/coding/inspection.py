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
from tierline.config.custom_commands import CustomCommand, find_custom_commands
from tierline.config.folder import ProjectFolder
from tierline.config.instructions import InstructionReader
from tierline.config.loader import ConfigLoader
from tierline.config.merged_policy import build_policy
from tierline.config.tierline_toml import ProjectConfig
from tierline.config.unused_files import find_unused_files, find_unused_personal_files
from tierline.core.errors import UsageError
from tierline.foundation.files.user_files import FileProblem, UnusableFileError
from tierline.foundation.models.providers.catalogue import ProviderCatalogue
from tierline.foundation.system.extras import require_extra
from tierline.governance.policy.policy import STRICTEST_FIRST


@dataclass(frozen=True)
class SourcedRule:
    verdict: str
    text: str
    file: Path
    is_needed: bool = True  # False for one of another program's that would change nothing here.


@dataclass(frozen=True)
class FolderInspection:
    folder: ProjectFolder
    tools: list[str]  # Those from the folder's own code are given as module:name. A server's are not known yet.
    instruction_files: list[Path]
    rules: list[SourcedRule]
    commands: list[CustomCommand]
    awaiting_trust: list[str]
    problems: list[FileProblem]


def inspect_folder(file: Path | None, *, named: bool) -> FolderInspection:
    """As a session at a terminal would have it."""
    problems: list[FileProblem] = []
    loader = ConfigLoader(Path.cwd(), file, is_named=named, attended=True, unreadable_files=problems)
    awaiting = []
    for found in loader.project_folders:
        is_own = loader.is_own(found)
        has_trust = is_own and (named or trust.is_granted(found, "trusted"))
        if not trust.is_completely_trusted(found):
            settings = trust.settings_awaiting_trust(loader.usable_part(found), has_trust=has_trust)
            awaiting += settings if is_own else [f"{setting}, in {found.root}" for setting in settings]
    folder = loader.merge([(loader.usable_part(found), True) for found in loader.project_folders])
    problems += folder.problems
    for server in folder.enabled_servers:
        try:
            server.arguments(folder.root)
        except UnusableFileError as error:
            problems.append(error.problem)
    if not awaiting:  # Only then are its patterns tried.
        _check_table(folder, problems, "policy", lambda: build_policy(folder))
    tools = _tool_names(folder, problems)
    reader = InstructionReader(folder, Path.cwd(), problems)
    instructions = [*(one.file for one in reader.files), *(one.file for one in reader.path_rules)]
    commands = find_custom_commands(folder, problems)
    if loader.uses_personal_files:
        problems += [*find_unused_files(loader.roots), *find_unused_personal_files(folder)]
    return FolderInspection(folder, tools, instructions, _rules(folder), commands, awaiting, problems)


def _rules(folder: ProjectFolder) -> list[SourcedRule]:
    rules = [SourcedRule(one.verdict, one.text, one.file, one.has_effect) for one in folder.imported_rules]
    for file, table in folder.tables.items():
        policy = table.get("policy", {})
        rules += [SourcedRule(verdict, text, file) for verdict in STRICTEST_FIRST for text in policy.get(verdict, ())]
        for rule in policy.get("rules", ()):
            rules.append(SourcedRule(rule.verdict, str(rule.build()).removeprefix(f"{rule.verdict} "), file))
        for key in ("protect", "read_only"):
            rules += [SourcedRule(key, pattern, file) for pattern in table.get("workspace", {}).get(key, ())]
    order = ("deny", "protect", "read_only", "ask", "limit", "allow")
    return sorted(rules, key=lambda rule: order.index(rule.verdict))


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
        problems.append(folder.problem_with(table, str(error)))
