"""Builds the coding agent's workspace from a folder's settings."""

from collections.abc import Sequence
from pathlib import Path

from tierline.capabilities.shell import SandboxKind
from tierline.capabilities.workspace import Workspace
from tierline.config.folder import ProjectFolder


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
    return kind(
        root,
        read=table.read,
        write=table.write,
        protect=[*runtime_data, *folder.unreadable],
        read_only=folder.unwritable,
        tools=tools,
        sandbox=sandbox,
        network=table.network,
    )
