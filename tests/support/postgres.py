"""One real Postgres for each test process, and fresh databases on it. The fixture `postgres_url` gives one."""

import atexit
import functools
import itertools
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tierline.foundation.stores.postgres.pool import _PostgresEventLoop
from tierline.foundation.system.dirs import user_cache_dir
from tierline.testing.cluster.postgres import LocalPostgresServer, install_postgres

CACHE = user_cache_dir()  # Fixed on import, before a test can move the user's folders.
_numbers = itertools.count()


@functools.cache
def server() -> LocalPostgresServer:
    """No test cuts the power, so it does not wait for the disk."""
    folder = Path(tempfile.mkdtemp(prefix="tierline-postgres-"))
    atexit.register(shutil.rmtree, folder)
    postgres = LocalPostgresServer(folder, programs=install_postgres(CACHE), fsync="off", max_connections="200")
    postgres.start()
    atexit.register(postgres.stop, crash=True)
    return postgres


def sql(url, query, values=None):
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(query, values)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def database():
    """The URL of an empty database."""
    name, postgres = f"test{next(_numbers)}", server()
    sql(postgres.url(), f"CREATE DATABASE {name} STRATEGY file_copy")
    try:
        yield postgres.url(name)
    finally:
        disconnect(postgres.url(name))
        postgres.start()  # The test may have stopped it.
        sql(postgres.url(), f"DROP DATABASE {name} (FORCE)")


def disconnect(url):
    """Close this process's connections to a database, as before it is dropped."""
    for pool in list(_PostgresEventLoop.get().pools):
        if pool.address.url == url:
            pool.submit(pool.close()).exception()
