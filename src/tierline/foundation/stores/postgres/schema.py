"""Postgres schema migrations. Each runs once, however many processes start together, and never backwards."""

from importlib.resources import files

import psycopg

from tierline.core.errors import StoreError
from tierline.foundation.stores.postgres.pool import PostgresConnection
from tierline.foundation.stores.postgres.url import PostgresURL

# Entry N takes the schema from version N to N + 1. Released entries never change.
MIGRATIONS = [(files(__package__) / f"schema_{version}.sql").read_text(encoding="utf-8") for version in (1, 2, 3)]
MIGRATION_LOCK = int.from_bytes(b"Tierline")  # Held by whoever changes a schema of ours.


async def migrate(address: PostgresURL, db: PostgresConnection) -> None:
    if await _schema_version(address, db) == len(MIGRATIONS):
        return
    async with db.transaction():
        await db.execute("SELECT pg_advisory_xact_lock(%s)", [MIGRATION_LOCK])
        version = await _schema_version(address, db)  # Another process may have been quicker.
        await create_schema(db, "tierline")
        for migration in MIGRATIONS[version:]:
            await db.execute(migration.encode())
        await db.execute("UPDATE tierline.schema_version SET version = %s", [len(MIGRATIONS)])


async def create_schema(db: PostgresConnection, name: str) -> None:
    """`IF NOT EXISTS` would ask for a right that the owner of a schema, made for them, need not have."""
    if not await (await db.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", [name])).fetchone():
        await db.execute(f"CREATE SCHEMA {name}".encode())


async def require_pgvector(address: PostgresURL, db: PostgresConnection, feature: str) -> None:
    """Create the extension if it is missing, or say that `feature` needs it."""
    if await (await db.execute("SELECT 1 FROM pg_extension WHERE extname = 'vector'")).fetchone():
        return
    async with db.transaction():
        await db.execute("SELECT pg_advisory_xact_lock(%s)", [MIGRATION_LOCK])
        try:
            await db.execute("CREATE EXTENSION IF NOT EXISTS vector")
        except (psycopg.NotSupportedError, psycopg.ProgrammingError, psycopg.errors.UndefinedFile):
            raise StoreError(
                f"{feature} in {address} needs pgvector. Install it on the server, and have a superuser run "
                "this in that database: CREATE EXTENSION vector"
            ) from None


async def table_names(db: PostgresConnection, schema: str) -> set[str]:
    found = await db.execute("SELECT tablename::text FROM pg_tables WHERE schemaname = %s", [schema])
    return {name for (name,) in await found.fetchall()}


async def _schema_version(address: PostgresURL, db: PostgresConnection) -> int:
    if not (names := await table_names(db, "tierline")):
        return 0
    if "schema_version" not in names:
        raise StoreError(f"The schema tierline of {address} holds another program's tables. Name another database.")
    ((version,),) = await (await db.execute("SELECT max(version) FROM tierline.schema_version")).fetchall()
    if version > len(MIGRATIONS):
        raise StoreError(f"A newer Tierline wrote {address} (schema {version}). Upgrade to open it.")
    return int(version)
