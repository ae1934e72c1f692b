"""`SandboxSpec`: what a sandboxed command may read and write, on any system. The rule nearest a path decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

PathAccess = Literal["none", "read", "write"]


@dataclass(frozen=True)
class SandboxSpec:
    """Whatever `access` does not name may be read, and not written."""

    folder: Path  # Where the command starts.
    access: Mapping[Path, PathAccess]
    homes: tuple[Path, ...]  # Hidden, like a folder with no access, though a program may write throwaway files in them.
    scratch: Path  # The session's own, with `tmp` and an `empty` file in it.
    environment: Mapping[str, str]
    network: bool
    substitutes: Mapping[Path, Path] = field(default_factory=dict)  # Files shown in place of others. Only on Linux.

    @property
    def rules(self) -> list[tuple[Path, PathAccess]]:
        """Outermost first, so that a later one overrides an earlier."""
        rules: dict[Path, PathAccess] = {**dict.fromkeys(self.homes, "none"), **self.access}
        return sorted(rules.items(), key=lambda rule: rule[0].parts)

    @property
    def pinned(self) -> list[Path]:
        """Writable folders with a guarded path in them. Renaming one would take that path away from its guard."""
        guarded = (path for path, access in self.access.items() if access != "write")
        above = {folder for path in guarded for folder in path.parents}
        return [folder for folder in above if folder not in self.access and self.access_at(folder) == "write"]

    def access_at(self, path: Path) -> PathAccess:
        for ancestor in (path, *path.parents):
            if ancestor in self.access or ancestor in self.homes:
                return self.access.get(ancestor, "none")
        return "read"


@dataclass(frozen=True)
class SandboxOptions:
    """How one command's sandbox differs from the usual."""

    network: bool | None = None
    opened: tuple[Path, ...] = ()  # Folders that were given to it whole, with any toolchain in them.
    shown: frozenset[Path] = frozenset()  # Files that only look like secrets.
    git_config: Path | None = None  # In place of the session's.
    substitutes: Mapping[Path, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class SandboxLaunch:
    """A program to start. It inherits `descriptors`, which whoever starts it then closes."""

    arguments: list[str]
    environment: Mapping[str, str]
    descriptors: tuple[int, ...] = ()
