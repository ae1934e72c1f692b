"""Carries events to a stream's reader and to plugins, each at its own pace. None of them can break the run."""

import asyncio
import logging
from typing import cast

from tierline.core.errors import describe_error
from tierline.core.event_path import EventPath
from tierline.core.events import AnyEvent, Event
from tierline.core.plugin import Plugin, overrides
from tierline.core.records import StoredRecord, to_event


class EventQueue:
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
        events = self._events
        self._events = []
        return events

    def caught_up(self) -> asyncio.Future[None]:
        """For a reader that is `behind`."""
        self._writers.append(waiter := asyncio.get_running_loop().create_future())
        return waiter


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter and not waiter.done():
        waiter.set_result(None)


log = logging.getLogger("tierline")


class EventBus:
    def __init__(self, stream: EventQueue | None) -> None:
        self._stream = stream
        self._plugins: dict[
            int, tuple[EventQueue, set[str]]
        ] = {}  # By identity: a queue, and the paths that it covers.
        self._tasks: list[asyncio.Task[None]] = []

    def add(self, plugin: Plugin, path: str) -> None:
        """Give a plugin the journal's events at and under `path`."""
        if not overrides(plugin, "on_event"):
            return
        if id(plugin) not in self._plugins:
            queue = EventQueue()
            self._plugins[id(plugin)] = queue, set()
            self._tasks.append(asyncio.create_task(_deliver_events(plugin, queue)))
        self._plugins[id(plugin)][1].add(path)

    def publish_live(self, event: Event) -> None:
        if self._stream:
            self._stream.push(event)

    def publish_stored(self, records: list[StoredRecord]) -> None:
        """Each reader gets a copy of its own, so nothing that it does to an event can reach the run."""
        for record in records:
            if self._stream:
                self._stream.push(to_event(record))
            for queue, paths in self._plugins.values():
                if any(map(EventPath(record.path).is_within, paths)):
                    queue.push(to_event(record))

    async def catch_up(self) -> None:
        if self._stream and self._stream.behind:
            await self._stream.caught_up()
        for queue, _ in list(self._plugins.values()):
            if queue.behind:
                await queue.caught_up()

    async def close(self) -> None:
        """Return once the plugins have heard everything."""
        for queue, _ in self._plugins.values():
            queue.close()
        if self._tasks:
            await asyncio.gather(*self._tasks)


async def _deliver_events(plugin: Plugin, queue: EventQueue) -> None:
    while events := await queue.take():
        for event in events:
            try:
                await plugin.on_event(cast(AnyEvent, event))
            except (Exception, SystemExit) as error:
                log.warning("%s.on_event failed on %s: %s", type(plugin).__name__, event.type, describe_error(error))
