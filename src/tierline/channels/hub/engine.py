"""Engines, which advance the sessions that are due.

The journal says what is due, so a wake-up that is lost only costs a moment. No tenant's backlog keeps
another's sessions from running.
"""

import asyncio
import contextvars
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Protocol

from tierline.channels.hub.code_recovery import CodeFailureRecovery
from tierline.channels.hub.runner import HubSessionRunner
from tierline.core.errors import SessionBusyError, describe_error
from tierline.core.store import SessionSummary, Store
from tierline.orchestration.state.wake_schedule import is_due

MAX_RUNS = 2000  # At once in one process. Others wait their turn, in the store.
SWEEP_SECONDS = 0.5
FULL_SWEEP_EVERY = 20  # Sweeps. That one also finds work whose time is ahead, since the clock was set back.
_END_OF_TIME = datetime(9000, 1, 1, tzinfo=UTC)
_WHOLE_BACKLOG = 2**31 - 1
RETRY_SECONDS = 30.0  # After a session could not be advanced.
log = logging.getLogger("tierline.warnings")


class SessionEngine(Protocol):
    async def wake(self, session: str, agent: str, tenant: str | None = None) -> None: ...

    async def run(self) -> None:
        """Whatever it does by itself, until it is cancelled."""

    async def drain(self, seconds: float) -> None: ...


class InProcessEngine:
    def __init__(self, store: Store, runner: HubSessionRunner) -> None:
        self._store = store
        self._runner = runner
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._runs_by_tenant: Counter[str | None] = Counter()
        self._woken_again: set[str] = set()
        self._retry_at: dict[str, float] = {}  # For sessions that could not be advanced.
        self._draining = False

    async def wake(self, session: str, agent: str, tenant: str | None = None) -> None:
        self._retry_at.pop(session, None)
        if session in self._tasks:
            self._woken_again.add(session)
        elif self._has_slot_for(tenant):
            self._runs_by_tenant[tenant] += 1
            advancing = self._advance(session, agent, tenant)
            # Without the context of the request that happened to wake it.
            self._tasks[session] = asyncio.create_task(advancing, context=contextvars.Context())

    async def run(self) -> None:
        self._draining = False
        async with asyncio.TaskGroup() as group:
            group.create_task(CodeFailureRecovery(self._store, self._runner, self.wake).run())
            await self._sweep()

    async def _sweep(self) -> None:
        async for due in poll_due_sessions(self._store, self._runner.agents, SWEEP_SECONDS):
            now = asyncio.get_running_loop().time()
            self._retry_at = {id: retry for id, retry in self._retry_at.items() if retry > now}
            for found in due:
                if found.session not in self._retry_at and found.session not in self._tasks:
                    await self.wake(found.session, found.agent, found.tenant)

    async def drain(self, seconds: float) -> None:
        self._draining = True
        await asyncio.sleep(0)  # Those that were just woken begin.
        await self._runner.drain(seconds)

    def _has_slot_for(self, tenant: str | None) -> bool:
        """A tenant gets another only while more are free than it holds, so some are left for one that holds none."""
        held = 0 if tenant is None else self._runs_by_tenant[tenant]
        return held < MAX_RUNS - len(self._tasks)

    async def _advance(self, session: str, agent: str, tenant: str | None) -> None:
        try:
            while True:
                self._woken_again.discard(session)
                with suppress(SessionBusyError):  # What its holder leaves due is swept up.
                    await self._runner.advance(session, agent)
                unread = await self._store.inbox(session)  # No sweep sees one that came too late for its holder.
                if self._draining or not (unread or session in self._woken_again):
                    break
                await asyncio.sleep(0)  # SQLite never yields to the event loop.
        except Exception as error:
            self._retry_at[session] = asyncio.get_running_loop().time() + RETRY_SECONDS
            log.warning("Session %s cannot go on, and will be tried again: %s", session, describe_error(error))
        finally:
            del self._tasks[session]
            self._runs_by_tenant[tenant] -= 1
            if not self._runs_by_tenant[tenant]:
                del self._runs_by_tenant[tenant]
            self._woken_again.discard(session)


async def poll_due_sessions(
    store: Store, agents: Collection[str], every: float, grace: float = 0
) -> AsyncIterator[Sequence[SessionSummary]]:
    """Again and again, the sessions that have been due for `grace` seconds and that nobody holds."""
    logged_error = None
    for number in itertools.count():
        until = datetime.now(UTC) - timedelta(seconds=grace)
        try:
            due = list(await store.due(list(agents), until, MAX_RUNS))
            if number % FULL_SWEEP_EVERY == 0:
                if len(due) >= MAX_RUNS and any(found.tenant for found in due):  # Others may wait behind this page.
                    due = _first_page_of_each_tenant(await store.due(list(agents), until, _WHOLE_BACKLOG))
                later = await store.due(list(agents), _END_OF_TIME, MAX_RUNS)
                due += [found for found in later if found.due and found.due > datetime.now(UTC) and is_due(found)]
        except Exception as error:  # Whatever is wrong with the store, the sweeps must go on once it is put right.
            if logged_error != describe_error(error):
                logged_error = describe_error(error)
                log.warning("%s", logged_error)
        else:
            logged_error = None
            yield due
        await asyncio.sleep(every)


def _first_page_of_each_tenant(backlog: Sequence[SessionSummary]) -> list[SessionSummary]:
    """The tenants take turns in the result."""
    pages: dict[str | None, list[SessionSummary]] = {}
    for found in backlog:
        pages.setdefault(found.tenant, []).append(found)
    placed = [(place, found) for page in pages.values() for place, found in enumerate(page[:MAX_RUNS])]
    return [found for _, found in sorted(placed, key=lambda pair: pair[0])]
