"""Detects and refuses a pooler that shares server connections, such as PgBouncer in transaction mode.

The check comes before any setting could leak through the pooler. Listening, prepared statements, settings and the
heartbeat all belong to one server connection.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from psycopg import AsyncConnection, sql

from tierline.core.errors import StoreError
from tierline.foundation.stores.postgres.url import PostgresURL

_Connection = AsyncConnection[tuple[Any, ...]]

# Which of two clients asks. A pool that lends its latest connection gives both the same one, and a pool that lends
# each in turn gives one client two.
_PROBE_ORDER = (0, 0, 1, 0, 1, 1, 0, 0, 1, 0, 1, 1)


async def refuse_shared_connections(
    address: PostgresURL, db: _Connection, connect: Callable[[], Awaitable[_Connection]]
) -> None:
    if await _backend_pid(db) == db.info.backend_pid:  # A pooler greets its clients with a process id of its own.
        return
    async with await connect() as second:
        clients = (db, second)
        backends: tuple[set[int], set[int]] = (set(), set())
        for client in clients:
            # Some proxies stop sharing a connection once it has a setting. Poolers keep this one for each client.
            name = client.info.parameter_status("application_name") or "tierline"
            await client.execute(sql.SQL("SET application_name = {}").format(name), prepare=False)
        for turn in _PROBE_ORDER:
            backends[turn].add(await _backend_pid(clients[turn]))
    if backends[0] & backends[1] or any(len(seen) > 1 for seen in backends):
        raise pooler_refused_error(address)


def pooler_refused_error(address: PostgresURL) -> StoreError:
    return StoreError(
        f"The database {address} is behind a pooler in transaction or statement mode, such as PgBouncer. Tierline "
        "needs connections of its own. Connect to Postgres directly, or through a pool with pool_mode = session."
    )


async def _backend_pid(db: _Connection) -> int:
    ((pid,),) = await (await db.execute("SELECT pg_backend_pid()", prepare=False)).fetchall()
    return int(pid)
