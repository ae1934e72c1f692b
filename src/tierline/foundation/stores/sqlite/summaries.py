"""SQLite queries for session summaries. Times are ISO text in UTC, which sorts in time order."""

import json
import sqlite3
from collections.abc import Callable, Collection, Iterable
from contextlib import closing, suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from tierline.core.store import SessionSummary
from tierline.foundation.stores import summary_repair
from tierline.foundation.stores.summary_repair import EventOutline, SummaryRow, SummaryRows

_SELECT = """
    SELECT id, CAST(name AS BLOB), typeof(name), agent, goal, status, updated, owner, questions, due,
        CAST(tenant AS BLOB), typeof(tenant), epoch, holder
    FROM sessions"""
_NOT_EXCLUDED = "id NOT IN (SELECT value FROM json_each(:excluded))"
_MISSING_UPDATE_TIME = "updated ISNULL AND status NOTNULL"
_UNREADABLE_DUE = """
    SELECT id FROM sessions INDEXED BY sessions_by_due
    WHERE due NOTNULL AND (typeof(due) != 'text' OR length(due) NOT IN (25, 32) OR julianday(due) ISNULL)"""
_OUTLINE = """
    SELECT type, at, CASE WHEN type IN (SELECT value FROM json_each(?)) THEN payload END
    FROM events WHERE session = ? ORDER BY seq"""


def write_summary(db: sqlite3.Connection, key: int, summary: SessionSummary) -> None:
    _, agent, goal, status, updated, owner, questions, due = summary
    tenant = summary.tenant or ""
    db.execute(
        "UPDATE sessions SET agent = ?, goal = ?, status = ?, updated = ?, owner = ?, questions = ?, due = ?, "
        "tenant = ? WHERE id = ?",
        (agent, goal, status, _format_time(updated), owner, questions, due and _format_time(due), tenant, key),
    )


def get_summary(db: sqlite3.Connection, session: str) -> SummaryRows:
    return _summary_rows(db.execute(f"{_SELECT} WHERE name = ? AND (updated NOTNULL OR status NOTNULL)", (session,)))


def list_latest(
    db: sqlite3.Connection,
    limit: int,
    owner: str | None,
    asking: bool,
    before: tuple[datetime, str] | None,
    excluded: Collection[int],
    tenant: str | None = None,
) -> SummaryRows:
    """`tenant` is as it is stored, and so empty for the sessions that have none. None lists those of all."""
    where = ["updated NOTNULL", _NOT_EXCLUDED]
    values = {"limit": limit, "owner": owner, "tenant": tenant, "excluded": json.dumps(list(excluded))}
    if tenant is not None:
        where.append("tenant = :tenant")
    if owner is not None:
        where.append("owner = :owner")
    if asking:
        where.append("questions > 0")
    if before is not None:
        where.append("(updated, name) < (:updated, :name)")
        values |= {"updated": _format_time(before[0]), "name": before[1]}
    query = f"{_SELECT} WHERE {' AND '.join(where)} ORDER BY updated DESC, name DESC LIMIT :limit"
    undated = f"{_SELECT} WHERE {_MISSING_UPDATE_TIME} AND {_NOT_EXCLUDED}"
    return _summary_rows(db.execute(query, values)) | _damaged_rows(db.execute(undated, values))


def list_due(
    db: sqlite3.Connection,
    agents: Collection[str],
    until: datetime,
    limit: int,
    held: Callable[[str, int, object], bool],
    excluded: Collection[int],
) -> SummaryRows:
    values = {"until": _format_time(until), "agents": json.dumps(list(agents)), "excluded": json.dumps(list(excluded))}
    ours = "agent IN (SELECT value FROM json_each(:agents)) OR typeof(agent) != 'text'"
    query = f"{_SELECT} WHERE due <= :until AND ({ours}) AND {_NOT_EXCLUDED} ORDER BY due"
    rows = db.execute(query, values).fetchall()
    free = (row for row in rows if not held(_decode_name(row[1], row[2]), row[-2], row[-1]))
    return _summary_rows(islice(free, limit))


def list_unreadable_due(db: sqlite3.Connection, excluded: Collection[int]) -> SummaryRows:
    """The rows that `due` might never find. This looks at every session that is due at any time."""
    query = f"{_SELECT} WHERE id IN ({_UNREADABLE_DUE}) AND {_NOT_EXCLUDED}"
    return _damaged_rows(db.execute(query, {"excluded": json.dumps(list(excluded))}))


def highest_key(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT coalesce(max(id), 0) FROM sessions").fetchone()[0])


def list_ids(db: sqlite3.Connection, store: object, after: str, limit: int) -> list[str]:
    """A name that cannot be read is left out, since no lookup would find it and no page could start after it."""
    query = (
        "SELECT CAST(name AS BLOB), typeof(name) FROM sessions WHERE name > ? "
        "AND (updated NOTNULL OR EXISTS (SELECT * FROM events WHERE session = id)) ORDER BY name"
    )
    found: list[str] = []
    with closing(db.execute(query, (after,))) as rows:
        while len(found) < limit and (row := rows.fetchone()):
            name = _decode_name(*row)
            if isinstance(name, str):
                found.append(name)
            else:
                summary_repair.warn_corrupt_summary(store, name, ["session"])
    return found


def repair_summary(db: sqlite3.Connection, key: int) -> None:
    """Inside a transaction."""
    for row in _damaged_rows(db.execute(f"{_SELECT} WHERE id = ?", (key,))).values():
        journal = db.execute(_OUTLINE, (json.dumps(summary_repair.SUMMARY_EVENTS), key))
        summary = summary_repair.rebuild_summary(row, list(map(EventOutline._make, journal)))
        write_summary(db, key, summary)
        db.execute("UPDATE OR IGNORE sessions SET name = ? WHERE id = ?", (summary.session, key))


def last_sequence_numbers(db: sqlite3.Connection, sessions: list[str]) -> dict[str, int]:
    """The last `seq` of each that has events."""
    query = (
        "SELECT name, (SELECT max(seq) FROM events WHERE session = sessions.id) FROM sessions "
        "WHERE name IN (SELECT value FROM json_each(?))"
    )
    return {name: seq for name, seq in db.execute(query, (json.dumps(sessions),)) if isinstance(seq, int)}


def _format_time(time: datetime) -> str:
    return time.astimezone(UTC).isoformat()


def _parse_time(stored: Any) -> Any:
    """Any other spelling of a time would sort in the wrong place, so it is left unread."""
    with suppress(TypeError, ValueError, OverflowError):
        time = datetime.fromisoformat(stored)
        if _format_time(time) == stored:
            return time
    return stored


def _decode_name(stored: Any, kind: str) -> Any:
    with suppress(UnicodeDecodeError):
        if kind == "text":
            return stored.decode()
    return stored


def _summary_rows(rows: Iterable[tuple[Any, ...]]) -> SummaryRows:
    found = {}
    for key, name, kind, agent, goal, status, updated, owner, questions, due, tenant, tenant_kind, *_ in rows:
        session = _decode_name(name, kind)
        fields = (session, agent, goal, status, _parse_time(updated), owner, questions, _parse_time(due))
        found[key] = SummaryRow(*fields, _decode_name(tenant, tenant_kind))
    return found


def _damaged_rows(rows: Iterable[tuple[Any, ...]]) -> SummaryRows:
    return {key: row for key, row in _summary_rows(rows).items() if summary_repair.damaged_fields(row)}
