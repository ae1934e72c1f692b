"""What the store lists of its sessions. Times are ISO text in UTC, which sorts as they do."""

import json
import sqlite3
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from tierline.core.store import Summary

_SELECT = "SELECT name, agent, goal, status, updated, owner, questions, due, holder, epoch FROM sessions"


def write(db: sqlite3.Connection, key: int, summary: Summary) -> None:
    _, agent, goal, status, updated, owner, questions, due = summary
    db.execute(
        "UPDATE sessions SET agent = ?, goal = ?, status = ?, updated = ?, owner = ?, questions = ?, due = ? "
        "WHERE id = ?",
        (agent, goal, status, _text(updated), owner, questions, due and _text(due), key),
    )


def one(db: sqlite3.Connection, session: str) -> Summary | None:
    row = db.execute(f"{_SELECT} WHERE name = ? AND updated NOTNULL", (session,)).fetchone()
    return _summary(row) if row else None


def latest(
    db: sqlite3.Connection, limit: int, owner: str | None, asking: bool, before: tuple[datetime, str] | None
) -> list[Summary]:
    where = [
        "updated NOTNULL",
        *["owner = :owner"] * (owner is not None),
        *["questions > 0"] * asking,
        *["(updated, name) < (:updated, :name)"] * (before is not None),
    ]
    given = {"limit": limit, "owner": owner} | ({"updated": _text(before[0]), "name": before[1]} if before else {})
    query = f"{_SELECT} WHERE {' AND '.join(where)} ORDER BY updated DESC, name DESC LIMIT :limit"
    return list(map(_summary, db.execute(query, given)))


def due(
    db: sqlite3.Connection, agents: Collection[str], until: datetime, limit: int, held: Callable[[str, int, str], bool]
) -> list[Summary]:
    query = f"{_SELECT} WHERE due <= ? AND agent IN (SELECT value FROM json_each(?)) ORDER BY due"
    rows = db.execute(query, (_text(until), json.dumps(list(agents)))).fetchall()
    return list(islice((_summary(row) for row in rows if not held(row[0], row[9], row[8])), limit))


def heads(db: sqlite3.Connection, sessions: list[str]) -> dict[str, int]:
    """The last `seq` of each that has events."""
    query = (
        "SELECT name, (SELECT max(seq) FROM events WHERE session = sessions.id) FROM sessions "
        "WHERE name IN (SELECT value FROM json_each(?))"
    )
    return {name: seq for name, seq in db.execute(query, (json.dumps(sessions),)) if seq}


def _text(time: datetime) -> str:
    return time.astimezone(UTC).isoformat()


def _summary(row: tuple[Any, ...]) -> Summary:
    name, agent, goal, status, updated, owner, questions, due, *_ = row
    due = due and datetime.fromisoformat(due)
    return Summary(name, agent, goal, status, datetime.fromisoformat(updated), owner, questions, due)
