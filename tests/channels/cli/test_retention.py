import asyncio
import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.support.audited_sessions import KEY, command, completed, manager, sql, waiting
from tests.support.installed_command import at_terminal
from tests.support.shop import Stall
from tierline import Agent, TierlineError
from tierline.coding.project import CodingProject
from tierline.coding.session import CodingSession
from tierline.core.events import QuestionAnswered
from tierline.core.records import make_record, with_envelope
from tierline.core.store import InboxMessage, all_session_ids
from tierline.foundation.stores import archive, open_store
from tierline.foundation.stores.sqlite import database_file
from tierline.orchestration.admin.retention import FINISHED_STATUSES, prune_sessions
from tierline.testing import Scripted, StrictProvider, call

PRIVATE = "patient-4711"


@pytest.fixture(autouse=True)
def store(folder, own_environment, monkeypatch):
    monkeypatch.setenv("TIERLINE_STORE", str(folder / "runs.db"))
    monkeypatch.setenv("TIERLINE_AUDIT_KEY", KEY)
    return folder / "runs.db"


def on_disk(store):
    return b"".join(path.read_bytes() for path in store.parent.glob(f"{store.name}*"))


async def ids(store):
    return [id async for id in all_session_ids(open_store(store))]


async def test_erasing_leaves_no_byte_of_the_content_and_earlier_heads_still_verify(store):
    opened = open_store(store)  # Kept open, as by a server, so that SQLite does not tidy up on closing.
    with opened._connection as db:
        db.execute("PRAGMA secure_delete = OFF")  # As in most builds.
    session = await waiting(opened, "s", sku=PRIVATE + " and more" * 2000)
    await session.send(PRIVATE)
    await opened.post("s", InboxMessage("input.received", 1, "user", b'{"text":"%s"}' % PRIVATE.encode()))
    other = await (await completed(opened, "other")).events()
    command("audit", "head", "-o", "heads")
    assert PRIVATE.encode() in on_disk(store)

    assert command("erase", "s", "--reason", "Request 12", "--by", "officer").code == 0

    assert PRIVATE.encode() not in on_disk(store)
    code, out, _ = command("audit", "verify", "--heads", "heads")
    assert (code, "erased by officer" in out, "Request 12" in out) == (0, True, True)
    assert await manager(opened).session("other").events() == other


async def test_an_erased_session_says_so_to_every_command_and_is_still_listed_and_audited(store):
    session = await completed(store, "s")
    command("erase", "s", "--reason", "Request 12", "--by", "officer")
    records = await open_store(store).read("s")

    commands = "resume s,run Again --session s,--session s,approve s q1,answer s q1 x,cancel s,fork s --at 3,rewind s"
    for words in commands.split(","):
        code, _, err = command(*words.split())
        assert (code, "Session s was erased by officer" in err) == (2, True), words
    for attempt in (session.run("Again"), session.send("Hello"), session.result(), session.fork()):
        with pytest.raises(TierlineError, match=r"erased by officer .*Request 12"):
            await attempt

    assert [(row["status"], row["goal"]) for row in command("sessions", "--json").rows[0]] == [("erased", "")]
    *_, order = command("audit", "export").rows
    assert [order[name] for name in ("erased", "approver", "tool", "arguments")] == [True, "approver", None, None]
    assert "by officer" in command("erase", "s", "--reason", "Twice").err
    assert await open_store(store).read("s") == records


async def test_an_erasure_that_a_reader_holds_up_says_so_and_can_be_finished(store, monkeypatch):
    opened = open_store(store)
    await completed(opened, "s", sku=PRIVATE)
    monkeypatch.setattr(database_file, "BUSY_SECONDS", 0.01)
    with closing(sqlite3.connect(store, isolation_level=None)) as reader:
        reader.execute("BEGIN").execute("SELECT count(*) FROM events").fetchall()
        code, _, err = command("erase", "s", "--reason", "Asked")
        assert (code, "still in its files" in err) == (2, True)

    assert (command("erase", "s", "--reason", "Asked").code, PRIVATE.encode() in on_disk(store)) == (0, False)


