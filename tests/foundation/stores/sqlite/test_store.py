import asyncio
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.tenant_sessions import chat
from tierline import Agent, Budget, SessionBusyError, TierlineError, tool
from tierline.core.errors import StoreError
from tierline.core.records import StoredRecord
from tierline.foundation.stores import open_store
from tierline.foundation.stores.sqlite import database_file
from tierline.foundation.stores.sqlite.store import GROUP_COMMIT_THRESHOLD, SqliteStore
from tierline.testing import Scripted, call


def run_in(store):
    return Agent(Scripted("ok"), store=store).run("go")


@pytest.mark.parametrize("exists", [False, True], ids=["new", "empty and open to all"])
async def test_every_file_of_a_store_is_its_owners_alone(tmp_path, exists):
    if exists:
        (tmp_path / "s.db").touch(0o666)
    agent = Agent(Scripted("ok"), store=tmp_path / "s.db")
    await agent.run("go")
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600] * 4


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("CREATE TABLE customers (name)", "another program's database"),
        (f"PRAGMA application_id = {database_file.APPLICATION_ID}; PRAGMA user_version = 99", "newer Tierline"),
        (None, "not a database"),
    ],
)
async def test_a_file_that_is_not_ours_to_write_is_refused_and_left_as_it_was(tmp_path, script, complaint):
    path = tmp_path / "other.db"
    if script:
        with closing(sqlite3.connect(path)) as db:
            db.executescript(script)
    else:
        path.write_text("Dear diary, " * 100)
    before = path.read_bytes(), path.stat().st_mode

    with pytest.raises(TierlineError, match=complaint):
        await run_in(path)
    assert (path.read_bytes(), path.stat().st_mode) == before


async def test_a_folder_is_refused(tmp_path):
    with pytest.raises(TierlineError, match="cannot be used"):
        await run_in(tmp_path)


async def test_an_older_schema_is_migrated(tmp_path, monkeypatch):
    database_file.connect(tmp_path / "s.db").close()
    monkeypatch.setattr(database_file, "MIGRATIONS", [*database_file.MIGRATIONS, ["CREATE TABLE added (x)"]])
    with closing(database_file.connect(tmp_path / "s.db")) as db:
        version = db.execute("SELECT *, (SELECT count(*) FROM added) FROM pragma_user_version").fetchone()
        assert version == (len(database_file.MIGRATIONS), 0)


def test_the_default_store_is_one_file_for_each_folder_outside_it(tmp_path, monkeypatch):
    paths = []
    for folder in ("a/app", "b/app", "a/app"):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        paths.append(open_store(None).path)
    assert paths[0] == paths[2] != paths[1]
    assert paths[0].is_relative_to(os.environ["XDG_DATA_HOME"])

    monkeypatch.setenv("TIERLINE_STORE", "here.db")
    assert open_store(None).path == tmp_path / "a/app/here.db"


HOLDER = """
import asyncio, sys
from tierline.foundation.stores import open_store
store = open_store(sys.argv[1])
asyncio.run(store.acquire("s", print))
print("held", flush=True)
sys.stdin.read()
"""


async def test_a_holder_loses_its_lease_the_moment_that_it_dies(tmp_path):
    store = open_store(tmp_path / "s.db")
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, store.path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(SessionBusyError):
            await store.acquire("s", print)
        holder.kill()
    await store.release(await store.acquire("s", print))


@pytest.mark.slow
async def test_processes_that_start_together_on_a_new_store_all_succeed_and_leave_only_the_store(tmp_path):
    script = "import sys, tierline, tierline.testing as t\n"
    script += "tierline.Agent(t.Scripted('ok'), store=sys.argv[1]).run_sync('go')"
    processes = [subprocess.Popen([sys.executable, "-c", script, tmp_path / "s.db"]) for _ in range(6)]
    assert [process.wait() for process in processes] == [0] * 6
    assert [path.name for path in tmp_path.glob("*holder*")] == []
    assert [found.status for found in await open_store(tmp_path / "s.db").sessions(10)] == ["completed"] * 6


async def test_one_sync_serves_every_session_that_is_waiting(tmp_path, monkeypatch):
    synced = []
    sync = database_file.sync
    monkeypatch.setattr(database_file, "sync", lambda path: synced.append(sync(path)))
    store = open_store(tmp_path / "s.db")
    for lease in [await store.acquire(f"s{n}", print) for n in range(20)]:
        await store.release(lease)
    await asyncio.gather(*(store.sync() for _ in range(20)))
    assert len(synced) == 1


