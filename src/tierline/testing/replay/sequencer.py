"""Matches the events of one replayed attempt to the recording, and releases recorded results in order.

Events are compared by path, so parallel branches cannot confuse the comparison. An outside input is released only
after everything before it has happened again, so each race has the same winner.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import msgspec

from tierline.core import events as e
from tierline.orchestration.kernel.task_tracking import TaskTracker
from tierline.orchestration.state.session_state import SessionState
from tierline.testing.replay.diff import (
    ReplayDivergence,
    comparable_fields,
    describe_divergence,
    normalize_fields,
    normalize_path,
)
from tierline.testing.replay.recording import RecordedAttempt, SessionRecording, is_inbox_event, parent_path

SLEEP_TOLERANCE_SECONDS = (
    2.0  # Seconds by which two sleeps may differ. Each is measured from its event, which comes a moment later.
)


class ReplaySequencer:
    def __init__(
        self, recording: SessionRecording, stretch: RecordedAttempt, state: SessionState, folder: str | None
    ) -> None:
        self.recording = recording
        self.stretch = stretch
        self._state = state
        self._folder = folder
        self.events: list[e.Event] = []  # Those that must happen again, and the commands, in order.
        self.divergence: ReplayDivergence | None = None
        self.over = asyncio.Event()  # Set at a divergence, and when a stretch that was cut short has got that far.
        self.progress = self.busy = 0
        self.served = False  # Whether an MCP server has been stood in for.
        self._by_path: dict[str, deque[int]] = defaultdict(deque)
        self._carried: dict[int, e.Event] = {}  # What tools and recorded steps wrote as they ran.
        self._sort(stretch)
        self._cursor = 0
        self._opened = -1
        self._met = set[int]()
        self._gates: dict[int, list[asyncio.Future[None]]] = defaultdict(list)
        self._given: dict[str, e.Event] = {}  # By path: the result that has been let in, and is yet to be recorded.
        self._started: set[str] = set()
        self._giving_way = asyncio.Lock()
        self._advance()

    def _sort(self, stretch: RecordedAttempt) -> None:
        in_workflow = bool(self._state.root.workflow)
        for event in stretch.events:
            at_root = event.path.count("/") == 1
            if at_root and isinstance(event, e.StrategyStarted | e.StrategyFinished):
                in_workflow = isinstance(event, e.StrategyStarted)
            queue = self._by_path[normalize_path(event.path)]
            running = bool(queue) and isinstance(self.events[queue[-1]], e.ToolStarted)
            again = running and isinstance(event, e.ToolStarted)
            if _is_written_inside_step(event, running) or (in_workflow and _is_delivery(event)):
                self._carried[event.seq] = event
            elif not (again or isinstance(event, e.ContextChanged)):
                queue.append(len(self.events))
                self.events.append(event)

    @property
    def ahead(self) -> Iterator[e.Event]:
        return (self.events[at] for at in range(self._cursor, len(self.events)) if at not in self._met)

    @property
    def command(self) -> e.Event | None:
        """The answer or message that is due."""
        return event if (event := next(self.ahead, None)) and is_inbox_event(event) and not self.divergence else None

    def next_at(self, path: str) -> e.Event | None:
        return self.events[queue[0]] if (queue := self._by_path.get(normalize_path(path))) else None

    async def turn(self, path: str) -> e.Event:
        """Wait until the next event at this path is due. If there is none, the stretch stopped before it came."""
        queue = self._by_path.get(normalize_path(path))
        await self.until(queue[0] if queue else len(self.events) + 1)
        assert queue
        return self.events[queue[0]]

    async def result(self, path: str) -> e.Event:
        """As `turn`. What is next recorded at the path is then taken from the file."""
        self._given[path] = event = await self.turn(path)
        return event

    async def until(self, index: int) -> None:
        if self._cursor < index or self.divergence:
            self._gates[index].append(gate := asyncio.get_running_loop().create_future())
            await gate

    async def give_way(self, tracker: TaskTracker) -> None:
        """A result that has been let in is recorded before the caller goes on, as it was the first time."""
        async with self._giving_way:  # Steps return in the order of their flushes, so callers must keep theirs.
            if self._opened == self._cursor:
                await tracker.idle(unless=lambda: self._opened != self._cursor)

    def hurry(self) -> bool:
        """Let the first that waits go out of turn, since what it waits for does not come. Returns whether one did."""
        if waiting := [index for index in self._gates if index < len(self.events)]:
            self._open(min(waiting))
        return bool(waiting)

    def take(self, event: e.Event, path: str) -> list[e.Event]:
        """What to journal for an event of today's. The last is that event, or the file's own in its place."""
        if _is_written_inside_step(event, path in self._started):
            twins = (
                seq for seq, old in self._carried.items() if (old.path, _event_key(old)) == (path, _event_key(event))
            )
            self._carried.pop(next(twins, 0), None)
            return [event]
        if isinstance(event, e.ContextChanged) or self.divergence:  # The first counts as a part of its request.
            return [event]
        if isinstance(event, e.ToolStarted) and path in self._started:  # A plugin tries the call again.
            return [event]
        if isinstance(event, e.ToolStarted):
            self._started.add(path)
        else:
            self._started.discard(path)
        given = self._given.pop(path, None)
        if given and type(given) is type(event) and not _is_newly_refused(event, given):
            self._meet(path)
            return [*self._carry(given), msgspec.structs.replace(given, seq=0, at=e.EPOCH, path="", actor=e.RUNTIME)]
        if expected := self.next_at(path) or (self.stretch.ending and next(self.ahead, self.stretch.ending)):
            self._compare(expected, event, path)
        return [event]

    def end(self, ending: e.RunFinished | None) -> None:
        """Today's stretch has ended so or, with None, has come to a standstill."""
        if self.divergence or not (expected := next(self.ahead, self.stretch.ending)):
            return
        then = self._view(expected)
        now = normalize_fields(comparable_fields(ending), self._folder) if ending else {}
        if then != now:
            self.divergence = describe_divergence(expected, then, self.stretch.start.path, now)

    def _compare(self, expected: e.Event, event: e.Event, path: str) -> None:
        alike = type(expected) is type(event) and normalize_path(expected.path) == normalize_path(path)
        if alike and (is_inbox_event(expected) or self._is_plainly_same(expected, event, path)):
            return self._meet(path)
        then = self._view(expected)
        if isinstance(expected, e.QuestionAsked) and isinstance(event, e.QuestionAsked):
            event = _with_legacy_prompt(event, expected)
        now = normalize_fields(
            self._request(path) if isinstance(event, e.ModelStarted) else comparable_fields(event), self._folder
        )
        if alike and self.served and {"run_code", "search_tools"} & {*then.get("tools", ())}:
            now["tools"] = then["tools"]  # The journal has a server's tools only as the model was shown them.
        if alike and then == now:
            return self._meet(path)
        self.divergence = describe_divergence(expected, then, path, now)
        self.over.set()
        return None

    def _is_plainly_same(self, expected: e.Event, event: e.Event, path: str) -> bool:
        if isinstance(expected, e.SleepStarted) and isinstance(event, e.SleepStarted):
            length = event.until - self._state.at
            return (
                event.until == expected.until
                or abs(length - (expected.until - expected.at)).total_seconds() < SLEEP_TOLERANCE_SECONDS
            )
        if isinstance(expected, e.ModelStarted):
            old = self.recording.contexts.get(expected.seq)
            digests = [old.instructions, old.tools, old.output] if old else []
            return self._state.conversation(parent_path(path)).digests == digests
        return False

    def _view(self, recorded: e.Event) -> Any:
        fields = comparable_fields(recorded)
        if old := self.recording.contexts.get(recorded.seq):
            fields = _request_fields(
                *(self.recording.content[name] for name in (old.instructions, old.tools, old.output))
            )
        return normalize_fields(fields, self.stretch.origin.get("folder"))

    def _request(self, path: str) -> dict[str, Any]:
        """Its messages need no comparing: they are the fold of events that have been compared."""
        thread = self._state.conversation(parent_path(path))
        return _request_fields(thread.instructions, msgspec.to_builtins(thread.tools), thread.output)

    def _carry(self, result: e.Event) -> Iterator[e.Event]:
        due = []
        for event in self._carried.values():
            if event.seq > result.seq:
                break
            if not isinstance(event, e.HandoffRequested | e.ToolReconciled) or event.path == result.path:
                due.append(event.seq)
        return map(self._carried.pop, due)

    def _meet(self, path: str) -> None:
        self._met.add(self._by_path[normalize_path(path)].popleft())
        self.progress += 1
        self._advance()

    def _advance(self) -> None:
        while self._cursor in self._met:
            self._cursor += 1
            self._open(self._cursor)
        if self._cursor == len(self.events) and not self.stretch.ending:
            self.over.set()

    def _open(self, index: int) -> None:
        for gate in self._gates.pop(index, ()):
            if not gate.done():
                gate.set_result(None)
                self._opened = index