async def test_a_running_session_is_neither_erased_nor_pruned_unless_told(store):
    stall = Stall()
    running = asyncio.create_task(
        Agent(Scripted(call("stall")), tools=[stall.tool], store=store).run("Go", session="s")
    )
    await stall.entered.wait()

    assert "already running" in command("erase", "s", "--reason", "Asked").err
    assert (command("prune", "s", "--status", "interrupted").out, await ids(store)) == ("", ["s"])
    command("prune", "s", "--status", "running")
    stall.release.set()

    assert ((await running).status, await ids(store)) == ("failed", [])


async def test_erasing_cannot_put_damage_on_the_record(store):
    await completed(store, "s")
    salt = (await open_store(store).read("s"))[4].erased().salt
    sql(store, "UPDATE events SET payload = NULL, salt = ? WHERE seq = 5", salt)

    assert "Event 5 was emptied" in command("erase", "s", "--reason", "Cover up").err
    assert (command("prune", "--older-than", "0d").out, command("audit", "verify").code) == ("", 1)
    assert (command("prune", "s", "--status", "damaged").code, await ids(store)) == (0, [])


async def test_an_import_can_be_read_and_audited_and_runs_nothing_that_it_says_was_approved(store, shop):
    session = await waiting(store, "s")
    await session.answer("q1", approve=True)
    command("export", "s", "-o", "s.jsonl")
    command("audit", "head", "-o", "heads")

    assert command("import", "s.jsonl", "--store", "other.db", "--by", "auditor")[:2] == (0, "s\n")

    there = manager("other.db", shop).session("s")
    *events, last = await there.events()
    assert (events, last.actor) == (await session.events(), "auditor")
    for words in (["audit", "export"], ["cost"]):
        assert command(*words, "--store", "other.db") == command(*words)
    assert command("audit", "verify", "--heads", "heads", "--store", "other.db").code == 0
    for attempt in (there.resume(), there.run("Again"), there.fork(at=5), there.answer("q1", approve=True)):
        with pytest.raises(TierlineError, match="imported to be read"):
            await attempt
    assert (shop.orders, "--trust" in command("resume", "s", "--store", "other.db").err) == ([], True)


async def test_a_trusted_import_goes_on_once_its_approval_is_given_again(store, shop):
    await (await waiting(store, "s")).answer("q1", approve=True)
    command("export", "s", "-o", "s.jsonl")
    command("import", "s.jsonl", "--trust", "--store", "other.db")
    there = manager("other.db", shop).session("s")

    assert ((await there.resume()).status, shop.orders) == ("waiting", [])
    await there.answer("q1", approve=True)
    assert ((await there.resume()).status, shop.orders) == ("completed", [("A-17", 43)])


def test_continuing_passes_over_imported_and_erased_sessions(store, monkeypatch):
    with StrictProvider("Hello.") as server:
        for id in ("first", "second"):
            command("run", "Hi", "--session", id, "--model", "openai-chat:strict", "--base-url", server.base_url)
    command("export", "second", "-o", "s.jsonl")
    assert [
        command("import", "s.jsonl", "--session", "third").code,
        command("erase", "second", "--reason", "x").code,
    ] == [0, 0]

    opened = asyncio.run(CodingSession.open(CodingProject(lambda *_: False), open_store(store), latest=True))

    assert opened.session.id == "first"


async def test_nothing_is_overwritten_and_a_damaged_file_adds_nothing(store):
    await completed(store, "s")
    command("export", "s", "-o", "s.jsonl")
    records, exported = await open_store(store).read("s"), Path("s.jsonl").read_text()
    Path("edited.jsonl").write_text(exported.replace('"approver"', '"boss"'))

    assert (command("export", "s").out, Path("s.jsonl").stat().st_mode & 0o77) == (exported, 0)
    assert "already exists" in command("audit", "export", "-o", "s.jsonl").err
    assert "already a session s" in command("import", "s.jsonl").err
    assert "was changed" in command("import", "edited.jsonl", "--session", "t").err
    assert (command("audit", "export", "none", "-o", "none.csv").code, Path("none.csv").exists()) == (2, False)
    assert (await ids(store), await open_store(store).read("s")) == (["s"], records)
    assert Path("s.jsonl").read_text() == exported


