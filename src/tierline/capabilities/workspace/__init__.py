"""A folder that an agent may work in, and cannot leave."""

from tierline.capabilities.workspace.changes import Change
from tierline.capabilities.workspace.toolset import Workspace

__all__ = ["Change", "Workspace"]
