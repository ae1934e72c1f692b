"""Crash-loop detection. It fails a hosted session that keeps killing its host, and none that only died beside it."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tierline.core.events import RunFinished
from tierline.core.limits import MAX_CRASHES
from tierline.orchestration.state.session_state import SessionState

ALONE_SECONDS = 60.0  # For which one session's last attempt holds back those of others.
POLL_SECONDS = 0.02

_last_attempt = threading.Lock()  # Hubs on several event loops share a process, and so its fate.


def crash_loop_failure(state: SessionState) -> RunFinished | None:
    if state.starts_without_progress < MAX_CRASHES:
        return None
    running = ", ".join(dict.fromkeys(call.tool for call in state.open_calls() if call.effect))
    reason = (
        f"This session was set aside: its process stopped {MAX_CRASHES} times in a row before it got anything done"
        f"{running and f', last while running {running:.200}'}. Find the cause in the server's log, and then resume it."
    )
    return RunFinished("failed", error=reason)


@asynccontextmanager
async def alone_if_last_attempt(state: SessionState) -> AsyncIterator[None]:
    """Sessions make their last attempts one at a time, each until it gets something done. So only one is blamed."""
    if state.starts_without_progress != MAX_CRASHES - 1:
        yield
        return
    while not _last_attempt.acquire(blocking=False):  # noqa: ASYNC110
        await asyncio.sleep(POLL_SECONDS)
    holding = asyncio.create_task(_await_progress(state))
    holding.add_done_callback(lambda _: _last_attempt.release())
    try:
        yield
    finally:
        holding.cancel()


async def _await_progress(state: SessionState) -> None:
    for _ in range(round(ALONE_SECONDS / POLL_SECONDS)):
        if not state.starts_without_progress:
            return
        await asyncio.sleep(POLL_SECONDS)
