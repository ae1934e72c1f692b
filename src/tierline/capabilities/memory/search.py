"""Ranks one user's notes for a query, by keywords and by embeddings.

A vector is a cache: a note gets one when a search first finds it without. The keyword index lasts for one query. A
lasting index would keep the words of forgotten notes, and would let one user's notes weigh on another's ranking.
Since it knows the query, this index can afford pairs of characters, which a stored full-text index would have to
keep.
"""

import operator
import re
import sqlite3
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import closing

from tierline.core.memory import MemoryNote, MemoryStore
from tierline.foundation.search.embeddings import Embedder
from tierline.foundation.search.embeddings.embedder import DEFAULT_BATCH_SIZE
from tierline.foundation.search.hybrid import hybrid_scores, unit_vector

MAX_WORDS = 100  # Of a query. The rest are not searched for.
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, in which spaces do not mark off words.
_UNSPACED_SCRIPTS = re.compile(
    r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff]+"
)
_TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'"


async def note_similarities(
    store: MemoryStore, user: str | None, notes: Sequence[MemoryNote], query: str, embedder: Embedder
) -> Mapping[int, float]:
    (vector,) = map(unit_vector, await embedder.embed([query]))
    vector_space = f"{embedder.name} {len(vector)}"
    found = await store.cosines(user, vector_space, vector)
    if not (missing := [note for note in notes if note.number not in found]):
        return found
    # Each batch is stored at once, so that a failure wastes no earlier one.
    for start in range(0, len(missing), DEFAULT_BATCH_SIZE):
        batch = missing[start : start + DEFAULT_BATCH_SIZE]
        vectors = map(unit_vector, await embedder.embed(note.text for note in batch))
        numbers = [note.number for note in batch]
        await store.keep_vectors(user, vector_space, dict(zip(numbers, vectors, strict=True)))
    return await store.cosines(user, vector_space, vector)


def rank_notes(
    notes: Sequence[MemoryNote], query: str, cosines: Mapping[int, float] | None = None
) -> Sequence[MemoryNote]:
    """The notes that share a word with `query` or are near it by their numbers' `cosines`, the best first.

    Ties keep their order, as do all if it has no words. The best by keywords is first or second, since to an embedder
    a code or a rare name means little.
    """
    spaced = _UNSPACED_SCRIPTS.sub(lambda run: " ".join(["", *_character_ngrams(run[0]), ""]), _normalize_words(query))
    if not (wanted := dict.fromkeys(spaced.split()[:MAX_WORDS])):
        return notes

    def matching(run: re.Match[str]) -> str:
        """Only the pieces that can match: a long note has thousands, which would take seconds to index."""
        return " ".join(["", *filter(wanted.__contains__, _character_ngrams(run[0])), ""])

    texts = (_UNSPACED_SCRIPTS.sub(matching, _normalize_words(note.text)) for note in notes)
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute(f"CREATE VIRTUAL TABLE notes USING fts5 (text, content = '', tokenize = \"{_TOKENIZER}\")")
        db.executemany("INSERT INTO notes (rowid, text) VALUES (?, ?)", enumerate(texts))
        any_word = " OR ".join(f'"{word}"' for word in wanted)  # No word holds a quote, so none can be syntax.
        search = "SELECT rowid, -bm25(notes) FROM notes WHERE notes MATCH ? ORDER BY 2 DESC, rowid"
        found = db.execute(search, (any_word,)).fetchall()
    near = {index: cosines.get(note.number, 0.0) for index, note in enumerate(notes)} if cosines else {}
    scores = hybrid_scores(dict(found), near)
    order = sorted(scores, key=lambda index: (-scores[index], index))
    exact = [index for index, _ in found[:1]]
    return [notes[index] for index in dict.fromkeys([*order[:1], *exact, *order])]


def has_words(query: str) -> bool:
    return bool(_normalize_words(query).split())


def _normalize_words(text: str) -> str:
    """Only the letters and digits of `text`, with spaces for the rest."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return text.translate({ord(mark): " " for mark in set(text) if unicodedata.category(mark)[0] not in "LNM"})


def _character_ngrams(run: str) -> list[str]:
    """Without a dictionary, each pair of characters may be a word, and so may each character."""
    return [*map(operator.add, run, run[1:]), *run]
