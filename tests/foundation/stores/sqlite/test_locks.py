"""Who holds a session, who holds the file, and what other code of the process can do to either."""

import asyncio
import errno
import gc
import os
import resource
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from tests.support.records import MESSAGE, NOON, ignore, record
from tests.support.shop import until
from tierline import SessionBusyError
from tierline.core.errors import StoreError
from tierline.foundation.stores.sqlite import database_file, file_locks, liveness
from tierline.foundation.stores.sqlite import store as sqlite
from tierline.foundation.stores.sqlite.knowledge import SqliteKnowledgeIndex
from tierline.foundation.stores.sqlite.store import GROUP_COMMIT_THRESHOLD, SqliteStore

PRELUDE = """
import asyncio, os, sqlite3, subprocess, sys, threading, time
from pathlib import Path
from tests.support.records import ignore, record
from tierline.foundation.stores.sqlite.store import SqliteStore

path = Path(sys.argv[1])
store = SqliteStore(path)

def back_up():
    for file in path.parent.glob(path.name + "*"):
        file.read_bytes()
"""
HOLD = "lease = asyncio.run(store.acquire('s', ignore))"


@pytest.fixture
def store(tmp_path):
    return SqliteStore(tmp_path / "s.db")


@pytest.fixture
def process(store, pytestconfig):
    """Runs lines in another process, up to the end or to `input()`. Its children end when its input closes."""

    @contextmanager
    def start(*lines):
        script = "\n".join([PRELUDE, *lines, "print(flush=True)", "sys.stdin.read()"])
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", script, store.path], cwd=pytestconfig.rootpath, **pipes) as other:
            try:
                assert other.stdout.readline() == b"\n"
                yield other
            finally:
                other.kill()

    return start


@contextmanager
def locked(path, *statements):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        for statement in statements or ["BEGIN IMMEDIATE"]:
            db.execute(statement)
        yield


async def waiting(*operations):
    """Start them in order, and see that the loop goes round while they wait."""
    tasks = [asyncio.create_task(operation) for operation in operations]
    await asyncio.sleep(0.02)
    assert [task for task in tasks if task.done()] == []
    return tasks


@pytest.mark.slow
async def test_a_holder_that_reads_the_stores_files_still_holds(store, process):
    with process(HOLD, "back_up()"), pytest.raises(SessionBusyError):
        await store.acquire("s", ignore)


@pytest.mark.parametrize(
    "child",
    [
        "if not os.fork(): print(flush=True); sys.stdin.read(); os._exit(0)\nsys.stdin.read()",
        "subprocess.Popen(['cat'], close_fds=False)",
    ],
    ids=["forked", "spawned"],
)
@pytest.mark.slow
async def test_a_child_does_not_keep_a_killed_holder_alive(store, process, child):
    with process(HOLD, child) as holder:
        assert await store.held("s")
        holder.kill()
        holder.wait()
        assert not await store.held("s")


@pytest.mark.slow
async def test_a_holder_is_alive_to_a_process_that_can_open_no_more_files(store, process):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with process(HOLD):
        await store.read("s")
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            held = await store.held("s")
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (held, await store.held("s")) == (True, False)


async def test_a_holder_whose_file_is_deleted_makes_it_again(store):
    await store.acquire("s", ignore)
    (file,) = store.path.parent.glob("*-holder-*")
    file.unlink()
    await until(lambda: liveness.is_holder_alive(store.path, file.name.rpartition("-")[2]))


@pytest.mark.slow
def test_a_holder_of_the_first_release_is_seen_until_it_dies(store, process):
    token = "0" * 16
    as_released = (
        f"lock = sqlite3.connect(f'{{path}}-holder-{token}', isolation_level=None)",
        "lock.executescript('PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE')",
    )
    with process(*as_released):
        assert liveness.is_holder_alive(store.path, token)
    assert not liveness.is_holder_alive(store.path, token)


