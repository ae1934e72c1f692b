"""Commands and background processes, in a sandbox."""

from tierline.capabilities.shell.guarding import Guarded
from tierline.capabilities.shell.toolset import SANDBOXES, ProcessInfo, SandboxKind, Shell

__all__ = ["SANDBOXES", "Guarded", "ProcessInfo", "SandboxKind", "Shell"]
