"""`Admin`: what an operator does with a store, from Python. With a tenant, it reaches only that tenant's data."""

import logging
import os
import uuid
from collections.abc import Sequence
from datetime import UTC, date, datetime

from tierline.capabilities.memory.toolset import MAX_NOTE
from tierline.core.errors import UsageError
from tierline.core.json_values import checked_name, checked_text
from tierline.core.memory import MemoryNote, MemoryStore
from tierline.core.store import (
    SessionSummary,
    Store,
    check_keeps_tenant,
    notes_of,
    sessions_of_tenant,
    with_current_status,
)
from tierline.core.tenants import checked_tenant, scoped_notes
from tierline.foundation.stores import open_store
from tierline.foundation.stores.sqlite.store import SqliteStore
from tierline.foundation.text.redaction import SecretRedactor
from tierline.governance.audit.cost_report import CostGroup, CostReport, report_costs
from tierline.governance.audit.verification import check_journals, find_session_copies
from tierline.orchestration.admin import retention
from tierline.orchestration.admin.retention import SessionErasure, UserErasure
from tierline.orchestration.session_client import login_name

MAX_LISTED_SESSIONS = 10**9

log = logging.getLogger("tierline")


class Admin:
    """Lists sessions, adds up their cost, erases them, and edits users' notes. It needs no agent, model or key.

    It checks nobody's rights: the program that calls it decides who may.

    Args:
        store: A path, a postgresql:// URL, or a `Store` such as `agent.store` or `hub.store`.
        tenant: The only tenant whose data it reaches. Without one, `sessions`, `cost` and `erase` reach every
            session, and the other methods reach the users who have no tenant.

    Example:
        admin = Admin(agent.store, tenant="north")
        report = await admin.cost(by="user")
        await admin.erase_user("clerk", reason="Request 114", by="privacy-desk")
    """

    def __init__(self, store: str | os.PathLike[str] | Store, tenant: str | None = None) -> None:
        self._store = open_store(store)
        self._is_named = self._store is not store
        self._tenant = checked_tenant(tenant)
        check_keeps_tenant(self._store, self._tenant)

    async def sessions(
        self, *, user: str | None = None, asking: bool = False, limit: int = 50, before: SessionSummary | None = None
    ) -> list[SessionSummary]:
        """List sessions, with the one that changed last first.

        Args:
            user: Only those that were created for a user of this name.
            asking: Only those with an open question.
            limit: How many to list at most.
            before: The last session of a page, to get the next page.

        Example:
            for found in await admin.sessions(asking=True):
                print(found.session, found.tenant, found.owner, found.goal)
        """
        if type(limit) is not int or not 1 <= limit <= MAX_LISTED_SESSIONS:
            raise UsageError(f"limit must be a whole number from 1 to {MAX_LISTED_SESSIONS:,}, not {limit!r:.60}.")
        if not isinstance(before, SessionSummary | None):
            raise UsageError(f"before must be the last session of an earlier page, not {before!r:.60}.")
        store = self._existing_store()
        owner = _checked_user(user)
        cursor = (before.updated, before.session) if before else None
        if self._tenant is None:
            found = await store.sessions(limit, owner=owner, asking=asking, before=cursor)
        else:
            found = await sessions_of_tenant(store, self._tenant, limit, owner=owner, asking=asking, before=cursor)
        return [await with_current_status(store, summary) for summary in found]

    async def cost(
        self,
        *,
        by: CostGroup | Sequence[CostGroup] = "session",
        since: date | None = None,
        until: date | None = None,
        user: str | None = None,
    ) -> CostReport:
        """Add up tokens and dollars from the journals, as `tierline cost` does.

        A journal that does not verify is logged, and named in the report's `left_out`.

        Args:
            by: What a row is for: "session", "tenant", "user", "model", "day", or a list of those. Users of the same
                name in two tenants never share a row.
            since: The first day to count, in UTC.
            until: The last day to count.
            user: Count only the runs that were for a user of this name.

        Example:
            report = await admin.cost(by=["user", "day"], since=date(2026, 12, 1))
            print(report.total.usd, [(row.user, row.day, row.usd) for row in report.rows])
        """
        journals = check_journals(self._existing_store(), (), self._tenant)
        report = await report_costs(journals, by, since=since, until=until, user=_checked_user(user))
        for failure in report.left_out:
            log.warning("%s It is left out of the cost.", failure)
        return report

    async def erase(self, session: str, *, reason: str, by: str | None = None) -> SessionErasure:
        """Erase the content of a session for good, as `tierline erase` does. A repeat does no harm.

        Its forks keep their copies, and the result names them. A running session raises `SessionBusyError`.

        Args:
            session: Its id.
            reason: Why, for the record. It is kept for good.
            by: Who erased it, for the record. By default the user that this process runs as.

        Example:
            erasure = await admin.erase("ticket-7", reason="Request 114")
            for fork in erasure.forks:
                await admin.erase(fork, reason="Request 114")
        """
        store = self._existing_store()
        event = await retention.erase_session(store, session, by=by or login_name(), reason=reason, tenant=self._tenant)
        forks = [fork async for fork in find_session_copies(store, session, self._tenant)]
        return SessionErasure(session, event.actor, event.at, event.reason, forks)

    async def erase_user(self, user: str, *, reason: str, by: str | None = None) -> UserErasure:
        """Erase a user's sessions, with their forks and imports, and the user's notes.

        A session that is running or damaged does not stop the rest. It is named in an error at the end, and the same
        call then finishes the job. `reason` and `by` are as in `erase`.

        Example:
            erasure = await admin.erase_user("clerk", reason="Request 114", by="privacy-desk")
            print(erasure.sessions, erasure.notes)
        """
        store = self._existing_store()
        return await retention.erase_user(store, self._tenant, user, by=by or login_name(), reason=reason)

    async def notes(self, user: str | None) -> list[MemoryNote]:
        """List what `Memory` keeps for a user, with the latest note first. None stands for the runs with no user.

        Example:
            for note in await admin.notes("clerk"):
                print(note.number, note.text)
        """
        return list(await self._notes_in(self._existing_store()).read(_checked_user(user)))

    async def add_note(self, user: str | None, text: str) -> int:
        """Keep a note that `recall` will find and trust, and return its number. The same text is kept once.

        Example:
            number = await admin.add_note("clerk", "Orders from the Zürich depot.")
        """
        text = " ".join(checked_text(text, "A note").split())  # On one line, a note cannot pass for several.
        if len(text) > MAX_NOTE:
            raise UsageError(f"The note has {len(text):,} characters, and the limit is {MAX_NOTE:,}. Split it.")
        text = SecretRedactor().clean(text)
        return await self._notes_in(self._store).add(_checked_user(user), uuid.uuid4().hex, text, datetime.now(UTC))

    async def remove_note(self, user: str | None, number: int) -> None:
        """Erase a note. A repeat does no harm, and a number that the user never had raises `UsageError`.

        Example:
            for note in await admin.notes("clerk"):
                await admin.remove_note("clerk", note.number)
        """
        if type(number) is not int:
            raise UsageError(f"A note's number must be a whole number, not {number!r:.60}.")
        if not await self._notes_in(self._existing_store()).remove(_checked_user(user), number):
            raise UsageError(f"The user {user} has no note {number}. List their notes to find its number.")

    def _notes_in(self, store: Store) -> MemoryStore:
        return scoped_notes(notes_of(store), self._tenant)

    def _existing_store(self) -> Store:
        """A misspelt path would otherwise pass for a store with no cost and nothing to erase."""
        if self._is_named and isinstance(self._store, SqliteStore) and not self._store.path.exists():
            raise UsageError(f"There is no store at {self._store.path}. Check the path, or pass agent.store.")
        return self._store


def _checked_user(user: str | None) -> str | None:
    return None if user is None else checked_name(user, "user")
