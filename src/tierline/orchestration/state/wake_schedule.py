"""When a hosted session is next due to run. A host needs nothing else to know it."""

from datetime import UTC, datetime

from tierline.core import events as e
from tierline.core.event_path import EventPath
from tierline.core.store import SessionSummary


class WakeSchedule:
    def __init__(self) -> None:
        self.hosted = False
        self.keys: dict[str, int] = {}  # The events of the commands that had one.
        self._work_since: datetime | None = None
        self._timers: dict[str, datetime] = {}  # A sleep's end, and by question, when it expires.
        self._waiting = self._unread = self._cancelling = False
        self._has_replied = False  # Whether it waits only for background calls, and so reads a message at once.

    @property
    def due(self) -> datetime | None:
        """Since when there has been work, or else when there next will be without anybody's word."""
        return self._work_since or (min(self._timers.values(), default=None) if self._waiting else self._timers.get(""))

    @property
    def is_due(self) -> bool:
        """Work that has come is due whatever the clock says, which may have been set back since."""
        return bool(self._work_since or (self.due and self.due <= datetime.now(UTC)))

    def due_as_of(self, latest: datetime) -> datetime | None:
        """For a summary, where work that has come is told from a sleep by being no later than the `latest` event."""
        return min(self._work_since, latest) if self._work_since else self.due

    def apply(self, event: e.Event) -> None:
        if isinstance(event, e.InputReceived | e.CancelRequested | e.ResumeRequested | e.UndoRequested) and event.key:
            self.keys[event.key] = event.seq
        match event:
            case e.SessionCreated():
                self.hosted = event.hosted
            case e.SessionForked():  # A copy does nothing until it is told to.
                self._work_since = None
                self._waiting = False
                self._timers.pop("", None)
            case e.InputReceived(path="", nudge=False):
                self._unread = True
                if self._has_replied or not self._waiting:
                    self._work_since = self._work_since or event.at
            case e.SignalReceived() if event.path:
                self._work_since = self._work_since or event.at
            case e.UndoRequested():
                self._work_since = self._work_since or event.at
            case e.InputDelivered() if EventPath(event.path).is_root:
                self._unread = False
            case e.ResumeRequested():
                self.hosted = True
                self._work_since = self._work_since or event.at
            case e.CancelRequested():  # It stops what was said before it, and not what is said next.
                self._cancelling = True
                self._unread = False
                self._work_since = self._work_since or event.at
            case e.RunStarted():
                self._work_since = self._work_since or event.at
                self._waiting = False
                # This attempt deals with those that have passed. Kept, one could start attempts for ever.
                self._timers = {id: time for id, time in self._timers.items() if id and time > event.at}
            case e.RunFinished():
                self._has_replied = bool(event.has_replied)
                reads_on = event.status == "completed" or self._has_replied or self._cancelling
                self._work_since = event.at if self._unread and reads_on else None
                self._waiting = event.status == "waiting"
                self._cancelling = False
                self._timers.pop("", None)
                self._timers |= {"": event.wake_at} if event.wake_at else {}
            case e.QuestionAsked(expires=datetime() as expires):
                self._timers[event.id] = expires
            case e.QuestionAnswered():
                self._timers.pop(event.id, None)
                self._work_since = self._work_since or (None if event.withdrawn else event.at)


def is_due(listed: SessionSummary) -> bool:
    """As `WakeSchedule.is_due`, from a session's summary."""
    return bool(listed.due and listed.due <= max(datetime.now(UTC), listed.updated))


# The kinds of event that it reads.
SCHEDULE_EVENT_KINDS = frozenset({"session", "input", "cancel", "resume", "run", "question", "signal", "undo"})
