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
    async def watch(self, session: str, on_news: Callable[[StoreNotification], None]) -> AsyncIterator[None]:
        with self._lock:
            self._by_session[session] = (*self._by_session.get(session, ()), on_news)
        try:
            yield
        finally:
            with self._lock:
                others = list(self._by_session[session])
                others.remove(on_news)
                if others:
                    self._by_session[session] = tuple(others)
                else:
                    del self._by_session[session]

    def tell(self, session: str, news: StoreNotification) -> None:
        for on_news in self._by_session.get(session, ()):
            on_news(news)
