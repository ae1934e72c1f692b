"""What the store lists of its sessions."""

from collections.abc import Collection
from datetime import UTC, datetime
from functools import partial
from typing import Any

from tierline.core.store import Summary
from tierline.foundation.stores import listing
from tierline.foundation.stores.listing import EventOutline, ListingRow, ListingRows
from tierline.foundation.stores.postgres.columns import bigints
from tierline.foundation.stores.postgres.database import Database, Row, raw, text

_LAST_TIME = "'9999-12-31 23:59:59.999999Z'"
_READABLE = f"BETWEEN '0001-01-01 00:00Z' AND {_LAST_TIME}"  # Postgres has more times than Python.
_SELECT = f"""
    SELECT id, name, agent, goal, status, CASE WHEN updated {_READABLE} THEN updated AT TIME ZONE 'UTC' END,
        owner, questions, CASE WHEN due {_READABLE} THEN due AT TIME ZONE 'UTC' END, due NOTNULL, xmin::text
    FROM tierline.sessions"""
_WANTED = "id <> ALL (%(left_out)b::bigint[])"
_OUTLINE = """
    SELECT type, at, CASE WHEN type = ANY (%(telling)s::text[]) THEN payload END
    FROM tierline.events WHERE session = %(id)s ORDER BY seq"""
# Unless a holder has written the row meanwhile. A name that another row has stays damaged.
_REPAIR = """
    UPDATE tierline.sessions SET agent = %(agent)s, goal = %(goal)s, status = %(status)s, updated = %(updated)s,
        owner = %(owner)s, questions = %(questions)s, due = %(due)s,
        name = CASE WHEN EXISTS (SELECT FROM tierline.sessions WHERE name = %(name)s) THEN name ELSE %(name)s END
    WHERE id = %(id)s AND xmin::text = %(version)s"""


def values(summary: Summary | None) -> dict[str, object]:
    if not summary:
        return dict.fromkeys(Summary._fields)
    owner = None if summary.owner is None else raw(summary.owner)
    return summary._asdict() | {"agent": raw(summary.agent), "goal": raw(summary.goal), "owner": owner}


async def one(database: Database, session: str) -> Summary | None:
    async def select() -> ListingRows:
        query = f"{_SELECT} WHERE name = %(name)s AND (updated NOTNULL OR status NOTNULL)"
        return {row[0]: _listing_row(row) for row in await database.query(query, name=raw(session))}

    return await listing.sound_row(database.address, select, partial(_repair, database))


async def latest(
    database: Database, limit: int, owner: str | None, asking: bool, before: tuple[datetime, str] | None
) -> list[Summary]:
    where = ["updated NOTNULL", _WANTED]
    given: dict[str, object] = {"limit": limit}
    if owner is not None:
        where.append("owner = %(owner)s")
        given["owner"] = raw(owner)
    if asking:
        where.append("questions > 0")
    if before is not None:
        where.append("(updated, name) < (%(updated)s, %(name)s)")
        given |= {"updated": before[0], "name": raw(before[1])}
    query = f"{_SELECT} WHERE {' AND '.join(where)} ORDER BY updated DESC, name DESC LIMIT %(limit)s"
    return await _listed(database, query, given)


async def due(database: Database, token: int, agents: Collection[str], until: datetime, limit: int) -> list[Summary]:
    query = f"""
        WITH living AS MATERIALIZED (SELECT token FROM tierline.holders WHERE token = %(us)s OR tierline.alive(token))
        ({_SELECT} WHERE due <= %(until)s AND (agent = ANY (%(agents)s::bytea[]) OR agent ISNULL) AND {_WANTED}
            AND (holder ISNULL OR holder NOT IN (SELECT token FROM living)) ORDER BY due, name LIMIT %(limit)s)
        UNION ALL ({_SELECT} WHERE due > {_LAST_TIME} AND {_WANTED})"""
    given = {"us": token, "agents": list(map(raw, agents)), "until": until, "limit": limit}
    return await _listed(database, query, given)


async def ids(database: Database, after: str, limit: int) -> list[str]:
    """A name that cannot be read is left out, since no lookup would find it and no page could start after it."""
    query = (
        "SELECT name FROM tierline.sessions WHERE name > %(after)s "
        "AND (updated NOTNULL OR (SELECT max(seq) FROM tierline.events WHERE session = id) NOTNULL) "
        "ORDER BY name LIMIT %(limit)s"
    )
    found: list[str] = []
    last = raw(after)
    while wanted := limit - len(found):
        rows = await database.query(query, after=last, limit=wanted)
        for (last,) in rows:
            name = _name(last)
            if isinstance(name, str):
                found.append(name)
            else:
                listing.report(database.address, name, ["session"])
        if len(rows) < wanted:
            break
    return found


async def _listed(database: Database, query: str, given: dict[str, object]) -> list[Summary]:
    async def select(left_out: Collection[int]) -> ListingRows:
        rows = await database.query(query, left_out=bigints(list(left_out)), **given)
        return {row[0]: _listing_row(row) for row in rows}

    return await listing.sound_rows(database.address, select, partial(_repair, database))


async def _repair(database: Database, key: int) -> None:
    for row in await database.query(f"{_SELECT} WHERE id = %(id)s", id=key):
        journal = await database.query(_OUTLINE, id=key, telling=listing.TELLING_EVENTS)
        summary = listing.mended(_listing_row(row), list(map(EventOutline._make, journal)))
        name = row[1] if summary.session == row[1] else raw(summary.session)  # The journal may not tell it.
        given = values(summary) | {"name": name, "id": key, "version": row[-1]}
        await database.call(database.rows(_REPAIR, given, patience=0))


def _name(stored: bytes) -> Any:
    name = text(stored)
    return name if raw(name) == stored else stored


def _listing_row(row: Row) -> ListingRow:
    _, name, agent, goal, status, updated, owner, questions, due, has_due, _ = row
    return ListingRow(
        _name(name),
        agent if agent is None else text(agent),
        goal if goal is None else text(goal),
        status,
        updated and updated.replace(tzinfo=UTC),
        owner if owner is None else text(owner),
        questions,
        (due.replace(tzinfo=UTC) if due else "unreadable") if has_due else None,
    )
