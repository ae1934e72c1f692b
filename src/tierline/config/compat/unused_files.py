"""Finds the files of other coding agents that Tierline does not read, so that nobody counts on them."""

import os
from collections.abc import Sequence
from pathlib import Path

from tierline.config.tierline_toml import CONFIG_FILE_NAME
from tierline.foundation.files.user_files import FileProblem
from tierline.foundation.system.dirs import codex_config_dir, user_config_dir

_OWN_INSTRUCTIONS = ("AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md")
_INSTRUCTIONS = (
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
_IGNORE_FILES = (".cursorignore", ".geminiignore", ".aiderignore", ".aiignore", ".claudeignore")
_MANAGED_SETTINGS = (
    "/etc/claude-code/managed-settings.json",
    "/Library/Application Support/ClaudeCode/managed-settings.json",
)


def find_unused_files(folders: Sequence[Path]) -> list[FileProblem]:
    """Each is `minor` once the project has a file of that kind which is read."""
    kinds = [
        (_INSTRUCTIONS, _OWN_INSTRUCTIONS, "Put its instructions in AGENTS.md."),
        (_SETTINGS, (CONFIG_FILE_NAME,), f"Put its rules and servers in {CONFIG_FILE_NAME}."),
        (_IGNORE_FILES, (CONFIG_FILE_NAME,), f"To hide files, list them as workspace.protect in {CONFIG_FILE_NAME}."),
    ]
    return [
        FileProblem(file, None, f"It is not read. {advice}", minor=bool(_existing(folders, replacements)))
        for names, replacements, advice in kinds
        for file in _existing(folders, names)
    ]


def summarize_unused_files(folders: Sequence[Path]) -> list[FileProblem]:
    """One line for the start of a run, if any of them matters."""
    files = [problem.file for problem in find_unused_files(folders) if not problem.minor]
    names = ", ".join(file.relative_to(folders[0]).as_posix() for file in files)
    return [FileProblem(folders[0], None, f"Not read: {names}. `tierline inspect` says more.")] if files else []


def find_unused_personal_files() -> list[FileProblem]:
    files = [
        *map(Path, _MANAGED_SETTINGS),
        Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home()) / ".claude.json",
        codex_config_dir() / "config.toml",
        *(user_config_dir().parent / "opencode" / name for name in ("opencode.json", "opencode.jsonc")),
    ]
    message = f"It is not read. Put any rules and MCP servers that it has in {user_config_dir() / CONFIG_FILE_NAME}."
    return [FileProblem(file, None, message, minor=True) for file in files if os.path.lexists(file)]


def _existing(folders: Sequence[Path], names: Sequence[str]) -> list[Path]:
    return [folder / name for folder in folders for name in names if os.path.lexists(folder / name)]
