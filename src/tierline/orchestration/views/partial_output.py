"""Derives `output.partial` events from the streamed text, on the reader's side. An unread run pays nothing."""

from collections.abc import Iterable, Iterator
from typing import Any

from tierline.core import events as e
from tierline.core.event_path import EventPath
from tierline.core.json_values import to_json_value
from tierline.core.output import OutputSchema

GROWTH = 0.02  # The text is parsed again once it has grown by this share, so that the work stays linear in its length.


class PartialOutputReader:
    """Give it one session's events in order. Each comes back, with any partial output that it leads to."""

    def __init__(self, output: OutputSchema | None) -> None:
        self._output = output
        self._begin("", "")

    def expand(self, events: Iterable[e.Event]) -> Iterator[e.Event]:
        for event in events:
            yield from self._expand(event)

    def _expand(self, event: e.Event) -> list[e.Event]:
        if not (self._output and EventPath(event.path).is_root_turn):
            return [event]
        if isinstance(event, e.TextDelta):
            if event.path != self._path:
                self._begin(event.path, event.agent)
            self._parts.append(event.text)
            self._length += len(event.text)
            return [event, *self._parse()] if self._length >= self._parsed * (1 + GROWTH) else [event]
        if isinstance(event, e.ModelFinished) and event.path == self._path and self._length > self._parsed:
            return [*self._parse(), event]
        if isinstance(event, e.TextReset | e.ModelStarted):
            self._begin("", "")
        return [event]

    def _begin(self, path: str, agent: str) -> None:
        self._path = path
        self._agent = agent
        self._parts: list[str] = []
        self._length = 0
        self._parsed = 0
        self._shown: Any = None

    def _parse(self) -> list[e.Event]:
        from tierline.core.partial_output import partial_output  # Pydantic is slow to import.

        assert self._output
        self._parts = ["".join(self._parts)]
        self._parsed = self._length
        try:
            output = partial_output(self._output.type, self._parts[0])
            if output is None or output == self._shown:
                return []
            to_json_value(output)
        except Exception:  # A type's own code, such as a computed field, may need what has not come yet.
            return []
        self._shown = output
        return [e.PartialOutput(output, self._agent, path=self._path)]
