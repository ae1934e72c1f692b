"""A project folder's settings, skills, agents and MCP servers, as data.

Reading them starts nothing and imports nothing, so it needs no trust.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from tierline.capabilities.skills.discovery import SkillDefinition, find_skills
from tierline.capabilities.workspace.access.boundary import WorkspaceBoundary
from tierline.config.compat import mcp_files
from tierline.config.compat.agent_files import AgentFile, read_agents
from tierline.config.mcp_servers import MAX_SERVERS, MCPServerConfig
from tierline.config.tierline_toml import ProjectConfig, table_lines
from tierline.foundation.files.user_files import (
    MAX_DEPTH,
    FileProblem,
    UnusableFileError,
    is_folder,
    read_text,
    walk_files,
)

SKILL_FOLDERS = ("skills", ".agents/skills", ".claude/skills")
USER_SKILLS = "~/.agents/skills"
MAX_GUIDANCE = 64 << 10  # Bytes of one AGENTS.md. It goes with every request.


@dataclass(frozen=True)
class ProjectFolder:
    """`root` holds `file`, the tierline.toml that `config` was read from, if there is one."""

    root: Path
    file: Path | None = None
    config: ProjectConfig = field(default_factory=ProjectConfig)
    skills: list[SkillDefinition] = field(default_factory=list)
    agents: list[AgentFile] = field(default_factory=list)
    servers: list[MCPServerConfig] = field(default_factory=list)
    problems: list[FileProblem] = field(default_factory=list)
    hooks: list[Any] = field(default_factory=list)
    command_folders: list[Path] = field(default_factory=list)  # The project's, once it is trusted, then the user's.
    uses_personal_files: bool = False

    @property
    def enabled_servers(self) -> list[MCPServerConfig]:
        return [server for server in self.servers if server.table.enabled]

    @property
    def knowledge(self) -> Path | None:
        """Where the documents really are."""
        table = self.config.knowledge
        return Path(os.path.realpath(self.root / os.path.expanduser(table.path))) if table and table.enabled else None

    @property
    def unreadable(self) -> list[Path]:
        """The files that may hold keys, or that decide what runs."""
        named = [self.root / name for name in mcp_files.MCP_FILE_NAMES]
        env_files = [path for server in self.servers if (path := server.env_file(self.root))]
        return [*filter(None, [self.file]), *named, *env_files]

    @property
    def unwritable(self) -> list[Path]:
        """Where skills and agents are, or would be found. Code in folders named skills or agents stays writable."""
        found = [*(skill.file.parent for skill in self.skills), *(skill.file for skill in self.skills)]
        found += [agent.file for agent in self.agents]  # Each may be a link to somewhere else.
        patterns = [
            ".agents/skills",
            ".claude/skills",
            ".claude/agents",
            "agents/*.md",
            os.path.expanduser(USER_SKILLS),
        ]
        patterns += [f"skills/{'*/' * depth}SKILL.md" for depth in range(MAX_DEPTH + 1)]
        return [*found, *(self.root / pattern for pattern in patterns)]


def read_folder(root: Path, file: Path | None, config: ProjectConfig) -> ProjectFolder:
    problems: list[FileProblem] = []
    skills = find_skills(filter(is_folder, (root / name for name in SKILL_FOLDERS)), problems)
    agents = read_agents(_find_agent_files(root, problems), problems)
    return ProjectFolder(root, file, config, skills, agents, _collect_servers(root, file, config, problems), problems)


def with_user_skills(folder: ProjectFolder) -> ProjectFolder:
    """Add the user's own, which need no trust. A project's skill of the same name wins."""
    if not folder.config.user_skills or not is_folder(home := Path(os.path.expanduser(USER_SKILLS))):
        return folder
    problems: list[FileProblem] = []
    taken = {skill.name.casefold() for skill in folder.skills}
    own = [skill for skill in find_skills([home], problems) if skill.name.casefold() not in taken]
    return replace(folder, skills=[*folder.skills, *own], problems=list(dict.fromkeys([*folder.problems, *problems])))


def read_agents_md(workspace: Path, problems: list[FileProblem]) -> dict[Path, str]:
    """Each AGENTS.md from the top of the repository down to the workspace, so that the nearest has the last word."""
    folders = [workspace, *workspace.parents]
    top = next((folder for folder in folders if os.path.lexists(folder / ".git")), workspace)
    texts = {}
    for file in (folder / "AGENTS.md" for folder in reversed(folders[: folders.index(top) + 1])):
        try:
            # It applies without trust, so a link must not send the model a file that the tools could not read.
            if os.path.lexists(file) and not WorkspaceBoundary(top, None, (), ()).is_visible(file):
                raise UnusableFileError(file, None, f"It links to a secret, or out of {top}. Put the text itself here.")
            texts[file] = read_text(file, MAX_GUIDANCE).strip() if os.path.lexists(file) else ""
        except UnusableFileError as error:
            problems.append(error.problem)
    return {file: text for file, text in texts.items() if text}


def _find_agent_files(root: Path, problems: list[FileProblem]) -> Iterator[Path]:
    seen = set()
    for name, depth in (("agents", 0), (".claude/agents", MAX_DEPTH)):
        for file in walk_files(root / name, problems, depth) if is_folder(root / name) else ():
            is_documentation = file.name.lower() in ("readme.md", "agents.md", "claude.md")
            if file.suffix.lower() == ".md" and not is_documentation and os.path.realpath(file) not in seen:
                seen.add(os.path.realpath(file))
                yield file


def _collect_servers(
    root: Path, file: Path | None, config: ProjectConfig, problems: list[FileProblem]
) -> list[MCPServerConfig]:
    """Of two with one name, the first wins. Teams keep the same server in the file of each editor."""
    lines = table_lines(file) if file and config.mcp else {}
    own = [
        MCPServerConfig(name, table, file, lines.get(f"mcp.{name.lower()}"))
        for name, table in config.mcp.items()
        if file
    ]
    servers = {server.name: server for server in own if server.table.url or server.table.command}
    for path in filter(os.path.lexists, (root / name for name in mcp_files.MCP_FILE_NAMES)):
        for server in mcp_files.read_servers(path, problems):
            if (first := servers.setdefault(server.name, server)).table != server.table:
                message = f"The MCP server {server.name} is taken from {first.file}. To use both, rename one."
                problems.append(FileProblem(path, server.line, message, minor=True))
    for change in (server for server in own if not (server.table.url or server.table.command)):
        if change.name in servers:
            servers[change.name] = servers[change.name].adjusted(msgspec.to_builtins(change.table))
        elif change.table.enabled:
            problems.append(change.unusable("Give it a url or a command.").problem)
    found = list(servers.values())
    problems += [server.unusable(f"Keep at most {MAX_SERVERS} servers.").problem for server in found[MAX_SERVERS:]]
    return found[:MAX_SERVERS]
