"""The user's data, configuration and cache directories. They are never inside a project, within a tool's reach."""

import os
import sys
from pathlib import Path


def user_data_dir() -> Path:
    """Journals and the list of trusted folders."""
    return _platform_dir("XDG_DATA_HOME", ".local/share", "Library/Application Support")


def user_config_dir() -> Path:
    """The personal tierline.toml, instructions, skills, agents and commands."""
    return _platform_dir("XDG_CONFIG_HOME", ".config", ".config")


def claude_config_dir() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")


def codex_config_dir() -> Path:
    return Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")


def user_cache_dir() -> Path:
    """What can be made again, such as converted models."""
    return _platform_dir("XDG_CACHE_HOME", ".cache", "Library/Caches")


def _platform_dir(variable: str, unix: str, mac: str) -> Path:
    usual = {"darwin": mac, "win32": "AppData/Local"}.get(sys.platform, unix)
    return Path(os.environ.get(variable) or Path.home() / usual) / "tierline"
