"""Builds the coding agent's workspace from a folder's settings."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tierline.capabilities.shell import SandboxKind
from tierline.capabilities.workspace import Workspace
from tierline.capabilities.workspace.access.sensitive_files import CLAUDE_HOOK_PATHS
from tierline.config.folder import ProjectFolder
from tierline.core.errors import UsageError


def build_workspace(
    kind: type[Workspace],
    folder: ProjectFolder,
    root: Path,
    *,
    tools: Sequence[str] | None,
    sandbox: SandboxKind,
    runtime_data: Sequence[Path],
) -> Workspace:
    table = folder.config.workspace
    hook_paths = [f"/**/{name}" for name in CLAUDE_HOOK_PATHS] if kind._is_for_coding else []
    workspace = kind(
        root,
        read=table.read,
        write=table.write,
        protect=[*runtime_data, *folder.unreadable, *map(_anchored, table.protect)],
        read_only=[*folder.unwritable, *hook_paths, *map(_anchored, table.read_only)],
        expose=list(map(_anchored, table.expose)),
        tools=tools,
        sandbox=sandbox,
        network=table.network,
        env=table.env,
    )
    for name in table.add_dirs:
        try:
            workspace.add_dir(name)
        except UsageError as error:  # It may come from another program's settings, and must not stop the start.
            workspace._warnings.append(str(error))
    for skill in folder.skills if workspace._is_for_coding else ():  # Commands run their scripts.
        with suppress(UsageError):
            workspace.add_dir(skill.file.parent, writable=False)
    return workspace


def _anchored(glob: str) -> str:
    """As in .gitignore, one with no slash before its end matches at any depth."""
    glob = os.path.expanduser(glob)
    return glob if "/" in glob.rstrip("/") or glob in ("", ".", "./", "..", "../") else f"**/{glob}"
