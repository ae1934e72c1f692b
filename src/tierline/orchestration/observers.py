"""Carries events to a stream's reader and to plugins, each at its own pace. None of them can break the run."""

import asyncio
import logging

from tierline.core.errors import describe
from tierline.core.events import Event
from tierline.core.plugin import Plugin, overrides
from tierline.core.records import Record, unseal
from tierline.orchestration.feed import Feed

log = logging.getLogger("tierline")


class Observers:
    def __init__(self, stream: Feed | None) -> None:
        self._stream = stream
        self._plugins: dict[int, tuple[Feed, set[str]]] = {}  # By identity: a feed, and the paths that it covers.
        self._tasks: list[asyncio.Task[None]] = []

    def add(self, plugin: Plugin, path: str) -> None:
        """Give a plugin the journal's events at and under `path`."""
        if not overrides(plugin, "on_event"):
            return
        if id(plugin) not in self._plugins:
            feed = Feed()
            self._plugins[id(plugin)] = feed, set()
            self._tasks.append(asyncio.create_task(_tell(plugin, feed)))
        self._plugins[id(plugin)][1].add(f"{path}/" if path else "")

    def live(self, event: Event) -> None:
        if self._stream:
            self._stream.push(event)

    def stored(self, records: list[Record]) -> None:
        """Each reader gets a copy of its own, so nothing that it does to an event can reach the run."""
        for record in records:
            if self._stream:
                self._stream.push(unseal(record))
            for feed, paths in self._plugins.values():
                if f"{record.path}/".startswith(tuple(paths)):
                    feed.push(unseal(record))

    async def catch_up(self) -> None:
        if self._stream and self._stream.behind:
            await self._stream.caught_up()
        for feed, _ in list(self._plugins.values()):
            if feed.behind:
                await feed.caught_up()

    async def close(self) -> None:
        """Return once the plugins have heard everything."""
        for feed, _ in self._plugins.values():
            feed.close()
        if self._tasks:
            await asyncio.gather(*self._tasks)


async def _tell(plugin: Plugin, feed: Feed) -> None:
    while events := await feed.take():
        for event in events:
            try:
                await plugin.on_event(event)
            except (Exception, SystemExit) as error:
                log.warning("%s.on_event failed on %s: %s", type(plugin).__name__, event.type, describe(error))
