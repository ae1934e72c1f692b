"""Commands and background processes, in a sandbox."""

from tierline.capabilities.shell.path_guard import GuardedPaths
from tierline.capabilities.shell.status import split_exit_code
from tierline.capabilities.shell.toolset import SANDBOXES, ProcessInfo, SandboxKind, ShellTools

__all__ = ["SANDBOXES", "GuardedPaths", "ProcessInfo", "SandboxKind", "ShellTools", "split_exit_code"]
