"""What the user has said of a server's tools: which to offer, and how far to believe it."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Terms:
    name: str
    label: str  # The name, or what stands for it.
    keep: Sequence[str]
    exclude: Sequence[str]
    trusted: bool
    untrusted: bool
    instructions: bool
    timeout: float | None

    @property
    def shows_instructions(self) -> bool:
        """An untrusted server's text taints a run when a tool returns it. In the system prompt it would not."""
        return self.instructions and not self.untrusted

    def wants(self, tool: str) -> bool:
        return _matches(tool, self.keep) and not _matches(tool, self.exclude)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)
