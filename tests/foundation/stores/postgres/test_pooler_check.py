"""The store behind a real PgBouncer."""

import asyncio
from contextlib import ExitStack

import psycopg
import pytest

from tests.support.pgbouncer import pgbouncer
from tests.support.records import MESSAGE, ignore
from tests.support.shop import until
from tierline import Agent, Knowledge, SessionBusyError
from tierline.core.errors import StoreError
from tierline.foundation.stores.postgres.store import PostgresStore
from tierline.testing import Scripted, call

pytestmark = pytest.mark.slow

LEFT_BEHIND = """
    SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'
    UNION ALL SELECT pg_listening_channels() UNION ALL SELECT name FROM pg_prepared_statements"""


def in_each_connection(url, count, query):
    """Open transactions make the pooler use so many different server connections."""
    with ExitStack() as stack:
        clients = [stack.enter_context(psycopg.connect(url)) for _ in range(count)]
        return [client.execute(query).fetchall() for client in clients]


@pytest.mark.parametrize("warm", [0, 2, 3], ids=lambda count: f"{count} idle")
@pytest.mark.parametrize("round_robin", [0, 1], ids=["latest first", "in turn"])
async def test_transaction_mode_is_refused_by_name_and_leaves_nothing_in_the_pool(postgres_url, round_robin, warm):
    with pgbouncer(postgres_url, pool_mode="transaction", server_round_robin=round_robin) as url:
        in_each_connection(url, warm, "SELECT 1")
        store = PostgresStore(url)

        for first_use in (store.read("s"), store.acquire("s", ignore)):
            with pytest.raises(StoreError, match=r"pooler in transaction .* pool_mode = session"):
                await first_use

        assert in_each_connection(url, 4, LEFT_BEHIND) == [[]] * 4


async def test_statement_mode_is_refused_for_a_knowledge_index_too(postgres_url, tmp_path):
    with pgbouncer(postgres_url, pool_mode="statement") as url, pytest.raises(StoreError, match="PgBouncer"):
        await Knowledge(tmp_path, embedder=None, store=url).index()


async def test_in_session_mode_runs_leases_and_inbox_messages_work(postgres_url, other, shop):
    with pgbouncer(postgres_url, pool_mode="session") as url:
        store = PostgresStore(url)
        agent = Agent(Scripted(call("stock", sku="A-17"), "Seven."), tools=[shop.stock], store=store)
        results = await asyncio.gather(*(agent.run("Count") for _ in range(20)))
        assert [result.output for result in results] == ["Seven."] * 20

        woken = []
        await store.acquire("s", lambda: woken.append(True))
        with pytest.raises(SessionBusyError):
            await other.acquire("s", ignore)
        await other.post("s", MESSAGE)
        await until(lambda: woken)
