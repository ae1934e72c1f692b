"""Reads a store without migrating it, since the release that is still serving could not open it afterwards."""

import asyncio
import sqlite3
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

from tierline.core.errors import StoreError, UsageError
from tierline.core.store import Store
from tierline.foundation.stores.postgres.url import PostgresURL
from tierline.foundation.stores.sqlite.database_file import MIGRATIONS
from tierline.foundation.stores.sqlite.store import SqliteStore


@asynccontextmanager
async def without_migration(store: Store) -> AsyncIterator[Store]:
    """The store's sessions, to be read. A SQLite file of an earlier release is read from a copy."""
    if isinstance(store, SqliteStore):
        with tempfile.TemporaryDirectory(prefix="tierline-check-") as folder:
            copy = Path(folder, store.path.name)
            yield SqliteStore(copy) if await asyncio.to_thread(_copy_if_older, store.path, copy) else store
    elif isinstance(address := getattr(store, "address", None), PostgresURL):
        from tierline.orchestration.deploy_check.postgres_reader import UnmigratedPostgresStore  # It needs psycopg.

        yield UnmigratedPostgresStore(address)
    else:
        yield store


def _copy_if_older(path: Path, copy: Path) -> bool:
    if not path.exists():  # To pass would hide a wrong path.
        raise UsageError(f"There is no store at {path}. Name the one that holds the sessions.")
    try:
        with closing(sqlite3.connect(path)) as source:
            if source.execute("PRAGMA user_version").fetchone()[0] >= len(MIGRATIONS):
                return False
            with closing(sqlite3.connect(copy)) as target:
                source.backup(target)
    except sqlite3.Error as error:
        raise StoreError(f"The store {path} cannot be read: {error}. Put that right, or name another store.") from None
    return True
