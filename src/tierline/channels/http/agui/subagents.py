"""AG-UI's subagent events. A subagent's id is its path.

A stream announces a subagent before any of its events, and ends it once. One that waits is announced again later.
"""

from collections.abc import Sequence

from ag_ui import core as ui

from tierline.channels.http.agui.messages import AGUIEvents
from tierline.core.json_values import as_text
from tierline.orchestration.views.items import StepView, ToolCallView

MAX_DESCRIPTION = 500


class AGUISubagentTracker:
    """The subagents that one stream has announced."""

    def __init__(self) -> None:
        self._announced: set[str] = set()
        self._active: list[str] = []  # The innermost come last.

    def announce(self, subagent: StepView | None) -> AGUIEvents:
        if not subagent or subagent.path in self._announced:
            return
        yield from self.announce(subagent.subagent)
        self._announced.add(subagent.path)
        self._active.append(subagent.path)
        yield ui.SubagentStartedEvent(
            subagent_run_id=subagent.path,
            name=subagent.name,
            description=subagent.task[:MAX_DESCRIPTION],
            parent_subagent_run_id=id_of(subagent.subagent),
            parent_tool_call_id=id_of(subagent.parent_call),
        )

    def finish(self, subagent: StepView) -> AGUIEvents:
        if subagent.status != "cancelled":
            yield from self.announce(subagent)
        if subagent.path not in self._active:
            return
        self._active.remove(subagent.path)
        if subagent.status == "ok":
            yield ui.SubagentFinishedEvent(subagent_run_id=subagent.path, result=subagent.value)
        else:
            reason = (
                as_text(subagent.value) if subagent.status == "error" else "What it worked for ended before it did."
            )
            yield ui.SubagentErrorEvent(subagent_run_id=subagent.path, message=reason)

    def suspend(self, interrupts: Sequence[ui.Interrupt]) -> AGUIEvents:
        while self._active:
            id = self._active.pop()
            own = [interrupt.id for interrupt in interrupts if interrupt.subagent_run_id == id]
            outcome = ui.SubagentFinishedSuspendedOutcome(interrupt_ids=own or None)
            yield ui.SubagentFinishedEvent(subagent_run_id=id, outcome=outcome)


def id_of(item: ToolCallView | StepView | None) -> str | None:
    return item.path if item else None
