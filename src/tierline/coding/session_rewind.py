"""Rewinds files, conversation or both. A rewound conversation is a fork, so the session itself stays as it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from tierline.capabilities.checkpoints import CheckpointPlugin
from tierline.capabilities.checkpoints.restore import RestoreResult
from tierline.capabilities.checkpoints.storage import CheckpointError
from tierline.coding.session_names import SessionNames
from tierline.core.errors import UsageError
from tierline.core.event_path import EventPath
from tierline.core.events import Event, InputReceived, RunStarted, ValueRecorded
from tierline.core.store import Store, session_busy_error
from tierline.orchestration.session_client import SessionClient

RewindScope = Literal["both", "files", "conversation"]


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
    removed: list[str] = field(default_factory=list)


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
    store: Store,
    session: str,
    turn: int,
    checkpoints: CheckpointPlugin | None,
    *,
    force: bool,
    scope: RewindScope = "both",
) -> RewindResult:
    client = SessionClient(store, session)
    events = await client.events()
    points = list_turns(events)
    if not 1 <= turn <= len(points):
        have = f"has turns 1 to {len(points)}" if points else "has no turns yet"
        raise UsageError(f"Session {session} {have}, so it cannot be rewound to turn {turn}.")
    if await store.held(session):
        raise session_busy_error(session)
    kept = _events_before(events, turn)
    if checkpoints:
        try:
            files = await checkpoints.restore(session, [] if scope == "conversation" else events[kept:], force=force)
        except CheckpointError:
            if checkpoints.has_pruned(events[kept:]):
                raise _pruned_error(events, turn, checkpoints) from None
            raise
    elif scope == "files":
        raise UsageError("An agent written in Python has no checkpoints, so only its conversation can be rewound.")
    else:
        files = RestoreResult(notes=["An agent written in Python has no checkpoints, so its files stay as they are."])
    if files.done and scope != "files":
        parent = session
        session = (await client.fork(kept)).id
        SessionNames(store).mark_copy(session, parent, "rewind")
    text = points[turn - 1].text
    return RewindResult(files.restored, files.conflicts, files.done, text, session, files.notes, files.removed)


def _events_before(events: Sequence[Event], turn: int) -> int:
    """How many there are."""
    kept = next(event.seq for event in events if isinstance(event, RunStarted) and event.run == turn) - 1
    while _leads_into_run(events[kept - 1]):
        kept -= 1
    return kept


def _leads_into_run(event: Event) -> bool:
    """A value that lies outside any run says what the model was told with the message, such as the mode."""
    return isinstance(event, InputReceived) or (isinstance(event, ValueRecorded) and not event.path)


def _pruned_error(events: Sequence[Event], turn: int, checkpoints: CheckpointPlugin) -> UsageError:
    later = range(turn + 1, len(list_turns(events)) + 1)
    first = next((one for one in later if not checkpoints.has_pruned(events[_events_before(events, one) :])), None)
    advice = f"rewind to turn {first} or a later one, or " if first else ""
    return UsageError(
        f"Nothing was rewound. The checkpoints since turn {turn} have been pruned for their age (checkpoint_days), "
        f"so its files cannot be restored. You can {advice}rewind only the conversation."
    )
