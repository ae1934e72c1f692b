"""Schemas, rights and URLs. A stored schema is `pg_dump --inserts --no-owner` of a copy of a stored SQLite file."""

import asyncio
import json
import traceback
from pathlib import Path

import psycopg
import pytest

from tests.support.postgres import server, sql
from tests.support.records import ignore, record
from tests.test_stored_formats import NOTE, check_stored_mailbox, check_stored_tenants, holds, manager
from tierline import Agent, Knowledge, TierlineError
from tierline.foundation.stores import open_store
from tierline.foundation.stores.postgres import schema
from tierline.foundation.stores.postgres.store import PostgresStore
from tierline.foundation.stores.postgres.url import PostgresURL
from tierline.testing import Scripted

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[3] / "fixtures"
COPIED_FROM = {1: "store-1", 2: "store-3", 3: "store-4"}


@pytest.mark.parametrize("version", range(1, len(schema.MIGRATIONS) + 1))
async def test_a_stored_database_opens_whole_and_its_paused_run_goes_on(version, postgres_url, shop):
    sql(postgres_url, (FIXTURES / f"postgres-{version}.sql").read_text("utf-8"))
    session = manager(shop, postgres_url).session("restock")
    stored = list(map(json.loads, (FIXTURES / f"{COPIED_FROM[version]}.jsonl").read_text("utf-8").splitlines()))
    assert holds([event.to_dict() for event in await session.events()], stored)

    (question,) = await session.questions()
    await session.answer(question.id, approve=True)

    assert ((await session.resume()).output, shop.orders) == ("Topped up.", [("A-17", 43)])
    assert await open_store(postgres_url).notes.read("clerk") == [NOTE]


@pytest.mark.parametrize("version", range(1, len(schema.MIGRATIONS) + 1))
async def test_a_stored_session_keeps_its_tenant_or_has_none(version, postgres_url, shop):
    sql(postgres_url, (FIXTURES / f"postgres-{version}.sql").read_text("utf-8"))
    await check_stored_tenants(postgres_url, shop, has_north=version > 1)


@pytest.mark.parametrize("version", range(1, len(schema.MIGRATIONS) + 1))
async def test_a_stored_mailbox_keeps_its_signals_and_waiters(version, postgres_url):
    sql(postgres_url, (FIXTURES / f"postgres-{version}.sql").read_text("utf-8"))
    await check_stored_mailbox(postgres_url, has_signals=version > 2)


async def test_a_process_of_schema_1_can_append_only_to_sessions_that_have_no_tenant(store, postgres_url):
    for id, tenant in (("plain", None), ("theirs", "north")):
        await Agent(Scripted("Hello."), store=store).run("Hi", session=id, tenant=tenant)
        await store.acquire(id, ignore)
    append = f"SELECT tierline.append(name, epoch, claim{', NULL' * 18}) FROM tierline.sessions WHERE name = %s"

    assert sql(postgres_url, append, [b"plain"]) == [("stored",)]
    with pytest.raises(psycopg.Error, match="belongs to a tenant"):
        sql(postgres_url, append, [b"theirs"])


async def test_each_migration_runs_once_however_many_start_together_and_a_newer_schema_is_refused(
    postgres_url, monkeypatch
):
    async def start_together():
        assert await asyncio.gather(*(PostgresStore(postgres_url).read("s") for _ in range(6))) == [[]] * 6

    await start_together()
    with monkeypatch.context() as patch:
        patch.setattr(
            schema, "MIGRATIONS", [*schema.MIGRATIONS, "CREATE TABLE tierline.more AS SELECT pg_sleep(0.1)::text"]
        )
        await start_together()
    with pytest.raises(TierlineError, match="A newer Tierline wrote"):
        await start_together()


async def test_another_programs_tables_are_left_alone(store, postgres_url):
    sql(postgres_url, "CREATE SCHEMA tierline; CREATE TABLE tierline.orders ()")
    with pytest.raises(TierlineError, match="another program's tables"):
        await store.read("s")


async def test_the_store_needs_only_a_schema_of_its_own_and_searches_by_meaning_say_that_they_need_pgvector(
    postgres_url, other, tmp_path
):
    sql(postgres_url, "CREATE ROLE clerk LOGIN PASSWORD 'p@ss/w d'; CREATE SCHEMA tierline AUTHORIZATION clerk")
    url = postgres_url.replace(f"tierline:{server().password}", "clerk:p%40ss%2Fw%20d")
    store = open_store(url)
    await store.append(await store.acquire("s", ignore), [record(1)])
    await other.acquire("another", ignore)

    assert (await other.held("s"), await store.held("another")) == (True, True)
    with pytest.raises(TierlineError, match="CREATE EXTENSION vector"):
        await Knowledge(tmp_path, embedder=None, store=url).index()
    await store.notes.remove("ada", await store.notes.add("ada", "key", NOTE.text, NOTE.written))
    with pytest.raises(TierlineError, match="CREATE EXTENSION vector"):
        await store.notes.cosines("ada", "flat", [1.0])


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql://tierline:sesame@{place}", "password authentication failed"),
        ("POSTGRES://tierline@{place}?sslmode=disable&pass%77ord=sesame", "password authentication failed"),
        ("postgresql://tierline:open@sesame@{place}", "write @ as %40"),
        ("postgresql://tierline:sesame/open@{place}", "write @ as %40"),
        ("postgresql://tierline:sesame%zz@{place}", "write @ as %40"),
        ("postgresql://{place}?password=open&sesame=1", "write @ as %40"),
        ("postgresql+psycopg://tierline:sesame@{place}", r"no postgresql\+psycopg store"),
        ("host=127.0.0.1 password=sesame", "starts with postgresql://"),
    ],
)
async def test_no_error_shows_a_password(url, message):
    with pytest.raises(TierlineError, match=message) as failure:
        await open_store(url.format(place=f"127.0.0.1:{server().port}/postgres")).read("s")
    assert "sesame" not in "".join(traceback.format_exception(failure.value))


def test_an_address_is_shown_with_all_but_its_secrets():
    shown = str(PostgresURL("postgres://clerk:sesame@[::1]:5,db/runs?sslpassword=sesame&sslmode=require"))
    assert shown == "postgres://clerk@[::1]:5,db/runs?sslmode=require"


async def test_the_password_never_reaches_the_journal(postgres_url):
    result = await Agent(Scripted(lambda messages: messages[0].text), store=postgres_url).run(server().password)
    assert result.output == "[redacted]"
