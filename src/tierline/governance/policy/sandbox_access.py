"""`SandboxAccess`: what one command gets beyond the sandbox, as the `access` argument of its call names it."""

import os
from dataclasses import dataclass
from typing import Any

from tierline.core.errors import ToolError

ACCESS_ARGUMENT = "access"
ACCESS_TOOLS = ("shell", "process_input")  # Those that take it.
GIT = "git"
NETWORK = "network"
EVERYTHING = "all"
MAX_ACCESS_ITEMS = 10
# Labels of a shell tool.
ESCALATES = "escalates"  # Its calls can ask for access.
SANDBOXED = "sandboxed"  # A command that asks for none runs in a sandbox that works.
SANDBOXED_PROCESS = "sandboxed-process"  # It only ends a process that the session itself started.


@dataclass(frozen=True)
class SandboxAccess:
    git: bool = False  # Writes the repository's own files, but for its hooks and the settings that start programs.
    network: bool = False
    folders: tuple[str, ...] = ()  # Absolute paths, to read and write.
    everything: bool = False  # No sandbox at all.

    @classmethod
    def of_call(cls, arguments: dict[str, Any]) -> "SandboxAccess":
        """Raises `ToolError` for an item that means nothing."""
        items = arguments.get(ACCESS_ARGUMENT) or []
        if not isinstance(items, list | tuple) or len(items) > MAX_ACCESS_ITEMS:
            raise ToolError(f"access must be a list of at most {MAX_ACCESS_ITEMS} items.")
        folders = [item for item in items if item not in (GIT, NETWORK, EVERYTHING)]
        for folder in folders:
            if not (isinstance(folder, str) and os.path.isabs(folder) and folder.isprintable()):  # noqa: PTH117
                raise ToolError(f'access takes "git", "network", "all" and paths of folders, and not {folder!r:.80}.')
        return cls(GIT in items, NETWORK in items, tuple(dict.fromkeys(folders)), EVERYTHING in items)

    def __bool__(self) -> bool:
        return bool(self.items)

    def __or__(self, other: "SandboxAccess") -> "SandboxAccess":
        folders = tuple(dict.fromkeys((*self.folders, *other.folders)))
        everything = self.everything or other.everything
        return SandboxAccess(self.git or other.git, self.network or other.network, folders, everything)

    @property
    def items(self) -> list[str]:
        """As the argument has it."""
        if self.everything:
            return [EVERYTHING]
        return [*(name for name, is_set in ((GIT, self.git), (NETWORK, self.network)) if is_set), *self.folders]

    def describe(self) -> str:
        """What the command gets, for the person who is to approve it."""
        if self.everything:
            return "everything: it runs with no sandbox, with your files, keys and network"
        words = {GIT: "write access to the git repository (but not to its hooks)", NETWORK: "the network"}
        return ", and ".join(words.get(item, f"read and write access to {item}") for item in self.items)
