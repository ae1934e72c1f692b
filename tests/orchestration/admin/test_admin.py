"""`Admin` reaches one tenant's sessions, cost and notes, on every store."""

from datetime import UTC, date, datetime, timedelta

import pytest

from tests.support.audited_sessions import sql
from tests.support.minimal_store import MinimalStore
from tests.support.records import ignore
from tests.support.tenant_sessions import chat, neighbours, statuses
from tierline import Agent, Memory
from tierline.core.errors import SessionBusyError, StoreError, UsageError
from tierline.foundation.stores import open_store
from tierline.orchestration.admin import retention, store_copy
from tierline.orchestration.admin.admin import Admin
from tierline.testing import Scripted, call

every_store = pytest.mark.parametrize(
    "store", ["memory", "sqlite", pytest.param("postgres", marks=pytest.mark.slow)], indirect=True
)
on_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


@pytest.fixture
def store(request, tmp_path):
    kind = getattr(request, "param", "memory")
    if kind == "postgres":
        return open_store(request.getfixturevalue("postgres_url"))
    return open_store(":memory:" if kind == "memory" else tmp_path / "runs.db")


def ids(summaries):
    return [summary.session for summary in summaries]


@every_store
async def test_sessions_are_listed_by_tenant_and_user_in_pages(store):
    await neighbours(store)
    north = Admin(store, "north")

    (first,) = await north.sessions(limit=1)

    assert (first.session, ids(await north.sessions(before=first))) == ("m", ["n"])
    assert (ids(await north.sessions(user="clerk")), await north.sessions(asking=True)) == (["n"], [])
    assert [found.tenant for found in await Admin(store).sessions(user="clerk")] == [None, "south", "north"]


@every_store
async def test_cost_keeps_users_of_one_name_apart_also_after_an_erasure(store):
    await neighbours(store)
    await Admin(store).erase("n", reason="On request")

    report = await Admin(store).cost(by="user")

    rows = [(None, "clerk", 4), ("north", "clerk", 1), ("north", "manager", 8), ("south", "clerk", 2)]
    assert (report.by, [(row.tenant, row.user, row.usd) for row in report.rows]) == (["tenant", "user"], rows)
    assert (report.total.usd, (await Admin(store, "north").cost()).total.usd) == (15, 9)
    assert [row.usd for row in (await Admin(store).cost(by="model", user="clerk")).rows] == [4, 1, 2]


async def test_cost_counts_the_days_that_are_asked_for_and_knows_no_sum_with_an_unpriced_request(store):
    day = (await (await chat(store, "n", "north")).events())[-1].at.date()
    admin = Admin(store)

    (row,) = (await admin.cost(by="day", since=day - timedelta(1), until=day)).rows
    assert (day - row.day <= timedelta(1), row.session, row.requests, row.usd) == (True, None, 1, 1)
    assert (await admin.cost(since=day + timedelta(1))).rows == []

    await chat(store, "unpriced", "north", usd=None)
    total = (await admin.cost()).total
    assert (total.usd, total.known_usd) == (None, 1)


@on_sqlite
async def test_a_damaged_journal_is_named_only_in_its_own_tenants_cost(store, caplog):
    await neighbours(store)
    sql(store.path, "UPDATE events SET actor = 'x' WHERE session = (SELECT id FROM sessions WHERE name = 'm')")

    north = await Admin(store, "north").cost()

    assert (north.total.usd, [failure.session for failure in north.left_out]) == (1, ["m"])
    assert (await Admin(store, "south").cost()).left_out == []
    assert ["left out of the cost" in message for message in caplog.messages] == [True]


@on_sqlite
async def test_the_journal_overrules_a_listing_that_names_the_wrong_tenant(store):
    await neighbours(store)
    sql(store.path, "UPDATE sessions SET tenant = 'north' WHERE name = 's'")
    north = Admin(store, "north")

    assert (await north.cost()).total.usd == 9
    assert (await north.erase_user("clerk", reason="On request")).sessions == ["n"]
    with pytest.raises(UsageError, match="There is no session s "):
        await north.erase("s", reason="On request")


