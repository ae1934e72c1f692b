"""Erases, imports and prunes sessions. Each holds the session's lease, so none meets a run or is left half done.

A `tenant` that is given keeps a function to that tenant's sessions.
"""

from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Literal, NamedTuple, cast

from tierline.core import events as e
from tierline.core.errors import SessionBusyError, StoreError, UsageError
from tierline.core.json_values import checked_name
from tierline.core.records import (
    StoredRecord,
    count_copied_events,
    erasure_event,
    import_event,
    make_record,
    to_event,
    with_envelope,
)
from tierline.core.store import Lease, SessionSummary, Store, check_keeps_tenant, mailbox_of
from tierline.core.tenants import checked_tenant, scoped_notes
from tierline.foundation.text.redaction import SecretRedactor
from tierline.governance.audit.cost import costs_to_retain
from tierline.governance.audit.verification import CheckedJournal, check_journal, check_journals, is_in_scope, tenant_of
from tierline.orchestration.journal import encode_event, verified_events
from tierline.orchestration.runner import no_session_error
from tierline.orchestration.session_client import checked_session_id
from tierline.orchestration.state.forks import fork_event
from tierline.orchestration.state.session_state import SessionState

FINISHED_STATUSES = ("completed", "failed", "cancelled", "limit", "erased", "imported")
UNFINISHED_STATUSES = ("new", "waiting", "interrupted", "running", "damaged")


class PruneResult(NamedTuple):
    session: str
    status: str
    updated: datetime | None  # Of its last event. A damaged journal's times prove nothing.
    tenant: str | None = None


class SessionErasure(NamedTuple):
    """What `Admin.erase` returns: the erasure as it is on the record.

    Attributes:
        session: The session's id.
        by, at, reason: Who erased it, when and why.
        forks: The ids of the forks that still have a copy.

    Example:
        erasure = await admin.erase("ticket-7", reason="Request 114")
        print(erasure.by, erasure.at, erasure.forks)
    """

    session: str
    by: str
    at: datetime
    reason: str
    forks: list[str]


class UserErasure(NamedTuple):
    """What `Admin.erase_user` returns.

    Attributes:
        sessions: The ids of the sessions that were erased.
        notes: How many notes were erased.
        shared: The ids of other users' sessions in which this user had a run. They were left as they are.

    Example:
        erasure = await admin.erase_user("clerk", reason="Request 114")
        print(len(erasure.sessions), erasure.notes, erasure.shared)
    """

    sessions: list[str]
    notes: int
    shared: list[str]


async def erase_session(
    store: Store, session: str, *, by: str, reason: str, tenant: str | None = None
) -> e.SessionErased:
    """Erase a session's content, on the record. To do so again only finishes what was cut short."""
    by = checked_name(by, "by")
    reason = checked_name(reason, "The reason")
    if not await store.read(checked_session_id(session)):
        raise no_session_error(session)
    if tenant is not None and not await is_in_scope(store, await check_journal(store, session), tenant):
        raise no_session_error(session)  # Before the lease, which would tell that another tenant's session is running.
    event = await _erase_content(store, session, by, reason, lambda records: tenant in (None, tenant_of(records)))
    if not event:
        raise no_session_error(session)
    await store.reclaim()
    return event


async def erase_user(store: Store, tenant: str | None, user: str, *, by: str, reason: str) -> UserErasure:
    """Erase the sessions and notes of one user, who has no tenant if `tenant` is None.

    The journals tell whose a session is, since the listing has no owner for one that was imported.
    """
    user = checked_name(user, "user")
    by = checked_name(by, "by")
    reason = checked_name(reason, "The reason")
    found = await _find_user_sessions(store, tenant, user)
    notes = await _remove_notes(store, tenant, user)
    if found.other_tenants and not (found.own or found.shared or notes):
        raise UsageError(
            f"No user {user} was found without a tenant, but the tenant {min(found.other_tenants)} has one. "
            "Name the tenant: Admin(store, tenant=...)"
        )

    def is_still_theirs(records: Sequence[StoredRecord]) -> bool:
        return tenant_of(records) == tenant and _user_relation(records, user) == "own"

    erased = []
    errors: dict[str, SessionBusyError | StoreError] = {}
    for session in found.own:
        try:
            if await _erase_content(store, session, by, reason, is_still_theirs):
                erased.append(session)
        except (SessionBusyError, StoreError) as error:
            errors[session] = error
    notes += await _remove_notes(store, tenant, user)  # A run that ended meanwhile may have kept more.
    await store.reclaim()
    if errors:
        first = next(iter(errors.values()))
        raise type(first)(
            f"These sessions of {user} are not erased yet: {', '.join(errors)}. {first} Then erase the user again."
        )
    return UserErasure(erased, notes, found.shared)


async def import_session(
    store: Store, session: str, records: Sequence[StoredRecord], *, by: str, trusted: bool
) -> SessionSummary:
    """Add a verified journal to the store, under an id that is free.

    Anyone can make a file that verifies, with approvals that nobody gave and a server to send the keys to. So it can
    only be read, unless it is `trusted`. It is then a fork, which asks again what was approved and has not yet run.
    """
    tenant = checked_tenant(tenant_of(records))
    check_keeps_tenant(store, tenant)
    if erased := erasure_event(records):
        if session != erased.session:
            raise UsageError(f"Session {erased.session} was erased, so it cannot be given another id.")
        summary = SessionSummary(session, "", "", "erased", erased.at, tenant=tenant)
    else:
        state = _fold_state(records)
        fork = fork_event(state, session, imported=not trusted)
        records = [*records, _next_record(records, fork, checked_name(by, "by"))]
        summary = SessionSummary(session, state.agent, state.goal, "imported", records[-1].time, tenant=tenant)
        if trusted:
            state.apply(to_event(records[-1]))
            summary = state.summary()
    with suppress(SessionBusyError):
        async with hold_lease(store, checked_session_id(session)) as lease:
            if not await store.read(session):
                await store.append(lease, records, summary=summary)
                await store.sync()
                return summary
    raise UsageError(f"There is already a session {session}. Give this one another id with --session.")