@pytest.mark.parametrize("platform", ["linux", "win32"])
@pytest.mark.slow
def test_the_first_release_sees_a_holder(store, process, platform):
    with process(
        f"sys.platform = {platform!r}",
        "import tierline.foundation.stores.sqlite.liveness as p; us = p.LivenessFile(path)",
    ):
        (file,) = store.path.parent.glob("*-holder-*")
        probe = sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True, timeout=0)
        with closing(probe), pytest.raises(sqlite3.OperationalError, match="locked"):
            probe.execute("PRAGMA schema_version")


def test_on_macos_a_holder_takes_a_flock(tmp_path, monkeypatch):
    (path := tmp_path / "holder").touch()
    monkeypatch.setattr(sys, "platform", "darwin")
    with file_locks.lock_file(path), pytest.raises(BlockingIOError):
        file_locks.lock_file(path)


@pytest.mark.slow
async def test_commits_after_a_backup_of_the_folder_are_not_lost_when_another_process_closes(store, process):
    after = "asyncio.run(store.append(lease, [record(1)])); print(flush=True)"
    with process(HOLD, "back_up(); print(flush=True); input()", after) as holder:
        with closing(sqlite3.connect(store.path)) as db:  # If it thinks that it is the last, it deletes the log.
            db.execute("SELECT * FROM sessions").fetchall()
        holder.stdin.write(b"\n")
        holder.stdin.flush()
        holder.stdout.readline()
    assert await store.read("s") == [record(1)]


@pytest.mark.slow
async def test_a_backup_in_the_middle_of_a_transaction_lets_no_second_writer_in(store, process):
    with process("writing = store._connection.transaction(); writing.__enter__()", "back_up()"):
        (posting,) = await waiting(store.post("s", MESSAGE))
    assert await posting == 1


async def test_closing_a_store_leaves_the_locks_of_the_programs_own_connection_and_no_open_file(tmp_path):
    path = tmp_path / "s.db"
    write = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('BEGIN IMMEDIATE')"
    await SqliteStore(path).read("s")
    gc.collect()
    with locked(path):
        for _ in range(20):
            await SqliteStore(path).read("s")
        assert b"locked" in subprocess.run([sys.executable, "-c", write, path], capture_output=True).stderr
        assert len([file for file in file_locks._open_files if str(path) in str(file.name) and not file.closed]) == 2
    await SqliteStore(path).read("s")
    assert [file for file in file_locks._open_files if str(path) in str(file.name) and not file.closed] == []
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
async def test_a_process_that_ends_beside_another_gives_no_warning(store, pytestconfig):
    await store.read("s")
    command = [sys.executable, "-X", "dev", "-W", "error", "-c", PRELUDE + HOLD, store.path]
    assert subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True).stderr == b""


