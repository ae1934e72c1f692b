"""Retries with backoff, and fallback to the next model. Every attempt is reported to the caller."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from tierline.core.errors import ModelError
from tierline.core.messages import ModelBackend, ModelStreamHandler, Reply, Request

T = TypeVar("T")
MAX_WAIT = 60.0  # Seconds. A server that asks for more is not waited for.
# Seconds for which a model that is down is tried last, unless it names a time.
DEFAULT_COOLDOWN = 30.0
MAX_COOLDOWN = 900.0


@dataclass(eq=False)
class FallbackEntry:
    backend: ModelBackend
    retries: int
    cooldown_until: float = 0.0  # By `time.monotonic`.


async def reply_with_fallback(chain: Sequence[FallbackEntry], request: Request, listener: ModelStreamHandler) -> Reply:
    now = time.monotonic()
    # Each model in turn. One that was passed over for being busy gets its retries when all the others have failed.
    queue = deque((entry, entry.retries, now) for entry in sorted(chain, key=lambda entry: entry.cooldown_until > now))
    failures: dict[str, str] = {}
    while True:
        entry, retries, not_before = queue.popleft()
        name = entry.backend.name
        has_fallback = bool(queue) and name not in failures
        if (delay := not_before - time.monotonic()) > 0:
            await asyncio.sleep(delay)
        try:
            attempt = partial(entry.backend.reply, request, listener)
            return await call_with_retries(attempt, retries, listener.failed, has_fallback=has_fallback)
        except ModelError as error:
            retry_after = error.retry_after
            if has_fallback and retries and _is_server_busy(error) and (retry_after or 0) <= MAX_WAIT:
                queue.append((entry, retries - 1, time.monotonic() + (retry_after or 0.5)))
            if error.outage:
                cooldown = DEFAULT_COOLDOWN if retry_after is None else retry_after
                entry.cooldown_until = time.monotonic() + min(cooldown, MAX_COOLDOWN)
            if not queue or error.kind == "refusal":  # Whether to ask someone else is for the user to decide.
                others = [f"{other} failed too ({kind})." for other, kind in failures.items() if other != name]
                error.args = (" ".join([str(error), *others]),)
                raise
            failures[name] = error.kind
            await listener.failed(error)


def _is_server_busy(error: ModelError) -> bool:
    return error.transient and (bool(error.retry_after) or error.kind == "rate")


async def call_with_retries(
    attempt: Callable[[], Awaitable[T]],
    retries: int,
    on_failure: Callable[[ModelError], Awaitable[None]] | None = None,
    *,
    has_fallback: bool = False,
) -> T:
    """With a fallback at hand, a server that is busy is not waited for."""
    for number in range(retries):
        try:
            return await attempt()
        except ModelError as error:
            retry_after = error.retry_after
            if not error.transient or (retry_after or 0) > MAX_WAIT or (has_fallback and _is_server_busy(error)):
                raise
            if on_failure:
                await on_failure(error)
        backoff = min(8.0, 0.5 * 2**number) * random.uniform(0.75, 1.0)
        await asyncio.sleep(backoff if retry_after is None else retry_after * random.uniform(1.0, 1.1))
    return await attempt()
