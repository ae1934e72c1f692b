"""AG-UI's subagent events.

A stream announces a subagent before any of its events, and ends it once. One that waits is announced again later.
"""

from collections.abc import Sequence

from ag_ui import core as ui

from tierline.channels.http.agui.messages import AGUIEvents
from tierline.core.results import Question

MAX_DESCRIPTION = 500


class AGUISubagentTracker:
    """A subagent's id is its path."""

    def __init__(self) -> None:
        self._starts: dict[str, ui.SubagentStartedEvent] = {}
        self._active: dict[str, bool] = {}  # Those that this stream has announced.

    def __contains__(self, path: str) -> bool:
        return path in self._starts

    def owner(self, path: str) -> str | None:
        """The innermost subagent at or above a path."""
        while path and path not in self._starts:
            path = path.rpartition("/")[0]
        return path or None

    def add(self, path: str, task: str, call: str | None) -> AGUIEvents:
        above, _, name = path.rpartition("/")
        self._starts[path] = ui.SubagentStartedEvent(
            subagent_run_id=path,
            name=name,
            description=task[:MAX_DESCRIPTION],
            parent_subagent_run_id=self.owner(above),
            parent_tool_call_id=call,
        )
        return self.announce(path)

    def announce(self, id: str | None) -> AGUIEvents:
        if id and id not in self._active:
            yield from self.announce(self._starts[id].parent_subagent_run_id)
            self._active[id] = True
            yield self._starts[id]

    def new_stream(self) -> None:
        self._active.clear()

    def finish(self, id: str, result: object) -> AGUIEvents:
        yield from self.announce(id)
        if self._active[id]:
            self._active[id] = False
            yield from self.fail(f"{id}/", "The agent that it worked for has ended.")
            yield ui.SubagentFinishedEvent(subagent_run_id=id, result=result)

    def fail(self, under: str, reason: str) -> AGUIEvents:
        for id in self._leave(under):
            yield ui.SubagentErrorEvent(subagent_run_id=id, message=reason)

    def suspend(self, questions: Sequence[Question]) -> AGUIEvents:
        for question in questions:
            yield from self.announce(self.owner(question.path))
        for id in self._leave(""):
            own = [question.id for question in questions if self.owner(question.path) == id]
            outcome = ui.SubagentFinishedSuspendedOutcome(interrupt_ids=own or None)
            yield ui.SubagentFinishedEvent(subagent_run_id=id, outcome=outcome)

    def _leave(self, under: str) -> list[str]:
        """The innermost first."""
        ids = [id for id, active in reversed(self._active.items()) if active and f"{id}/".startswith(under)]
        self._active |= dict.fromkeys(ids, False)
        return ids
