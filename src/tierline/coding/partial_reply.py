"""Follows the text that the main agent is writing, so that an interruption does not take it from the model."""

from tierline.core.event_path import EventPath
from tierline.core.events import Event, ModelFinished, TextDelta, TextReset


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
        return f"The user interrupted your reply, and saw this much of it:\n\n{text}\n" if text else None
