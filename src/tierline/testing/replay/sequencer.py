"""Matches the events of one replayed attempt to the recording, and releases recorded results in order.

Events are compared by path, so parallel branches cannot confuse the comparison. An outside input is released only
after everything before it has happened again, so each race has the same winner.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import msgspec

from tierline.core import events as e
from tierline.core import legacy
from tierline.core.event_path import EventPath
from tierline.orchestration.kernel.task_tracking import TaskTracker
from tierline.orchestration.state.session_state import SessionState
from tierline.testing.replay.diff import (
    ReplayDivergence,
    comparable_fields,
    describe_divergence,
    normalize_fields,
    normalize_path,
)
from tierline.testing.replay.recording import RecordedAttempt, SessionRecording, is_inbox_event

E = TypeVar("E", bound=e.Event)
# By which two sleeps or timeouts may differ. Each is measured from its event, which comes a moment later.
SLEEP_TOLERANCE_SECONDS = 2.0


class ReplaySequencer:
    def __init__(
        self,
        recording: SessionRecording,
        attempt: RecordedAttempt,
        state: SessionState,
        folder: str | None,
        age: timedelta,
    ) -> None:
        self.age = age  # How long ago the attempt began.
        self.recording = recording
        self.attempt = attempt
        self._state = state
        self._folder = folder
        self.events: list[e.Event] = []  # Those that must happen again, and the commands, in order.
        self.divergence: ReplayDivergence | None = None
        self.finished = asyncio.Event()  # Set at a divergence, and at the end of an attempt that was cut short.
        self.progress = 0
        self.busy = 0
        self.uses_mock_servers = False
        self._by_path: dict[str, deque[int]] = defaultdict(deque)
        self._carried: dict[int, e.Event] = {}  # What tools and recorded steps wrote as they ran.
        self._index_events(attempt)
        self._cursor = 0
        self._last_woken = -1
        self._matched = set[int]()
        self._waiters: dict[int, list[asyncio.Future[None]]] = defaultdict(list)
        self._released: dict[str, e.Event] = {}  # By path: the result that is released, and not yet recorded.
        self._started: set[str] = set()
        self._yield_lock = asyncio.Lock()
        self._advance()

    def _index_events(self, attempt: RecordedAttempt) -> None:
        in_workflow = bool(self._state.root.workflow)
        for event in attempt.events:
            if EventPath(event.path).is_root_turn and isinstance(event, e.StrategyStarted | e.StrategyFinished):
                in_workflow = isinstance(event, e.StrategyStarted)
            queue = self._by_path[normalize_path(event.path)]
            running = bool(queue) and isinstance(self.events[queue[-1]], e.ToolStarted)
            is_retry = running and isinstance(event, e.ToolStarted)
            if _is_written_inside_step(event, running) or (in_workflow and _is_delivery(event)):
                self._carried[event.seq] = event
            elif not (is_retry or isinstance(event, e.ContextChanged)):
                queue.append(len(self.events))
                self.events.append(event)

    @property
    def pending_events(self) -> Iterator[e.Event]:
        return (self.events[at] for at in range(self._cursor, len(self.events)) if at not in self._matched)

    @property
    def due_command(self) -> e.Event | None:
        """The answer or message that is due."""
        event = next(self.pending_events, None)
        return event if event and is_inbox_event(event) and not self.divergence else None

    def has_happened(self, index: int) -> bool:
        return index in self._matched

    def next_at(self, path: str) -> e.Event | None:
        return self.events[queue[0]] if (queue := self._by_path.get(normalize_path(path))) else None

    async def wait_until_due(self, path: str) -> e.Event:
        """Wait until the next event at this path is due. If there is none, the attempt stopped before it came."""
        queue = self._by_path.get(normalize_path(path))
        await self.wait_for_index(queue[0] if queue else len(self.events) + 1)
        assert queue
        return self.events[queue[0]]

    async def release_result(self, path: str) -> e.Event:
        """As `wait_until_due`. What is next recorded at the path is then taken from the file."""
        self._released[path] = event = await self.wait_until_due(path)
        return event

    async def wait_for_index(self, index: int) -> None:
        if self._cursor < index or self.divergence:
            waiter = asyncio.get_running_loop().create_future()
            self._waiters[index].append(waiter)
            await waiter

    async def yield_to_released(self, tracker: TaskTracker) -> None:
        """A result that has been released is recorded before the caller goes on, as it was the first time."""
        async with self._yield_lock:  # Steps return in the order of their flushes, so callers must keep theirs.
            if self._last_woken == self._cursor:
                await tracker.idle(unless=lambda: self._last_woken != self._cursor)

    def release_out_of_turn(self) -> bool:
        """Let the first that waits go out of turn, since what it waits for does not come. Returns whether one did."""
        if waiting := [index for index in self._waiters if index < len(self.events)]:
            self._wake(min(waiting))
        return bool(waiting)

    def match(self, event: e.Event, path: str) -> list[e.Event]:
        """What to journal for an event of the replay. The last is that event, or the file's own in its place."""
        if _is_written_inside_step(event, path in self._started):
            key = (path, _event_key(event))
            duplicates = (seq for seq, old in self._carried.items() if (old.path, _event_key(old)) == key)
            self._carried.pop(next(duplicates, 0), None)
            return [event]
        if isinstance(event, e.ContextChanged) or self.divergence:  # The first counts as a part of its request.
            return [event]
        if isinstance(event, e.ToolStarted) and path in self._started:  # A plugin tries the call again.
            return [event]
        if isinstance(event, e.ToolStarted):
            self._started.add(path)
        else:
            self._started.discard(path)
        released = self._released.pop(path, None)
        if released and type(released) is type(event) and not _is_newly_refused(event, released):
            self._mark_matched(path)
            unstamped = msgspec.structs.replace(released, seq=0, at=e.EPOCH, path="", actor=e.RUNTIME)
            return [*self._carried_before(released), unstamped]
        if expected := self.next_at(path) or (self.attempt.ending and next(self.pending_events, self.attempt.ending)):
            self._compare(expected, event, path)
        if isinstance(event, e.WaitStarted) and isinstance(expected, e.WaitStarted) and not self.divergence:
            # The times of the file's signals decide which of them are in time, and only against the file's deadline.
            return [msgspec.structs.replace(event, until=shift_times(expected, self.age).until)]
        return [event]

    def check_ending(self, ending: e.RunFinished | None) -> None:
        """The replayed attempt has ended so or, with None, has come to a standstill."""
        if self.divergence or not (expected := next(self.pending_events, self.attempt.ending)):
            return
        if ending and ending.cause == "code" and isinstance(expected, e.RunFinished) and not expected.cause:
            ending = msgspec.structs.replace(ending, cause=None)  # A release gave a bug no cause.
        recorded_fields = self._recorded_fields(expected)
        current_fields = normalize_fields(comparable_fields(ending), self._folder) if ending else {}
        if recorded_fields != current_fields:
            self.divergence = describe_divergence(expected, recorded_fields, self.attempt.start.path, current_fields)

    def _compare(self, expected: e.Event, event: e.Event, path: str) -> None:
        alike = type(expected) is type(event) and normalize_path(expected.path) == normalize_path(path)
        if alike and (is_inbox_event(expected) or self._is_plainly_same(expected, event, path)):
            return self._mark_matched(path)
        recorded_fields = self._recorded_fields(expected)
        if isinstance(expected, e.QuestionAsked) and isinstance(event, e.QuestionAsked):
            event = _with_legacy_prompt(event, expected)
        if isinstance(expected, e.InputReceived) and isinstance(event, e.InputReceived):
            event = msgspec.structs.replace(event, text=legacy.summary_prompt_like(event.text, expected.text))
        fields = self._current_request_fields(path) if isinstance(event, e.ModelStarted) else comparable_fields(event)
        current_fields = normalize_fields(fields, self._folder)
        if alike and self.uses_mock_servers and {"run_code", "search_tools"} & {*recorded_fields.get("tools", ())}:
            # The journal has a server's tools only as the model was shown them.
            current_fields["tools"] = recorded_fields["tools"]
        if alike and recorded_fields == current_fields:
            return self._mark_matched(path)
        self.divergence = describe_divergence(expected, recorded_fields, path, current_fields)
        self.finished.set()
        return None

    def _is_plainly_same(self, expected: e.Event, event: e.Event, path: str) -> bool:
        if isinstance(expected, e.SleepStarted) and isinstance(event, e.SleepStarted):
            return self._ends_alike(expected, event)
        if isinstance(expected, e.WaitStarted) and isinstance(event, e.WaitStarted):
            is_same_signal = (expected.name_digest, expected.is_typed) == (event.name_digest, event.is_typed)
            return is_same_signal and self._ends_alike(expected, event)
        if isinstance(expected, e.ModelStarted):
            old = self.recording.contexts.get(expected.seq)
            digests = [old.instructions, old.tools, old.output] if old else []
            return self._state.conversation(EventPath(path).parent).digests == digests
        return False

    def _ends_alike(self, expected: e.SleepStarted | e.WaitStarted, event: e.SleepStarted | e.WaitStarted) -> bool:
        """At the same time, or after the same length of time. A wait that goes on keeps its first deadline."""
        if event.until in (expected.until, shift_times(expected, self.age).until):
            return True
        if not (event.until and expected.until):
            return False
        difference = (event.until - datetime.now(UTC)) - (expected.until - expected.at)
        return abs(difference).total_seconds() < SLEEP_TOLERANCE_SECONDS

    def _recorded_fields(self, recorded: e.Event) -> Any:
        fields = comparable_fields(recorded)
        if old := self.recording.contexts.get(recorded.seq):
            content = self.recording.content
            fields = _request_fields(content[old.instructions], content[old.tools], content[old.output])
        return normalize_fields(fields, self.attempt.origin.get("folder"))

    def _current_request_fields(self, path: str) -> dict[str, Any]:
        """Its messages need no comparing: they are the fold of events that have been compared."""
        conversation = self._state.conversation(EventPath(path).parent)
        return _request_fields(conversation.instructions, msgspec.to_builtins(conversation.tools), conversation.output)

    def _carried_before(self, result: e.Event) -> Iterator[e.Event]:
        due = []
        for event in self._carried.values():
            if event.seq > result.seq:
                break
            if not isinstance(event, e.HandoffRequested | e.ToolReconciled) or event.path == result.path:
                due.append(event.seq)
        return map(self._carried.pop, due)

    def _mark_matched(self, path: str) -> None:
        self._matched.add(self._by_path[normalize_path(path)].popleft())
        self.progress += 1
        self._advance()

    def _advance(self) -> None:
        while self._cursor in self._matched:
            self._cursor += 1
            self._wake(self._cursor)
        if self._cursor == len(self.events) and not self.attempt.ending:
            self.finished.set()

    def _wake(self, index: int) -> None:
        for waiter in self._waiters.pop(index, ()):
            if not waiter.done():
                waiter.set_result(None)
                self._last_woken = index


