"""A subscription to a session's events. It gets each stored event once and in order, however slowly it reads.

Stored events always come from the store, so what waits in memory for a reader is bounded and may be thrown away.
"""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Literal

from tierline.channels.hub.journal_reader import PAGE_BYTES, JournalReader
from tierline.channels.hub.runner import BufferedDeltas
from tierline.core import events as e
from tierline.core.records import StoredRecord, to_event
from tierline.core.store import SessionSummary, Store, StoreNotification
from tierline.orchestration.state.wake_schedule import is_due

FollowUntil = Literal["pause", "end", "never"]
MAX_BEHIND = 2000  # Notifications. Past that, a reader loses the live ones.
MAX_TEXT_BEHIND = 500_000  # And past so many characters of them.
QUIET_SECONDS = 15.0
_READ_TO_END = sys.maxsize
_DELTA_EVENTS = (e.TextDelta, e.ReasoningDelta, e.TextReset)


class SessionSubscription:
    """`journal` is for a caller that has read some of the session already, and must go on in the same one."""

    def __init__(self, store: Store, session: str, after: int, journal: JournalReader | None = None) -> None:
        self._store = store
        self._session = session
        self._last_seq = after
        self._journal = journal or JournalReader(store, session)
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._notifications: deque[StoreNotification] = deque([_READ_TO_END])
        self._text_behind = 0  # Characters of the live events in `_notifications`.
        self._arrived = asyncio.Event()
        self._read_ahead: deque[StoredRecord] = deque()  # Held back for live events that came before them.
        self._complete_attempts: set[str] = set()  # The attempts of which this reader has missed no delta.
        self._joined_attempts: dict[int, str] = {}  # Those that it found already started.
        self._has_more = False  # Whether the last batch ended because it was full.
        self._closed = False

    def close(self) -> None:
        """The reader gets what has been stored so far, and then its loop ends."""
        self._closed = True
        self._arrived.set()

    async def batches(
        self, until: FollowUntil, buffered_deltas: Callable[[], dict[str, BufferedDeltas]]
    ) -> AsyncGenerator[list[e.Event], None]:
        """Events as they come, and an empty list after a while without any.

        Raises `SessionRemovedError` if the session is pruned.
        """
        await self._journal.confirm()
        async with self._store.watch(self._session, self._on_notification):
            self._add_buffered_deltas(buffered_deltas())
            check_status = True
            try:
                while not self._closed:
                    batch = await self._next_batch()
                    quiet = not batch
                    stopped = any(isinstance(event, e.RunFinished | e.SessionErased) for event in batch)
                    if batch or not check_status:
                        yield batch
                    del batch
                    await self._release_page()
                    check_status = check_status or quiet or stopped
                    if self._has_more:
                        continue
                    if check_status and await self._has_ended(until):
                        break
                    check_status = False
                    await self._wait()
                self._notifications.append(_READ_TO_END)
                self._has_more = True
                while self._has_more:
                    if batch := await self._next_batch():
                        yield batch
                    del batch
                    await self._release_page()
            finally:
                self._journal.release()

    def _add_buffered_deltas(self, buffered_deltas: dict[str, BufferedDeltas]) -> None:
        for path, buffer in buffered_deltas.items():
            if buffer.start_seq > self._last_seq:  # Otherwise the reader may have some of it already.
                self._complete_attempts.add(path)
                others = [notification for notification in self._notifications if not _is_delta_of(notification, path)]
                self._notifications = deque([_READ_TO_END, *buffer.deltas, *others])

    def _on_notification(self, notification: StoreNotification) -> None:
        if threading.get_ident() != self._thread:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._on_notification, notification)
            return
        if len(self._notifications) >= MAX_BEHIND or self._text_behind > MAX_TEXT_BEHIND:
            self._notifications = deque([_READ_TO_END])
            self._text_behind = 0
            self._complete_attempts.clear()
        self._notifications.append(notification)
        self._text_behind += len(getattr(notification, "text", ""))
        self._arrived.set()

    async def _wait(self) -> None:
        self._arrived.clear()
        if not (self._notifications or self._closed):
            timer = self._loop.call_later(QUIET_SECONDS, self._on_notification, _READ_TO_END)
            try:
                await self._arrived.wait()
            finally:
                timer.cancel()

    async def _release_page(self) -> None:
        self._journal.release()
        if self._has_more:
            await asyncio.sleep(0)  # SQLite never yields to the event loop.

    async def _next_batch(self) -> list[e.Event]:
        """The events that the notifications stand for, up to about a page of them."""
        batch: list[e.Event] = []
        only_deltas = True
        self._has_more = False
        while pending := self._notifications:  # An overflow may replace the queue during an `await`.
            item = pending[0]
            only_deltas = only_deltas and isinstance(item, _DELTA_EVENTS)
            if isinstance(item, int):
                batch += self._stored_events(item)
                if item > self._last_seq and not self._read_ahead:
                    if self._journal.loaded >= PAGE_BYTES // 2:
                        self._has_more = True
                        break
                    self._read_ahead += await self._journal.read_unconfirmed(self._last_seq)
                    if self._read_ahead:
                        continue
            else:
                self._text_behind = max(0, self._text_behind - len(getattr(item, "text", "")))
                if item.path in self._complete_attempts or not isinstance(item, _DELTA_EVENTS):
                    batch.append(item)
            pending.popleft()
        if not only_deltas:  # A delta comes after the notice that its request has started, which was confirmed.
            await self._journal.confirm()
        return batch

    def _stored_events(self, upto: int) -> list[e.Event]:
        # If an attempt's start is notified only now, all its deltas are still to come.
        if path := self._joined_attempts.pop(upto, None):
            self._complete_attempts.add(path)
        events = []
        while self._read_ahead and self._read_ahead[0].seq <= upto:
            event = to_event(self._read_ahead.popleft())
            events.append(event)
            self._last_seq = event.seq
            if isinstance(event, e.ModelStarted) and upto == _READ_TO_END:
                self._joined_attempts[event.seq] = event.path
            elif isinstance(event, e.ModelStarted):
                self._complete_attempts.add(event.path)
            elif isinstance(event, e.ModelFinished):
                self._complete_attempts.discard(event.path)
                self._joined_attempts = {seq: path for seq, path in self._joined_attempts.items() if path != event.path}
        return events

    async def _has_ended(self, until: FollowUntil) -> bool:
        found = await self._store.summary(self._session)
        if not found or found.status == "erased":
            return True
        status = await effective_status(self._store, found)
        if until == "never" or status == "running":
            return False
        return until == "pause" or status != "waiting"


async def effective_status(store: Store, found: SessionSummary) -> str:
    """A session's status. One that is about to run counts as running, and one that nobody will run does not."""
    if is_due(found):
        return "running"
    if found.status != "running" or await store.held(found.session):
        return found.status
    now = await store.summary(found.session)  # It may have ended, and let go, since it was read.
    return await effective_status(store, now) if now and now != found else "interrupted"


def _is_delta_of(notification: StoreNotification, path: str) -> bool:
    return isinstance(notification, _DELTA_EVENTS) and notification.path == path
