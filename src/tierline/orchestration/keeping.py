"""Erases, imports and prunes sessions. Each holds the session's lease, so none happens under a run or by halves."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import NamedTuple, cast

from tierline.core import events as e
from tierline.core.errors import SessionBusyError, StoreError, UsageError
from tierline.core.records import Record, copied, erasure, imported, seal, stamp, unseal
from tierline.core.store import Lease, Store, Summary
from tierline.core.values import checked_name
from tierline.foundation.redaction import Redactor
from tierline.governance.audit.checking import Checked, check, journals
from tierline.governance.audit.spending import to_keep
from tierline.orchestration.commands import checked_id
from tierline.orchestration.drive import no_session
from tierline.orchestration.forks import fork_event
from tierline.orchestration.journal import encode, history
from tierline.orchestration.state import State

ENDED = ("completed", "failed", "cancelled", "limit", "erased", "imported")
UNENDED = ("new", "waiting", "interrupted", "running", "damaged")


class Pruned(NamedTuple):
    session: str
    status: str
    updated: datetime | None  # Of its last event. A damaged journal's times prove nothing.


async def erase(store: Store, session: str, *, by: str, reason: str) -> e.SessionErased:
    """Erase a session's content, on the record. To do so again only finishes what was cut short."""
    by, reason = checked_name(by, "by"), checked_name(reason, "The reason")
    if not await store.read(checked_id(session)):
        raise no_session(session)
    async with holding(store, session) as lease:
        _, records, fault = await check(store, session)
        if fault:  # Erasing would put some kinds of damage on the record as if they were its own.
            raise StoreError(f"{fault} It can only be removed whole: tierline prune SESSION --status damaged")
        if not (event := erasure(records)):
            record = _after(records, e.SessionErased(session, reason, copied(records), to_keep(records)), by)
            event = cast(e.SessionErased, unseal(record))
            await store.erase(lease, record, Summary(session, "", "", "erased", event.at))
    await store.reclaim()
    return event


async def adopt(store: Store, session: str, records: Sequence[Record], *, by: str, trusted: bool) -> Summary:
    """Add a verified journal to the store, under an id that is free.

    Anyone can make a file that verifies, with approvals that nobody gave and a server to send the keys to. So it can
    only be read, unless it is `trusted`. It is then a fork, which asks again what was approved and has not yet run.
    """
    if erased := erasure(records):
        if session != erased.session:
            raise UsageError(f"Session {erased.session} was erased, so it cannot be given another id.")
        summary = Summary(session, "", "", "erased", erased.at)
    else:
        state = _folded(records)
        fork = fork_event(state, session, imported=not trusted)
        records = [*records, _after(records, fork, checked_name(by, "by"))]
        summary = Summary(session, state.agent, state.goal, "imported", records[-1].time)
        if trusted:
            state.apply(unseal(records[-1]))
            summary = state.summary()
    with suppress(SessionBusyError):
        async with holding(store, checked_id(session)) as lease:
            if not await store.read(session):
                await store.append(lease, records, summary=summary)
                await store.sync()
                return summary
    raise UsageError(f"There is already a session {session}. Give this one another id with --session.")


async def prune(
    store: Store, named: Collection[str], statuses: Collection[str], before: datetime | None, *, dry_run: bool = False
) -> AsyncIterator[Pruned]:
    """Remove the sessions of these statuses whose last event came before a time, yielding each as it goes."""

    def due(found: Pruned) -> bool:
        return found.status in statuses and not (before and found.updated and found.updated >= before)

    async for checked in journals(store, named):
        session, held = checked.session, await store.held(checked.session)
        if not due(found := _standing(checked, held)):
            continue
        if not dry_run:
            try:
                async with holding(store, session, force=held) as lease:
                    if not due(found := _standing(await check(store, session), held)):  # It may have gone on since.
                        continue
                    await store.remove(lease)
            except SessionBusyError:
                continue
        yield found
    if not dry_run:
        await store.reclaim()


def _standing(checked: Checked, held: bool) -> Pruned:
    session, records, fault = checked
    if fault:
        return Pruned(session, "running" if held else "damaged", None)
    last = next((record for record in reversed(records) if record.type.startswith("run.")), None)
    if held:
        status = "running"
    elif erasure(records):
        status = "erased"
    elif imported(records):
        status = "imported"
    elif last and last.type == e.RunFinished.type:
        status = cast(e.RunFinished, unseal(last)).status
    else:
        status = "interrupted" if last else "new"
    return Pruned(session, status, records[-1].time)


def _folded(records: Sequence[Record]) -> State:
    state = State()
    try:
        for event in history(records):
            state.apply(event)
    except (LookupError, ValueError, TypeError, AttributeError, AssertionError):
        raise UsageError(
            f"Event {state.seq} of the file does not follow from those before it. Export it again."
        ) from None
    return state


def _after(records: Sequence[Record], event: e.Event, actor: str) -> Record:
    clean, payload = encode(event, Redactor())
    return seal(stamp(clean, len(records) + 1, datetime.now(UTC), "", actor), payload, records[-1].hash)


@asynccontextmanager
async def holding(store: Store, session: str, *, force: bool = False) -> AsyncIterator[Lease]:
    lease = await store.acquire(session, lambda: None, force=force)
    try:
        yield lease
    finally:
        await store.release(lease)
