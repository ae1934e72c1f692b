"""The cache of the clouds' tokens. All the models, event loops and threads of a process share one renewal."""

import asyncio
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple, Protocol

from tierline.foundation.models.transport.faults import Fault
from tierline.foundation.threads import spawn


@dataclass(frozen=True, eq=False)
class Token:
    """What a cloud's library gave. For AWS it is a set of keys to sign with."""

    principal: str  # Whose it is, as far as the library says. A renewal does not change that.
    secrets: tuple[str, ...] = field(repr=False)
    needs_renewal: Callable[[], bool]
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    aws_keys: object = field(default=None, repr=False)
    project: str = ""


class TokenSource(Protocol):
    """A cloud's library. It is used on one thread at a time."""

    def fetch(self) -> Token:
        """Blocks, and raises whatever the library does."""

    def explain(self, error: Exception) -> Fault: ...


class CacheKey(NamedTuple):
    source: Callable[[str], TokenSource]  # It is given the scope.
    scope: str
    environment: str  # A digest of the variables that choose the credentials.


class TokenCache:
    def __init__(self, key: CacheKey) -> None:
        self.failure: Fault | None = None  # Why the last fetch gave nothing.
        self._key = key
        self._lock = threading.Lock()
        self._source: TokenSource | None = None
        self._token: Token | None = None
        self._fetching: Future[Token | Fault] | None = None

    def current(self) -> Token | None:
        token = self._token
        return token if token and not token.needs_renewal() else None

    async def renew(self, seconds: float) -> Token:
        with self._lock:
            if token := self.current():  # Another thread has just renewed it.
                return token
            if self._fetching is None or self._fetching.done():
                self._fetching = spawn(self._fetch)
            fetching = self._fetching
        try:
            outcome = await asyncio.wait_for(asyncio.wrap_future(fetching), seconds)
        except TimeoutError:
            what = f"was not asked, as the cloud's credentials did not arrive in {seconds:g} seconds"
            outcome = Fault("transport", what, "Check that the token server can be reached, and the proxy settings.")
            with self._lock:
                if self._fetching is fetching and not fetching.done():  # The next attempt must not wait for it too.
                    self._fetching = None
                    self.failure = outcome
        if isinstance(outcome, Fault):
            raise replace(outcome)  # Each waiter gets its own, to amend.
        return outcome

    def discard(self, token: Token | None) -> None:
        """Start afresh after a server rejected `token`, or a request without one. The user may have signed in since."""
        with self._lock:
            if self._token is token:
                self._token = None
                self._source = None
                self.failure = None

    def _fetch(self) -> Token | Fault:
        # It is put back only if it works, so that a source that hangs or has found nothing is not asked again.
        source = self._source or self._key.source(self._key.scope)
        self._source = None
        try:
            token = source.fetch()
        except Exception as error:
            fault = source.explain(error)
            self._token = None
            self.failure = fault
            return fault
        with self._lock:
            self._source = source
            self._token = token
            self.failure = None
        return token


@lru_cache(64)
def token_cache(key: CacheKey) -> TokenCache:
    return TokenCache(key)


if hasattr(os, "register_at_fork"):
    # A child has none of the threads that hold the locks, and must not share the libraries' connections.
    os.register_at_fork(after_in_child=token_cache.cache_clear)
