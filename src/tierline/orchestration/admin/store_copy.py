"""Copies one store into another. Records keep their hashes, nothing is overwritten, and a repeat adds what is new."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from tierline.core.errors import SessionBusyError, UsageError
from tierline.core.ledger import CopyableLedger, LedgerEntry
from tierline.core.memory import CopyableMemoryStore
from tierline.core.records import erasure_event
from tierline.core.signals import CopyableSignalMailbox
from tierline.core.store import Lease, Store, all_session_ids, check_keeps_tenant, ledger_of, mailbox_of, notes_of
from tierline.governance.audit.verification import check_journal, tenant_of
from tierline.orchestration.admin.retention import hold_lease


class SessionCopyResult(NamedTuple):
    session: str
    outcome: Literal["copied", "there", "refused"]
    reason: str = ""


async def copy_sessions(source: Store, target: Store) -> AsyncIterator[SessionCopyResult]:
    """Each is held in both stores while it is copied."""
    async for session in all_session_ids(source):
        async with AsyncExitStack() as leases:
            try:
                await leases.enter_async_context(hold_lease(source, session))
                lease = await leases.enter_async_context(hold_lease(target, session))
            except SessionBusyError:
                reason = "It is running. Let it stop, or cancel it, and copy again."
                result = SessionCopyResult(session, "refused", reason)
            else:
                result = await _copy_session(source, target, lease)
        yield result
    await target.sync()


async def copy_notes(source: Store, target: Store) -> int:
    """In their order, so that they keep their numbers. A forgotten one keeps its key, which cannot bring it back."""
    if not hasattr(source, "notes"):
        return 0
    if not isinstance(source.notes, CopyableMemoryStore):
        raise UsageError(f"The notes of {type(source).__name__} cannot be copied, since they have no `entries`.")
    count = 0
    for user, key, note in await source.notes.entries():
        notes = notes_of(target)
        if note:
            await notes.add(user, key, note.text, note.written, note.taint)
            count += 1
        else:
            number = await notes.add(user, key, f"(forgotten: {key})", datetime.now(UTC))
            await notes.remove(user, number)
    return count


async def copy_ledger(source: Store, target: Store) -> int:
    """An entry counts as copied if the target has one of the same account and time."""
    if not hasattr(source, "ledger") or not (entries := await _copyable_ledger(source).entries()):
        return 0
    ledger = _copyable_ledger(target)
    existing: defaultdict[tuple[str, float], list[LedgerEntry]] = defaultdict(list)
    for entry in reversed(await ledger.entries()):
        existing[entry.account, entry.at].append(entry)
    missing = []
    for entry in entries:
        if not (copies := existing[entry.account, entry.at]):
            missing.append(entry)
            continue
        copy = copies.pop()
        if entry.settled and not copy.settled:
            await ledger.settle(copy.number, entry.amount)
    await ledger.enter(missing)
    return len(entries)


async def copy_signals(source: Store, target: Store) -> int:
    """The mailbox's waiters and signals, in their order. Returns how many of the signals are not delivered yet."""
    if mailbox_of(source) is None:
        return 0
    now = datetime.now(UTC)
    original = _copyable_mailbox(source)
    waiters = await original.waiters()
    signals = await original.entries()
    current = [signal for signal in signals if signal.waiter or signal.expires > now]
    if not (waiters or current) and mailbox_of(target) is None:
        return 0
    mailbox = _copyable_mailbox(target)
    for address, waiter in waiters:
        await mailbox.add_waiter(address, waiter)
    # First, since what was delivered after an earlier copy frees waiters and room for the rest.
    delivered = {(signal.address, signal.id, signal.expires) for signal in signals if signal.payload is None}
    for copy in await mailbox.entries():
        if copy.payload is not None and (copy.address, copy.id, copy.expires) in delivered:
            await mailbox.mark_delivered(copy.address, copy.id)
    for signal in current:
        await mailbox.add(signal, now)
    await target.sync()
    return sum(signal.payload is not None for signal in current)


def _copyable_mailbox(store: Store) -> CopyableSignalMailbox:
    mailbox = mailbox_of(store)
    if not isinstance(mailbox, CopyableSignalMailbox):
        raise UsageError(f"The store {type(store).__name__} needs `signals` with `entries` and `waiters` for a copy.")
    return mailbox


def _copyable_ledger(store: Store) -> CopyableLedger:
    ledger = ledger_of(store)
    if not isinstance(ledger, CopyableLedger):
        raise UsageError(f"The ledger of {type(store).__name__} needs `entries` and `enter` for a copy.")
    return ledger


async def _copy_session(source: Store, target: Store, lease: Lease) -> SessionCopyResult:
    session, records, failure = await check_journal(source, lease.session)
    if failure:
        return SessionCopyResult(session, "refused", f"{failure.message} A copy would not verify.")
    try:
        check_keeps_tenant(target, tenant_of(records))
    except UsageError as error:
        return SessionCopyResult(session, "refused", str(error))
    existing = await target.read(session)
    if any(ours.hash != theirs.hash for ours, theirs in zip(records, existing, strict=False)):
        reason = "The other store has a different journal under this id. Export it instead."
        return SessionCopyResult(session, "refused", reason)
    if len(existing) > len(records):  # It has gone on there, or was erased.
        return SessionCopyResult(session, "there")
    messages = list((await source.inbox(session)).values())
    taken = []
    for number, message in (await target.inbox(session)).items():
        if message in messages:
            messages.remove(message)
        else:  # An earlier copy brought it, and the missing records have taken it since.
            taken.append(number)
    if missing := records[len(existing) :]:
        summary = await source.summary(session)
        if existing and summary and erasure_event(records):  # The content of an earlier copy must go too.
            await target.append(lease, missing[:-1])
            await target.erase(lease, missing[-1], summary)
            await target.reclaim()
        else:
            await target.append(lease, missing, taken=taken, summary=summary)
    for message in messages:
        await target.post(session, message)
    return SessionCopyResult(session, "copied" if missing or messages else "there")
