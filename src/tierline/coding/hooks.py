"""Runs Claude Code's shell hooks, as a plugin."""

from pathlib import Path

from tierline.config.folder import ProjectFolder
from tierline.core.plugin import Plugin


def hook_plugins(folder: ProjectFolder, root: Path) -> list[Plugin]:
    return []