@pytest.mark.parametrize("id", ["s", "plain", "never"])
async def test_a_neighbours_session_is_as_none_even_while_it_is_held(store, id):
    await neighbours(store)
    await store.acquire(id, ignore)

    with pytest.raises(UsageError, match=f"There is no session {id} in this store"):
        await Admin(store, "north").erase(id, reason="On request")


async def test_an_erasure_names_the_forks_that_still_have_a_copy_and_can_be_repeated(store):
    await (await chat(store, "n", "north")).fork(id="copy")
    north = Admin(store, "north")

    erasure = await north.erase("n", reason="On request", by="officer")

    assert (erasure.by, erasure.reason, erasure.forks) == ("officer", "On request", ["copy"])
    assert await north.erase("n", reason="Again") == erasure
    assert [(found.session, found.status) for found in await north.sessions()] == [
        ("n", "erased"),
        ("copy", "completed"),
    ]


@every_store
async def test_erasing_a_user_takes_their_forks_imports_and_notes_and_nobody_elses(store):
    await neighbours(store)
    await (await chat(store, "n", "north")).fork(id="fork")
    await retention.import_session(store, "import", await store.read("n"), by="officer", trusted=False)
    await chat(store, "ownerless", "north", None)
    await chat(store, "ownerless", "north")
    await chat(store, "m", "north")
    admins = [Admin(store, tenant) for tenant in ("north", "south", None)]
    for admin in admins:
        await admin.add_note("clerk", "Likes tea.")

    erasure = await admins[0].erase_user("clerk", reason="On request")

    assert erasure == (["fork", "import", "n", "ownerless"], 1, ["m"])
    assert {id for id, status in (await statuses(store)).items() if status != "erased"} == {"m", "s", "plain"}
    assert [len(await admin.notes("clerk")) for admin in admins] == [0, 1, 1]


@on_sqlite
async def test_no_byte_of_an_erased_users_messages_or_notes_stays_in_the_file(store):
    await chat(store, "n", "north")
    await Admin(store, "north").add_note("clerk", "A secret note.")

    await Admin(store.path, "north").erase_user("clerk", reason="On request")

    assert b"secret" not in b"".join(path.read_bytes() for path in store.path.parent.glob("runs.db*"))


async def test_without_a_tenant_only_the_user_who_has_none_is_erased_and_a_forgotten_tenant_is_an_error(store):
    await neighbours(store)

    assert (await Admin(store).erase_user("clerk", reason="On request")).sessions == ["plain"]
    with pytest.raises(UsageError, match="the tenant north has one"):
        await Admin(store).erase_user("manager", reason="On request")


async def test_a_running_session_does_not_stop_the_rest_of_a_users_erasure_and_is_named(store):
    for id in "ab":
        await chat(store, id, "north")
    lease = await store.acquire("a", ignore)
    north = Admin(store, "north")

    with pytest.raises(SessionBusyError, match=r"not erased yet: a\."):
        await north.erase_user("clerk", reason="On request")
    assert await statuses(store) == {"a": "completed", "b": "erased"}

    await store.release(lease)
    assert (await north.erase_user("clerk", reason="On request")).sessions == ["a"]


@on_sqlite
async def test_a_users_damaged_session_is_never_passed_over_in_silence(store):
    await chat(store, "n", "north")
    sql(store.path, "UPDATE events SET actor = 'x'")

    with pytest.raises(StoreError, match=r"not erased yet: n\..*prune"):
        await Admin(store, "north").erase_user("clerk", reason="On request")


