"""The commands show a session's tenant, and `--tenant` keeps them to one."""

import json

import pytest

from tests.support.audited_sessions import command, manager
from tests.support.installed_command import tierline, using
from tests.support.tenant_sessions import chat, neighbours, statuses
from tierline.foundation.stores import open_store
from tierline.testing import StrictProvider


@pytest.fixture(autouse=True)
def store(folder, own_environment, monkeypatch):
    monkeypatch.setenv("TIERLINE_STORE", str(folder / "runs.db"))
    return open_store(folder / "runs.db")


def cost(*flags):
    return json.loads(command("cost", "--json", *flags).out)


async def test_cost_is_by_tenant_or_of_one_and_never_merges_users_of_two(store):
    await neighbours(store)

    by_tenant = [(row["tenant"], row["usd"]) for row in cost("--by", "tenant")["rows"]]
    assert by_tenant == [(None, 4), ("north", 9), ("south", 2)]
    assert [cost("--tenant", "north", *flags)["total"]["usd"] for flags in ([], ["--user", "clerk"], ["m"])] == [
        9,
        1,
        8,
    ]
    assert [line.split()[:2] for line in command("cost", "--by", "user").out.splitlines()[:-1]] == [
        ["TENANT", "USER"],
        ["(none)", "clerk"],
        ["north", "clerk"],
        ["north", "manager"],
        ["south", "clerk"],
    ]


async def test_sessions_show_a_tenant_only_where_there_is_one(store):
    await chat(store, "plain", None)
    assert command("sessions").out.split()[:2] == ["SESSION", "STATUS"]
    assert "tenant" not in command("sessions", "--json").out + command("cost", "--by", "user", "--json").out

    await chat(store, "n", "north")

    assert [line[:26] for line in command("sessions").out.splitlines()] == [
        "SESSION  TENANT  STATUS   ",
        "n        north   completed",
        "plain            completed",
    ]
    (listed,) = json.loads(command("sessions", "--tenant", "north", "--json").out)
    assert (listed["session"], listed["tenant"]) == ("n", "north")
    assert "The tenant south has no sessions" in command("sessions", "--tenant", "south").err


async def test_prune_removes_only_that_tenants_sessions(store):
    await neighbours(store)
    assert command("erase", "m", "--reason", "On request", "--tenant", "north").code == 0

    rows = command("prune", "--older-than", "0h", "--tenant", "north", "--json").rows

    assert [(row["session"], row["tenant"]) for row in rows] == [("m", "north"), ("n", "north")]
    assert await statuses(store) == {"s": "completed", "plain": "completed"}


@pytest.mark.parametrize("words", [["prune"], ["cost"], ["audit", "export"], ["erase", "--reason", "On request"]])
@pytest.mark.parametrize(("tenant", "message"), [("north", "There is no session s "), ("", "A tenant must be")])
async def test_a_neighbours_session_is_as_none_and_an_empty_tenant_is_not_all(store, words, tenant, message):
    await chat(store, "s", "south")

    done = command(*words, "s", "--tenant", tenant)

    assert (done.code, message in done.err, await statuses(store)) == (2, True, {"s": "completed"})


async def test_the_log_an_approval_the_audit_and_an_import_name_the_tenant(store):
    for tenant in ("north", "south"):
        await manager(store).run("Top up A-17", session=tenant[0], user="clerk", tenant=tenant)
    command("export", "n", "--output", "n.jsonl")

    assert command("log", "n").out.splitlines()[0].endswith(", tenant north")
    assert "Approved q1 for the tenant north." in command("approve", "n", "q1").err
    assert {row["tenant"] for row in command("audit", "export", "--tenant", "south").rows} == {"south"}
    assert "events for the tenant north." in command("import", "n.jsonl", "--session", "again").err


@pytest.mark.slow
async def test_a_run_is_for_a_tenant_and_cannot_go_on_with_anothers_session(store):
    with StrictProvider("Hello.") as server:
        north, south = (
            tierline("run", "Hi", "--session", "s", "--tenant", tenant, *using(server)) for tenant in ("north", "south")
        )

    assert (north.returncode, (await store.summary("s")).tenant, len(server.requests)) == (0, "north", 1)
    assert (south.returncode, "The tenant south has no session s" in south.stderr) == (2, True)