@pytest.mark.parametrize("obstacle", ["a full disk", "a lock", "a cancellation"])
async def test_a_release_that_cannot_be_written_is_tried_until_it_is(store, obstacle, monkeypatch):
    other = SqliteStore(store.path)
    lease = await store.acquire("s", ignore)
    if obstacle == "a full disk":
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            await store.release(lease)
            assert (await store.held("s"), await other.held("s")) == (False, True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    elif obstacle == "a lock":
        monkeypatch.setattr(sqlite, "SHORT_BUSY_SECONDS", 0)
        with locked(store.path):
            await store.release(lease)
    else:
        with locked(store.path):
            (releasing,) = await waiting(store.release(lease))
            releasing.cancel()
            await asyncio.wait([releasing])

    while await other.held("s"):
        await asyncio.sleep(0.01)


async def test_every_write_waits_for_a_lock_without_blocking_the_loop_or_a_read(store):
    lease = await store.acquire("s", ignore)
    doomed = await store.acquire("doomed", ignore)
    with locked(store.path):
        tasks = await waiting(
            store.acquire("another", ignore),
            store.append(lease, [record(1)]),
            store.post("s", MESSAGE),
            store.remove(doomed),
            store.notes.add("clerk", "key", "Tea.", NOON),
            store.notes.keep_vectors("clerk", "flat", {1: [1.0]}),
            store.notes.remove("clerk", 1),
            store.ledger.book("usd", 1, limit=1, since=0, at=1),
            store.ledger.settle(1, 0),
            store.release(lease),
            store.reclaim(),
        )
        assert await store.read("s") == []
    await asyncio.gather(*tasks)
    assert await store.read("s") == [record(1)]


@pytest.mark.parametrize("exists", [False, True], ids=["a new file", "a store"])
async def test_connecting_and_reading_wait_for_a_lock_without_blocking_the_loop(store, exists):
    if exists:
        database_file.connect(store.path).close()
    with locked(store.path, "PRAGMA locking_mode = EXCLUSIVE", "BEGIN EXCLUSIVE"):
        tasks = await waiting(store.read("s"), store.sessions(1), store.inbox("s"), store.notes.read(None))
    assert await asyncio.gather(*tasks) == [[], [], {}, []]


async def test_a_knowledge_index_waits_for_a_lock_without_blocking_the_loop(tmp_path):
    index = SqliteKnowledgeIndex(tmp_path / "index.db")
    await index.prepare("recipe")
    with locked(index.path, "BEGIN EXCLUSIVE"):
        tasks = await waiting(index.documents(), index.remove(["key"]))
    assert await asyncio.gather(*tasks) == [[], None]


async def test_writes_that_wait_keep_their_order_and_a_new_one_does_not_overtake_them(store):
    await store.read("s")
    with locked(store.path):
        tasks = await waiting(*(store.post("s", MESSAGE) for _ in range(20)))
    latecomer = await store.post("s", MESSAGE)
    assert [*await asyncio.gather(*tasks), latecomer] == list(range(1, 22))


@pytest.mark.parametrize("sessions", [2, GROUP_COMMIT_THRESHOLD], ids=["alone", "in shared commits"])
async def test_an_append_that_is_cancelled_while_it_waits_stores_nothing_and_holds_up_no_other(store, sessions):
    leases = [await store.acquire(f"s{number}", ignore) for number in range(sessions)]
    with locked(store.path):
        cancelled, *others = await waiting(*(store.append(lease, [record(1)]) for lease in leases))
        cancelled.cancel()
    await asyncio.gather(*others)
    assert (await store.read("s0"), await store.read("s1")) == ([], [record(1)])

    await store.append(leases[0], [record(1), record(2)])
    assert await store.read("s0") == [record(1), record(2)]


async def test_a_lock_that_stays_is_an_error_for_every_write_that_waits(store, monkeypatch):
    await store.read("s")
    monkeypatch.setattr(database_file, "BUSY_SECONDS", 0.01)
    with locked(store.path):
        errors = await asyncio.gather(*(store.post("s", MESSAGE) for _ in range(3)), return_exceptions=True)
    assert [isinstance(error, StoreError) and "locked" in str(error) for error in errors] == [True] * 3


@pytest.mark.parametrize(
    ("refusal", "calls"), [(None, ["full"]), (errno.ENOTSUP, ["full", "plain"]), (errno.EIO, ["full", "error"])]
)
async def test_on_macos_a_sync_asks_the_drive_to_empty_its_cache(store, monkeypatch, refusal, calls):
    syncs = []

    def full_sync(descriptor, command):
        assert (os.fstat(descriptor).st_ino, command) == (os.stat(f"{store.path}-wal").st_ino, 51)  # noqa: PTH116
        syncs.append("full")
        if refusal:
            raise OSError(refusal, "Refused")

    await store.post("s", MESSAGE)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setitem(sys.modules, "fcntl", SimpleNamespace(F_FULLFSYNC=51, fcntl=full_sync))
        patch.setattr(os, "fsync", lambda _: syncs.append("plain"))
        try:
            await store.sync()
        except StoreError:
            syncs.append("error")
    assert syncs == calls


def test_sqlites_own_syncs_are_full_ones_too(store):
    with closing(database_file.connect(store.path)) as db:
        assert [db.execute(f"PRAGMA {name}").fetchone() for name in ("fullfsync", "checkpoint_fullfsync")] == [(1,)] * 2
