"""Sends live events and new `seq`s to watchers in other processes through NOTIFY, in order and without gaps.

Each piece of text has its position in a stream, which is one path under one lease. A watcher is given only the piece
that comes next for it, so after a loss, or if it came late, it gets no more of that stream. Appends do not notify by
themselves, because transactions that notify commit one at a time, each waiting for the disk.
"""

import asyncio
import base64
import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

import msgspec

from tierline.core import events as e
from tierline.core.errors import StoreError
from tierline.core.store import StoreNotification
from tierline.foundation.stores.postgres.pool import PostgresPool
from tierline.foundation.stores.watchers import SessionWatchers

CHANNEL = "tierline_news"
PART_CHARACTERS = 7900  # A notification must be shorter than 8000 bytes.
MAX_WAITING = 4_000_000  # Bytes that have not been sent. More is dropped.
MAX_STREAMS = 10_000  # The latest are remembered.
BATCH_INTERVAL = 0.02  # Seconds.

_TEXT_EVENTS = (e.TextDelta, e.ReasoningDelta, e.TextReset)
_EVENT_CLASSES = {kind.type: kind for kind in e.Event.__subclasses__() if kind.__module__ == e.__name__}
_SEND = f"""
    SELECT set_config('synchronous_commit', 'off', true), pg_notify('{CHANNEL}', part)
    FROM unnest(%(parts)s::text[]) AS part"""


class _StreamPiece(e.Event, frozen=True):
    event: e.Event
    stream: int
    position: int


class _NotificationItem(msgspec.Struct, array_like=True):
    session: str
    type: str  # Empty for a `seq`.
    body: bytes
    stream: int = 0
    position: int = 0


def drop_after_gap(callback: Callable[[StoreNotification], None]) -> Callable[[StoreNotification], None]:
    expected: OrderedDict[int, int] = OrderedDict()

    def receive(notification: StoreNotification) -> None:
        if not isinstance(notification, _StreamPiece):
            callback(notification)
        elif expected.get(notification.stream, 0) == notification.position:
            expected[notification.stream] = notification.position + 1
            if len(expected) > MAX_STREAMS:
                expected.popitem(last=False)
            callback(notification.event)

    return receive


class NotificationSender:
    """Notifies this process's watchers at once, and the others' in the next batch."""

    def __init__(self, pool: PostgresPool, token: int, watchers: SessionWatchers) -> None:
        self._pool = pool
        self._token = token
        self._watchers = watchers
        self._streams: OrderedDict[tuple[str, int, str], tuple[int, int]] = OrderedDict()
        self._waiting = bytearray()  # A line for each item.
        self._sending = False
        self._lock = threading.Lock()

    def announce_seq(self, session: str, seq: int) -> None:
        self._enqueue(_NotificationItem(session, "", b"%d" % seq))
        self._watchers.notify(session, seq)

    def announce(self, session: str, epoch: int, event: e.Event) -> None:
        stream, position = (
            self._next_position((session, epoch, event.path)) if isinstance(event, _TEXT_EVENTS) else (0, 0)
        )
        with suppress(UnicodeEncodeError):
            self._enqueue(_NotificationItem(session, event.type, msgspec.json.encode(event), stream, position))
        self._watchers.notify(session, _StreamPiece(event, stream, position) if stream else event)

    def _next_position(self, key: tuple[str, int, str]) -> tuple[int, int]:
        with self._lock:
            stream, position = self._streams.pop(key, (secrets.randbits(62) + 1, 0))
            self._streams[key] = stream, position + 1
            if len(self._streams) > MAX_STREAMS:
                self._streams.popitem(last=False)
            return stream, position

    def _enqueue(self, item: _NotificationItem) -> None:
        line = msgspec.json.encode(item) + b"\n"
        with self._lock:
            if len(self._waiting) + len(line) <= MAX_WAITING:
                self._waiting += line
            idle = not self._sending
            self._sending = True
        if idle:
            self._pool.submit(self._send())

    async def _send(self) -> None:
        while batch := self._take_batch():
            pieces = [batch[start : start + PART_CHARACTERS] for start in range(0, len(batch), PART_CHARACTERS)]
            # Numbered, since Postgres folds equal notifications of one transaction into one.
            parts = [f"{self._token} {number} {len(pieces)} {piece}" for number, piece in enumerate(pieces)]
            with suppress(StoreError):  # One attempt, so nothing arrives twice.
                await self._pool.rows(_SEND, {"parts": parts}, timeout=0)
            await asyncio.sleep(BATCH_INTERVAL)

    def _take_batch(self) -> str:
        with self._lock:
            batch = self._waiting
            self._waiting = bytearray()
            self._sending = bool(batch)
        return base64.b64encode(batch).decode()


class NotificationReceiver:
    """Puts batches together again. The parts of one are notified in one transaction, so they come side by side."""

    def __init__(self, token: int, watchers: SessionWatchers, notify: Callable[[str, StoreNotification], None]) -> None:
        self._token = str(token)
        self._watchers = watchers
        self._notify = notify
        self._parts: list[str] = []

    def receive(self, payload: str) -> None:
        with suppress(ValueError, msgspec.DecodeError):  # Whoever can connect can notify.
            token, number, count, part = payload.split(" ")
            if number == "0":
                self._parts = []
            if token != self._token and self._watchers and int(number) == len(self._parts):
                self._parts.append(part)
                if len(self._parts) == int(count):
                    batch = "".join(self._parts)
                    self._parts = []
                    self._deliver(base64.b64decode(batch))

    def _deliver(self, batch: bytes) -> None:
        watched = set(self._watchers.sessions)
        for item in msgspec.json.Decoder(_NotificationItem).decode_lines(batch):
            if item.session not in watched:
                continue
            if not item.type:
                self._notify(item.session, int(item.body))
            elif kind := _EVENT_CLASSES.get(item.type):  # A newer Tierline may have more.
                event = msgspec.json.decode(item.body, type=kind)
                self._notify(item.session, _StreamPiece(event, item.stream, item.position) if item.stream else event)
