"""The Postgres connection pool. Work is retried through an outage, so all of it must be safe to repeat.

The connections live on an event loop of their own, on a daemon thread. So any loop may use them, a caller that is
cancelled or blocked disturbs none, and nothing has to be closed before the process exits. The pool is not psycopg's,
which only logs the reason for a failed connection, and waits ever longer while a server restarts.
"""

import asyncio
import concurrent.futures
import contextvars
import math
import os
import re
import socket
import threading
import time
from array import array
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from tierline.core.errors import StoreError, TierlineError
from tierline.foundation.stores.postgres.binary_arrays import BinaryArray, BinaryArrayDumper, LenientTextLoader
from tierline.foundation.stores.postgres.pooler_check import pooler_refused_error, refuse_shared_connections
from tierline.foundation.stores.postgres.url import PostgresURL, malformed_url_error
from tierline.foundation.text.redaction import register_secrets

T = TypeVar("T")
PostgresRow = tuple[Any, ...]
PostgresConnection = psycopg.AsyncConnection[PostgresRow]

POOL_SIZE = 8  # Connections of one process to one database.
TIMEOUT_SECONDS = 30.0  # How long an outage is waited out, and how long one statement may take.
FIRST_CONNECT_SECONDS = 3.0  # For a server that has never answered. Its address may be wrong.
RETRY_DELAY = 0.2  # Between attempts.

_DEFAULTS = {"connect_timeout": "5", "application_name": "tierline"}
# Only `off` is overruled: every other value of synchronous_commit waits for the server's own disk.
_SETTINGS = """
    SET idle_in_transaction_session_timeout = '5s'; SET default_transaction_isolation = 'read committed';
    SET tcp_user_timeout = '30s'; SET tcp_keepalives_idle = 30; SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"""
_PERMANENT_CONNECT_ERROR = re.compile("password|does not exist|pg_hba|invalid")  # A failure to connect has no code.
_NO_WRITER = re.compile("read-only|hot standby")
_NOT_PRIMARY = ("25006", "55000")  # A read-only transaction, or recovery in progress.
# A lost connection, a deadlock, a shutdown, a timeout.
_TRANSIENT_SQLSTATES = ("08", "40", "57P", "25P03", "25P04", *_NOT_PRIMARY)
_SHARED_CONNECTION = ("26000", "42P05")  # A prepared statement is missing, or another client has made it.


