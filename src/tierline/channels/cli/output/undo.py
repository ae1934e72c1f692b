"""The lines that list the writes of an undo, before it and after it."""

from collections.abc import Iterator, Sequence

from tierline.channels.common.event_summary import UNDO_LABELS
from tierline.channels.common.screen import StyledPart, abbreviate, format_call
from tierline.core.results import UndoItem

_STYLES = {"pending": "cyan", "undone": "green", "failed": "red", "unknown": "red"}


def undo_lines(items: Sequence[UndoItem]) -> Iterator[list[StyledPart]]:
    width = max((len(UNDO_LABELS[item.status]) for item in items), default=0)
    for item in items:
        label = (f"  {UNDO_LABELS[item.status]:{width}}  ", _STYLES.get(item.status, "yellow"))
        hook = f"  with {abbreviate(item.undo_tool)}" if item.status == "pending" else ""
        reason = f"  {abbreviate(item.reason, 300)}" if item.reason else ""
        yield [label, format_call(item.tool, item.arguments), (hook + reason, "dim")]
