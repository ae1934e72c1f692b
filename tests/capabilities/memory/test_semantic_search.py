import pytest

from tests.support.embeddings import Words
from tests.support.records import NOON
from tierline import Agent, Memory, ModelError
from tierline.capabilities.memory.search import rank_notes
from tierline.core.memory import MemoryNote
from tierline.foundation.search.embeddings.embedder import DEFAULT_BATCH_SIZE
from tierline.foundation.stores import open_store
from tierline.testing import Scripted, call


class Synonyms(Words):
    async def embed(self, texts):
        return await super().embed([text.replace("beverage", "tea") for text in texts])


@pytest.fixture(params=["sqlite", pytest.param("pgvector", marks=pytest.mark.slow)])
def store(request, tmp_path):
    return open_store(tmp_path / "runs.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url"))


async def keep(store, *texts, user="ada"):
    for text in texts:
        await store.notes.add(user, text, text, NOON)


async def recall(store, embedder, query):
    model = Scripted(call("recall", query=query), lambda messages: messages[-1].text)
    result = await Agent(model, tools=[Memory(embedder=embedder)], store=store).run("go", user="ada")
    return [line.rpartition("): ")[2] for line in result.output.splitlines()]


async def test_a_note_is_found_by_meaning_or_by_a_keyword_and_only_by_its_user(store):
    await keep(store, "Green tea.", "Two cats.", "Sells bolts.", "...")
    await keep(store, "Black tea.", user="bob")
    embedder = Synonyms()

    assert await recall(store, embedder, "beverage cat") == ["Green tea.", "Two cats."]
    assert "Black tea." not in embedder.seen
    assert (await recall(store, embedder, "zebra"))[0].startswith("No note")


async def test_a_note_is_embedded_once_for_each_embedder_and_a_listing_embeds_nothing(store):
    await keep(store, "Green tea.")
    first, narrower = Synonyms(), Synonyms(width=64)
    await recall(store, first, "tea")
    await keep(store, "Two cats.")
    await recall(store, first, "cats")

    assert await recall(store, first, " * ") == ["Two cats.", "Green tea."]
    assert first.seen == ["tea", "Green tea.", "cats", "Two cats."]
    assert await recall(store, narrower, "beverage") == ["Green tea."]


async def test_an_embedder_that_fails_gives_an_error_and_what_it_had_made_is_kept(store):
    class Rationed(Synonyms):
        async def embed(self, texts):
            if len(self.seen) > DEFAULT_BATCH_SIZE:
                raise ModelError("The embedder is down.")
            return await super().embed(texts)

    await keep(store, "Green tea.", *["Bolts" + "!" * n for n in range(DEFAULT_BATCH_SIZE)])

    assert "The embedder is down." in (await recall(store, Rationed(), "tea"))[0]
    assert await recall(store, again := Rationed(), "beverage") == ["Green tea."]
    assert again.seen == ["tea", "Green tea."]


def test_the_best_match_by_keywords_is_not_buried_under_notes_that_are_nearer():
    orders = [MemoryNote(n, f"Order {41000 + n} was shipped.", NOON) for n in range(1, 16)]
    dinner = MemoryNote(16, "The booking for dinner is 88213.", NOON)

    found = rank_notes([*orders, dinner], "88213", {note.number: 0.3 for note in orders} | {16: 0.06})

    assert found == [orders[0], dinner, *orders[1:]]


@pytest.mark.model
async def test_real_embeddings_find_a_note_by_meaning_and_by_code(store):
    notes = {
        "food intolerance": "Allergic to peanuts.",
        "Which pets does the user have?": "Owns two cats and a dog.",
        "ZX-4410": "Reorders ZX-4410 each month.",
        "Where is the user's home?": "Lives in Lisbon.",
    }
    await keep(store, *notes.values(), "The invoice is due on Friday.")

    assert {query: (await recall(store, "local", query))[0] for query in notes} == notes
