"""Whether journals are as they were written. One that is damaged, however badly, is named and hides no other."""

from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from tierline.core.errors import StoreError, UsageError
from tierline.core.events import SessionErased, SessionForked
from tierline.core.records import Record, erasure, first_flaw, owner, unseal
from tierline.core.store import Store, every_id
from tierline.core.values import checked_name
from tierline.governance.audit.heads import Head

EMPTY = "There are no sessions in this store. Check the folder, --store and $TIERLINE_STORE."


class Fault(NamedTuple):
    session: str | None  # None if the store, or the file of heads, fails as a whole.
    seq: int | None  # The first event that is not as it was written, if one can be named.
    message: str

    def __str__(self) -> str:
        return self.message if self.session is None else f"Session {self.session}: {self.message}"


class Checked(NamedTuple):
    """A session's records, or else what is wrong with them."""

    session: str
    records: Sequence[Record] = ()
    fault: Fault | None = None


@dataclass
class Report:
    sessions: int = 0
    events: int = 0
    heads: int = 0  # How many journals still hold their head,
    grown: int = 0  # and how many of those have events after it.
    erased: list[SessionErased] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)


async def check(store: Store, session: str) -> Checked:
    try:
        records = await store.read(session)
        if not records:
            fault = Fault(session, 1, "Event 1 was removed, and all after it.")
        elif flaw := first_flaw(records):
            fault = Fault(session, flaw.seq, f"Event {flaw.seq} {flaw.fate}.")
        elif (named := owner(records)) != session:
            fault = Fault(session, None, f"Its events are those of session {named}.")
        else:
            return Checked(session, records)
    except StoreError as error:
        fault = Fault(session, None, str(error))
    return Checked(session, fault=fault)


async def journals(store: Store, named: Collection[str]) -> AsyncIterator[Checked]:
    """The sessions that are named or, if none is, all of them. A name that the store lacks is refused at the start."""
    if missing := await _missing(store, named):
        raise _unknown(missing)
    async for session in _ids(store, named):
        yield await check(store, session)


async def verify(store: Store, named: Collection[str] = (), heads: Iterable[Head] = ()) -> Report:
    """Check each chain, and then that it still holds its head, which vouches for every event up to that one."""
    report, missing = Report(), set()
    try:
        missing = await _missing(store, named)
        async for session in _ids(store, named):
            if session not in missing:
                _count(report, await check(store, session))
        failed = {fault.session for fault in report.faults}
        for head in heads:
            if head.session not in failed and (not named or head.session in named):
                missing.discard(head.session)
                await _hold_to(report, store, head)
    except StoreError as error:
        report.faults.append(Fault(None, None, str(error)))
    if missing and not report.faults:
        raise _unknown(missing)
    if not (report.sessions or report.faults):  # A wrong folder, or a store that was deleted, must not pass.
        report.faults.append(Fault(None, None, EMPTY))
    return report


async def copies_of(store: Store, session: str) -> AsyncIterator[str]:
    """The sessions that still hold events of this one: its forks, theirs, and its imports under other ids."""
    async for other in every_id(store):
        with suppress(StoreError):
            named = (r for r in await store.read(other) if r.payload and r.type == SessionForked.type)
            if any(cast(SessionForked, unseal(record)).parent == session for record in named):
                yield other


def _count(report: Report, checked: Checked) -> None:
    report.sessions += 1
    report.events += len(checked.records)
    if checked.fault:
        report.faults.append(checked.fault)
    elif erased := erasure(checked.records):
        report.erased.append(erased)


async def _hold_to(report: Report, store: Store, head: Head) -> None:
    # Checked again, since it may have been replaced in the meantime.
    session, records, fault = await check(store, head.session)
    if fault and fault.seq == 1 and not await store.read(session):
        fault = Fault(session, 1, f"It was removed whole. It had {head.seq} events.")
    elif not fault and len(records) < head.seq:
        fault = Fault(session, len(records) + 1, f"It ends at event {len(records)}, and had {head.seq}.")
    elif not fault and records[head.seq - 1].hash.hex() != head.hash:
        fault = Fault(session, None, f"It was rebuilt or replaced, at or before event {head.seq}.")
    if fault:
        report.faults.append(fault)
    else:
        report.heads += 1
        report.grown += len(records) > head.seq


async def _ids(store: Store, named: Collection[str]) -> AsyncIterator[str]:
    for session in dict.fromkeys(named):
        yield session
    if not named:
        async for session in every_id(store):
            yield session


async def _missing(store: Store, named: Collection[str]) -> set[str]:
    missing = {checked_name(session, "A session id") for session in named}
    if missing:
        async for session in every_id(store):
            missing.discard(session)
    return missing


def _unknown(missing: set[str]) -> UsageError:
    return UsageError(f"There is no session {min(missing)} in this store. Check the id and the store.")
