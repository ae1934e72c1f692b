"""The user's data and cache directories. They are never inside a project, where a tool could reach them."""

import os
import sys
from pathlib import Path


def user_data_dir() -> Path:
    """Journals and the list of trusted folders."""
    return _platform_dir("XDG_DATA_HOME", ".local/share", "Library/Application Support")


def user_cache_dir() -> Path:
    """What can be made again, such as converted models."""
    return _platform_dir("XDG_CACHE_HOME", ".cache", "Library/Caches")


def _platform_dir(variable: str, unix: str, mac: str) -> Path:
    usual = {"darwin": mac, "win32": "AppData/Local"}.get(sys.platform, unix)
    return Path(os.environ.get(variable) or Path.home() / usual) / "tierline"