async def test_a_file_that_verifies_but_is_no_run_is_refused(store):
    answer = with_envelope(QuestionAnswered("q1", approve=True), 2, datetime.now(UTC), "run1/turn1/call0", "boss")
    await completed(memory := open_store(":memory:"), "s")
    first, *_ = await memory.read("s")
    with Path("s.jsonl").open("wb") as file:
        archive.write_archive("s", [first, make_record(answer, b'{"id":"q1","approve":true}', first.hash)], file)

    assert ("Event 2 of the file does not follow" in command("import", "s.jsonl").err, await ids(store)) == (True, [])


@pytest.mark.slow
async def test_at_a_terminal_erasing_asks_first(store):
    await completed(store, "s")
    with at_terminal("erase", "s", "--reason", "Asked") as terminal:
        terminal.expect("cannot be undone")
        terminal.sendline("")
        terminal.read()
    assert (terminal.exitstatus, (await manager(store).session("s").result()).status) == (130, "completed")


async def test_an_erased_session_is_exported_and_imported_as_one(store):
    await completed(store, "s")
    command("erase", "s", "--reason", "Asked")
    command("export", "s", "-o", "s.jsonl")

    assert "another id" in command("import", "s.jsonl", "--session", "t").err
    assert command("import", "s.jsonl", "--trust", "--store", "other.db").code == 0
    assert await open_store("other.db").read("s") == await open_store(store).read("s")


async def test_pruning_removes_what_has_ended_and_gives_the_space_back(store):
    opened = open_store(store)
    await completed(opened, "done", sku=PRIVATE * 20_000)
    await (await waiting(opened, "cancelled")).cancel()
    await (await waiting(opened, "waiting")).fork(at=5, id="interrupted")
    size = len(on_disk(store))

    assert command("prune", "--older-than", "1h")[1:] == ("", "Removed 0 sessions.\n")
    planned = command("prune", "--older-than", "0d", "--dry-run", "--json").rows
    assert ([row["session"] for row in planned], len(await ids(store))) == (["cancelled", "done"], 4)
    assert command("prune", "--older-than", "0d", "--json").rows == planned

    assert (await ids(store), command("audit", "verify").code) == (["interrupted", "waiting"], 0)
    assert (PRIVATE.encode() in on_disk(store), len(on_disk(store)) < size / 10) == (False, True)
    assert "Kept 1" in command("prune", "waiting").err
    command("prune", "waiting", "--status", "waiting")
    assert await ids(store) == ["interrupted"]


async def test_age_is_counted_from_the_last_event():
    store = open_store(":memory:")
    await completed(store, "old")
    used = await completed(store, "used")
    before = datetime.now(UTC) + timedelta(microseconds=1)
    await used.send("One more thing")
    assert [one.session async for one in prune_sessions(store, (), FINISHED_STATUSES, before)] == ["old"]


@pytest.mark.parametrize("words", ["", "--older-than 30", "--older-than -1d", "--older-than 99999w", "s nobody"])
async def test_a_prune_that_is_not_clear_removes_nothing(store, words):
    await completed(store, "s")
    assert (command("prune", *words.split()).code, await ids(store)) == (2, ["s"])


async def test_erasing_names_the_forks_that_still_have_a_copy(store):
    await (await (await completed(store, "s")).fork(id="child")).fork(id="grandchild")
    await (await completed(store, "other")).fork(id="unrelated")

    def named(id):
        return re.findall(r"Session (\w+) was forked", command("erase", id, "--reason", "Asked").err)

    assert [named("s"), named("child"), named("s")] == [["child", "grandchild"], ["grandchild"], ["grandchild"]]