@every_store
async def test_a_note_is_recalled_only_in_its_tenant_until_it_is_removed(store, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "a-long-and-secret-key")
    agent = Agent(Scripted(call("recall"), lambda messages: messages[-1].text), tools=[Memory()], store=store)
    north = Admin(store, "north")

    async def recalled(tenant):
        return (await agent.run("What do I like?", user="clerk", tenant=tenant)).output.rpartition(": ")[2]

    number = await north.add_note("clerk", "Likes\ntea. a-long-and-secret-key")
    assert [await recalled(tenant) for tenant in ("north", "south")] == ["Likes tea. [redacted]", "There are no notes."]
    with pytest.raises(UsageError, match="has no note 1"):
        await Admin(store, "south").remove_note("clerk", number)

    await north.remove_note("clerk", number)
    assert await north.notes("clerk") == []


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda admin: admin.sessions(limit=0), "limit must be"),
        (lambda admin: admin.sessions(before="n"), "before must be"),
        (lambda admin: admin.cost(by="users"), "by must be one of"),
        (lambda admin: admin.cost(by=[]), "by must be one of"),
        (lambda admin: admin.cost(since="2026-12-01"), "must be a datetime.date"),
        (lambda admin: admin.cost(until=datetime.now(UTC)), "whole days"),
        (lambda admin: admin.cost(since=date(2026, 2, 1), until=date(2026, 1, 1)), "no day would count"),
        (lambda admin: admin.erase_user(None, reason="On request"), "user must be"),
        (lambda admin: admin.erase_user("clerk", reason=""), "reason must be"),
        (lambda admin: admin.notes("north\x1fclerk"), "user must be"),
        (lambda admin: admin.add_note("clerk", " "), "A note"),
        (lambda admin: admin.add_note("clerk", "x" * 2001), "the limit is 2,000"),
        (lambda admin: admin.remove_note("clerk", "1"), "whole number"),
    ],
)
async def test_bad_input_is_refused_with_its_cause(store, use, message):
    with pytest.raises(UsageError, match=message):
        await use(Admin(store))


async def test_a_misspelt_path_does_not_pass_for_a_store_with_nothing_to_erase(tmp_path):
    with pytest.raises(UsageError, match="There is no store at"):
        await Admin(tmp_path / "rums.db").erase_user("clerk", reason="On request")
    assert await Admin(open_store(tmp_path / "new.db")).sessions() == []


@every_store
async def test_a_copy_of_a_store_keeps_every_tenant(store):
    source = open_store(":memory:")
    await neighbours(source)
    await Admin(source, "north").add_note("clerk", "Likes tea.")
    for _ in range(2):  # The second copy brings an erasure.
        assert "refused" not in [copied.outcome async for copied in store_copy.copy_sessions(source, store)]
        await Admin(source).erase("m", reason="On request")
    await store_copy.copy_notes(source, store)

    assert await Admin(store).sessions() == await Admin(source).sessions()
    assert await Admin(store, "north").notes("clerk") == await Admin(source, "north").notes("clerk") != []


@pytest.mark.parametrize("kind", ["read", "trusted", "erased"])
async def test_an_import_keeps_its_tenant_and_a_store_without_tenants_refuses_it(store, kind):
    source = open_store(":memory:")
    await chat(source, "n", "north")
    if kind == "erased":
        await Admin(source).erase("n", reason="On request")
    records = await source.read("n")
    older = MinimalStore()

    await retention.import_session(store, "n", records, by="officer", trusted=kind == "trusted")
    with pytest.raises(UsageError, match="MinimalStore has no `tenant_sessions`"):
        await retention.import_session(older, "n", records, by="officer", trusted=kind == "trusted")

    assert (ids(await Admin(store, "north").sessions()), await older.ids("", 9)) == (["n"], [])


async def test_a_store_without_tenants_is_administered_and_is_given_no_tenants_session(store):
    await neighbours(store)
    older = MinimalStore()

    outcomes = {copied.session: copied.outcome async for copied in store_copy.copy_sessions(store, older)}

    assert outcomes == {"m": "refused", "n": "refused", "plain": "copied", "s": "refused"}
    assert (ids(await Admin(older).sessions()), (await Admin(older).cost()).total.usd) == (["plain"], 4)
    assert await Admin(older).erase_user("clerk", reason="On request") == (["plain"], 0, [])
    with pytest.raises(UsageError, match="cannot keep tenants apart"):
        Admin(older, "north")
    with pytest.raises(UsageError, match="cannot keep tenants apart"):
        await chat(older, "new", "north")
