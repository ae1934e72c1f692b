"""Finds the folders of a repository whose configuration holds in a workspace, and a worktree's main checkout."""

import os
from pathlib import Path

from tierline.config.compat.claude_settings import LOCAL_SETTINGS, PROJECT_SETTINGS
from tierline.config.compat.mcp_files import MCP_FILE_NAMES
from tierline.config.tierline_toml import CONFIG_FILE_NAME
from tierline.foundation.files.user_files import UnusableFileError, read_text
from tierline.foundation.system.git import find_git_dir, find_worktree_root
from tierline.foundation.system.paths import real_path

SETTINGS_FILES = (CONFIG_FILE_NAME, *MCP_FILE_NAMES, PROJECT_SETTINGS, LOCAL_SETTINGS)


def folders_down_to(workspace: Path) -> list[Path]:
    """From the top of its repository. A home folder that is kept in git is not the project of all that lies in it."""
    top = find_worktree_root(workspace)
    if top is None or top == real_path(Path.home()):
        return [workspace]
    return [folder for folder in (*reversed(workspace.parents), workspace) if folder.is_relative_to(top)]


def in_main_checkout(folder: Path) -> Path | None:
    """The same folder of the main checkout, if this one is in a linked worktree."""
    if (top := find_worktree_root(folder)) is None:
        return None
    git_dir = find_git_dir(top)
    if git_dir.parts[-3:-1] != (".git", "worktrees"):
        return None
    # Any download can claim to be a worktree, so the main checkout has to name it too.
    named = (_text_of(git_dir / "gitdir") or "").strip()
    if not named or real_path(git_dir / named).parent != real_path(top):
        return None
    return git_dir.parents[2] / folder.relative_to(top)


def has_same_settings(folder: Path, other: Path) -> bool:
    """Whether each file of settings that `folder` has is in `other` too, word for word."""
    own = {name: _text_of(folder / name) for name in SETTINGS_FILES if os.path.lexists(folder / name)}
    return all(text is not None and text == _text_of(other / name) for name, text in own.items())


def _text_of(file: Path) -> str | None:
    try:
        return read_text(file)
    except UnusableFileError:
        return None
