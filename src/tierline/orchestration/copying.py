"""Copies one store into another. Records keep their hashes, nothing is overwritten, and a repeat adds only news."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Literal, NamedTuple

from tierline.core.errors import SessionBusyError
from tierline.core.records import Record, erasure
from tierline.core.store import Lease, Store, every_id
from tierline.governance.audit.checking import check
from tierline.orchestration.keeping import holding

if TYPE_CHECKING:
    from tierline.foundation.stores.postgres.store import PostgresStore
    from tierline.foundation.stores.sqlite import SqliteStore


class Copied(NamedTuple):
    session: str
    fate: Literal["copied", "there", "refused"]
    reason: str = ""


async def copy_sessions(source: Store, target: Store) -> AsyncIterator[Copied]:
    """Each is held in both stores while it is copied."""
    async for session in every_id(source):
        async with AsyncExitStack() as leases:
            try:
                await leases.enter_async_context(holding(source, session))
                lease = await leases.enter_async_context(holding(target, session))
            except SessionBusyError:
                copied = Copied(session, "refused", "It is running. Let it stop, or cancel it, and copy again.")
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
    entries, missing = await source.ledger.entries(), []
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


async def _copy(source: Store, target: Store, lease: Lease) -> Copied:
    session, records, fault = await check(source, lease.session)
    if fault:
        return Copied(session, "refused", f"{fault.message} A copy would not verify.")
    there = await target.read(session)
    if any(ours.hash != theirs.hash for ours, theirs in zip(records, there, strict=False)):
        return Copied(session, "refused", "The other store has a different journal under this id. Export it instead.")
    if len(there) > len(records):  # It has gone on there, or was erased.
        return Copied(session, "there")
    letters, stale = list((await source.inbox(session)).values()), []
    for number, letter in (await target.inbox(session)).items():
        if letter in letters:
            letters.remove(letter)
        else:  # An earlier copy brought it, and the new records have taken it since.
            stale.append(number)
    if news := records[len(there) :]:
        await _extend(source, target, lease, news, stale, erased=bool(there and erasure(records)))
    for letter in letters:
        await target.post(session, letter)
    return Copied(session, "copied" if news or letters else "there")


async def _extend(
    source: Store, target: Store, lease: Lease, news: Sequence[Record], stale: list[int], *, erased: bool
) -> None:
    summary = await source.summary(lease.session)
    if erased and summary:  # Since an earlier copy, whose content must go too.
        await target.append(lease, news[:-1])
        await target.erase(lease, news[-1], summary)
        await target.reclaim()
    else:
        await target.append(lease, news, taken=stale, summary=summary)
