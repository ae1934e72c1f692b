"""A real standby is promoted, and the former primary goes away or takes no more writes."""

import asyncio
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.postgres import CACHE, disconnect, sql
from tests.support.records import MESSAGE, ignore, record
from tests.support.shop import Stall, until
from tierline import Agent, SessionBusyError
from tierline.core.errors import StoreError
from tierline.foundation.stores.postgres import pool
from tierline.foundation.stores.postgres.store import PostgresStore
from tierline.governance.audit.verification import verify_store
from tierline.testing import Scripted, call
from tierline.testing.cluster.postgres import LocalPostgresServer, install_postgres

pytestmark = pytest.mark.slow


class ReplicatedPair:
    def __init__(self, folder):
        programs = install_postgres(CACHE)
        self.primary = LocalPostgresServer(folder / "primary", programs=programs, fsync="off")
        self.primary.start()
        self.primary.stop()
        subprocess.run(["cp", "-a", folder / "primary", folder / "standby"], check=True)
        (folder / "standby/data/standby.signal").touch()
        self.standby = LocalPostgresServer(
            folder / "standby", programs=programs, fsync="off", primary_conninfo=self.primary.url()
        )
        ports = f":{self.primary.port},127.0.0.1:{self.standby.port}/"
        self.url = self.primary.url().replace(f":{self.primary.port}/", ports)

    async def catch_up(self):
        ((written,),) = sql(self.primary.url(), "SELECT pg_current_wal_insert_lsn()::text")
        sql(self.primary.url(), "SELECT pg_switch_wal()")
        while sql(self.standby.url(), "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", [written]) != [(True,)]:
            await asyncio.sleep(0.02)

    def promote(self):
        assert sql(self.standby.url(), "SELECT pg_promote()") == [(True,)]


def set_read_only(server, value):
    """Open connections stay open, and begin to refuse writes."""
    sql(server.url(), f"ALTER SYSTEM SET default_transaction_read_only = {value}")
    sql(server.url(), "SELECT pg_reload_conf()")
    while sql(server.url(), "SHOW default_transaction_read_only") != [(value,)]:
        pass


@pytest.fixture
def pair():
    folder = Path(tempfile.mkdtemp(prefix="tierline-postgres-"))
    folder.chmod(0o711)
    pair = ReplicatedPair(folder)
    try:
        pair.primary.start()
        pair.standby.start()
        yield pair
    finally:
        for url in (pair.url, pair.primary.url(), pair.standby.url()):
            disconnect(url)
        pair.primary.stop(crash=True)
        pair.standby.stop(crash=True)
        shutil.rmtree(folder)


@pytest.mark.parametrize("former_primary", ["crashes", "turns read-only", "comes back as a standby"])
async def test_a_run_its_lease_and_its_listening_move_to_the_promoted_standby(pair, former_primary):
    store = PostgresStore(pair.url)
    stall = Stall()
    woken = []
    running = asyncio.create_task(Agent(Scripted(call("stall"), "Done."), tools=[stall.tool], store=store).run("Go"))
    await stall.entered.wait()
    await store.acquire("held", lambda: woken.append(True))
    await pair.catch_up()

    if former_primary == "turns read-only":
        set_read_only(pair.primary, "on")
    else:
        pair.primary.stop(crash=True)
    if former_primary == "comes back as a standby":
        (pair.primary.folder / "data/standby.signal").touch()
        pair.primary.start()
        await store.read("held")  # This leaves a connection to it in the pool.
    stall.release.set()
    pair.promote()

    assert ((await running).output, stall.runs) == ("Done.", 1)
    other = PostgresStore(pair.standby.url())
    with pytest.raises(SessionBusyError):
        await other.acquire("held", ignore)
    await other.post("held", MESSAGE)
    await until(lambda: woken)
    assert (list((await store.inbox("held")).values()), (await verify_store(other)).failures) == ([MESSAGE], [])


async def test_a_holder_has_time_to_find_the_new_primary_and_then_loses_its_lease(pair):
    stranded = PostgresStore(pair.primary.url())
    await stranded.acquire("s", ignore)
    await pair.catch_up()
    pair.primary.stop(crash=True)
    pair.promote()

    other = PostgresStore(pair.standby.url())
    with pytest.raises(SessionBusyError):
        await other.acquire("s", ignore)
    while await other.held("s"):
        await asyncio.sleep(0.1)


async def test_a_release_that_the_failover_lost_is_made_again(pair):
    store = PostgresStore(pair.url)
    lease = await store.acquire("released", ignore)
    await store.acquire("kept", ignore)
    await pair.catch_up()
    pair.standby.stop()
    await store.release(lease)
    pair.primary.stop(crash=True)
    pair.standby.start()
    pair.promote()

    while await store.held("released"):
        await asyncio.sleep(0.05)
    assert await store.held("kept")


async def test_a_standby_can_be_read_and_says_why_it_cannot_be_written(pair, monkeypatch):
    store = PostgresStore(pair.primary.url())
    await store.append(await store.acquire("s", ignore), [record(1)])
    await pair.catch_up()
    monkeypatch.setattr(pool, "FIRST_CONNECT_SECONDS", 0.1)

    reader = PostgresStore(pair.standby.url())
    assert await reader.read("s") == [record(1)]
    with pytest.raises(StoreError, match="read-only"):
        await reader.post("s", MESSAGE)


async def test_connections_that_were_opened_read_only_are_not_used_again(store, postgres_url, monkeypatch):
    await PostgresStore(postgres_url).read("s")
    name = postgres_url.rpartition("/")[2]
    administration = postgres_url.removesuffix(name) + "postgres"
    sql(administration, f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    await asyncio.gather(*(store.read("s") for _ in range(pool.POOL_SIZE)))
    sql(administration, f"ALTER DATABASE {name} RESET default_transaction_read_only")

    assert await store.post("s", MESSAGE) == 1
