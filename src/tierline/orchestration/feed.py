"""Events on their way to one reader. Writing never blocks, and the run can wait for the reader to catch up."""

import asyncio

from tierline.core.events import Event


class Feed:
    def __init__(self) -> None:
        self.behind = False  # Whether the reader has yet to deal with some event.
        self._events: list[Event] = []
        self._closed = False
        self._reader: asyncio.Future[None] | None = None
        self._writers: list[asyncio.Future[None]] = []

    def push(self, event: Event) -> None:
        if not self._closed:
            self._events.append(event)
            if not self.behind:
                self.behind = True
                _wake(self._reader)

    def close(self) -> None:
        """The reader gets what is here, and then nothing."""
        self._closed = True
        _wake(self._reader)

    async def take(self) -> list[Event]:
        """The next events, or none once it is closed. To ask is to have dealt with the last."""
        if not self._events:
            self.behind = False
            while self._writers:
                _wake(self._writers.pop(0))
            if not self._closed:
                self._reader = asyncio.get_running_loop().create_future()
                await self._reader
        events, self._events = self._events, []
        return events

    def caught_up(self) -> asyncio.Future[None]:
        """For a reader that is `behind`."""
        self._writers.append(waiter := asyncio.get_running_loop().create_future())
        return waiter


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter and not waiter.done():
        waiter.set_result(None)
