"""Verifies that journals are as they were written. A damaged one is reported, and never hides another."""

from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from tierline.core.errors import StoreError, UsageError
from tierline.core.events import SessionCreated, SessionErased, SessionForked
from tierline.core.json_values import checked_name
from tierline.core.records import StoredRecord, erasure_event, first_defect, session_id_of, to_event
from tierline.core.store import Store, all_session_ids, sessions_of_tenant
from tierline.governance.audit.heads import JournalHead

_NO_LIMIT = 2**31 - 1
EMPTY_STORE_MESSAGE = "There are no sessions in this store. Check the folder, --store and $TIERLINE_STORE."


class AuditFailure(NamedTuple):
    session: str | None  # None if the store, or the file of heads, fails as a whole.
    seq: int | None  # The first event that is not as it was written, if one can be named.
    message: str

    def __str__(self) -> str:
        return self.message if self.session is None else f"Session {self.session}: {self.message}"


class CheckedJournal(NamedTuple):
    """A session's records, or else what is wrong with them."""

    session: str
    records: Sequence[StoredRecord] = ()
    failure: AuditFailure | None = None


@dataclass
class VerificationReport:
    sessions: int = 0
    events: int = 0
    heads: int = 0  # How many journals still hold their head,
    grown: int = 0  # and how many of those have events after it.
    erased: list[SessionErased] = field(default_factory=list)
    failures: list[AuditFailure] = field(default_factory=list)


async def check_journal(store: Store, session: str) -> CheckedJournal:
    try:
        records = await store.read(session)
        if not records:
            failure = AuditFailure(session, 1, "Event 1 was removed, and all after it.")
        elif defect := first_defect(records):
            failure = AuditFailure(session, defect.seq, f"Event {defect.seq} {defect.description}.")
        elif (owner := session_id_of(records)) != session:
            failure = AuditFailure(session, None, f"Its events are those of session {owner}.")
        else:
            return CheckedJournal(session, records)
    except StoreError as error:
        failure = AuditFailure(session, None, str(error))
    return CheckedJournal(session, failure=failure)


async def check_journals(
    store: Store, named: Collection[str], tenant: str | None = None
) -> AsyncIterator[CheckedJournal]:
    """The sessions that are named or, if none is, all of them. A name that the store lacks is refused at the start.

    With a `tenant`, it is as if the store had no other sessions.
    """
    if missing := await _missing_sessions(store, named, tenant):
        raise _unknown_session_error(missing)
    async for session in _session_ids(store, named, tenant):
        checked = await check_journal(store, session)
        if await is_in_scope(store, checked, tenant):  # The id may have gone to another tenant since it was listed.
            yield checked


async def is_in_scope(store: Store, checked: CheckedJournal, tenant: str | None) -> bool:
    """Whether a session is that tenant's, if one is given. The listing answers for a journal that is damaged."""
    if tenant is None:
        return True
    if not checked.failure:
        return tenant_of(checked.records) == tenant
    summary = await store.summary(checked.session)
    return summary is not None and summary.tenant == tenant


def tenant_of(records: Sequence[StoredRecord]) -> str | None:
    """The tenant of a sound journal, by its own account."""
    for record in reversed(records):
        if record.type in (SessionCreated.type, SessionErased.type):
            return cast(SessionCreated | SessionErased, to_event(record)).tenant
    return None


async def verify_store(
    store: Store, named: Collection[str] = (), heads: Iterable[JournalHead] = ()
) -> VerificationReport:
    """Check each chain, and then that it still holds its head, which vouches for every event up to that one."""
    report = VerificationReport()
    missing = set()
    try:
        missing = await _missing_sessions(store, named)
        async for session in _session_ids(store, named):
            if session not in missing:
                _add_to_report(report, await check_journal(store, session))
        failed = {failure.session for failure in report.failures}
        for head in heads:
            if head.session not in failed and (not named or head.session in named):
                missing.discard(head.session)
                await _check_head(report, store, head)
    except StoreError as error:
        report.failures.append(AuditFailure(None, None, str(error)))
    if missing and not report.failures:
        raise _unknown_session_error(missing)
    if not (report.sessions or report.failures):  # A wrong folder, or a store that was deleted, must not pass.
        report.failures.append(AuditFailure(None, None, EMPTY_STORE_MESSAGE))
    return report


async def find_session_copies(store: Store, session: str, tenant: str | None = None) -> AsyncIterator[str]:
    """The sessions that still hold events of this one: its forks, theirs, and its imports under other ids."""
    async for other in _session_ids(store, (), tenant):
        with suppress(StoreError):
            forks = (record for record in await store.read(other) if record.type == SessionForked.type)
            if any(fork.payload and cast(SessionForked, to_event(fork)).parent == session for fork in forks):
                yield other


def _add_to_report(report: VerificationReport, checked: CheckedJournal) -> None:
    report.sessions += 1
    report.events += len(checked.records)
    if checked.failure:
        report.failures.append(checked.failure)
    elif erased := erasure_event(checked.records):
        report.erased.append(erased)


async def _check_head(report: VerificationReport, store: Store, head: JournalHead) -> None:
    # Checked again, since it may have been replaced in the meantime.
    session, records, failure = await check_journal(store, head.session)
    if failure and failure.seq == 1 and not await store.read(session):
        failure = AuditFailure(session, 1, f"It was removed whole. It had {head.seq} events.")
    elif not failure and len(records) < head.seq:
        failure = AuditFailure(session, len(records) + 1, f"It ends at event {len(records)}, and had {head.seq}.")
    elif not failure and records[head.seq - 1].hash.hex() != head.hash:
        failure = AuditFailure(session, None, f"It was rebuilt or replaced, at or before event {head.seq}.")
    if failure:
        report.failures.append(failure)
    else:
        report.heads += 1
        if len(records) > head.seq:
            report.grown += 1


async def _session_ids(store: Store, named: Collection[str], tenant: str | None = None) -> AsyncIterator[str]:
    if named:
        for session in dict.fromkeys(named):
            yield session
    elif tenant is None:
        async for session in all_session_ids(store):
            yield session
    else:
        # In one read, since a session that changed between two pages would move to the first and be missed.
        for session in sorted(summary.session for summary in await sessions_of_tenant(store, tenant, _NO_LIMIT)):
            yield session


async def _missing_sessions(store: Store, named: Collection[str], tenant: str | None = None) -> set[str]:
    missing = {checked_name(session, "A session id") for session in named}
    if missing:
        async for session in _session_ids(store, (), tenant):
            missing.discard(session)
    return missing


def _unknown_session_error(missing: set[str]) -> UsageError:
    return UsageError(f"There is no session {min(missing)} in this store. Check the id and the store.")