async def test_the_store_grows_in_step_with_the_run(tmp_path):
    async def fetch(n: int):
        return os.urandom(512).hex()

    sizes = []
    for steps in (100, 400):
        path = tmp_path / f"{steps}.db"
        model = Scripted(*(call("fetch", n=n) for n in range(steps)), "Done.")
        await Agent(model, tools=[tool(fetch, effect="read")], budget=Budget(steps=None), store=path).run("go")
        with closing(sqlite3.connect(path)) as db:
            sizes.append(
                db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]
            )
    assert sizes[0] < 400_000
    assert sizes[1] < 4 * sizes[0]


async def crowded(store):
    """Leases of so many sessions that their appends share commits."""
    return [await store.acquire(f"s{number}", lambda: None) for number in range(GROUP_COMMIT_THRESHOLD + 2)]


def first(seq=1):
    return StoredRecord(seq, "value.recorded", 1, 0, "", "runtime", b"{}", bytes(16), bytes(32))


async def test_in_a_shared_commit_an_append_that_is_refused_takes_no_other_with_it(tmp_path):
    store = SqliteStore.at(tmp_path / "runs.db")
    leases = await crowded(store)
    await store.append(leases[1], [first()])
    await store.acquire("s0", lambda: None, force=True)

    ends = await asyncio.gather(*(store.append(lease, [first()]) for lease in leases), return_exceptions=True)

    assert [type(end) for end in ends[:2]] == [StoreError] * 2
    assert ("taken over" in str(ends[0]), set(ends[2:])) == (True, {None})
    assert [len(await store.read(lease.session)) for lease in leases] == [0] + [1] * (GROUP_COMMIT_THRESHOLD + 1)


@pytest.mark.parametrize("rounds", [1, 2], ids=["before the commit", "after it"])
async def test_an_append_that_was_cancelled_in_a_shared_commit_can_be_sent_again(tmp_path, rounds):
    store = SqliteStore.at(tmp_path / "runs.db")
    lease, *_ = await crowded(store)
    appending = asyncio.create_task(store.append(lease, [first()]))
    for _ in range(rounds):
        await asyncio.sleep(0)
    appending.cancel()
    await asyncio.wait([appending])
    assert (appending.cancelled(), len(await store.read("s0"))) == (True, rounds - 1)

    await store.append(lease, [first(), first(2)])

    assert [record.seq for record in await store.read("s0")] == [1, 2]


DAEMON = """
import gc, os, sys
from tierline import Agent
from tierline.testing import Scripted

def stock() -> int:
    return 7

agent = Agent(Scripted("Done."), tools=[stock], store=sys.argv[1])
agent.run_sync("Go", session="parent")
(opened, tell_opened), (closed, tell_closed) = os.pipe(), os.pipe()
if os.fork():
    os.read(opened, 1)
    sys.exit()
os.close(tell_closed)
agent.run_sync("Go", session="beside")
os.write(tell_opened, b"x")
os.read(closed, 1)
agent.run_sync("Go", session="after")
os._exit(0)
"""


@pytest.mark.slow
async def test_a_forked_childs_runs_are_stored_also_after_its_parent_has_exited(tmp_path):
    ran = subprocess.run([sys.executable, "-c", DAEMON, tmp_path / "runs.db"], capture_output=True, text=True)
    stored = await SqliteStore(tmp_path / "runs.db").sessions(10)
    assert {one.session: one.status for one in stored} == dict.fromkeys(["parent", "beside", "after"], "completed"), ran


@pytest.mark.parametrize("tenant", ["north", None])
@pytest.mark.parametrize("filters", [{}, {"owner": "clerk"}, {"asking": True}, {"owner": "clerk", "asking": True}])
async def test_a_tenants_listing_does_not_read_the_sessions_of_others(tmp_path, tenant, filters):
    store = SqliteStore(tmp_path / "s.db")
    await store.sessions(1)
    hundreds_of_steps = []
    with store._connection.transaction() as db:
        insert = (
            "INSERT INTO sessions (name, epoch, updated, owner, questions, tenant) VALUES (?, 1, 'x', 'clerk', 1, 's')"
        )
        db.executemany(insert, [(str(number),) for number in range(1000)])
        db.set_progress_handler(lambda: hundreds_of_steps.append(1), 100)

    assert await store.tenant_sessions(tenant, 9, **filters) == []
    assert len(hundreds_of_steps) < 5


async def test_a_process_of_schema_2_can_take_only_sessions_that_have_no_tenant(tmp_path):
    store = SqliteStore(tmp_path / "s.db")
    await chat(store, "plain", None)
    await chat(store, "theirs", "north")
    acquire = "INSERT INTO sessions (name, epoch) VALUES (?, 1) ON CONFLICT (name) DO UPDATE SET epoch = epoch + 1"

    with closing(sqlite3.connect(store.path, isolation_level=None)) as db:
        assert db.execute(acquire, ["plain"]).rowcount == 1
        with pytest.raises(sqlite3.Error, match="belongs to a tenant"):
            db.execute(acquire, ["theirs"])
