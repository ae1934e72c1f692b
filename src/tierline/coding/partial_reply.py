"""Follows the text that the main agent is writing, so that an interruption does not take it from the model."""

from collections.abc import Iterable

from tierline.core.event_path import EventPath
from tierline.core.events import Event, InputReceived, ModelFinished, ModelStarted, TextDelta, TextReset

_HEADING = "The user interrupted your reply, and saw this much of it:\n\n"  # Journals have it, so it must stay.


class PartialReply:
    def __init__(self) -> None:
        self._parts: list[str] = []

    def follow(self, event: Event) -> None:
        if not (isinstance(event, TextDelta | TextReset | ModelFinished) and EventPath(event.path).is_root_turn):
            return
        if isinstance(event, TextDelta):
            self._parts.append(event.text)
        else:
            self._parts.clear()

    @property
    def note(self) -> str | None:
        text = "".join(self._parts).strip()
        return f"{_HEADING}{text}\n" if text else None


def with_partial_replies(events: Iterable[Event]) -> list[Event]:
    """Stored events, with the text of each interrupted reply put back where it was streamed."""
    restored: list[Event] = []
    started = 0  # The position after the main agent's latest request.
    for event in events:
        restored.append(event)
        if isinstance(event, ModelStarted) and EventPath(event.path).is_root_turn:
            started = len(restored)
        elif started and isinstance(event, InputReceived) and event.nudge and event.text.startswith(f"[{_HEADING}"):
            text = event.text.removeprefix(f"[{_HEADING}").removesuffix("\n]")
            restored.insert(started, TextDelta(text, "", path=restored[started - 1].path))
    return restored
