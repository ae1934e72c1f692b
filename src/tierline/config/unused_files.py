"""Finds the files of other coding agents that Tierline does not read, so that nobody counts on them."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tierline.config.folder import ProjectFolder
from tierline.config.tierline_toml import CONFIG_FILE_NAME
from tierline.config.toml_parser import parse_toml
from tierline.foundation.files.user_files import FileProblem, UnusableFileError, read_text
from tierline.foundation.system.dirs import codex_config_dir, user_config_dir

MAX_CLAUDE_STATE_BYTES = 8 << 20  # Of ~/.claude.json, which also holds its history.

_INSTRUCTIONS = (
    ".claude/output-styles",
    ".cursorrules",
    ".cursor/rules",
    ".github/copilot-instructions.md",
    ".github/instructions",
    "GEMINI.md",
    ".windsurfrules",
    ".windsurf/rules",
    ".clinerules",
    ".roo/rules",
    ".kiro/steering",
    ".junie/guidelines.md",
)
_SETTINGS = (
    ".codex/config.toml",
    ".codex/rules",
    "opencode.json",
    "opencode.jsonc",
    ".opencode",
    ".gemini/settings.json",
    ".cursor/cli.json",
    ".aider.conf.yml",
)
_SKILLS = (".codex/skills", ".cursor/skills", ".github/skills")
_IGNORE_FILES = (".cursorignore", ".geminiignore", ".aiderignore", ".aiignore", ".claudeignore")
_MANAGED_SETTINGS = (
    "/etc/claude-code/managed-settings.json",
    "/Library/Application Support/ClaudeCode/managed-settings.json",
)


def find_unused_files(folders: Sequence[Path]) -> list[FileProblem]:
    kinds = {
        _INSTRUCTIONS: "Put its instructions in AGENTS.md.",
        _SETTINGS: f"Put its rules and servers in {CONFIG_FILE_NAME}.",
        _IGNORE_FILES: f"To hide files, list them as workspace.protect in {CONFIG_FILE_NAME}.",
        _SKILLS: "Move its skills to .agents/skills.",
    }
    files = ((folder / name, advice) for names, advice in kinds.items() for folder in folders for name in names)
    return [FileProblem(file, None, f"It is not read. {advice}") for file, advice in files if os.path.lexists(file)]


def find_unused_personal_files(folder: ProjectFolder) -> list[FileProblem]:
    own = user_config_dir() / CONFIG_FILE_NAME
    files = [
        *map(Path, _MANAGED_SETTINGS),
        codex_config_dir() / "config.toml",
        codex_config_dir() / "rules",
        *(user_config_dir().parent / "opencode" / name for name in ("opencode.json", "opencode.jsonc")),
    ]
    messages = dict.fromkeys(filter(os.path.lexists, files), f"It is not read. Put any rules that it has in {own}.")
    for file, names in _missing_servers(folder).items():
        messages[file] = (
            f"It is not read, so these MCP servers are missing: {', '.join(names):.400}. "
            f"Give each a table [mcp.NAME] in {own}, with enabled = false if you do not want it."
        )
    return [FileProblem(file, None, message) for file, message in messages.items()]


def describe_unused(folder: ProjectFolder, *, attended: bool) -> str | None:
    """One line for the start of a run."""
    roots = [*folder.other_roots, folder.root]
    parts = dict.fromkeys((problem.file for problem in find_unused_files(roots)), "")
    parts |= {one.file: ", ".join(dict.fromkeys(one.unused)) for one in folder.claude_settings if one.unused}
    if attended:
        parts |= {file: f"MCP servers {', '.join(names)}" for file, names in _missing_servers(folder).items()}
    names = [_short_name(file, roots[0]) + (f" ({part:.120})" if part else "") for file, part in parts.items()]
    return f"Not used: {', '.join(names)}. `tierline inspect` says more." if names else None


def _short_name(file: Path, top: Path) -> str:
    if file.is_relative_to(top):
        return file.relative_to(top).as_posix()
    return f"~/{file.relative_to(Path.home()).as_posix()}" if file.is_relative_to(Path.home()) else str(file)


def _missing_servers(folder: ProjectFolder) -> dict[Path, list[str]]:
    """Those that the user has given to Claude Code or Codex, and has not named here. Only their names are taken."""
    claude = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home()) / ".claude.json"
    codex = codex_config_dir() / "config.toml"
    found: dict[Path, list[str]] = {claude: [], codex: []}
    unreadable = (UnusableFileError, ValueError, RecursionError, TypeError, AttributeError)
    with suppress(*unreadable):
        top = json.loads(read_text(claude, MAX_CLAUDE_STATE_BYTES))
        projects = [top.get("projects", {}).get(str(root), {}) for root in (*folder.other_roots, folder.root)]
        found[claude] = [name for table in (top, *projects) for name, _ in table.get("mcpServers", {}).items()]
    with suppress(*unreadable):
        tables = parse_toml(read_text(codex)).get("mcp_servers", {})
        found[codex] = [name for name, table in tables.items() if table.get("enabled", True)]
    known = {server.name for server in folder.servers} | folder.config.mcp.keys()
    missing = {file: [name for name in dict.fromkeys(names) if name not in known] for file, names in found.items()}
    return {file: names for file, names in missing.items() if names}
