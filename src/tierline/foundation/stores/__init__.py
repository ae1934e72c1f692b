"""The stores that keep journals, and `open_store`. `StoreContract` holds each to the `Store` protocol."""

import os
from pathlib import Path

from tierline.core.errors import UsageError
from tierline.core.json_values import digest
from tierline.core.store import Store
from tierline.foundation.stores.in_memory import InMemoryStore
from tierline.foundation.stores.postgres.url import is_postgres_url, reject_unsupported_url
from tierline.foundation.stores.sqlite.store import SqliteStore
from tierline.foundation.system.dirs import user_data_dir
from tierline.foundation.system.extras import require_extra

_REQUIRED_MEMBERS = [name for name in vars(Store) if not name.startswith("_") and name not in ("notes", "ledger")]


def open_store(where: str | os.PathLike[str] | Store | None) -> Store:
    """Return the store at a path or a postgresql:// URL, or in ":memory:". Nothing is touched until it is used."""
    if not isinstance(where, str | os.PathLike | None):
        if missing := [name for name in _REQUIRED_MEMBERS if not hasattr(where, name)]:
            raise UsageError(f"A store is a path, a URL or a Store. {type(where).__name__} lacks {', '.join(missing)}.")
        return where
    location = store_location(where)
    if location == ":memory:":
        return InMemoryStore()
    if is_postgres_url(location):
        require_extra("postgres", "A Postgres store", "psycopg")
        from tierline.foundation.stores.postgres.store import PostgresStore

        return PostgresStore.at(location)
    reject_unsupported_url(location, "store")
    return SqliteStore.at(Path(os.path.expanduser(location)).resolve())


def store_location(where: str | os.PathLike[str] | None, folder: Path | None = None) -> str:
    """The store that was named, else `$TIERLINE_STORE`, else the own file of a folder, by default the current one."""
    if named := os.fspath(where or "") or os.environ.get("TIERLINE_STORE"):
        return named
    folder = folder or Path.cwd()
    return str(user_data_dir() / "stores" / f"{folder.name[:40]}-{digest(os.fsencode(folder))[:12]}.db")