class PostgresPool:
    """`prepare` gets each connection. All but `query`, `run`, `call` and `submit` are for the pool's own loop."""

    def __init__(self, address: PostgresURL, prepare: Callable[[PostgresConnection], Awaitable[None]]) -> None:
        try:
            self._parameters: dict[str, Any] = _DEFAULTS | conninfo_to_dict(address.url) | {"client_encoding": "UTF8"}
        except (psycopg.Error, UnicodeError):  # Its message quotes the URL.
            raise malformed_url_error() from None
        register_secrets(address.secrets)
        self.address = address
        self._prepare = prepare
        self._idle: list[PostgresConnection] = []
        self._reusable: set[PostgresConnection] = set()  # Those in use or idle that may be used again.
        self._is_unshared = False  # Whether the server is known to give each client a connection of its own.
        self._checking = asyncio.Lock()
        self._is_writable = False  # Whether the latest connection could write.
        self._slots = asyncio.Semaphore(POOL_SIZE)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._has_connected = False
        self._pid = os.getpid()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, which has its parent's sockets and not its thread."""
        return self._pid != os.getpid()

    async def query(self, query: str, **values: object) -> list[PostgresRow]:
        return await self.call(self.rows(query, values))

    async def run(self, work: Callable[[PostgresConnection], Awaitable[T]]) -> T:
        return await self.call(self.with_connection(work))

    async def call(self, work: Coroutine[Any, Any, T]) -> T:
        """If the caller is cancelled, the work goes on without it."""
        return await asyncio.wrap_future(self.submit(work))

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def on_done(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            if task.cancelled():
                future.set_exception(StoreError(f"The connection to {self.address} was closed."))
            elif error := task.exception():
                future.set_exception(error)
            else:
                future.set_result(task.result())

        def begin() -> None:
            background.pools.add(self)
            task = asyncio.create_task(work)
            self._tasks.add(task)
            task.add_done_callback(on_done)

        background = _PostgresEventLoop.get()
        background.loop.call_soon_threadsafe(begin, context=contextvars.Context())
        return future

    async def rows(self, query: str, values: dict[str, object], timeout: float | None = None) -> list[PostgresRow]:
        """Run one statement. Its `%(again)s` says whether an earlier attempt may have been committed."""
        again = False

        async def attempt(db: PostgresConnection) -> list[PostgresRow]:
            nonlocal again
            parameters = values | {"again": again}
            again = True
            with connection_timeout(db):
                return await fetch_rows(await db.execute(query, parameters, binary=True))

        return await self.with_connection(attempt, timeout)

    async def with_connection(
        self, work: Callable[[PostgresConnection], Awaitable[T]], timeout: float | None = None
    ) -> T:
        async def attempt() -> T:
            db = self._idle.pop() if self._idle else await self.connect()
            self._reusable.add(db)
            is_primary = True
            try:
                return await work(db)
            except psycopg.Error as error:
                is_primary = error.sqlstate not in _NOT_PRIMARY  # After a failover, it may lead to a standby.
                raise
            finally:
                is_idle = db.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE
                if db in self._reusable and is_primary and is_idle:
                    self._idle.append(db)
                else:
                    await db.close()
                    if db in self._reusable:  # The others are probably broken too.
                        await self.retire_connections()

        return await self.with_retries(attempt, timeout)

    async def with_retries(self, attempt: Callable[[], Awaitable[T]], timeout: float | None = None) -> T:
        """With an infinite timeout, every failure is retried. Otherwise only the transient ones are."""
        deadline = None
        while True:
            try:
                async with self._slots:
                    return await attempt()
            except psycopg.Error as error:
                if timeout is None:
                    timeout = TIMEOUT_SECONDS if self._has_connected else FIRST_CONNECT_SECONDS
                deadline = deadline or time.monotonic() + timeout
                if time.monotonic() >= deadline or not (_is_transient(error) or timeout == math.inf):
                    raise self._failure(error) from None
            except TierlineError:
                if timeout != math.inf:
                    raise
            except (ValueError, OverflowError) as error:  # A value that cannot be sent, or a damaged one.
                raise StoreError(f"The database {self.address} cannot be used: {error}.") from None
            await asyncio.sleep(RETRY_DELAY)

    async def connect(self) -> PostgresConnection:
        db = await (self._open() if self._is_unshared else self._open_and_check())
        db.adapters.register_dumper(BinaryArray, BinaryArrayDumper)
        db.adapters.register_loader("text", LenientTextLoader)
        try:
            with connection_timeout(db):
                await db.execute(_SETTINGS)
                writable = await is_writable(db)
                await self._prepare(db)
            if writable != self._is_writable:  # Or a read could go to a standby, and miss what was just written.
                self._is_writable = writable
                await self.retire_connections()
        except BaseException:
            await db.close()
            raise
        self._has_connected = self._has_connected or writable
        return db

    async def retire_connections(self) -> None:
        """Close the idle ones now, and the others when their work ends."""
        idle = self._idle
        self._idle = []
        self._reusable.clear()
        for db in idle:
            await db.close()

    async def _open(self) -> PostgresConnection:
        """Of the hosts and addresses that the URL names, the one that takes writes, or else any."""
        connect = partial(psycopg.AsyncConnection.connect, autocommit=True, **self._parameters)
        if "target_session_attrs" in self._parameters or "PGTARGETSESSIONATTRS" in os.environ:
            return await connect()
        try:
            return await connect(target_session_attrs="read-write")
        except psycopg.OperationalError as error:
            if not _NO_WRITER.search(str(error)):
                raise
        return await connect()

    async def _open_and_check(self) -> PostgresConnection:
        db = await self._open()
        try:
            async with self._checking:
                if not self._is_unshared:
                    with connection_timeout(db):
                        await refuse_shared_connections(self.address, db, self._open)
                    self._is_unshared = True
        except BaseException:
            await db.close()
            raise
        return db

    async def close(self) -> None:
        """End all work, and close the connections. Later work connects again."""
        others = self._tasks - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self.retire_connections()
        _PostgresEventLoop.get().pools.discard(self)

    def discard(self) -> None:
        if not self.inherited and _PostgresEventLoop.current:
            self.submit(self.close())

    def _failure(self, error: psycopg.Error) -> StoreError:
        if error.sqlstate in _SHARED_CONNECTION:  # The pooler's mode was changed after the check.
            return pooler_refused_error(self.address)
        first_line = (error.diag.message_primary or str(error)).partition("\n")[0]
        reason = " ".join(first_line.removeprefix("connection failed: ").split())
        return StoreError(f"The database {self.address} cannot be used: {reason}. Put that right, or name another.")


class _PostgresEventLoop:
    """The pools' loop. Its thread keeps the open ones alive, so that none is collected, with a warning, at exit."""

    current: "_PostgresEventLoop | None" = None
    lock = threading.Lock()

    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop()  # On Windows, psycopg cannot use the usual one.
        self.pools: set[PostgresPool] = set()
        threading.Thread(target=self._run, name="tierline-postgres", daemon=True).start()

    def _run(self) -> None:
        self.loop.run_forever()

    @classmethod
    def get(cls) -> "_PostgresEventLoop":
        if not cls.current:
            with cls.lock:
                cls.current = cls.current or cls()
        return cls.current

    @classmethod
    def forget(cls) -> None:
        _inherited_loops.append(cls.current)  # To collect it would unregister the parent's sockets from their selector.
        cls.current = None
        cls.lock = threading.Lock()


_inherited_loops: list[_PostgresEventLoop | None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_PostgresEventLoop.forget)


@contextmanager
def connection_timeout(db: PostgresConnection, seconds: float | None = None) -> Iterator[None]:
    """Cut the connection if the server says nothing for too long. A request to cancel would get no answer either."""

    def cut() -> None:
        with suppress(OSError, psycopg.Error), socket.fromfd(db.fileno(), socket.AF_INET, socket.SOCK_STREAM) as end:
            end.shutdown(socket.SHUT_RDWR)

    timer = asyncio.get_running_loop().call_later(seconds or TIMEOUT_SECONDS, cut)
    try:
        yield
    finally:
        timer.cancel()


async def fetch_rows(cursor: psycopg.AsyncCursor[PostgresRow]) -> list[PostgresRow]:
    """An empty list for a statement that has no result."""
    return await cursor.fetchall() if cursor.rownumber is not None else []


async def is_writable(db: PostgresConnection) -> bool:
    return await (await db.execute("SHOW transaction_read_only")).fetchall() == [("off",)]


def encode_text(text: str) -> bytes:
    """Postgres's text holds no NUL, and sorts by a locale. UTF-8 as bytes holds all, and sorts by code point."""
    return text.encode(errors="surrogatepass")


def decode_text(data: bytes) -> str:
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError:  # Damage is for the chain to find, and to name its event.
        return data.decode(errors="replace")


def vector_text(vector: Sequence[float]) -> str:
    """As pgvector reads it."""
    return f"[{','.join(f'{number:.9g}' for number in array('f', vector))}]"


def _is_transient(error: psycopg.Error) -> bool:
    if error.sqlstate:
        return error.sqlstate.startswith(_TRANSIENT_SQLSTATES)
    return isinstance(error, psycopg.OperationalError) and not _PERMANENT_CONNECT_ERROR.search(str(error))