async def prune_sessions(
    store: Store,
    named: Collection[str],
    statuses: Collection[str],
    before: datetime | None,
    *,
    dry_run: bool = False,
    tenant: str | None = None,
) -> AsyncIterator[PruneResult]:
    """Remove the sessions of these statuses whose last event came before a time, yielding each as it goes.

    It also removes the expired signals of every tenant, which no session can receive any more.
    """

    def should_prune(found: PruneResult) -> bool:
        return found.status in statuses and not (before and found.updated and found.updated >= before)

    async for checked in check_journals(store, named, tenant):
        session = checked.session
        held = await store.held(session)
        found = _prune_candidate(checked, held)
        if not should_prune(found):
            continue
        if not dry_run:
            try:
                async with hold_lease(store, session, force=held) as lease:
                    current = await check_journal(store, session)  # It may have gone on since.
                    found = _prune_candidate(current, held)
                    if not (should_prune(found) and await is_in_scope(store, current, tenant)):
                        continue
                    await store.remove(lease)
            except SessionBusyError:
                continue
        yield found
    if not dry_run:
        if (mailbox := mailbox_of(store)) is not None:
            await mailbox.remove_expired(datetime.now(UTC))
        await store.reclaim()


async def _erase_content(
    store: Store, session: str, by: str, reason: str, is_meant: Callable[[Sequence[StoredRecord]], bool]
) -> e.SessionErased | None:
    """None if the id has gone to a session that was not meant."""
    async with hold_lease(store, session) as lease:
        _, records, failure = await check_journal(store, session)
        if failure:  # Erasing would put some kinds of damage on the record as if they were its own.
            raise StoreError(f"{failure} It can only be removed whole: tierline prune SESSION --status damaged")
        if not is_meant(records):
            return None
        if not (event := erasure_event(records)):
            tenant = tenant_of(records)
            erasure = e.SessionErased(session, reason, count_copied_events(records), costs_to_retain(records), tenant)
            record = _next_record(records, erasure, by)
            event = cast(e.SessionErased, to_event(record))
            await store.erase(lease, record, SessionSummary(session, "", "", "erased", event.at, tenant=tenant))
    return event


class _UserSessions(NamedTuple):
    own: list[str]
    shared: list[str]
    other_tenants: set[str]  # Those that were seen to have a user of the same name.


async def _find_user_sessions(store: Store, tenant: str | None, user: str) -> _UserSessions:
    found = _UserSessions([], [], set())
    async for session, records, failure in check_journals(store, (), tenant):
        if failure:
            summary = await store.summary(session)
            if summary and (summary.tenant, summary.owner) == (tenant, user):
                found.own.append(session)
        elif relation := _user_relation(records, user):
            its_tenant = tenant_of(records)
            if its_tenant == tenant:
                (found.own if relation == "own" else found.shared).append(session)
            elif its_tenant:
                found.other_tenants.add(its_tenant)
    return found


def _user_relation(records: Sequence[StoredRecord], user: str) -> Literal["own", "shared"] | None:
    """A session is a user's own if it was created for them, or if it has no owner and a run was for them."""
    owner = None
    has_run = False
    for record in records:
        if record.payload and record.type == e.SessionCreated.type:
            owner = cast(e.SessionCreated, to_event(record)).owner
        elif record.payload and record.type == e.RunStarted.type:
            has_run = has_run or cast(e.RunStarted, to_event(record)).user == user
    if owner == user or (owner is None and has_run):
        return "own"
    return "shared" if has_run else None


async def _remove_notes(store: Store, tenant: str | None, user: str) -> int:
    if not hasattr(store, "notes"):
        return 0
    notes = scoped_notes(store.notes, tenant)
    found = await notes.read(user)
    for note in found:
        await notes.remove(user, note.number)
    return len(found)


def _prune_candidate(checked: CheckedJournal, held: bool) -> PruneResult:
    session, records, failure = checked
    if failure:
        return PruneResult(session, "running" if held else "damaged", None)
    last = next((record for record in reversed(records) if record.type.startswith("run.")), None)
    if held:
        status = "running"
    elif erasure_event(records):
        status = "erased"
    elif import_event(records):
        status = "imported"
    elif last and last.type == e.RunFinished.type:
        status = cast(e.RunFinished, to_event(last)).status
    else:
        status = "interrupted" if last else "new"
    return PruneResult(session, status, records[-1].time, tenant_of(records))


def _fold_state(records: Sequence[StoredRecord]) -> SessionState:
    state = SessionState()
    try:
        for event in verified_events(records):
            state.apply(event)
    except (LookupError, ValueError, TypeError, AttributeError, AssertionError):
        raise UsageError(
            f"Event {state.seq} of the file does not follow from those before it. Export it again."
        ) from None
    return state


def _next_record(records: Sequence[StoredRecord], event: e.Event, actor: str) -> StoredRecord:
    clean, payload = encode_event(event, SecretRedactor())
    return make_record(with_envelope(clean, len(records) + 1, datetime.now(UTC), "", actor), payload, records[-1].hash)


@asynccontextmanager
async def hold_lease(store: Store, session: str, *, force: bool = False) -> AsyncIterator[Lease]:
    lease = await store.acquire(session, lambda: None, force=force)
    try:
        yield lease
    finally:
        await store.release(lease)
