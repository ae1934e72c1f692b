"""Opens, migrates, syncs and vacuums a store's SQLite file.

The file is private to its owner, has a schema that we know, and is never another program's database.
"""

import errno
import os
import sqlite3
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from tierline.core.errors import StoreError
from tierline.foundation.stores.sqlite.file_locks import is_unsupported_error

APPLICATION_ID = int.from_bytes(b"Tier")
BUSY_SECONDS = 10.0  # How long another connection's lock is waited for.

# Entry N takes the schema from version N to N + 1. Released entries never change.
MIGRATIONS = [
    [
        """CREATE TABLE sessions (
            id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, epoch INTEGER NOT NULL, holder TEXT,
            agent TEXT, goal TEXT, status TEXT, updated TEXT)""",
        "CREATE INDEX sessions_by_update ON sessions (updated)",
        """CREATE TABLE events (
            session INTEGER NOT NULL REFERENCES sessions, seq INTEGER NOT NULL, type TEXT NOT NULL,
            version INTEGER NOT NULL, at INTEGER NOT NULL, path TEXT NOT NULL, actor TEXT NOT NULL,
            payload BLOB, salt BLOB NOT NULL, hash BLOB NOT NULL, PRIMARY KEY (session, seq))""",
        """CREATE TABLE inbox (
            number INTEGER PRIMARY KEY AUTOINCREMENT, session TEXT NOT NULL, type TEXT NOT NULL,
            version INTEGER NOT NULL, actor TEXT NOT NULL, payload BLOB NOT NULL)""",
        "CREATE INDEX inbox_by_session ON inbox (session)",
        "CREATE TABLE notes (user TEXT, number INTEGER NOT NULL, key TEXT NOT NULL, written TEXT, text TEXT)",
        "CREATE UNIQUE INDEX notes_by_user ON notes (user, number)",
    ],
    [
        """CREATE TABLE ledger (
            number INTEGER PRIMARY KEY AUTOINCREMENT, account TEXT NOT NULL, at REAL NOT NULL, amount REAL NOT NULL,
            settled INTEGER NOT NULL DEFAULT 0)""",
        "CREATE INDEX ledger_by_account ON ledger (account, at, amount)",
        "ALTER TABLE notes ADD COLUMN taint TEXT",
        "ALTER TABLE notes ADD COLUMN recipe TEXT",
        "ALTER TABLE notes ADD COLUMN embedding BLOB",
        "ALTER TABLE sessions ADD COLUMN owner TEXT",
        "ALTER TABLE sessions ADD COLUMN questions INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE sessions ADD COLUMN due TEXT",
        """UPDATE sessions SET questions = (
            SELECT total(type = 'question.asked') - total(type = 'question.answered')
            FROM events WHERE session = id)""",
        "CREATE INDEX sessions_by_owner ON sessions (owner, updated) WHERE owner NOTNULL",
        "CREATE INDEX sessions_that_ask ON sessions (updated) WHERE questions > 0",
        "CREATE INDEX sessions_by_due ON sessions (due) WHERE due NOTNULL",
    ],
    [
        "ALTER TABLE sessions ADD COLUMN tenant TEXT NOT NULL DEFAULT ''",  # Empty for a session that has none.
        "CREATE INDEX sessions_by_tenant ON sessions (tenant, updated)",
        "CREATE INDEX sessions_by_tenant_and_owner ON sessions (tenant, owner, updated) WHERE owner NOTNULL",
        "CREATE INDEX sessions_that_ask_by_tenant ON sessions (tenant, updated) WHERE questions > 0",
        # A process of schema 2 that still has the file open would run a tenant's session as if that had no tenant.
        # It raises the epoch by one when it takes a lease, and later ones raise it by two.
        """CREATE TRIGGER refuse_schema_2 BEFORE UPDATE OF epoch ON sessions
            WHEN old.tenant != '' AND new.epoch = old.epoch + 1
            BEGIN SELECT RAISE(ABORT, 'this session belongs to a tenant, which only a newer Tierline can serve');
            END""",
    ],
    [
        # Times are microseconds since 1970. `waiter` is a waiter's number, and `payload` is NULL once it is delivered.
        """CREATE TABLE signals (
            number INTEGER PRIMARY KEY, address TEXT NOT NULL, id TEXT NOT NULL, tenant TEXT NOT NULL,
            actor TEXT NOT NULL, expires INTEGER NOT NULL, waiter INTEGER, payload BLOB, UNIQUE (address, id))""",
        "CREATE UNIQUE INDEX assigned_signals ON signals (address, waiter) WHERE waiter NOTNULL",
        "CREATE INDEX unassigned_signals_by_expiry ON signals (expires) WHERE waiter ISNULL",
        "CREATE INDEX free_signals_by_age ON signals (address, number) WHERE waiter ISNULL AND payload NOTNULL",
        "CREATE INDEX free_signals_by_tenant ON signals (tenant, expires) WHERE waiter ISNULL AND payload NOTNULL",
        "CREATE INDEX free_signals_by_expiry ON signals (address, expires) WHERE waiter ISNULL AND payload NOTNULL",
        """CREATE TABLE signal_waiters (
            number INTEGER PRIMARY KEY, address TEXT NOT NULL, session TEXT NOT NULL, nonce TEXT NOT NULL,
            path TEXT NOT NULL, UNIQUE (session, address, nonce, path))""",
        "CREATE INDEX signal_waiters_by_age ON signal_waiters (address, number)",
        # The addresses that have something to deliver until a time.
        """CREATE TABLE ready_addresses (
            number INTEGER PRIMARY KEY, address TEXT NOT NULL UNIQUE, until INTEGER NOT NULL)""",
        # Of each tenant's undelivered signals.
        "CREATE TABLE signal_totals (tenant TEXT PRIMARY KEY, signals INTEGER NOT NULL, bytes INTEGER NOT NULL)",
        """CREATE TRIGGER count_added_signal AFTER INSERT ON signals WHEN new.payload NOTNULL
            BEGIN INSERT INTO signal_totals VALUES (new.tenant, 1, length(new.payload))
                ON CONFLICT (tenant) DO UPDATE SET signals = signals + 1, bytes = bytes + excluded.bytes;
            END""",
        """CREATE TRIGGER count_delivered_signal AFTER UPDATE OF payload ON signals
            WHEN old.payload NOTNULL AND new.payload ISNULL
            BEGIN UPDATE signal_totals SET signals = signals - 1, bytes = bytes - length(old.payload)
                WHERE tenant = old.tenant;
            END""",
        """CREATE TRIGGER count_deleted_signal AFTER DELETE ON signals WHEN old.payload NOTNULL
            BEGIN UPDATE signal_totals SET signals = signals - 1, bytes = bytes - length(old.payload)
                WHERE tenant = old.tenant;
            END""",
    ],
]


