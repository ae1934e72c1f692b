"""With a key and an outside head, any other change to a stored journal fails verification."""

import asyncio
import io
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support.audited_sessions import KEY, completed, manager, sql, waiting
from tierline.core import records as chain
from tierline.core.errors import StoreError, UsageError
from tierline.core.records import GENESIS_HASH, StoredRecord
from tierline.foundation.stores import open_store
from tierline.foundation.stores.sqlite.store import SqliteStore
from tierline.governance.audit.calls import audit_rows
from tierline.governance.audit.heads import JournalHeadsWriter, load_audit_key, read_heads
from tierline.governance.audit.verification import verify_store
from tierline.orchestration.admin.retention import erase_session
from tierline.orchestration.run_request import RunRequest
from tierline.orchestration.session import Session

IDS = ("done", "erased", "fork", "waiting")


class Kept:
    """A store of four sessions, its heads, and a second store to tamper with."""

    async def make(self, folder):
        self.path, self.heads, self.copy = folder / "runs.db", folder / "heads.jsonl", SqliteStore(folder / "copy.db")
        store = open_store(self.path)
        await (await completed(store, "done")).fork(id="fork")
        await completed(store, "erased")
        await erase_session(store, "erased", by="officer", reason="Asked for")
        await waiting(store, "waiting")
        self.journals = {id: list(await store.read(id)) for id in IDS}
        heads = JournalHeadsWriter(KEY.encode(), file := io.BytesIO())
        for id, records in self.journals.items():
            heads.add(id, records[-1])
        heads.end()
        self.heads.write_bytes(file.getvalue())
        return self

    def faults(self, *statements, heads=True):
        with closing(sqlite3.connect(self.path)) as source, closing(sqlite3.connect(self.copy.path)) as db:
            source.backup(db)
            for statement, *values in statements:
                db.execute(statement, values)
            db.commit()
        return asyncio.run(verify_store(self.copy, (), read_heads(KEY.encode(), self.heads) if heads else ())).failures


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    return asyncio.run(Kept().make(tmp_path_factory.mktemp("kept")))


def key(id):
    return f"(SELECT id FROM sessions WHERE name = '{id}')"


def stored(id, records):
    insert = f"INSERT INTO events VALUES ({key(id)},?,?,?,?,?,?,?,?,?)"
    return [(f"DELETE FROM events WHERE session = {key(id)}",), *((insert, *record) for record in records)]


def rebuilt(records):
    """As someone who can write to the store, and knows how the chain is made, would leave them."""
    made, previous = [], GENESIS_HASH
    for seq, record in enumerate(records, 1):
        previous = chain._hash(previous, (seq, *record[1:6]), record.payload, record.salt)
        made.append(record._replace(seq=seq, hash=previous))
    return made


@pytest.mark.slow
def test_an_untouched_store_verifies(kept):
    assert kept.faults(*stored("done", rebuilt(kept.journals["done"]))) == []


@given(st.data(), st.sampled_from(IDS), st.booleans())
def test_with_a_key_and_a_head_any_other_change_to_a_journal_fails(kept, data, id, rebuild):
    original = kept.journals[id]
    records = original.copy()
    for how in data.draw(
        st.lists(st.sampled_from(["edit", "drop", "move", "repeat", "cut", "empty", "swap"]), min_size=1, max_size=3)
    ):
        if not records:
            break
        at, to = (data.draw(st.integers(0, len(records) - 1)) for _ in range(2))
        if how == "edit":
            name = data.draw(st.sampled_from(StoredRecord._fields[1:]))
            kinds = {int: st.integers(0, 2**62), str: st.text(max_size=9)}
            value = data.draw(kinds.get(type(getattr(records[at], name)), st.binary(max_size=33)))
            records[at] = records[at]._replace(**{name: value})
        elif how in ("drop", "move", "repeat"):
            record = records[at] if how == "repeat" else records.pop(at)
            records[to:to] = [] if how == "drop" else [record]
        elif how == "cut":
            del records[at:]
        elif how == "empty":
            records[at:to] = map(StoredRecord.erased, records[at:to])
        else:
            records = kept.journals[data.draw(st.sampled_from(IDS))].copy()
    records = rebuilt(records) if rebuild else [record._replace(seq=seq) for seq, record in enumerate(records, 1)]
    # Only events after the head are beyond it. A fork is its parent and one more, and must still fail as its parent.
    assume(records[: len(original)] != original or records == kept.journals["fork"] != original)

    assert [fault.session for fault in kept.faults(*stored(id, records))] == [id]


@given(
    st.sampled_from(IDS),
    st.integers(1, 20),
    st.sampled_from(StoredRecord._fields[1:]),
    st.sampled_from(["?", "CAST(? AS TEXT)"]),
    st.one_of(st.binary(min_size=1), st.text(min_size=1), st.integers(2, 2**62), st.floats(2, 1e30)),
)
@pytest.mark.slow
def test_a_cell_of_any_type_or_encoding_is_found_at_its_event_without_a_head(kept, id, seq, column, cast, value):
    change = (f"UPDATE events SET {column} = {cast} WHERE session = {key(id)} AND seq = {seq}", value)
    assert [fault[:2] for fault in kept.faults(change, heads=False)] == [(id, seq)]


