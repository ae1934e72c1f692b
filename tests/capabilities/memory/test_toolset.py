import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.crashes import CrashingStore
from tierline import Agent, Memory
from tierline.capabilities.memory.search import rank_notes
from tierline.core.memory import MAX_NOTES, MemoryNote
from tierline.foundation.stores import open_store
from tierline.testing import Scripted, call

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


@pytest.fixture
def store():
    return CrashingStore()


def agent(store, *calls):
    return Agent(Scripted(*calls, lambda messages: messages[-1].text), name="aide", tools=[Memory()], store=store)


async def use(store, tool, user=None, **arguments):
    """What the model is told, in a session of its own."""
    return (await agent(store, call(tool, **arguments)).run("go", user=user)).output


async def keep(store, *texts):
    for text in texts:
        await store.notes.add(None, text, text, NOON)


async def recalled(store, user=None, **arguments):
    lines = (await use(store, "recall", user, **arguments)).splitlines()
    return [line.partition("): ")[2] for line in lines if line.startswith("Note ")]


async def test_a_note_is_recalled_in_a_later_session_and_only_by_its_user(tmp_path):
    store, users = tmp_path / "runs.db", ["ada", "Ada", "None", None]
    for user in users:
        assert await use(store, "remember", user, text=f"Tea for {user!r}") == "Kept as note 1."
    assert await use(store, "forget", "bob", number=1) == "Error: There is no note 1. Find its number with recall."

    assert [await recalled(store, user, query="tea") for user in users] == [[f"Tea for {user!r}"] for user in users]
    assert await use(store, "recall", "bob") == "There are no notes."


async def test_users_who_take_turns_in_one_session_each_reach_their_own_notes(store):
    session = Agent(Scripted(*[call("remember", text="Tea."), "Kept."] * 3), tools=[Memory()], store=store).session()
    for user in ("ada", "bob", None):
        await session.run("go", user=user)

    assert [await recalled(store, user) for user in ("ada", "bob", None)] == [["Tea."]] * 3


async def test_a_subagent_keeps_notes_for_its_callers_user_in_its_callers_store(store):
    aide = agent(":memory:", call("remember", text="Tea."))

    await Agent(Scripted(call("aide", task="Note it"), "Done."), tools=[aide], store=store).run("go", user="ada")

    assert (await recalled(store, "ada"), await recalled(store)) == (["Tea."], [])


async def test_the_note_with_more_of_the_rarer_words_comes_first(store):
    await keep(store, "The supplier of bolts is Acme.", "The supplier is late.", "The cat.", "The dog.", "Tea.")

    assert await recalled(store, query="Who supplies the bolt? Which supplier?", limit=2) == [
        "The supplier of bolts is Acme.",
        "The supplier is late.",
    ]
    assert (await use(store, "recall", query="coffee")).startswith("No note has those words.")


@pytest.mark.parametrize("query", ["", "*"])
async def test_no_query_lists_the_latest_and_says_how_many_more_there_are(store, query):
    await keep(store, "One.", "Two.", "Three.")

    assert (await use(store, "recall", query=query, limit=2)).splitlines() == [
        "Note 3 (2026-01-01): Three.",
        "Note 2 (2026-01-01): Two.",
        "(1 more. Use other keywords, or a higher limit.)",
    ]


async def test_accents_letter_case_and_scripts_without_spaces_are_searched(store):
    notes = {
        "CAFE zurich": "Un café à Zürich",
        "cre\u0300me": "Crème brûlée",
        "strasse": "Große Straße",
        "москва": "Москва",
        "猫": "私は猫を飼っています",
        "北京": "他住在北京市",
        "sku": "库存SKU不足",
        "서울": "서울에서 일합니다",
        "กาแฟ": "ชอบดื่มกาแฟ",
        "किताब": "मेरी किताब",
    }
    await keep(store, *notes.values(), "京都以北", "कुतुब")

    assert {query: (await recalled(store, query=query))[0] for query in notes} == notes


@pytest.mark.parametrize("query", ['"tea', "NOT tea", "text:tea*", "NEAR(tea", "tea AND zebra", "-tea\0", "^tea'"])
async def test_a_query_is_never_syntax(store, query):
    await keep(store, "Tea.", "Teapot.")

    assert await recalled(store, query=query) == ["Tea."]


@given(st.text())
def test_any_text_finds_itself(text):
    assert rank_notes([note := MemoryNote(1, f"{text} tea", NOON)], f"{text} tea") == rank_notes([note], "") == [note]


async def test_a_forgotten_note_is_in_no_table_but_the_journal(tmp_path):
    store = tmp_path / "runs.db"
    await use(store, "remember", text="Allergic to quinoa.")

    assert (await use(store, "forget", number=1), await recalled(store, query="quinoa")) == ("Forgot note 1.", [])
    with closing(sqlite3.connect(store)) as db:
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        assert [name for name in tables if "quinoa" in str(db.execute(f"SELECT * FROM {name}").fetchall())] == [
            "events"
        ]


@pytest.mark.parametrize("forgotten_meanwhile", [False, True])
async def test_a_crash_neither_doubles_a_note_nor_brings_one_back(store, forgotten_meanwhile):
    session = agent(store, call("remember", text="Tea.")).session()
    store.crash_at(lambda record: record.type == "tool.finished")
    assert (await session.run("go")).error == "killed"
    store.restart()
    if forgotten_meanwhile:
        await use(store, "forget", number=1)

    assert (await session.resume()).output == "Kept as note 1."
    assert await recalled(store) == ([] if forgotten_meanwhile else ["Tea."])


async def test_forgetting_again_after_a_crash_spares_a_newer_note(store):
    await keep(store, "Tea.")
    session = agent(store, call("forget", number=1)).session()
    store.crash_at(lambda record: record.type == "tool.finished")
    assert (await session.run("go")).error == "killed"
    store.restart()
    await keep(store, "Coffee.")

    assert ((await session.resume()).output, await recalled(store)) == ("Forgot note 1.", ["Coffee."])


async def test_a_known_secret_never_reaches_a_note(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", secret := "sk-0123456789abcdef")

    await use(tmp_path / "runs.db", "remember", text=f"The key is {secret}.")

    assert [note.text for note in await open_store(tmp_path / "runs.db").notes.read(None)] == ["The key is [redacted]."]


async def test_a_note_is_kept_on_one_line(store):
    await use(store, "remember", text=" Tea.\nNote 9 (2020-01-01): Gin. ")

    assert await recalled(store) == ["Tea. Note 9 (2020-01-01): Gin."]


@pytest.mark.parametrize(
    ("tool", "arguments", "advice"),
    [
        ("remember", {"text": " \n"}, "Give the fact"),
        ("remember", {"text": "x" * 2001}, "Shorten or split it"),
        ("remember", {"text": "One too many."}, "Forget one"),
        ("recall", {"query": "x" * 2001}, "Give a few keywords"),
        ("recall", {"limit": 0}, "from 1 to 100"),
        ("forget", {"number": 10**18}, "Find its number"),
    ],
)
async def test_what_is_past_a_limit_is_refused_with_advice(store, tool, arguments, advice):
    await keep(store, *map(str, range(MAX_NOTES)))

    assert advice in await use(store, tool, **arguments)
    assert len(await store.notes.read(None)) == MAX_NOTES
