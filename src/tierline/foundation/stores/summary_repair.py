"""Repairs corrupt session summaries from the journal, so that one bad row does not harm other sessions.

The row itself is written again, because the database filters, sorts and pages by what it holds.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from tierline.core import events as e
from tierline.core.errors import StoreError, UsageError
from tierline.core.records import MICROSECOND
from tierline.core.store import SessionSummary
from tierline.core.tenants import checked_tenant
from tierline.foundation.stores.corruption import coerce_to_text, warn_once

# The events whose payloads say what a row held.
_NAMING_EVENTS = [e.SessionCreated.type, e.SessionForked.type, e.SessionErased.type]
SUMMARY_EVENTS = [*_NAMING_EVENTS, e.RunFinished.type, e.QuestionAsked.type]


class SummaryRow(NamedTuple):
    """A `SessionSummary` as it was stored. A field that cannot be read holds a value of the wrong type."""

    session: Any
    agent: Any
    goal: Any
    status: Any
    updated: Any
    owner: Any
    questions: Any
    due: Any
    tenant: Any  # Empty for a session that has none.

    def to_summary(self) -> SessionSummary:
        return SessionSummary(*self[:-1], tenant=self.tenant or None)


SummaryRows = dict[int, SummaryRow]  # By their keys in the table.


class EventOutline(NamedTuple):
    type: Any
    at: Any
    payload: Any  # Only of `SUMMARY_EVENTS`.


def damaged_fields(row: SummaryRow) -> list[str]:
    validity = {
        "session": isinstance(row.session, str),
        "agent": isinstance(row.agent, str),
        "goal": isinstance(row.goal, str),
        "status": isinstance(row.status, str) and row.status.isidentifier(),
        "updated": isinstance(row.updated, datetime),
        "owner": isinstance(row.owner, str | None),
        "questions": isinstance(row.questions, int) and row.questions >= 0,
        "due": isinstance(row.due, datetime | None),
        "tenant": isinstance(row.tenant, str) and row.tenant.isprintable(),
    }
    return [field for field, is_valid in validity.items() if not is_valid]


async def select_summaries(
    store: object, select: Callable[[Collection[int]], Awaitable[SummaryRows]], repair: Callable[[int], Awaitable[None]]
) -> list[SessionSummary]:
    """What `select` finds, once that is repaired. It is given the keys of the rows that are beyond repair."""
    tried: set[int] = set()
    excluded: set[int] = set()
    while True:
        rows = await select(excluded)
        damaged = {key for key, row in rows.items() if damaged_fields(row)}
        if not damaged:
            return [row.to_summary() for row in rows.values()]
        excluded |= damaged & tried
        for key in damaged - tried:
            warn_corrupt_summary(store, rows[key].session, damaged_fields(rows[key]))
            with suppress(StoreError):
                await repair(key)
        tried |= damaged


async def select_summary(
    store: object, select: Callable[[], Awaitable[SummaryRows]], repair: Callable[[int], Awaitable[None]]
) -> SessionSummary | None:
    """One session's row. If it cannot be repaired, that is an error: None would say that there is no such session."""
    for key, row in (await select()).items():
        if not (fields := damaged_fields(row)):
            return row.to_summary()
        warn_corrupt_summary(store, row.session, fields)
        await repair(key)
        for repaired in (await select()).values():
            if "tenant" in damaged_fields(repaired):
                raise StoreError(f"The tenant of session {row.session!r} could not be repaired just now. Try again.")
            return repaired.to_summary()
    return None


def warn_corrupt_summary(store: object, session: object, fields: Sequence[str]) -> None:
    warn_once(
        f"The listing of session {coerce_to_text(session)!r} in {store} is damaged ({', '.join(fields)}). "
        "What its journal says is used instead."
    )


def rebuild_summary(row: SummaryRow, journal: Sequence[EventOutline]) -> SessionSummary:
    """The row with a valid value in each damaged field. The session's next holder writes the exact ones."""
    types = [event.type for event in journal]
    updated = row.updated if isinstance(row.updated, datetime) else _last_time(journal)
    naming = [event for event in journal if event.type in _NAMING_EVENTS]
    known: dict[str, Any] = {
        "session": _last_field_value(naming, "session") or row.session,
        "agent": _last_field_value(naming, "agent") or coerce_to_text(row.agent),
        "goal": coerce_to_text(row.goal),
        "status": _status(journal),
        "updated": updated,
        "owner": coerce_to_text(row.owner),
        "questions": max(0, types.count(e.QuestionAsked.type) - types.count(e.QuestionAnswered.type)),
        "due": _next_wake_time(journal) or updated,  # Too early does no harm, since a host goes by the journal.
    }
    damaged = damaged_fields(row)
    if "tenant" in damaged:
        known["tenant"] = _recorded_tenant(row.session, journal)
    return row._replace(**{field: known[field] for field in damaged}).to_summary()


def _recorded_tenant(session: object, journal: Sequence[EventOutline]) -> str | None:
    """A guess could show the session to the wrong customer, so a journal that does not tell is an error."""
    for event in reversed(journal):
        if event.type in (e.SessionCreated.type, e.SessionErased.type):
            with suppress(TypeError, ValueError, RecursionError, msgspec.DecodeError, UsageError):
                fields = msgspec.json.decode(event.payload, type=dict)
                return checked_tenant(fields.get("tenant"))
    raise StoreError(
        f"The tenant of session {coerce_to_text(session)!r} is damaged in both its listing and its journal. "
        "Restore the store from a backup, or remove the session: tierline prune SESSION --status damaged"
    )


def _last_time(journal: Sequence[EventOutline]) -> datetime:
    for event in reversed(journal):
        with suppress(TypeError, ValueError, OverflowError):
            time: datetime = e.EPOCH + event.at * MICROSECOND
            return time
    return e.EPOCH


def _next_wake_time(journal: Sequence[EventOutline]) -> datetime | None:
    """For a session that waits, and has no later event: when its sleep ends or a question expires."""
    if not journal or journal[-1].type != e.RunFinished.type or _status(journal) != "waiting":
        return None
    started = _last_time([event for event in journal if event.type == e.RunStarted.type])
    expiries = [_last_field_value([event], "expires") for event in journal if event.type == e.QuestionAsked.type]
    wake_at = _last_field_value(journal[-1:], "wake_at")
    try:
        times = [datetime.fromisoformat(text) for text in (wake_at, *expiries) if text]
        return min(time for time in times if time > started)
    except (TypeError, ValueError):
        return None


def _status(journal: Sequence[EventOutline]) -> str:
    for event in reversed(journal):
        if event.type == e.SessionErased.type:
            return "erased"
        if event.type == e.RunStarted.type:
            return "running"
        if event.type == e.RunFinished.type:
            status = _last_field_value([event], "status")
            return status if status.isidentifier() else "running"
    return "new"


def _last_field_value(journal: Sequence[EventOutline], field: str) -> str:
    for event in reversed(journal):
        with suppress(TypeError, ValueError, RecursionError, msgspec.DecodeError):
            value = msgspec.json.decode(event.payload or b"{}", type=dict).get(field)
            if isinstance(value, str):
                return value
    return ""
