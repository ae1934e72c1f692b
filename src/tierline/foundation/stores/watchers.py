"""The watchers of each session in this process. Notifying them never waits, and takes no lock of a store's."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from threading import Lock

from tierline.core.store import StoreNotification


class SessionWatchers:
    def __init__(self) -> None:
        self._by_session: dict[str, tuple[Callable[[StoreNotification], None], ...]] = {}
        self._lock = Lock()

    def __bool__(self) -> bool:
        return bool(self._by_session)

    @property
    def sessions(self) -> list[str]:
        return list(self._by_session)

    @asynccontextmanager
    async def watch(self, session: str, callback: Callable[[StoreNotification], None]) -> AsyncIterator[None]:
        with self._lock:
            self._by_session[session] = (*self._by_session.get(session, ()), callback)
        try:
            yield
        finally:
            with self._lock:
                others = list(self._by_session[session])
                others.remove(callback)
                if others:
                    self._by_session[session] = tuple(others)
                else:
                    del self._by_session[session]

    def notify(self, session: str, notification: StoreNotification) -> None:
        for callback in self._by_session.get(session, ()):
            callback(notification)
