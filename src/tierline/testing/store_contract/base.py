"""What the store contracts share: sample data, the second client, and a way to run async tests without a plugin."""

import asyncio
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from functools import wraps
from typing import Any, ParamSpec

import pytest

from tierline.core.records import StoredRecord
from tierline.core.store import InboxMessage, Store

P = ParamSpec("P")

MESSAGE = InboxMessage("input.received", 1, "user", b'{"text":"hi"}')
NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


class BaseStoreContract:
    @pytest.fixture
    def other(self, store: Store) -> Store:
        """The same data as another process would see it. Override this if the store can have a second client."""
        return store


def async_test(test: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    @wraps(test)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        asyncio.run(test(*args, **kwargs))

    return run


def record(seq: int) -> StoredRecord:
    return StoredRecord(
        seq, "value.recorded", 1, 10**15 + seq, "run1/é", "runtime", b'{"value":1}', b"\0salt", b"\xffhash"
    )


def ignore() -> None:
    """An inbox callback for a holder that reads no messages."""
