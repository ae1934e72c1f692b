"""What the store lists of its sessions."""

from collections.abc import Collection
from datetime import UTC, datetime

from tierline.core.store import Summary
from tierline.foundation.stores.postgres.database import Database, Row, raw, text

_SELECT = "SELECT name, agent, goal, status, updated, owner, questions, due FROM tierline.sessions"


def values(summary: Summary | None) -> dict[str, object]:
    if not summary:
        return dict.fromkeys(Summary._fields)
    owner = None if summary.owner is None else raw(summary.owner)
    return summary._asdict() | {"agent": raw(summary.agent), "goal": raw(summary.goal), "owner": owner}


async def one(database: Database, session: str) -> Summary | None:
    rows = await database.query(f"{_SELECT} WHERE name = %(name)s AND updated NOTNULL", name=raw(session))
    return _summary(rows[0]) if rows else None


async def latest(
    database: Database, limit: int, owner: str | None, asking: bool, before: tuple[datetime, str] | None
) -> list[Summary]:
    where = [
        "updated NOTNULL",
        *["owner = %(owner)s"] * (owner is not None),
        *["questions > 0"] * asking,
        *["(updated, name) < (%(updated)s, %(name)s)"] * (before is not None),
    ]
    given = {"updated": before[0], "name": raw(before[1])} if before else {}
    query = f"{_SELECT} WHERE {' AND '.join(where)} ORDER BY updated DESC, name DESC LIMIT %(limit)s"
    return list(map(_summary, await database.query(query, limit=limit, owner=raw(owner or ""), **given)))


async def due(database: Database, token: int, agents: Collection[str], until: datetime, limit: int) -> list[Summary]:
    query = f"""
        WITH living AS MATERIALIZED (SELECT token FROM tierline.holders WHERE token = %(us)s OR tierline.alive(token))
        {_SELECT} WHERE due <= %(until)s AND agent = ANY (%(agents)s::bytea[])
        AND (holder ISNULL OR holder NOT IN (SELECT token FROM living)) ORDER BY due, name LIMIT %(limit)s"""
    rows = await database.query(query, us=token, agents=list(map(raw, agents)), until=until, limit=limit)
    return list(map(_summary, rows))


def _summary(row: Row) -> Summary:
    name, agent, goal, status, updated, owner, questions, due = row
    owner, due = None if owner is None else text(owner), due and due.astimezone(UTC)
    return Summary(text(name), text(agent), text(goal), status, updated.astimezone(UTC), owner, questions, due)
