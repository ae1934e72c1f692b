"""Resumes the hosted sessions that failed because of their code, once this process's code would get past that.

A dry run comes first, so a session that is still broken gets no event. Another version may take the resumed session and
fail it again, so a process tries only a few times, at growing intervals. Its tries are counted in the journal.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta

from tierline.channels.hub.runner import HubSessionRunner
from tierline.core import events as e
from tierline.core.errors import SessionBusyError, describe_error
from tierline.core.records import StoredRecord, import_event, to_event
from tierline.core.store import SessionSummary, Store
from tierline.foundation.text.redaction import without_url_passwords
from tierline.orchestration.deploy_check.dry_run import ScratchJournal
from tierline.orchestration.deploy_check.session_check import check_session
from tierline.orchestration.deploy_check.store_check import latest_sessions
from tierline.orchestration.journal import Journal
from tierline.orchestration.runner import take_commands

LOOK_SECONDS = 30.0
CLOCK_SKEW = timedelta(seconds=60)  # A session's time of update is from the clock of the machine that ran it.
RETRY_DELAYS = (0.0, 60.0, 600.0)  # Seconds from a failure to each of one process's tries.
log = logging.getLogger("tierline.warnings")


class CodeFailureRecovery:
    def __init__(
        self, store: Store, runner: HubSessionRunner, wake: Callable[[str, str, str | None], Awaitable[None]]
    ) -> None:
        self._store = store
        self._runner = runner
        self._wake = wake
        self._key = f"recovery-{os.urandom(8).hex()}-"
        self._looked: dict[str, datetime] = {}  # By agent, when the last whole look began.
        self._recent: set[SessionSummary] = set()  # Those that were dealt with, and that the next look lists again.
        self._postponed: set[str] = set()

    async def run(self) -> None:
        while True:
            try:
                await self.look()
            except Exception as error:  # The sweep for due sessions tells of a store that is down.
                log.debug("Failed sessions could not be listed: %s", describe_error(error))
            await asyncio.sleep(LOOK_SECONDS)

    async def look(self) -> None:
        """The first time at all sessions, and then at those that have changed since."""
        now = datetime.now(UTC)
        agents = set(self._runner.agents)
        since = min(self._looked.values()) - CLOCK_SKEW if agents <= self._looked.keys() else None
        for session in list(self._postponed):
            found = await self._store.summary(session)
            self._postponed.remove(session)
            if found and found.status == "failed" and found.agent in agents:
                await self._consider(found)
        recent = set()
        async for found in latest_sessions(self._store):
            if since and found.updated < since:
                break
            if found.status == "failed" and found.agent in agents and not found.due:
                if found not in self._recent:
                    await self._consider(found)
                if found.updated >= now - CLOCK_SKEW:
                    recent.add(found)
        self._recent = recent
        self._looked = dict.fromkeys(agents, now)

    async def _consider(self, found: SessionSummary) -> None:
        await asyncio.sleep(0)  # SQLite never yields to the event loop.
        try:
            records = await self._store.read(found.session)
            if _has_failed_by_code(records):
                await self._resume_if_mended(found, records)
        except SessionBusyError:
            self._postponed.add(found.session)
        except Exception as error:  # The words of one from `deps_for` are the application's.
            self._postponed.add(found.session)
            reason = without_url_passwords(describe_error(error))
            log.debug("Session %s could not be checked, and will be tried again: %.2000s", found.session, reason)

    async def _resume_if_mended(self, found: SessionSummary, records: Sequence[StoredRecord]) -> None:
        state = ScratchJournal(self._store, found.session, records).state
        failure = state.ending
        tries = sum(key.startswith(self._key) for key in state.schedule.keys)
        has_failed_here = self._runner.code_failures.pop(found.session, None) == state.last_ending_seq
        if not (failure and state.schedule.hosted) or tries >= len(RETRY_DELAYS) or has_failed_here:
            return
        if tries and datetime.now(UTC) - failure.at < timedelta(seconds=RETRY_DELAYS[tries]):
            self._postponed.add(found.session)
            return
        request = self._runner.agents[found.agent].run_request(found.session)
        if self._runner.prepare:
            request = await self._runner.prepare(request, state)
        checked = await check_session(self._store, found.session, records, request.agent, request.deps)
        if checked.verdict == "blocked" or (checked.verdict == "unknown" and tries):
            return
        async with Journal.open(self._store, found.session) as journal:  # A command from the inbox would undo a cancel.
            await take_commands(journal)
            if journal.state.ending != failure or journal.state.schedule.due:
                return
            journal.record(e.ResumeRequested(key=f"{self._key}{tries}"))
            await journal.flush()
        await self._wake(found.session, found.agent, found.tenant)


def _has_failed_by_code(records: Sequence[StoredRecord]) -> bool:
    """Most failures have other causes, and their journals need not be folded."""
    endings = (record for record in reversed(records) if record.type == e.RunFinished.type and record.payload)
    ending = next(map(to_event, endings), None)
    return isinstance(ending, e.RunFinished) and ending.cause == "code" and not import_event(records)
