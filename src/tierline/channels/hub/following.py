"""One reader's way through a session. It gets each stored event once and in order, however slowly it reads.

Stored events always come from the store, so what waits in memory for a reader is bounded and may be thrown away.
"""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from tierline.channels.hub.runner import Draft
from tierline.core import events as e
from tierline.core.records import Record, unseal
from tierline.core.store import News, Store, Summary

Until = Literal["pause", "end", "never"]
MAX_BEHIND = 2000  # Pieces of news. Past that, a reader loses the live ones.
QUIET_SECONDS = 15.0
_ALL = sys.maxsize
_DELTAS = (e.TextDelta, e.ReasoningDelta, e.TextReset)


class Follower:
    def __init__(self, store: Store, session: str, after: int) -> None:
        self._store, self._session, self._last = store, session, after
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._news: deque[News] = deque([_ALL])
        self._arrived = asyncio.Event()
        self._ahead: deque[Record] = deque()  # Read, but live events that came before them are still to be given.
        self._whole: set[str] = set()  # The attempts of which this reader has missed no delta.
        self._joined: dict[int, str] = {}  # Those that it found already started.
        self._closed = False

    def close(self) -> None:
        """The reader gets what has been stored so far, and then its loop ends."""
        self._closed = True
        self._arrived.set()

    async def batches(
        self, until: Until, drafts: Callable[[], dict[str, Draft]]
    ) -> AsyncGenerator[list[e.Event], None]:
        """Events as they come, and an empty list after a while without any."""
        async with self._store.watch(self._session, self._hear):
            for path, draft in drafts().items():
                if draft.started > self._last:  # Otherwise the reader may have some of it already.
                    self._whole.add(path)
                    self._news = deque([_ALL, *draft.deltas, *(n for n in self._news if not _is_delta_of(n, path))])
            look = True
            while not self._closed:
                batch = await self._take()
                if batch or not look:
                    yield batch
                look = look or not batch or any(isinstance(event, e.RunFinished) for event in batch)
                if look and await self._over(until):
                    break
                look = False
                await self._wait()
            if batch := await self._take(_ALL):
                yield batch

    def _hear(self, news: News) -> None:
        if threading.get_ident() != self._thread:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._hear, news)
            return
        if len(self._news) >= MAX_BEHIND:
            self._news = deque([_ALL])
            self._whole.clear()
        self._news.append(news)
        self._arrived.set()

    async def _wait(self) -> None:
        self._arrived.clear()
        if not (self._news or self._closed):
            timer = self._loop.call_later(QUIET_SECONDS, self._hear, _ALL)
            try:
                await self._arrived.wait()
            finally:
                timer.cancel()

    async def _take(self, *more: News) -> list[e.Event]:
        batch: list[e.Event] = []
        news, self._news = [*self._news, *more], deque()
        for item in news:
            if isinstance(item, int):
                batch += await self._stored(item)
            elif item.path in self._whole or not isinstance(item, _DELTAS):
                batch.append(item)
        return batch

    async def _stored(self, upto: int) -> list[e.Event]:
        if upto > (read := self._ahead[-1].seq if self._ahead else self._last):
            self._ahead += await self._store.read(self._session, read)
        if path := self._joined.pop(upto, None):  # Its start is heard of only now, so all its deltas are to come.
            self._whole.add(path)
        events = []
        while self._ahead and self._ahead[0].seq <= upto:
            events.append(event := unseal(self._ahead.popleft()))
            self._last = event.seq
            if isinstance(event, e.ModelStarted) and upto == _ALL:
                self._joined[event.seq] = event.path
            elif isinstance(event, e.ModelStarted):
                self._whole.add(event.path)
            elif isinstance(event, e.ModelFinished):
                self._whole.discard(event.path)
                self._joined = {seq: path for seq, path in self._joined.items() if path != event.path}
        return events

    async def _over(self, until: Until) -> bool:
        if not (found := await self._store.summary(self._session)):
            return True
        status = await standing(self._store, found)
        return until != "never" and status != "running" and (until == "pause" or status != "waiting")


async def standing(store: Store, found: Summary) -> str:
    """A session's status. One that is about to run counts as running, and one that nobody will run does not."""
    if found.due and found.due <= datetime.now(UTC):
        return "running"
    if found.status != "running" or await store.held(found.session):
        return found.status
    now = await store.summary(found.session)  # It may have ended, and let go, since it was read.
    return await standing(store, now) if now and now != found else "interrupted"


def _is_delta_of(news: News, path: str) -> bool:
    return isinstance(news, _DELTAS) and news.path == path
