"""What a folder would give its agent once trusted. Nothing is started or imported, and no model is needed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tierline.capabilities.knowledge import Knowledge
from tierline.capabilities.memory import Memory
from tierline.capabilities.skills import Skills
from tierline.capabilities.web import Web
from tierline.capabilities.workspace import Workspace
from tierline.config import trust
from tierline.config.assembly import agents_of, embedder_of, meta_tools, remote_agents, workspace_tools
from tierline.config.file import Config, read_config, table_lines
from tierline.config.folder import Folder, read_folder, read_guidance, with_user_skills
from tierline.core.errors import UsageError
from tierline.foundation.extras import require_extra
from tierline.foundation.models.catalogue import Catalogue
from tierline.foundation.user_files import Problem, UnusableError


@dataclass(frozen=True)
class Inspection:
    folder: Folder
    tools: list[str]  # Those from the folder's own code are given as module:name. A server's are not known yet.
    guidance: list[Path]
    awaiting_trust: list[str]
    problems: list[Problem]


def inspect_folder(file: Path | None, *, named: bool) -> Inspection:
    problems: list[Problem] = []
    config = Config()
    if file:
        try:
            config = read_config(file)
        except UsageError as error:
            problems.append(Problem(file, None, f"No run can start, because {str(error).removeprefix(f'{file}: ')}"))
    folder = read_folder(file.parent if file else Path.cwd(), file, config)
    awaiting = [] if named or trust.granted(folder, "trusted") else trust.powers(folder)
    folder = with_user_skills(folder)
    problems += folder.problems
    for server in folder.enabled_servers:
        try:
            server.arguments(folder.root)
        except UnusableError as error:
            problems.append(error.problem)
    if not awaiting:  # Only then are its patterns tried.
        _check(folder, problems, "policy", config.policy.build)
    tools = _tools(folder, problems)
    return Inspection(folder, tools, list(read_guidance(Path.cwd(), problems)), awaiting, problems)


def _tools(folder: Folder, problems: list[Problem]) -> list[str]:
    config, names = folder.config, []
    check = partial(_check, folder, problems)
    model = config.model or Catalogue(config.providers).default()[0]
    check("workspace", lambda: names.extend(_workspace(config, model).names))
    names += ["calculate", "now"]
    names += [tool.as_tool().name for tool in meta_tools(config, model)]
    names += [tool.name for tool in Skills.of(folder.skills).offered]
    names += ["task"] if agents_of(folder, model) else []
    if (memory := config.memory) and memory.enabled:
        names += ["remember", "recall", "forget"]
        check("memory", lambda: Memory(embedder=embedder_of(memory.embedder, config)))
    if (web := config.web) and web.enabled:
        names += ["web_fetch", *(["web_search"] if web.search_url else [])]
        check("web", lambda: Web(web.search_url, web.allow_private))
    if (documents := folder.knowledge) and config.knowledge:
        names += ["search_knowledge", *(["answer_question"] if config.knowledge.answer else [])]
        check("knowledge", lambda: Knowledge(documents, embedder=None))
    if servers := folder.enabled_servers:
        try:
            require_extra("mcp", "Every MCP server", "mcp")
        except UsageError as error:
            problems.append(Problem(servers[0].file, None, str(error)))
    return [*names, *(remote.name for remote in remote_agents(folder, problems)), *config.tools]


def _workspace(config: Config, model: str) -> Workspace:
    table, tools = config.workspace, workspace_tools(config, model)
    return Workspace(Path.cwd(), read=table.read, write=table.write, tools=tools, sandbox=config.sandbox)


def _check(folder: Folder, problems: list[Problem], table: str, build: Callable[[], object]) -> None:
    try:
        build()
    except UsageError as error:
        assert folder.file  # Only a setting can be wrong.
        problems.append(Problem(folder.file, table_lines(folder.file).get(table), str(error)))
