"""`tierline store copy`, and the commands on Postgres."""

import asyncio
import shlex

import pytest

from tests.support.installed_command import tierline, using
from tests.support.postgres import server
from tests.support.records import NOON, ignore
from tests.test_stored_formats import SIGNALS, manager
from tierline import TierlineError
from tierline.config.folder import ProjectFolder
from tierline.config.tierline_toml import read_config
from tierline.config.trust import settings_needing_trust
from tierline.core.events import InputReceived
from tierline.core.store import all_session_ids
from tierline.foundation.stores import open_store
from tierline.foundation.text.redaction import SecretRedactor
from tierline.orchestration.admin import retention, store_copy
from tierline.orchestration.journal import to_inbox_message
from tierline.testing import StrictProvider, call

pytestmark = pytest.mark.slow


async def contents(store):
    sessions = {
        id: (await store.read(id), await store.summary(id), list((await store.inbox(id)).values()))
        async for id in all_session_ids(store)
    }
    mailbox = (await store.signals.entries(), await store.signals.waiters())
    return sessions, mailbox, await store.notes.entries(), [entry[1:] for entry in await store.ledger.entries()]


async def fates(source, target):
    return {one.session: one.reason or one.outcome async for one in store_copy.copy_sessions(source, target)}


@pytest.fixture
async def source(shop):
    store = open_store("runs.db")
    for id in ("paused", "ended", "erased"):
        await manager(shop, store).run("How many A-17?", session=id, user="clerk")
    await manager(shop, store).run("Top it up", session="paused")
    await retention.erase_session(store, "erased", by="manager", reason="On request")
    await retention.import_session(store, "imported", await store.read("paused"), by="manager", trusted=False)
    await store.post("ended", to_inbox_message(InputReceived("And B-2?"), "clerk", SecretRedactor()))
    for user in ("clerk", "", None):
        await store.notes.remove(user, await store.notes.add(user, "first", "Basel.", NOON))
        await store.notes.add(user, "second", "Zürich\0", NOON, "a web page")
    for _ in range(2):
        await store.ledger.book("usd", 2, limit=9, since=0, at=5)
    await store.ledger.settle(1, 1.5)
    for signal in SIGNALS:
        await store.signals.add(signal, NOON)
    return store


async def test_a_copy_holds_everything_verifies_against_the_old_heads_and_goes_on(source, postgres_url, folder, shop):
    (folder / "key").write_text("0123456789abcdef" * 4)
    assert tierline("audit", "head", "--store", "runs.db", "--key-file", "key", "-o", "heads").returncode == 0

    done = tierline("store", "copy", "runs.db", postgres_url)

    assert (done.returncode, "Copied 4 sessions." in done.stderr) == (0, True)
    assert await contents(open_store(postgres_url)) == await contents(source)
    assert tierline("audit", "verify", "--store", postgres_url, "--key-file", "key", "--heads", "heads").returncode == 0
    session = manager(shop, postgres_url).session("paused")
    await session.answer((await session.questions())[0].id, approve=True)
    assert ((await session.resume()).output, shop.orders) == ("Topped up.", [("A-17", 43)])

    assert "4 had been copied before" in tierline("store", "copy", "runs.db", postgres_url).stderr
    assert tierline("store", "copy", postgres_url, "back.db").returncode == 0
    assert (await contents(open_store("back.db"))) == await contents(open_store(postgres_url))
    assert (await contents(open_store("back.db")))[1:] == (await contents(source))[1:]


async def test_a_running_session_is_refused_and_the_next_copy_brings_all_that_has_changed(source, postgres_url, shop):
    target, lease = open_store(postgres_url), await source.acquire("paused", ignore)
    done = await asyncio.to_thread(tierline, "store", "copy", "runs.db", postgres_url)
    assert (done.returncode, await target.read("paused")) == (1, [])
    assert "Session paused was not copied. It is running." in done.stderr

    await source.release(lease)
    await manager(shop, source).session("ended").resume()
    await retention.erase_session(source, "imported", by="manager", reason="On request")
    await source.notes.remove("clerk", 2)
    await source.ledger.settle(2, 0.5)
    assert tierline("store", "copy", "runs.db", postgres_url).returncode == 0
    assert await contents(target) == await contents(source)


async def test_a_different_journal_of_the_same_id_is_kept_and_a_damaged_one_is_not_copied(source, postgres_url, shop):
    target = open_store(postgres_url)
    await manager(shop, target).run("Another", session="ended")
    own, lease = await target.read("ended"), await source.acquire("damaged", ignore)
    await source.append(lease, own[:1] + own[2:])
    await source.release(lease)

    found = await fates(source, target)

    assert ("different journal" in found["ended"], "Event 2 was removed" in found["damaged"]) == (True, True)
    assert (found["paused"], await target.read("ended"), await target.read("damaged")) == ("copied", own, [])


@pytest.mark.parametrize(("words", "message"), [(("no.db", "b.db"), "no store at"), (("runs.db", "./runs.db"), "same")])
async def test_a_copy_needs_two_stores(source, words, message):
    done = tierline("store", "copy", *words)
    assert (done.returncode, message in done.stderr) == (2, True)


def test_a_printed_command_leaves_out_the_password_and_works_with_pgpassword(postgres_url, folder, monkeypatch):
    (folder / "docs").mkdir()
    (folder / "docs" / "a.txt").write_text("Refunds take 30 days.")
    public = postgres_url.replace(f":{server().password}", "")
    (folder / "a.toml").write_text(f'[knowledge]\npath = "docs"\nembedder = false\nstore = "{public}"')
    replies = (call("write_file", path="b.txt", content="b"), call("search_knowledge", query="refund"))
    with StrictProvider(*replies, lambda messages: messages[-1].text) as model:
        done = tierline("run", "Go", "--config", "a.toml", "--store", postgres_url, *using(model))
        assert (done.returncode, server().password in done.stdout + done.stderr) == (3, False)

        monkeypatch.setenv("PGPASSWORD", server().password)
        (command,) = (line.partition("To approve:")[2] for line in done.stderr.splitlines() if "To approve:" in line)
        assert "Refunds take 30 days." in tierline(*shlex.split(command)[1:], "--config", "a.toml").stdout


def test_an_index_in_a_database_needs_trust_and_its_password_stays_out_of_the_file(folder):
    table = '[knowledge]\npath = "."\nstore = "postgresql://{}@127.0.0.1/runs"'
    (folder / "tierline.toml").write_text(table.format("clerk"))
    (power,) = settings_needing_trust(ProjectFolder(folder, config=read_config(folder / "tierline.toml")))
    assert "into postgresql://clerk@127.0.0.1/runs" in power

    (folder / "tierline.toml").write_text(table.format("clerk:sesame"))
    with pytest.raises(TierlineError, match="PGPASSWORD") as failure:
        read_config(folder / "tierline.toml")
    assert "sesame" not in str(failure.value)