def connect(path: Path) -> sqlite3.Connection:
    """Neither this nor the connection waits for a lock: both raise SQLITE_BUSY, and can be tried again."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    db.text_factory = partial(str, errors="replace")  # Damaged text is for the chain to find, and to name its event.
    try:
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA fullfsync = ON")  # Only macOS heeds these two.
        db.execute("PRAGMA checkpoint_fullfsync = ON")
        version = _schema_version(db, path)
        if version == 0:
            path.chmod(0o600)  # The user may have made the empty file. SQLite gives its other files the same mode.
        db.execute("PRAGMA journal_mode = WAL")
        if version < len(MIGRATIONS):
            _migrate(db, path)
        db.execute("PRAGMA schema_version").fetchall()  # A read opens the log, if nothing has yet.
    except BaseException:
        db.close()
        raise
    return db


def sync(path: Path) -> None:
    """Make every commit so far survive a power cut. Commits lie in the log, which SQLite holds no lock on."""
    try:
        log = os.open(f"{path}-wal", os.O_RDWR)
    except FileNotFoundError:
        path.stat()
        return  # The last connection has closed, which moves the log into the file and syncs that.
    try:
        _flush_to_disk(log)
    finally:
        os.close(log)


def vacuum(db: sqlite3.Connection, path: Path) -> None:
    """Make the file again from its live rows, and empty its log. Deleted rows linger in both until then.

    It waits for other connections, so it belongs on a thread and a connection of its own.
    """
    db.execute(f"PRAGMA busy_timeout = {int(BUSY_SECONDS * 1000)}")
    db.execute("VACUUM")
    if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        raise StoreError(
            f"Another program is reading {path}, so what was deleted is still in its files. "
            "Close that program, and give the same command again."
        )


def _flush_to_disk(descriptor: int) -> None:
    """On macOS, fsync leaves the data in the drive's cache."""
    if sys.platform == "darwin":
        import fcntl  # Windows has none.

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if not (is_unsupported_error(error) or error.errno == errno.ENOTTY):  # Some file systems have only fsync.
                raise
    os.fsync(descriptor)


def _schema_version(db: sqlite3.Connection, path: Path) -> int:
    owner, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if owner != APPLICATION_ID and (owner or version or tables):
        raise StoreError(f"{path} is another program's database. Name another file as the store.")
    if version > len(MIGRATIONS):
        raise StoreError(f"A newer Tierline wrote {path} (schema {version}). Upgrade to open it.")
    return int(version)


def _migrate(db: sqlite3.Connection, path: Path) -> None:
    with db:
        db.execute("BEGIN IMMEDIATE")
        version = _schema_version(db, path)  # Another process may have been quicker.
        for migration in MIGRATIONS[version:]:
            for statement in migration:
                db.execute(statement)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
