"""An exported session, split into attempts. Each runs from a start or a resume to the next stop.

An attempt is replayed on top of the recorded events before it, so a crash, a fork or a command between two attempts
does not have to be simulated.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from tierline.core import events as e
from tierline.core import legacy
from tierline.core.errors import UsageError
from tierline.core.event_path import EventPath
from tierline.core.results import SharedLimit
from tierline.foundation.stores import archive
from tierline.orchestration.journal import verified_events

_ATTEMPT_BOUNDARIES = (e.RunStarted, e.RunFinished, e.CancelRequested, e.SessionForked, e.UndoRequested, e.StepReopened)
# Endings that the world brought about, and not the agent: the clock, prices, and deps that were lacking.
_EXTERNAL_CAUSES = ("seconds", "usd", *get_args(SharedLimit), "price", "settings")


@dataclass(frozen=True)
class RecordedAttempt:
    """`ending` is None if it was cut short from outside. All that is known is then what it had done so far."""

    start: e.RunStarted
    origin: dict[str, str]
    events: Sequence[e.Event]
    ending: e.RunFinished | None


class SessionRecording:
    def __init__(self, file: str | os.PathLike[str]) -> None:
        self.session, records = archive.read_archive(file)
        self.events = list(verified_events(records))
        self.contexts: dict[int, e.ContextChanged] = {}  # The one in force at each request, by the request's seq.
        self.content: dict[str, Any] = {}
        self.model: str | None = None  # The first that was asked.
        self.background_calls = {event.path for event in self.events if isinstance(event, e.ToolDeferred)}
        latest: dict[str, e.ContextChanged] = {}
        for event in self.events:
            match event:
                case e.ContextChanged():
                    self.content |= event.content
                    latest[conversation_key(event.path)] = event
                case e.ModelStarted():
                    self.model = self.model or event.model
                    if context := latest.get(conversation_key(EventPath(event.path).parent)):
                        self.contexts[event.seq] = context
                case e.ModelFinished() if event.error and not event.failure:
                    raise UsageError(
                        f"A plugin set the reply of event {event.seq} aside, so {os.fspath(file)} does not have it. "
                        "Fork the session before that request, and export the fork."
                    )
        self.attempts = list(_split_attempts(self.events))
        if not self.attempts:
            raise UsageError(f"Session {self.session} had not run when it was exported, so there is nothing to replay.")


def conversation_key(path: str) -> str:
    """The root's conversation spans runs."""
    return "" if EventPath(path).is_root else path


def is_inbox_event(event: e.Event) -> bool:
    if isinstance(event, e.QuestionAnswered):
        return not event.withdrawn
    if isinstance(event, e.SignalReceived):
        return True
    return isinstance(event, e.InputReceived | e.ResumeRequested) and not event.path


def _split_attempts(events: list[e.Event]) -> Iterator[RecordedAttempt]:
    origin: dict[str, str] = {}
    starts = [event for event in events if isinstance(event, e.RunStarted)]
    last_starts = {start.run: start for start in starts}
    requested = {event.path: event.seq for event in events if isinstance(event, e.ToolRequested)}
    for start in starts:
        if start.origin is not None:
            origin = start.origin
        stop = start.seq
        while stop < len(events) and not isinstance(events[stop], _ATTEMPT_BOUNDARIES):
            stop += 1
        own = events[start.seq : stop]
        last = events[min(stop, len(events) - 1)]
        ending = last if isinstance(last, e.RunFinished) else None
        if ending and ending.status == "cancelled":
            while own and _may_be_from_cancel(own[-1]):
                own.pop()
            ending = None
        elif ending and _is_external(ending, was_resumed=start is not last_starts[start.run]):
            ending = None
        results = (event for event in own if isinstance(event, e.ToolFinished))
        if any(
            requested.get(result.path, start.seq) < start.seq for result in results if legacy.was_tool_missing(result)
        ):
            # The tool had gone since the last attempt. A release failed the call for that, and today the call waits.
            own = []
            ending = None
        yield RecordedAttempt(start, origin, list(_defer_messages_to_delivery(own)), ending)


def _is_external(ending: e.RunFinished, *, was_resumed: bool) -> bool:
    """A failure on code that has since been replaced tells nothing of the agent that made the rest of the session."""
    if ending.cause == "code":
        return was_resumed or bool(ending.remedy)
    return ending.cause in _EXTERNAL_CAUSES or legacy.was_server_down(ending) or legacy.was_code_change(ending)


def _may_be_from_cancel(event: e.Event) -> bool:
    match event:
        case e.QuestionAnswered():
            return event.withdrawn
        case e.ToolFinished():
            return event.outcome in ("cancelled", "unknown")
        case e.WaitCancelled():
            return True
    return is_inbox_event(event) or (isinstance(event, e.ValueRecorded) and event.name is not None)


def _defer_messages_to_delivery(events: Sequence[e.Event]) -> Iterator[e.Event]:
    """A message counts from its delivery. If it came any sooner in a replay, it might catch an earlier step."""
    waiting: list[e.Event] = []
    for event in events:
        if isinstance(event, e.InputReceived) and is_inbox_event(event):
            waiting.append(event)
            continue
        if isinstance(event, e.InputDelivered) and EventPath(event.path).is_root:
            yield from waiting
            waiting = []
        yield event
