"""What the store lists of its sessions. Times are ISO text in UTC, which sorts as they do."""

import json
import sqlite3
from collections.abc import Callable, Collection, Iterable
from contextlib import closing, suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from tierline.core.store import Summary
from tierline.foundation.stores import listing
from tierline.foundation.stores.listing import EventOutline, ListingRow, ListingRows

_SELECT = """
    SELECT id, CAST(name AS BLOB), typeof(name), agent, goal, status, updated, owner, questions, due, epoch, holder
    FROM sessions"""
_WANTED = "id NOT IN (SELECT value FROM json_each(:left_out))"
_UNDATED = "updated ISNULL AND status NOTNULL"
_UNREADABLE_DUE = """
    SELECT id FROM sessions INDEXED BY sessions_by_due
    WHERE due NOTNULL AND (typeof(due) != 'text' OR length(due) NOT IN (25, 32) OR julianday(due) ISNULL)"""
_OUTLINE = """
    SELECT type, at, CASE WHEN type IN (SELECT value FROM json_each(?)) THEN payload END
    FROM events WHERE session = ? ORDER BY seq"""


def write(db: sqlite3.Connection, key: int, summary: Summary) -> None:
    _, agent, goal, status, updated, owner, questions, due = summary
    db.execute(
        "UPDATE sessions SET agent = ?, goal = ?, status = ?, updated = ?, owner = ?, questions = ?, due = ? "
        "WHERE id = ?",
        (agent, goal, status, _text(updated), owner, questions, due and _text(due), key),
    )


def one(db: sqlite3.Connection, session: str) -> ListingRows:
    return _rows(db.execute(f"{_SELECT} WHERE name = ? AND (updated NOTNULL OR status NOTNULL)", (session,)))


def latest(
    db: sqlite3.Connection,
    limit: int,
    owner: str | None,
    asking: bool,
    before: tuple[datetime, str] | None,
    left_out: Collection[int],
) -> ListingRows:
    where = ["updated NOTNULL", _WANTED]
    given = {"limit": limit, "owner": owner, "left_out": json.dumps(list(left_out))}
    if owner is not None:
        where.append("owner = :owner")
    if asking:
        where.append("questions > 0")
    if before is not None:
        where.append("(updated, name) < (:updated, :name)")
        given |= {"updated": _text(before[0]), "name": before[1]}
    query = f"{_SELECT} WHERE {' AND '.join(where)} ORDER BY updated DESC, name DESC LIMIT :limit"
    return _rows(db.execute(query, given)) | _damaged(db.execute(f"{_SELECT} WHERE {_UNDATED} AND {_WANTED}", given))


def due(
    db: sqlite3.Connection,
    agents: Collection[str],
    until: datetime,
    limit: int,
    held: Callable[[str, int, object], bool],
    left_out: Collection[int],
) -> ListingRows:
    given = {"until": _text(until), "agents": json.dumps(list(agents)), "left_out": json.dumps(list(left_out))}
    ours = "agent IN (SELECT value FROM json_each(:agents)) OR typeof(agent) != 'text'"
    rows = db.execute(f"{_SELECT} WHERE due <= :until AND ({ours}) AND {_WANTED} ORDER BY due", given).fetchall()
    free = (row for row in rows if not held(_name(row[1], row[2]), row[-2], row[-1]))
    return _rows(islice(free, limit))


def unreadable_due(db: sqlite3.Connection, left_out: Collection[int]) -> ListingRows:
    """The rows that `due` might never find. This looks at every session that is due at any time."""
    query = f"{_SELECT} WHERE id IN ({_UNREADABLE_DUE}) AND {_WANTED}"
    return _damaged(db.execute(query, {"left_out": json.dumps(list(left_out))}))


def highest_key(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT coalesce(max(id), 0) FROM sessions").fetchone()[0])


def ids(db: sqlite3.Connection, store: object, after: str, limit: int) -> list[str]:
    """A name that cannot be read is left out, since no lookup would find it and no page could start after it."""
    query = (
        "SELECT CAST(name AS BLOB), typeof(name) FROM sessions WHERE name > ? "
        "AND (updated NOTNULL OR EXISTS (SELECT * FROM events WHERE session = id)) ORDER BY name"
    )
    found: list[str] = []
    with closing(db.execute(query, (after,))) as rows:
        while len(found) < limit and (row := rows.fetchone()):
            name = _name(*row)
            if isinstance(name, str):
                found.append(name)
            else:
                listing.report(store, name, ["session"])
    return found


def repair(db: sqlite3.Connection, key: int) -> None:
    """Inside a transaction."""
    for row in _damaged(db.execute(f"{_SELECT} WHERE id = ?", (key,))).values():
        journal = db.execute(_OUTLINE, (json.dumps(listing.TELLING_EVENTS), key))
        summary = listing.mended(row, list(map(EventOutline._make, journal)))
        write(db, key, summary)
        db.execute("UPDATE OR IGNORE sessions SET name = ? WHERE id = ?", (summary.session, key))


def heads(db: sqlite3.Connection, sessions: list[str]) -> dict[str, int]:
    """The last `seq` of each that has events."""
    query = (
        "SELECT name, (SELECT max(seq) FROM events WHERE session = sessions.id) FROM sessions "
        "WHERE name IN (SELECT value FROM json_each(?))"
    )
    return {name: seq for name, seq in db.execute(query, (json.dumps(sessions),)) if isinstance(seq, int)}


def _text(time: datetime) -> str:
    return time.astimezone(UTC).isoformat()


def _time(stored: Any) -> Any:
    """Any other spelling of a time would sort in the wrong place, so it is left unread."""
    with suppress(TypeError, ValueError, OverflowError):
        time = datetime.fromisoformat(stored)
        if _text(time) == stored:
            return time
    return stored


def _name(stored: Any, kind: str) -> Any:
    with suppress(UnicodeDecodeError):
        if kind == "text":
            return stored.decode()
    return stored


def _rows(rows: Iterable[tuple[Any, ...]]) -> ListingRows:
    return {
        key: ListingRow(_name(name, kind), agent, goal, status, _time(updated), owner, questions, due and _time(due))
        for key, name, kind, agent, goal, status, updated, owner, questions, due, *_ in rows
    }


def _damaged(rows: Iterable[tuple[Any, ...]]) -> ListingRows:
    return {key: row for key, row in _rows(rows).items() if listing.damaged_fields(row)}
