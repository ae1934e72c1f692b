"""A Postgres store that leaves the schema as it finds it. The tables of sessions have not changed since version 2."""

import weakref

from tierline.core.errors import StoreError, UsageError
from tierline.foundation.stores.postgres import schema
from tierline.foundation.stores.postgres.listener import PostgresListener
from tierline.foundation.stores.postgres.pool import PostgresConnection, PostgresPool
from tierline.foundation.stores.postgres.store import PostgresStore
from tierline.foundation.stores.postgres.url import PostgresURL

OLDEST_READABLE_SCHEMA = 2


class UnmigratedPostgresStore(PostgresStore):
    def __init__(self, address: PostgresURL) -> None:
        self.address = address
        self._reset()

    def _reset(self) -> None:
        super()._reset()
        address = self.address
        pool = PostgresPool(address, lambda db: _check_schema(address, db))
        self._process_listener = PostgresListener(pool)
        weakref.finalize(self, pool.discard).atexit = False


async def _check_schema(address: PostgresURL, db: PostgresConnection) -> None:
    if "schema_version" not in await schema.table_names(db, "tierline"):
        raise UsageError(f"There is no store in {address}. Name the one that holds the sessions.")
    ((version,),) = await (await db.execute("SELECT max(version) FROM tierline.schema_version")).fetchall()
    if version > len(schema.MIGRATIONS):
        raise StoreError(f"A newer Tierline wrote {address} (schema {version}). Upgrade to open it.")
    if version < OLDEST_READABLE_SCHEMA:
        raise StoreError(f"{address} has schema {version}, which a check cannot read. Check a copy of that database.")
