"""A check reads any store, changes none, and groups what it finds."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.support.deploys import SALE, Warehouse, payment, reserve
from tierline import Agent
from tierline.errors import NotFoundError, UsageError
from tierline.orchestration.deploy_check import report_builder
from tierline.stores import InMemoryStore
from tierline.testing import Scripted, check_deploy

FIXTURES = Path(__file__).parents[2] / "fixtures"
RENAMED = [reserve("hold"), payment()]


def dump(path):
    with closing(sqlite3.connect(path)) as db:
        return list(db.iterdump())


async def test_equal_causes_are_one_finding_and_other_agents_are_counted():
    store = InMemoryStore()
    for number in range(7):
        await Warehouse().agent(SALE, store).session(f"s{number}").run("A-17")
    await Warehouse().agent([payment()], store).session("early").run("A-17")
    await Warehouse().agent([], store).session("done").run("A-17")
    await Warehouse().agent(SALE, store).replace(name="other").run("A-17")

    lines = str(await check_deploy(Warehouse().agent(RENAMED, store))).splitlines()

    assert lines[:2] == ["Would not go on:", "  7 sessions of shop: s0, s1, s2, s3, s4 and others"]
    assert lines[3] == '    To mend it: renamed={"reserve":"hold"}'
    assert lines[-3] == "8 unfinished sessions: 1 would go on, 7 would not."
    assert (
        lines[-1]
        == "The unfinished sessions of other agents were not checked: 1 of other. Each needs an agent of that name."
    )


async def test_a_report_has_a_bounded_number_of_causes_and_ids(monkeypatch):
    monkeypatch.setattr(report_builder, "MAX_CAUSES", 1)
    monkeypatch.setattr(report_builder, "MAX_NAMED_SESSIONS", 2)
    store = InMemoryStore()
    for key in "abcd":
        await Warehouse().agent([reserve(key), payment()], store).session(key).run("A-17")

    report = await check_deploy(Warehouse().agent(RENAMED, store))

    assert [(finding.count, len(finding.sessions)) for finding in report.findings] == [(3, 2), (1, 1)]


async def test_named_sessions_are_the_only_ones_and_must_be_the_agents():
    store = InMemoryStore()
    agent = Warehouse().agent(SALE, store)
    for id in ("a", "b"):
        await agent.session(id).run("A-17")

    assert (await check_deploy(agent, sessions=["a"])).verdicts["goes_on"] == 1
    with pytest.raises(NotFoundError, match="no session c"):
        await check_deploy(agent, sessions=["c"])
    with pytest.raises(UsageError, match="belongs to the agent 'shop'"):
        await check_deploy(Agent(Scripted(), store=store), sessions=["a"])


async def test_no_row_changes(tmp_path):
    path = tmp_path / "shop.db"
    await Warehouse().agent(SALE, path).run("A-17")
    before = dump(path)

    for steps in (SALE, RENAMED, [payment(), reserve()]):
        await check_deploy(Warehouse().agent(steps, path))

    assert dump(path) == before


async def test_a_damaged_journal_is_blocked_and_hides_no_other(tmp_path):
    agent = Warehouse().agent(SALE, tmp_path / "shop.db")
    for id in ("a", "b"):
        await agent.session(id).run("A-17")
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db, db:
        db.execute("UPDATE events SET actor = 'x' WHERE seq = 2 AND session = (SELECT min(id) FROM sessions)")

    report = await check_deploy(agent)

    assert (report.verdicts["goes_on"], report.findings[0].kind, report.findings[0].sessions) == (1, "blocked", ["a"])


async def test_a_store_that_does_not_exist_is_an_error_and_is_not_made(tmp_path):
    with pytest.raises(UsageError, match="There is no store at"):
        await check_deploy(Agent(Scripted(), store=tmp_path / "typo.db"))

    assert list(tmp_path.iterdir()) == []


async def test_the_file_of_an_earlier_release_is_read_and_left_as_it_is(tmp_path):
    path = shutil.copy(FIXTURES / "store-2.db", tmp_path)

    report = await check_deploy(Agent(Scripted(), name="none of them"), store=path)

    assert report.other_agents
    assert Path(path).read_bytes() == (FIXTURES / "store-2.db").read_bytes()


@pytest.mark.slow
async def test_postgres_is_checked_and_not_migrated(postgres_url):
    agent = Warehouse().agent(RENAMED, postgres_url)
    with pytest.raises(UsageError, match="There is no store in"):
        await check_deploy(agent)
    await Warehouse().agent(SALE, postgres_url).run("A-17")
    with psycopg.connect(postgres_url, autocommit=True) as db:
        db.execute("UPDATE tierline.schema_version SET version = 2")

        report = await check_deploy(agent)

        assert report.verdicts["blocked"] == 1
        assert db.execute("SELECT version FROM tierline.schema_version").fetchall() == [(2,)]
