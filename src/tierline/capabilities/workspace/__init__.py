"""The workspace: file, search and shell tools that are confined to one folder."""

from tierline.capabilities.workspace.edit.write_plan import FileChange
from tierline.capabilities.workspace.toolset import Workspace

__all__ = ["FileChange", "Workspace"]
