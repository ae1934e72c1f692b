"""`CodingWorkspace`: the workspace as the coding agent has it. `Workspace` keeps the results that programs parse."""

from tierline.capabilities.workspace.toolset import Workspace


class CodingWorkspace(Workspace):
    _is_for_coding = True