def shift_times(event: E, by: timedelta) -> E:
    """As if the attempt began just now, so that a deadline has passed only if it had then."""
    times = {name: value for name in event.__struct_fields__ if isinstance(value := getattr(event, name), datetime)}
    latest = datetime.max.replace(tzinfo=UTC) - abs(by)
    return msgspec.structs.replace(event, **{name: min(time, latest) + by for name, time in times.items()})


def _request_fields(instructions: str, tools: Any, output: Any) -> dict[str, Any]:
    named = {tool["name"]: {key: tool[key] for key in ("description", "parameters")} for tool in tools}
    fields = {"instructions": instructions, "tools": dict(sorted(named.items())), "output": output}
    return {"type": e.ModelStarted.type, **fields}


def _with_legacy_prompt(current: e.QuestionAsked, old: e.QuestionAsked) -> e.QuestionAsked:
    """A release that recorded no defaults also ended its prompts sooner."""
    is_older = old.defaults is None and current.defaults is not None and current.prompt.startswith(old.prompt)
    return msgspec.structs.replace(current, prompt=old.prompt) if is_older else current


def _is_written_inside_step(event: e.Event, running: bool) -> bool:
    """`running` is whether a call at its path has started."""
    if isinstance(event, e.ValueRecorded):
        return event.name is not None
    return isinstance(event, e.HandoffRequested | e.ToolReconciled) or (running and isinstance(event, e.ContextTainted))


def _is_delivery(event: e.Event) -> bool:
    """A workflow receives a message inside a recorded step, whose code does not run."""
    return isinstance(event, e.InputDelivered) and EventPath(event.path).is_root


def _event_key(event: e.Event) -> tuple[str, str | None]:
    return event.type, getattr(event, "name", None)


def _is_newly_refused(event: e.Event, released: e.Event) -> bool:
    """Whether a plugin now turns down a result that was accepted."""
    if isinstance(event, e.ToolFinished) and isinstance(released, e.ToolFinished):
        return released.outcome == "ok" and event.outcome != "ok"
    return isinstance(event, e.ModelFinished) and bool(event.error) and not getattr(released, "error", None)
