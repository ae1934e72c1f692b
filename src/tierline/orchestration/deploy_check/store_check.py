"""Checks all the sessions of a store, a bounded number at a time."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, cast

from tierline.core import events as e
from tierline.core.context import AgentSpec
from tierline.core.errors import StoreError, UsageError
from tierline.core.event_path import EventPath
from tierline.core.records import StoredRecord, import_event, to_event
from tierline.core.store import SessionSummary, Store, all_session_ids
from tierline.governance.policy.modes import PermissionMode, PermissionModePolicy
from tierline.orchestration.agent import Agent
from tierline.orchestration.deploy_check.policy_check import PastCallCheck
from tierline.orchestration.deploy_check.report import DeployReport
from tierline.orchestration.deploy_check.report_builder import DeployReportBuilder
from tierline.orchestration.deploy_check.session_check import DRY_RUN_SECONDS, SessionVerdict, check_session
from tierline.orchestration.runner import no_session_error
from tierline.orchestration.strategies import resolve_strategy

UNFINISHED = ("running", "waiting", "limit", "failed")
SUMMARIES_PAGE = 200
SESSIONS_AT_ONCE = 200
IDLE_SECONDS = 0.005  # After which the next session begins beside those that are waiting for something.


class StoreCheck:
    def __init__(self, store: Store, agents: Mapping[str, Agent], deps: Any) -> None:
        self._store = store
        self._agents = agents
        self._deps = deps
        self._builder = DeployReportBuilder()

    async def run(self, sessions: Sequence[str] | None, history: int) -> DeployReport:
        if sessions is None:
            await _for_each(self._all_sessions(), self._check_unfinished)
            await _for_each(self._latest_sessions(history), self._check_past_calls)
        else:
            await _for_each(self._named_sessions(sessions), self._check_unfinished)
            await _for_each(self._named_sessions(sessions if history else ()), self._check_past_calls)
        return self._builder.report()

    async def _all_sessions(self) -> AsyncIterator[SessionSummary]:
        """By id. In the order of their updates, one that a server touches meanwhile would be missed."""
        async for id in all_session_ids(self._store):
            found = await self._store.summary(id)
            if found and found.status in UNFINISHED:
                if found.agent in self._agents:
                    yield found
                else:
                    self._builder.other_agents[found.agent] += 1

    async def _latest_sessions(self, count: int) -> AsyncIterator[SessionSummary]:
        if count:
            async for found in latest_sessions(self._store):
                if found.agent in self._agents:
                    yield found
                    if not (count := count - 1):
                        return

    async def _named_sessions(self, ids: Sequence[str]) -> AsyncIterator[SessionSummary]:
        for id in dict.fromkeys(ids):
            if not (found := await self._store.summary(id)):
                raise no_session_error(id)
            if found.agent not in self._agents:
                raise UsageError(f"Session {id} belongs to the agent {found.agent!r}. Give that agent to the check.")
            yield found

    async def _check_unfinished(self, listed: SessionSummary) -> None:
        if listed.status not in UNFINISHED:
            return
        records = await self._store.read(listed.session)
        try:
            if not _can_be_resumed(records):
                return
            agent = _as_it_was_run(self._agents[listed.agent], _latest_origin(records))
            found = await check_session(self._store, listed.session, records, agent, self._deps)
        except (StoreError, UsageError) as error:  # One damaged journal must not hide the verdicts of the others.
            found = SessionVerdict("blocked", str(error))
        self._builder.add_session(listed.session, listed.agent, found)

    async def _check_past_calls(self, listed: SessionSummary) -> None:
        check = PastCallCheck(self._store, partial(_as_it_was_run, self._agents[listed.agent]), self._deps)
        records = await self._store.read(listed.session)
        with suppress(StoreError, UsageError, TimeoutError):  # As for one that was erased, and has no calls left.
            async with asyncio.timeout(DRY_RUN_SECONDS):
                await check.run(records)
        self._builder.add_decisions(listed.session, check.changes)
        self._builder.past_calls += check.tried
        self._builder.untried_calls += check.decided - check.tried


async def latest_sessions(store: Store) -> AsyncIterator[SessionSummary]:
    """All the sessions, from the one that was updated last."""
    before: tuple[datetime, str] | None = None
    while page := await store.sessions(SUMMARIES_PAGE, before=before):
        for found in page:
            yield found
        before = (page[-1].updated, page[-1].session)
        await asyncio.sleep(0)  # SQLite never yields to the event loop.


async def _for_each(
    sessions: AsyncIterator[SessionSummary], check: Callable[[SessionSummary], Awaitable[None]]
) -> None:
    """Only sessions that wait, as for a workflow's locks, are checked side by side. So few are in memory at once."""
    running: set[asyncio.Future[None]] = set()
    try:
        async for found in sessions:
            running.add(asyncio.ensure_future(check(found)))
            for task in await _await_room(running):
                running.remove(task)
                task.result()
        await asyncio.gather(*running)
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


async def _await_room(running: set[asyncio.Future[None]]) -> set[asyncio.Future[None]]:
    """Returns the checks that have ended, or none if those that are running leave the processor idle."""
    timeout = IDLE_SECONDS if len(running) < SESSIONS_AT_ONCE else None
    while True:
        before = time.thread_time()
        done, _ = await asyncio.wait(running, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if done or time.thread_time() - before < IDLE_SECONDS / 2:
            return done


def _can_be_resumed(records: Sequence[StoredRecord]) -> bool:
    """It may have ended, or been erased or removed, since it was listed. One that was imported is only to be read."""
    if not records or records[-1].type == e.SessionErased.type or import_event(records):
        return False
    kinds = (e.RunStarted.type, e.RunFinished.type)
    latest = next((to_event(record) for record in reversed(records) if record.type in kinds), None)
    if not isinstance(latest, e.RunFinished):
        return latest is not None
    undone = (EventPath(EventPath(record.path).parent) for record in records if record.type == e.UndoFinished.type)
    has_undone_itself = any(path.is_root_turn and path.run == latest.path for path in undone)  # That is final.
    return latest.status in UNFINISHED and not has_undone_itself


def _latest_origin(records: Sequence[StoredRecord]) -> dict[str, str]:
    starts = (cast(e.RunStarted, to_event(record)) for record in reversed(records) if record.type == e.RunStarted.type)
    return next((start.origin for start in starts if start.origin is not None), {})


def _as_it_was_run(agent: Agent, origin: dict[str, str]) -> AgentSpec:
    """A command runs an agent under a permission mode, and perhaps with another strategy."""
    spec = agent.spec
    if "writes" in origin:
        spec = replace(spec, policy=PermissionModePolicy(agent.policy, cast(PermissionMode, origin.get("mode", "ask"))))
    if strategy := origin.get("strategy"):
        spec = replace(spec, strategy=resolve_strategy(strategy))
    return spec
