"""`CommandConfinement`: the sandbox of one command, and what has to be checked or put back once it has ended."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tierline.foundation.sandboxes.spec import PathAccess, SandboxOptions


@dataclass
class CommandConfinement:
    """`restore` must be called once the command has ended."""

    rules: dict[Path, PathAccess]
    options: SandboxOptions
    variables: dict[str, str] = field(default_factory=dict)
    afterwards: list[Callable[[], Iterable[str] | None]] = field(default_factory=list)

    def restore(self) -> str:
        """Returns what to tell the model and the user, if anything."""
        notes: list[str] = []
        for step in self.afterwards:
            try:
                notes += step() or ()
            except OSError as error:
                notes.append(f"What a command changed could not be checked ({error}). Check it.")
        return " ".join(filter(None, notes))