def test_bytes_that_would_be_hashed_as_the_same_text_are_found(kept):
    change = ("UPDATE events SET path = x'aee9f5' WHERE path = 'run1' AND session = " + key("done"),)
    assert [fault[:2] for fault in kept.faults(change, heads=False)] == [("done", 3)]


def test_only_a_head_shows_a_journal_that_was_cut_rebuilt_or_removed(kept):
    done = kept.journals["done"]
    changes = [
        *stored("done", done[:9]),
        *stored("waiting", rebuilt(record._replace(actor="runtime") for record in kept.journals["waiting"])),
        *stored("fork", []),
        ("DELETE FROM sessions WHERE name = 'fork'",),
    ]
    assert kept.faults(*changes, heads=False) == []
    assert list(map(str, kept.faults(*changes))) == [
        f"Session done: It ends at event 9, and had {len(done)}.",
        f"Session fork: It was removed whole. It had {len(done) + 1} events.",
        f"Session waiting: It was rebuilt or replaced, at or before event {len(kept.journals['waiting'])}.",
    ]


def test_a_session_that_is_hidden_from_the_listing_or_swapped_is_still_found(kept):
    hidden = [
        ("UPDATE sessions SET updated = NULL",),
        (f"DELETE FROM events WHERE seq = 4 AND session = {key('done')}",),
    ]
    assert list(map(str, kept.faults(*hidden, *stored("waiting", kept.journals["fork"]), heads=False))) == [
        "Session done: Event 4 was removed.",
        "Session waiting: Its events are those of session fork.",
    ]


def test_an_erasure_whose_event_was_taken_away_fails(kept):
    faults = kept.faults(*stored("erased", kept.journals["erased"][:-1]), heads=False)
    assert list(map(str, faults)) == ["Session erased: Event 1 was emptied, and no erasure accounts for that."]


async def test_a_head_stays_good_when_its_session_goes_on_and_is_erased(tmp_path):
    kept = await Kept().make(tmp_path)
    store = open_store(kept.path)
    await (await waiting(store, "new")).cancel()
    await erase_session(store, "done", by="officer", reason="Too old")
    await manager(store).run("Again", session="fork")

    report = await verify_store(store, (), read_heads(KEY.encode(), kept.heads))

    assert (report.failures, report.sessions, report.heads, report.grown) == ([], 5, 4, 2)
    assert [(one.session, one.actor) for one in report.erased] == [("done", "officer"), ("erased", "officer")]
    assert sql(kept.path, "SELECT count(*) FROM events") == [(report.events,)]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=8).filter(lambda order: order != list(range(6))))
def test_no_head_can_be_left_out_repeated_or_moved(kept, order):
    lines = kept.heads.read_text().splitlines(keepends=True)
    (changed := kept.heads.with_name("changed")).write_text("".join(lines[at] for at in order))
    with pytest.raises((StoreError, UsageError)):
        list(read_heads(KEY.encode(), changed))


def test_heads_need_their_key_and_cannot_be_edited(kept, tmp_path):
    with pytest.raises(StoreError, match=r"Line 1 .* The key is another"):
        list(read_heads(b"another key, just as long", kept.heads))
    (tmp_path / "edited").write_text(kept.heads.read_text().replace('"fork"', '"done"'))
    with pytest.raises(StoreError, match=r"Line 4 .* The file was changed"):
        list(read_heads(KEY.encode(), tmp_path / "edited"))


def test_heads_and_their_key_survive_an_editor(kept, tmp_path):
    (tmp_path / "key").write_bytes(f"\ufeff{KEY}\r\n".encode())
    (tmp_path / "heads").write_bytes(b"\xef\xbb\xbf" + kept.heads.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert tuple(head.session for head in read_heads(load_audit_key(tmp_path / "key"), tmp_path / "heads")) == IDS


def test_heads_of_the_first_format_are_still_read():
    heads = read_heads(KEY.encode(), Path(__file__).parents[2] / "fixtures/heads-1.jsonl")
    assert [head.session for head in heads] == ["restock"]


async def test_a_row_names_the_client_that_called_and_the_roles_of_the_approver(tmp_path):
    store = open_store(tmp_path / "runs.db")
    served = Session(
        RunRequest(store, "served", (agent := manager(store)).spec, agent.budget, origin={"client": "mcp:desk"})
    )
    await served.run("Top up A-17")
    await served.answer("q1", approve=True, by="approver", roles=["finance"])
    await served.resume()
    found = [(row.tool, row.client, row.approver_roles) for row in audit_rows("served", await store.read("served"))]
    assert found == [("stock", "mcp:desk", None), ("buyer", "mcp:desk", None), ("order", "mcp:desk", ["finance"])]
