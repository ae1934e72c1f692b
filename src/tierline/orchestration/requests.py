"""Requests are not stored. A model is only ever sent what the journal folds to, so the fold gives each back exactly."""

from collections.abc import Iterable, Iterator

from tierline.core.events import Event, ModelStarted
from tierline.core.messages import Request
from tierline.orchestration.state import State


def requests(events: Iterable[Event]) -> Iterator[tuple[ModelStarted, Request]]:
    """Each attempt in a journal, at any depth and in the order of their starts, with what the model was sent."""
    state = State()
    for event in events:
        state.apply(event)
        if isinstance(event, ModelStarted):
            yield event, state.thread(event.path.rpartition("/")[0]).request