def _request_fields(instructions: str, tools: Any, output: Any) -> dict[str, Any]:
    named = {tool["name"]: {key: tool[key] for key in ("description", "parameters")} for tool in tools}
    fields = {"instructions": instructions, "tools": dict(sorted(named.items())), "output": output}
    return {"type": e.ModelStarted.type, **fields}


def _with_legacy_prompt(now: e.QuestionAsked, then: e.QuestionAsked) -> e.QuestionAsked:
    """A release that recorded no defaults also ended its prompts sooner."""
    is_older = then.defaults is None and now.defaults is not None and now.prompt.startswith(then.prompt)
    return msgspec.structs.replace(now, prompt=then.prompt) if is_older else now


def _is_written_inside_step(event: e.Event, running: bool) -> bool:
    """`running` is whether a call at its path has started."""
    if isinstance(event, e.ValueRecorded):
        return event.name is not None
    return isinstance(event, e.HandoffRequested | e.ToolReconciled) or (running and isinstance(event, e.ContextTainted))


def _is_delivery(event: e.Event) -> bool:
    """A workflow hears a message inside a recorded step, whose code does not run."""
    return isinstance(event, e.InputDelivered) and "/" not in event.path


def _event_key(event: e.Event) -> tuple[str, str | None]:
    return event.type, getattr(event, "name", None)


def _is_newly_refused(event: e.Event, given: e.Event) -> bool:
    """Whether a plugin now turns down a result that was accepted."""
    if isinstance(event, e.ToolFinished) and isinstance(given, e.ToolFinished):
        return given.outcome == "ok" and event.outcome != "ok"
    return isinstance(event, e.ModelFinished) and bool(event.error) and not getattr(given, "error", None)
