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
MAX_BEHIND = 2000  # Pieces of news. Past that, a reader loses the live ones.
MAX_TEXT_BEHIND = 500_000  # And past so many characters of them.
QUIET_SECONDS = 15.0
_READ_TO_END = sys.maxsize
_DELTA_EVENTS = (e.TextDelta, e.ReasoningDelta, e.TextReset)


class SessionSubscription:
    """`journal` is for a caller that has read some of the session already, and must go on in the same one."""

    def __init__(self, store: Store, session: str, after: int, journal: JournalReader | None = None) -> None:
        self._store = store
        self._session = session
        self._last = after
        self._journal = journal or JournalReader(store, session)
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._news: deque[StoreNotification] = deque([_READ_TO_END])
        self._text_behind = 0  # Characters of the live events in `_news`.
        self._arrived = asyncio.Event()
        self._ahead: deque[StoredRecord] = deque()  # Read, but live events that came before them are still to be given.
        self._whole: set[str] = set()  # The attempts of which this reader has missed no delta.
        self._joined: dict[int, str] = {}  # Those that it found already started.
        self._more = False  # Whether the last batch ended because it was full.
        self._closed = False

    def close(self) -> None:
        """The reader gets what has been stored so far, and then its loop ends."""
        self._closed = True
        self._arrived.set()

    async def batches(
        self, until: FollowUntil, drafts: Callable[[], dict[str, BufferedDeltas]]
    ) -> AsyncGenerator[list[e.Event], None]:
        """Events as they come, and an empty list after a while without any.

        Raises `SessionRemovedError` if the session is pruned.
        """
        await self._journal.confirm()
        async with self._store.watch(self._session, self._hear):
            self._join(drafts())
            look = True
            try:
                while not self._closed:
                    batch = await self._take()
                    quiet = not batch
                    stopped = any(isinstance(event, e.RunFinished | e.SessionErased) for event in batch)
                    if batch or not look:
                        yield batch
                    del batch
                    await self._let_go()
                    look = look or quiet or stopped
                    if self._more:
                        continue
                    if look and await self._over(until):
                        break
                    look = False
                    await self._wait()
                self._news.append(_READ_TO_END)
                self._more = True
                while self._more:
                    if batch := await self._take():
                        yield batch
                    del batch
                    await self._let_go()
            finally:
                self._journal.release()

    def _join(self, drafts: dict[str, BufferedDeltas]) -> None:
        for path, draft in drafts.items():
            if draft.started > self._last:  # Otherwise the reader may have some of it already.
                self._whole.add(path)
                self._news = deque([_READ_TO_END, *draft.deltas, *(n for n in self._news if not _is_delta_of(n, path))])

    def _hear(self, news: StoreNotification) -> None:
        if threading.get_ident() != self._thread:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._hear, news)
            return
        if len(self._news) >= MAX_BEHIND or self._text_behind > MAX_TEXT_BEHIND:
            self._news = deque([_READ_TO_END])
            self._text_behind = 0
            self._whole.clear()
        self._news.append(news)
        self._text_behind += len(getattr(news, "text", ""))
        self._arrived.set()

    async def _wait(self) -> None:
        self._arrived.clear()
        if not (self._news or self._closed):
            timer = self._loop.call_later(QUIET_SECONDS, self._hear, _READ_TO_END)
            try:
                await self._arrived.wait()
            finally:
                timer.cancel()

    async def _let_go(self) -> None:
        self._journal.release()
        if self._more:
            await asyncio.sleep(0)  # SQLite never gives way by itself.

    async def _take(self) -> list[e.Event]:
        """What the news amounts to, up to about a page of it."""
        batch: list[e.Event] = []
        only_deltas = True
        self._more = False
        while news := self._news:
            item = news[0]
            only_deltas = only_deltas and isinstance(item, _DELTA_EVENTS)
            if isinstance(item, int):
                batch += self._stored(item)
                if item > self._last and not self._ahead:
                    if self._journal.loaded >= PAGE_BYTES // 2:
                        self._more = True
                        break
                    self._ahead += await self._journal.read_unconfirmed(self._last)
                    if self._ahead:
                        continue
            else:
                self._text_behind = max(0, self._text_behind - len(getattr(item, "text", "")))
                if item.path in self._whole or not isinstance(item, _DELTA_EVENTS):
                    batch.append(item)
            news.popleft()
        if not only_deltas:  # A delta comes after the news that its request has started, which was confirmed.
            await self._journal.confirm()
        return batch

    def _stored(self, upto: int) -> list[e.Event]:
        if path := self._joined.pop(upto, None):  # Its start is heard of only now, so all its deltas are to come.
            self._whole.add(path)
        events = []
        while self._ahead and self._ahead[0].seq <= upto:
            events.append(event := to_event(self._ahead.popleft()))
            self._last = event.seq
            if isinstance(event, e.ModelStarted) and upto == _READ_TO_END:
                self._joined[event.seq] = event.path
            elif isinstance(event, e.ModelStarted):
                self._whole.add(event.path)
            elif isinstance(event, e.ModelFinished):
                self._whole.discard(event.path)
                self._joined = {seq: path for seq, path in self._joined.items() if path != event.path}
        return events

    async def _over(self, until: FollowUntil) -> bool:
        found = await self._store.summary(self._session)
        if not found or found.status == "erased":
            return True
        status = await effective_status(self._store, found)
        return until != "never" and status != "running" and (until == "pause" or status != "waiting")


async def effective_status(store: Store, found: SessionSummary) -> str:
    """A session's status. One that is about to run counts as running, and one that nobody will run does not."""
    if is_due(found):
        return "running"
    if found.status != "running" or await store.held(found.session):
        return found.status
    now = await store.summary(found.session)  # It may have ended, and let go, since it was read.
    return await effective_status(store, now) if now and now != found else "interrupted"


def _is_delta_of(news: StoreNotification, path: str) -> bool:
    return isinstance(news, _DELTA_EVENTS) and news.path == path
