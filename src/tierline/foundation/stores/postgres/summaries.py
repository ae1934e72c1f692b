"""Postgres queries for session summaries."""

from collections.abc import Collection
from datetime import UTC, datetime
from functools import partial
from typing import Any

from tierline.core.store import SessionSummary
from tierline.foundation.stores import summary_repair
from tierline.foundation.stores.postgres.binary_arrays import bigint_array
from tierline.foundation.stores.postgres.pool import PostgresPool, PostgresRow, decode_text, encode_text
from tierline.foundation.stores.summary_repair import EventOutline, SummaryRow, SummaryRows

_LAST_TIME = "'9999-12-31 23:59:59.999999Z'"
_IN_DATETIME_RANGE = f"BETWEEN '0001-01-01 00:00Z' AND {_LAST_TIME}"  # Postgres has more times than Python.
_SELECT = f"""
    SELECT id, name, agent, goal, status, CASE WHEN updated {_IN_DATETIME_RANGE} THEN updated AT TIME ZONE 'UTC' END,
        owner, questions, CASE WHEN due {_IN_DATETIME_RANGE} THEN due AT TIME ZONE 'UTC' END, due NOTNULL,
        tenant, xmin::text
    FROM tierline.sessions"""
_NOT_EXCLUDED = "id <> ALL (%(excluded)b::bigint[])"
_OUTLINE = """
    SELECT type, at, CASE WHEN type = ANY (%(types)s::text[]) THEN payload END
    FROM tierline.events WHERE session = %(id)s ORDER BY seq"""
# Unless a holder has written the row meanwhile. A name that another row has stays damaged.
_REPAIR = """
    UPDATE tierline.sessions SET agent = %(agent)s, goal = %(goal)s, status = %(status)s, updated = %(updated)s,
        owner = %(owner)s, questions = %(questions)s, due = %(due)s, tenant = %(tenant)s,
        name = CASE WHEN EXISTS (SELECT FROM tierline.sessions WHERE name = %(name)s) THEN name ELSE %(name)s END
    WHERE id = %(id)s AND xmin::text = %(version)s"""


def summary_parameters(summary: SessionSummary | None) -> dict[str, object]:
    if not summary:
        return dict.fromkeys(SummaryRow._fields)
    owner = None if summary.owner is None else encode_text(summary.owner)
    texts = {"agent": summary.agent, "goal": summary.goal, "tenant": summary.tenant or ""}
    return summary._asdict() | {field: encode_text(text) for field, text in texts.items()} | {"owner": owner}


async def get_summary(pool: PostgresPool, session: str) -> SessionSummary | None:
    async def select() -> SummaryRows:
        query = f"{_SELECT} WHERE name = %(name)s AND (updated NOTNULL OR status NOTNULL)"
        return {row[0]: _summary_row(row) for row in await pool.query(query, name=encode_text(session))}

    return await summary_repair.select_summary(pool.address, select, partial(_repair_summary, pool))


async def list_latest(
    pool: PostgresPool,
    limit: int,
    owner: str | None,
    asking: bool,
    before: tuple[datetime, str] | None,
    tenant: str | None = None,
) -> list[SessionSummary]:
    """`tenant` is as it is stored, and so empty for the sessions that have none. None lists those of all."""
    where = ["updated NOTNULL", _NOT_EXCLUDED]
    parameters: dict[str, object] = {"limit": limit}
    if tenant is not None:
        where.append("tenant = %(tenant)s")
        parameters["tenant"] = encode_text(tenant)
    if owner is not None:
        where.append("owner = %(owner)s")
        parameters["owner"] = encode_text(owner)
    if asking:
        where.append("questions > 0")
    if before is not None:
        where.append("(updated, name) < (%(updated)s, %(name)s)")
        parameters |= {"updated": before[0], "name": encode_text(before[1])}
    query = f"{_SELECT} WHERE {' AND '.join(where)} ORDER BY updated DESC, name DESC LIMIT %(limit)s"
    return await _query_summaries(pool, query, parameters)


async def list_due(
    pool: PostgresPool, token: int, agents: Collection[str], until: datetime, limit: int
) -> list[SessionSummary]:
    query = f"""
        WITH living AS MATERIALIZED (SELECT token FROM tierline.holders WHERE token = %(us)s OR tierline.alive(token))
        ({_SELECT} WHERE due <= %(until)s AND (agent = ANY (%(agents)s::bytea[]) OR agent ISNULL) AND {_NOT_EXCLUDED}
            AND (holder ISNULL OR holder NOT IN (SELECT token FROM living)) ORDER BY due, name LIMIT %(limit)s)
        UNION ALL ({_SELECT} WHERE due > {_LAST_TIME} AND {_NOT_EXCLUDED})"""
    parameters = {"us": token, "agents": list(map(encode_text, agents)), "until": until, "limit": limit}
    return await _query_summaries(pool, query, parameters)


async def list_ids(pool: PostgresPool, after: str, limit: int) -> list[str]:
    """A name that cannot be read is left out, since no lookup would find it and no page could start after it."""
    query = (
        "SELECT name FROM tierline.sessions WHERE name > %(after)s "
        "AND (updated NOTNULL OR (SELECT max(seq) FROM tierline.events WHERE session = id) NOTNULL) "
        "ORDER BY name LIMIT %(limit)s"
    )
    found: list[str] = []
    last = encode_text(after)
    while wanted := limit - len(found):
        rows = await pool.query(query, after=last, limit=wanted)
        for (last,) in rows:
            name = _decode_name(last)
            if isinstance(name, str):
                found.append(name)
            else:
                summary_repair.warn_corrupt_summary(pool.address, name, ["session"])
        if len(rows) < wanted:
            break
    return found


async def _query_summaries(pool: PostgresPool, query: str, parameters: dict[str, object]) -> list[SessionSummary]:
    async def select(excluded: Collection[int]) -> SummaryRows:
        rows = await pool.query(query, excluded=bigint_array(list(excluded)), **parameters)
        return {row[0]: _summary_row(row) for row in rows}

    return await summary_repair.select_summaries(pool.address, select, partial(_repair_summary, pool))


async def _repair_summary(pool: PostgresPool, key: int) -> None:
    for row in await pool.query(f"{_SELECT} WHERE id = %(id)s", id=key):
        journal = await pool.query(_OUTLINE, id=key, types=summary_repair.SUMMARY_EVENTS)
        summary = summary_repair.rebuild_summary(_summary_row(row), list(map(EventOutline._make, journal)))
        name = row[1] if summary.session == row[1] else encode_text(summary.session)  # The journal may not tell it.
        parameters = summary_parameters(summary) | {"name": name, "id": key, "version": row[-1]}
        await pool.call(pool.rows(_REPAIR, parameters, timeout=0))


def _decode_name(stored: bytes) -> Any:
    name = decode_text(stored)
    return name if encode_text(name) == stored else stored


def _summary_row(row: PostgresRow) -> SummaryRow:
    _, name, agent, goal, status, updated, owner, questions, due, has_due, tenant, _ = row
    if due:
        due = due.replace(tzinfo=UTC)
    elif has_due:
        due = "unreadable"
    return SummaryRow(
        _decode_name(name),
        agent if agent is None else decode_text(agent),
        goal if goal is None else decode_text(goal),
        status,
        updated and updated.replace(tzinfo=UTC),
        owner if owner is None else decode_text(owner),
        questions,
        due,
        _decode_name(tenant),
    )
