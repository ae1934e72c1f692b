"""Copies one store into another. Records keep their hashes, nothing is overwritten, and a repeat adds only news."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Literal, NamedTuple

from tierline.core.errors import SessionBusyError
from tierline.core.records import StoredRecord, erasure_event
from tierline.core.store import Lease, Store, all_session_ids
from tierline.governance.audit.verification import check_journal
from tierline.orchestration.admin.retention import hold_lease

if TYPE_CHECKING:
    from tierline.foundation.stores.postgres.store import PostgresStore
    from tierline.foundation.stores.sqlite.store import SqliteStore


class SessionCopyResult(NamedTuple):
    session: str
    fate: Literal["copied", "there", "refused"]
    reason: str = ""


async def copy_sessions(source: Store, target: Store) -> AsyncIterator[SessionCopyResult]:
    """Each is held in both stores while it is copied."""
    async for session in all_session_ids(source):
        async with AsyncExitStack() as leases:
            try:
                await leases.enter_async_context(hold_lease(source, session))
                lease = await leases.enter_async_context(hold_lease(target, session))
            except SessionBusyError:
                copied = SessionCopyResult(
                    session, "refused", "It is running. Let it stop, or cancel it, and copy again."
                )
            else:
                copied = await _copy(source, target, lease)
        yield copied
    await target.sync()


async def copy_notes(source: "SqliteStore | PostgresStore", target: Store) -> int:
    """In their order, so that they keep their numbers. A forgotten one keeps its key, which cannot bring it back."""
    count = 0
    for user, key, note in await source.notes.entries():
        if note:
            await target.notes.add(user, key, note.text, note.written, note.taint)
            count += 1
        else:
            await target.notes.remove(user, await target.notes.add(user, key, f"(forgotten: {key})", datetime.now(UTC)))
    return count


async def copy_ledger(source: "SqliteStore | PostgresStore", target: "SqliteStore | PostgresStore") -> int:
    entries = await source.ledger.entries()
    missing = []
    there: dict[tuple[str, float], list[tuple[int, bool]]] = {}
    for entry in reversed(await target.ledger.entries()):
        there.setdefault((entry.account, entry.at), []).append((entry.number, entry.settled))
    for entry in entries:
        if not (twins := there.get((entry.account, entry.at))):
            missing.append(entry)
            continue
        number, settled = twins.pop()
        if entry.settled and not settled:
            await target.ledger.settle(number, entry.amount)
    await target.ledger.enter(missing)
    return len(entries)


async def _copy(source: Store, target: Store, lease: Lease) -> SessionCopyResult:
    session, records, fault = await check_journal(source, lease.session)
    if fault:
        return SessionCopyResult(session, "refused", f"{fault.message} A copy would not verify.")
    there = await target.read(session)
    if any(ours.hash != theirs.hash for ours, theirs in zip(records, there, strict=False)):
        return SessionCopyResult(
            session, "refused", "The other store has a different journal under this id. Export it instead."
        )
    if len(there) > len(records):  # It has gone on there, or was erased.
        return SessionCopyResult(session, "there")
    letters = list((await source.inbox(session)).values())
    stale = []
    for number, letter in (await target.inbox(session)).items():
        if letter in letters:
            letters.remove(letter)
        else:  # An earlier copy brought it, and the new records have taken it since.
            stale.append(number)
    if news := records[len(there) :]:
        await _extend(source, target, lease, news, stale, erased=bool(there and erasure_event(records)))
    for letter in letters:
        await target.post(session, letter)
    return SessionCopyResult(session, "copied" if news or letters else "there")


async def _extend(
    source: Store, target: Store, lease: Lease, news: Sequence[StoredRecord], stale: list[int], *, erased: bool
) -> None:
    summary = await source.summary(lease.session)
    if erased and summary:  # Since an earlier copy, whose content must go too.
        await target.append(lease, news[:-1])
        await target.erase(lease, news[-1], summary)
        await target.reclaim()
    else:
        await target.append(lease, news, taken=stale, summary=summary)
