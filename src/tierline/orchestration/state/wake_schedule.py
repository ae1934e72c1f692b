"""When a hosted session is next due to run. A host needs nothing else to know it."""

from datetime import UTC, datetime

from tierline.core import events as e
from tierline.core.store import SessionSummary


class WakeSchedule:
    def __init__(self) -> None:
        self.hosted = False
        self.keys: dict[str, int] = {}  # The events of the commands that had one.
        self._stirred: datetime | None = None
        self._alarms: dict[str, datetime] = {}  # A sleep's end, and by question, when it expires.
        self._waiting = self._unread = self._cancelling = False

    @property
    def due(self) -> datetime | None:
        """Since when there has been work, or else when there next will be without anybody's word."""
        return self._stirred or (min(self._alarms.values(), default=None) if self._waiting else None)

    @property
    def is_due(self) -> bool:
        """Work that has come is due whatever the clock says, which may have been set back since."""
        return bool(self._stirred or (self.due and self.due <= datetime.now(UTC)))

    def due_as_of(self, latest: datetime) -> datetime | None:
        """For a listing, where work that has come is told from a sleep by being no later than the `latest` event."""
        return min(self._stirred, latest) if self._stirred else self.due

    def apply(self, event: e.Event) -> None:
        if isinstance(event, e.InputReceived | e.CancelRequested | e.ResumeRequested) and event.key:
            self.keys[event.key] = event.seq
        match event:
            case e.SessionCreated():
                self.hosted = event.hosted
            case e.SessionForked():  # A copy does nothing until it is told to.
                self._stirred = None
                self._waiting = False
            case e.InputReceived(path="", nudge=False):
                self._unread = True
                self._stirred = self._stirred or (None if self._waiting else event.at)
            case e.InputDelivered() if "/" not in event.path:
                self._unread = False
            case e.ResumeRequested():
                self.hosted = True
                self._stirred = self._stirred or event.at
            case e.CancelRequested():  # It stops what was said before it, and not what is said next.
                self._cancelling = True
                self._unread = False
                self._stirred = self._stirred or event.at
            case e.RunStarted():
                self._stirred = self._stirred or event.at
                self._waiting = False
                # This stretch deals with those that have passed. Kept, one could start stretches for ever.
                self._alarms = {id: time for id, time in self._alarms.items() if id and time > event.at}
            case e.RunFinished():
                self._stirred = event.at if self._unread and (event.status == "completed" or self._cancelling) else None
                self._waiting = event.status == "waiting"
                self._cancelling = False
                self._alarms |= {"": event.wake_at} if event.wake_at else {}
            case e.QuestionAsked(expires=datetime() as expires):
                self._alarms[event.id] = expires
            case e.QuestionAnswered():
                self._alarms.pop(event.id, None)
                self._stirred = self._stirred or (None if event.withdrawn else event.at)


def is_due(listed: SessionSummary) -> bool:
    """As `WakeSchedule.is_due`, from a listing."""
    return bool(listed.due and listed.due <= max(datetime.now(UTC), listed.updated))


SCHEDULE_EVENT_KINDS = frozenset(
    {"session", "input", "cancel", "resume", "run", "question"}
)  # The kinds of event that it reads.
