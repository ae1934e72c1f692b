"""A folder that an agent may work in, and cannot leave."""

from tierline.capabilities.workspace.edit.write_plan import FileChange
from tierline.capabilities.workspace.toolset import Workspace

__all__ = ["FileChange", "Workspace"]
