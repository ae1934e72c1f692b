"""Erases, imports and prunes sessions. Each holds the session's lease, so none meets a run or is left half done."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import NamedTuple, cast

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
from tierline.core.store import Lease, SessionSummary, Store
from tierline.foundation.text.redaction import SecretRedactor
from tierline.governance.audit.cost import costs_to_retain
from tierline.governance.audit.verification import CheckedJournal, check_journal, check_journals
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


async def erase_session(store: Store, session: str, *, by: str, reason: str) -> e.SessionErased:
    """Erase a session's content, on the record. To do so again only finishes what was cut short."""
    by = checked_name(by, "by")
    reason = checked_name(reason, "The reason")
    if not await store.read(checked_session_id(session)):
        raise no_session_error(session)
    async with hold_lease(store, session) as lease:
        _, records, failure = await check_journal(store, session)
        if failure:  # Erasing would put some kinds of damage on the record as if they were its own.
            raise StoreError(f"{failure} It can only be removed whole: tierline prune SESSION --status damaged")
        if not (event := erasure_event(records)):
            erasure = e.SessionErased(session, reason, count_copied_events(records), costs_to_retain(records))
            record = _next_record(records, erasure, by)
            event = cast(e.SessionErased, to_event(record))
            await store.erase(lease, record, SessionSummary(session, "", "", "erased", event.at))
    await store.reclaim()
    return event


async def import_session(
    store: Store, session: str, records: Sequence[StoredRecord], *, by: str, trusted: bool
) -> SessionSummary:
    """Add a verified journal to the store, under an id that is free.

    Anyone can make a file that verifies, with approvals that nobody gave and a server to send the keys to. So it can
    only be read, unless it is `trusted`. It is then a fork, which asks again what was approved and has not yet run.
    """
    if erased := erasure_event(records):
        if session != erased.session:
            raise UsageError(f"Session {erased.session} was erased, so it cannot be given another id.")
        summary = SessionSummary(session, "", "", "erased", erased.at)
    else:
        state = _fold_state(records)
        fork = fork_event(state, session, imported=not trusted)
        records = [*records, _next_record(records, fork, checked_name(by, "by"))]
        summary = SessionSummary(session, state.agent, state.goal, "imported", records[-1].time)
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
    store: Store, named: Collection[str], statuses: Collection[str], before: datetime | None, *, dry_run: bool = False
) -> AsyncIterator[PruneResult]:
    """Remove the sessions of these statuses whose last event came before a time, yielding each as it goes."""

    def should_prune(found: PruneResult) -> bool:
        return found.status in statuses and not (before and found.updated and found.updated >= before)

    async for checked in check_journals(store, named):
        session = checked.session
        held = await store.held(session)
        found = _prune_candidate(checked, held)
        if not should_prune(found):
            continue
        if not dry_run:
            try:
                async with hold_lease(store, session, force=held) as lease:
                    found = _prune_candidate(await check_journal(store, session), held)  # It may have gone on since.
                    if not should_prune(found):
                        continue
                    await store.remove(lease)
            except SessionBusyError:
                continue
        yield found
    if not dry_run:
        await store.reclaim()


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
    return PruneResult(session, status, records[-1].time)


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
