"""Taint state: which conversations and workflows have read untrusted text.

Taint passes down to what a tainted place starts from then on, and up with whatever a tainted place gives back. It is
folded from the journal, so it outlasts any summary.
"""

from typing import Any

from tierline.core.event_path import EventPath
from tierline.core.events import HistoryImported, ToolFinished
from tierline.core.messages import UserMessage
from tierline.core.tools import READ_MORE, Effect
from tierline.governance.taint.provenance import ProvenanceIndex


class TaintState:
    def __init__(self) -> None:
        self.provenance = ProvenanceIndex()
        self._sources: dict[str, str] = {}  # By path. The root's conversation spans runs, and has the empty one.
        self._readers: set[str] = set()  # The calls that read untrusted text themselves.
        self._tainted_callers: set[str] = set()  # The steps that were started by a caller who had.

    def at(self, path: str) -> str | None:
        return self._sources.get(_key(path))

    def mark(self, path: str, source: str) -> None:
        self._sources[_key(path)] = source
        self._readers.add(path)

    def mark_conversation(self, path: str, source: str) -> None:
        """Its model has read the text itself, through a tool of its provider's."""
        self._sources.setdefault(_key(path), source)

    def import_history(self, history: HistoryImported) -> None:
        self.provenance.user_texts += [one.text for one in history.messages if isinstance(one, UserMessage)]
        if history.untrusted_tool is not None:
            self.mark_conversation("", f"a result of {history.untrusted_tool} in the imported history")

    def pass_down(self, caller: str, path: str) -> str | None:
        if source := self.at(caller):
            self._sources[path] = source
            self._tainted_callers.add(path)
        return source

    def pass_up(self, path: str, caller: str) -> None:
        if source := self.at(path):
            self._sources.setdefault(_key(caller), source)

    def merge_into_root(self) -> None:
        """A run has ended. A part of it that gave nothing back may still have left text in the session's values."""
        if self._sources:
            self._sources.setdefault("", next(iter(self._sources.values())))

    def record_provenance(
        self, path: str, arguments: dict[str, Any], effect: Effect | None, result: ToolFinished
    ) -> None:
        """A composite's result is a model's or a program's own account, and a further page may be of any text."""
        if effect and effect != "composite" and result.tool != READ_MORE:
            self.provenance.record_call(
                arguments,
                result.value if result.outcome == "ok" else None,
                wrote=effect != "read",
                untrusted=path in self._readers,
                tainted_caller=path in self._tainted_callers,
            )


def _key(path: str) -> str:
    return "" if EventPath(path).is_root else path
