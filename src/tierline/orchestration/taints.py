"""Which conversations and workflows have read untrusted text. It is a part of the fold, so it outlasts any summary.

Taint passes down to what a tainted place starts from then on, and up with whatever a tainted place gives back.
"""

from typing import Any

from tierline.core.events import ToolFinished
from tierline.core.tools import Effect
from tierline.governance.taint import Evidence, Exchange


class Taints:
    def __init__(self) -> None:
        self.evidence = Evidence()
        self._sources: dict[str, str] = {}  # By path. The root's conversation spans runs, and has the empty one.
        self._readers: set[str] = set()  # The calls that read untrusted text themselves.

    def at(self, path: str) -> str | None:
        return self._sources.get(path if "/" in path else "")

    def mark(self, path: str, source: str) -> None:
        self._sources[path if "/" in path else ""] = source
        self._readers.add(path)

    def pass_down(self, caller: str, path: str) -> str | None:
        if source := self.at(caller):
            self._sources[path] = source
        return source

    def pass_up(self, path: str, caller: str) -> None:
        if source := self.at(path):
            self._sources.setdefault(caller if "/" in caller else "", source)

    def witness(self, path: str, arguments: dict[str, Any], effect: Effect | None, result: ToolFinished) -> None:
        """A write's result may only echo its arguments, and a composite's is a model's or a program's own account."""
        if path in self._readers:
            self.evidence.untrusted.append(Exchange(result.tool, arguments, result.value))
        elif effect == "read" and result.outcome == "ok":
            self.evidence.trusted.append(Exchange(result.tool, arguments, result.value))
