"""Rewinds files and conversation together. The result is a fork, so the session itself stays as it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from tierline.capabilities.checkpoints import CheckpointPlugin
from tierline.capabilities.checkpoints.restore import RestoreResult
from tierline.core.errors import UsageError
from tierline.core.event_path import EventPath
from tierline.core.events import Event, InputReceived, RunStarted
from tierline.core.store import Store, session_busy_error
from tierline.orchestration.session_client import SessionClient


@dataclass(frozen=True)
class RewindPoint:
    """One run. `text` is the message that began it, and `seq` is that message's event."""

    number: int
    text: str
    seq: int
    at: datetime


@dataclass(frozen=True)
class RewindResult:
    """`text` is the turn's message, to edit and send again. Show each of `notes`: they say what was kept or missed."""

    restored: list[str]
    conflicts: list[str]
    done: bool
    text: str
    session: str = ""
    notes: list[str] = field(default_factory=list)


def list_turns(events: Sequence[Event]) -> list[RewindPoint]:
    points: list[RewindPoint] = []
    message: InputReceived | None = None
    for event in events:
        if isinstance(event, InputReceived) and not event.nudge and EventPath(event.path).is_root:
            message = event
        elif isinstance(event, RunStarted) and event.run > len(points) and message:
            points.append(RewindPoint(event.run, message.text, message.seq, message.at))
    return points


async def rewind_session(
    store: Store, session: str, turn: int, checkpoints: CheckpointPlugin | None, *, force: bool
) -> RewindResult:
    client = SessionClient(store, session)
    events = await client.events()
    points = list_turns(events)
    if not 1 <= turn <= len(points):
        have = f"has turns 1 to {len(points)}" if points else "has no turns yet"
        raise UsageError(f"Session {session} {have}, so it cannot be rewound to turn {turn}.")
    if await store.held(session):
        raise session_busy_error(session)
    text = points[turn - 1].text
    kept = next(event.seq for event in events if isinstance(event, RunStarted) and event.run == turn) - 1
    while isinstance(events[kept - 1], InputReceived):
        kept -= 1
    if checkpoints:
        files = await checkpoints.restore(session, events[kept:], force=force)
    else:
        files = RestoreResult(notes=["An agent written in Python has no checkpoints, so its files stay as they are."])
    if files.done:
        session = (await client.fork(kept)).id
    return RewindResult(files.restored, files.conflicts, files.done, text, session, files.notes)
