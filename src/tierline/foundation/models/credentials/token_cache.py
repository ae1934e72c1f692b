"""The cache of cloud access tokens. All models, event loops and threads of a process share one renewal."""

import asyncio
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple, Protocol

from tierline.foundation.models.transport.failures import ProviderFailure
from tierline.foundation.system.concurrency import spawn_thread


@dataclass(frozen=True, eq=False)
class CloudToken:
    """What a cloud's library gave. For AWS it is a set of keys to sign with."""

    principal: str  # Whose it is, as far as the library says. A renewal does not change that.
    secrets: tuple[str, ...] = field(repr=False)
    needs_renewal: Callable[[], bool]
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    aws_keys: object = field(default=None, repr=False)
    project: str = ""


class CloudTokenSource(Protocol):
    """A cloud's library. It is used on one thread at a time."""

    def fetch(self) -> CloudToken:
        """Blocks, and raises whatever the library does."""

    def explain(self, error: Exception) -> ProviderFailure: ...


class TokenCacheKey(NamedTuple):
    source: Callable[[str], CloudTokenSource]  # It is given the scope.
    scope: str
    environment: str  # A digest of the variables that choose the credentials.


class CloudTokenCache:
    def __init__(self, key: TokenCacheKey) -> None:
        self.failure: ProviderFailure | None = None  # Why the last fetch gave nothing.
        self._key = key
        self._lock = threading.Lock()
        self._source: CloudTokenSource | None = None
        self._token: CloudToken | None = None
        self._fetching: Future[CloudToken | ProviderFailure] | None = None

    def current(self) -> CloudToken | None:
        token = self._token
        return token if token and not token.needs_renewal() else None

    async def renew(self, seconds: float) -> CloudToken:
        with self._lock:
            if token := self.current():  # Another thread has just renewed it.
                return token
            if self._fetching is None or self._fetching.done():
                self._fetching = spawn_thread(self._fetch)
            fetching = self._fetching
        try:
            outcome = await asyncio.wait_for(asyncio.wrap_future(fetching), seconds)
        except TimeoutError:
            description = f"was not asked, as the cloud's credentials did not arrive in {seconds:g} seconds"
            advice = "Check that the token server can be reached, and the proxy settings."
            outcome = ProviderFailure("transport", description, advice)
            with self._lock:
                if self._fetching is fetching and not fetching.done():  # The next attempt must not wait for it too.
                    self._fetching = None
                    self.failure = outcome
        if isinstance(outcome, ProviderFailure):
            raise replace(outcome)  # Each waiter gets its own, to amend.
        return outcome

    def discard(self, token: CloudToken | None) -> None:
        """Start afresh after a server rejected `token`, or a request without one. The user may have signed in since."""
        with self._lock:
            if self._token is token:
                self._token = None
                self._source = None
                self.failure = None

    def _fetch(self) -> CloudToken | ProviderFailure:
        # It is put back only if it works, so that a source that hangs or has found nothing is not asked again.
        source = self._source or self._key.source(self._key.scope)
        self._source = None
        try:
            token = source.fetch()
        except Exception as error:
            failure = source.explain(error)
            self._token = None
            self.failure = failure
            return failure
        with self._lock:
            self._source = source
            self._token = token
            self.failure = None
        return token


@lru_cache(64)
def get_token_cache(key: TokenCacheKey) -> CloudTokenCache:
    return CloudTokenCache(key)


if hasattr(os, "register_at_fork"):
    # A child has none of the threads that hold the locks, and must not share the libraries' connections.
    os.register_at_fork(after_in_child=get_token_cache.cache_clear)
