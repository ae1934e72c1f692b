"""A project folder's settings, skills, agents and MCP servers, as data.

Reading them starts nothing and imports nothing, so it needs no trust.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from tierline.capabilities.skills.discovery import SkillDefinition, find_skills
from tierline.config.compat import mcp_files
from tierline.config.compat.agent_files import AgentFile, read_agents
from tierline.config.compat.claude_hooks import HookConfig
from tierline.config.compat.claude_rules import ImportedRule
from tierline.config.compat.claude_settings import LOCAL_SETTINGS, PROJECT_SETTINGS, ClaudeSettings
from tierline.config.mcp_servers import MAX_SERVERS, MCPServerConfig
from tierline.config.tierline_toml import CONFIG_FILE_NAME, ProjectConfig, SettingsTable, table_lines
from tierline.foundation.files.user_files import MAX_DEPTH, FileProblem, is_folder, walk_files
from tierline.foundation.system.dirs import claude_config_dir, codex_config_dir, user_config_dir

SKILL_FOLDERS = ("skills", ".agents/skills", ".claude/skills")
AGENT_FOLDERS = {"agents": 0, ".claude/agents": MAX_DEPTH}  # With the depth to search them to.
COMMAND_FOLDER = ".claude/commands"
USER_SKILLS = "~/.agents/skills"
_UNWRITABLE = (
    ".agents/skills",
    ".claude/skills",
    ".claude/agents",
    ".claude/hooks",
    ".claude/rules",
    COMMAND_FOLDER,
    PROJECT_SETTINGS,
    LOCAL_SETTINGS,
    "agents/*.md",
    *(f"skills/{'*/' * depth}SKILL.md" for depth in range(MAX_DEPTH + 1)),
)
_UNWRITABLE_OF_CLAUDE = ("settings.json", "agents", "commands", "hooks", "rules")
_NamedT = TypeVar("_NamedT", SkillDefinition, AgentFile)


@dataclass(frozen=True)
class ProjectFolder:
    """What one folder has or, once merged, all that holds there. `file` is the tierline.toml in `root`, if any."""

    root: Path
    file: Path | None = None
    config: ProjectConfig = field(default_factory=ProjectConfig)
    skills: list[SkillDefinition] = field(default_factory=list)
    agents: list[AgentFile] = field(default_factory=list)
    servers: list[MCPServerConfig] = field(default_factory=list)
    problems: list[FileProblem] = field(default_factory=list)
    hooks: list[HookConfig] = field(default_factory=list)
    command_folders: list[Path] = field(default_factory=list)  # The project's, once it is trusted, then the user's.
    uses_personal_files: bool = False
    server_changes: list[MCPServerConfig] = field(default_factory=list)  # To the servers of a farther folder.
    claude_settings: list[ClaudeSettings] = field(default_factory=list)
    tables: dict[Path, SettingsTable] = field(default_factory=dict)  # What each tierline.toml sets, the nearest last.
    other_roots: list[Path] = field(default_factory=list)  # The other project folders that were read.

    @property
    def enabled_servers(self) -> list[MCPServerConfig]:
        return [server for server in self.servers if server.table.enabled]

    @property
    def imported_rules(self) -> list[ImportedRule]:
        return [rule for settings in self.claude_settings for rule in settings.rules]

    @property
    def knowledge(self) -> Path | None:
        """Where the documents really are."""
        table = self.config.knowledge
        return Path(os.path.realpath(self.root / os.path.expanduser(table.path))) if table and table.enabled else None

    @property
    def unreadable(self) -> list[Path]:
        """The files that may hold keys, or that decide what runs."""
        named = [root / name for root in (self.root, *self.other_roots) for name in mcp_files.MCP_FILE_NAMES]
        env_files = [path for server in self.servers if (path := server.env_file(self.root))]
        with_keys = [settings.file for settings in self.claude_settings if settings.holds_secrets]
        return list(dict.fromkeys([*filter(None, [self.file]), *self.tables, *named, *env_files, *with_keys]))

    @property
    def unwritable(self) -> list[Path]:
        """Where configuration is, or would be found. Code in folders named skills or agents stays writable."""
        found = [*(skill.file.parent for skill in self.skills), *(skill.file for skill in self.skills)]
        found += [agent.file for agent in self.agents]  # Each may be a link to somewhere else.
        found += [script for hook in self.hooks for script in hook.scripts(self.root)]
        found += [root / pattern for root in (self.root, *self.other_roots) for pattern in _UNWRITABLE]
        found += [root / name for root in self.other_roots for name in (CONFIG_FILE_NAME, *mcp_files.MCP_FILE_NAMES)]
        personal = [user_config_dir(), codex_config_dir() / "prompts", *personal_skill_folders()]
        personal += [claude_config_dir() / name for name in _UNWRITABLE_OF_CLAUDE]
        return list(dict.fromkeys([*found, *personal]))

    def problem_with(self, table: str, message: str, entry: str | None = None) -> FileProblem:
        """At the table, or the entry of it, in the nearest tierline.toml that has it."""
        having = (file for file, own in self.tables.items() if table in own and (not entry or entry in own[table]))
        if not (file := [self.file, *having][-1]):
            return FileProblem(self.root, None, message)
        return FileProblem(file, table_lines(file).get(f"{table}.{entry.lower()}" if entry else table), message)


def read_folder(root: Path, file: Path | None, config: ProjectConfig) -> ProjectFolder:
    problems: list[FileProblem] = []
    skills = find_skills(filter(is_folder, (root / name for name in SKILL_FOLDERS)), problems)
    agent_folders = {root / name: depth for name, depth in AGENT_FOLDERS.items()}
    agents = read_agents(_find_agent_files(agent_folders, problems), problems)
    servers, changes = collect_servers(file, config, (root / name for name in mcp_files.MCP_FILE_NAMES), problems)
    return ProjectFolder(root, file, config, skills, agents, servers, problems, server_changes=changes)


def personal_skill_folders() -> list[Path]:
    homes = (user_config_dir(), claude_config_dir(), codex_config_dir())
    return [*(home / "skills" for home in homes), Path(os.path.expanduser(USER_SKILLS))]


def with_user_skills(folder: ProjectFolder) -> ProjectFolder:
    """Add the user's own skills and agents, which need no trust. A project's of the same name wins."""
    if not folder.config.user_skills:
        return folder
    homes = [user_config_dir(), claude_config_dir()] if folder.uses_personal_files else []
    skill_folders = personal_skill_folders() if homes else [Path(os.path.expanduser(USER_SKILLS))]
    problems: list[FileProblem] = []
    skills = find_skills(filter(is_folder, skill_folders), problems)
    agents = read_agents(_find_agent_files({home / "agents": MAX_DEPTH for home in homes}, problems), problems)
    # What was written for another program is no reason for a warning in every project.
    theirs = (claude_config_dir(), codex_config_dir())
    problems = [replace(one, minor=True) if any(map(one.file.is_relative_to, theirs)) else one for one in problems]
    return replace(
        folder,
        skills=first_of_each_name([*folder.skills, *skills]),
        agents=first_of_each_name([*folder.agents, *agents]),
        problems=list(dict.fromkeys([*folder.problems, *problems])),
    )


def first_of_each_name(items: Iterable[_NamedT]) -> list[_NamedT]:
    named: dict[str, _NamedT] = {}
    for item in items:
        named.setdefault(item.name.casefold(), item)
    return list(named.values())


def _find_agent_files(folders: Mapping[Path, int], problems: list[FileProblem]) -> Iterator[Path]:
    """Each folder comes with the depth to search it to."""
    seen = set()
    for folder, depth in folders.items():
        for file in walk_files(folder, problems, depth) if is_folder(folder) else ():
            is_documentation = file.name.lower() in ("readme.md", "agents.md", "claude.md")
            if file.suffix.lower() == ".md" and not is_documentation and os.path.realpath(file) not in seen:
                seen.add(os.path.realpath(file))
                yield file


def collect_servers(
    file: Path | None, config: ProjectConfig, others: Iterable[Path], problems: list[FileProblem]
) -> tuple[list[MCPServerConfig], list[MCPServerConfig]]:
    """The servers of a tierline.toml and of other programs' files, and its changes to servers that none of them has.

    Of two with one name, the first wins. Teams keep the same server in the file of each editor.
    """
    lines = table_lines(file) if file and config.mcp else {}
    own = [
        MCPServerConfig(name, table, file, lines.get(f"mcp.{name.lower()}"))
        for name, table in config.mcp.items()
        if file
    ]
    servers = {server.name: server for server in own if server.table.url or server.table.command}
    for path in filter(os.path.lexists, others):
        for server in mcp_files.read_servers(path, problems):
            if (first := servers.setdefault(server.name, server)).table != server.table:
                message = f"The MCP server {server.name} is taken from {first.file}. To use both, rename one."
                problems.append(FileProblem(path, server.line, message, minor=True))
    changes = [server for server in own if not (server.table.url or server.table.command)]
    for change in changes:
        if change.name in servers:
            servers[change.name] = servers[change.name].adjusted(msgspec.to_builtins(change.table))
    found = list(servers.values())
    problems += [server.unusable(f"Keep at most {MAX_SERVERS} servers.").problem for server in found[MAX_SERVERS:]]
    return found[:MAX_SERVERS], [change for change in changes if change.name not in servers]
