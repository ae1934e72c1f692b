"""The search index that ranks tools for a query. Without a working embedder it falls back to keywords."""

import functools
import logging
import math
import re
import sqlite3
import time
from array import array
from collections.abc import Iterable, Sequence
from contextlib import closing
from weakref import WeakKeyDictionary

from tierline.core.errors import TierlineError, UsageError
from tierline.core.messages import ToolSpec
from tierline.foundation.search.embeddings import Embedder
from tierline.foundation.search.full_text import TOKENIZER, fts_query, indexable_text, split_identifier
from tierline.foundation.search.hybrid import unit_vector
from tierline.foundation.system.concurrency import LoopLocalLock, run_in_thread

MAX_TEXT = 2000  # Characters of a query, a description or a tool's parameters that count.
MAX_CLAUSES = 8
MAX_CACHED = 20_000  # Vectors for one embedder. The oldest go first.
RETRY_SECONDS = 300.0  # For which an embedder that failed is left alone, since each try may be a long wait.

# Chosen on the tuning half of evals/tool_search.py.
NAME_WEIGHT = 0.75  # Beside the description's 1.
CLAUSE_WEIGHT = 0.5  # The rest goes to the query as a whole.
KEYWORD_WEIGHT = 0.1  # What the best match by keywords adds to a cosine.

Vector = tuple[float, ...]
_CLAUSE_END = re.compile(r"[.?!;]\s+|,?\s+(?:and|also|then|as well as)\s+")

log = logging.getLogger("tierline")


@functools.cache
def default_embedder() -> Embedder | None:
    """The local one, if the `embeddings` extra is installed. Nothing is loaded until a search needs it."""
    try:
        return Embedder("local")
    except UsageError:
        return None


class ToolIndex:
    """Costs nothing until the first search. Indexes with the same embedder share their vectors."""

    def __init__(self, specs: Sequence[ToolSpec], embedder: Embedder | None) -> None:
        self._specs = tuple(specs)
        self._embedder = embedder
        self._vectors: list[Vector] | None = None

    async def search(self, query: str, limit: int) -> list[str]:
        """The names of at most `limit` tools, best first. By keywords alone, only of those that share a word."""
        if not (query := query.strip()[:MAX_TEXT]) or not self._specs or limit < 1:
            return []
        by_keyword = await run_in_thread(lambda: self._by_keyword(query))
        scores = await self._by_meaning(query)
        for index, score in by_keyword.items():
            scores[index] = scores.get(index, 0.0) + KEYWORD_WEIGHT * score
        named = set(re.findall(r"[\w-]+", query))
        for index, spec in enumerate(self._specs):
            # A name such as `search` is also a plain word, so it must be the whole query to count as a name.
            if spec.name == query or (spec.name in named and "_" in spec.name):
                scores[index] = scores.get(index, 0.0) + 10
        return [self._specs[index].name for index in sorted(scores, key=lambda index: (-scores[index], index))[:limit]]

    def _by_keyword(self, query: str) -> dict[int, float]:
        """BM25, with the best at 1."""
        if not (expression := fts_query(query)):
            return {}
        # The table is made for each search, which takes milliseconds and leaves no connection to close.
        with closing(sqlite3.connect(":memory:")) as db:
            db.execute(f"CREATE VIRTUAL TABLE tools USING fts5(name, description, parameters, tokenize='{TOKENIZER}')")
            db.executemany("INSERT INTO tools VALUES (?, ?, ?)", self._rows)
            found = db.execute("SELECT rowid - 1, -bm25(tools, 2, 1, 0.5) FROM tools(?)", [expression]).fetchall()
        best = max((score for _, score in found), default=1.0)
        return {index: score / best for index, score in found}

    @functools.cached_property
    def _rows(self) -> list[list[str]]:
        texts = ((spec.name, spec.description, _parameter_text(spec)) for spec in self._specs)
        return [[indexable_text(text[:MAX_TEXT]) for text in row] for row in texts]

    async def _by_meaning(self, query: str) -> dict[int, float]:
        if not self._embedder:
            return {}
        cache = _caches.setdefault(self._embedder, _ToolVectorCache())
        if time.monotonic() - cache.failed_at < RETRY_SECONDS:
            return {}
        try:
            if self._vectors is None:
                texts = (text for spec in self._specs for text in texts_to_embed(spec))
                known = await cache.vectors(self._embedder, texts)
                self._vectors = await run_in_thread(lambda: [_tool_vector(spec, known) for spec in self._specs])
            query_vectors = await self._embedder.embed([query, *split_clauses(query)])
        except (TierlineError, ImportError) as error:
            cache.failed_at = time.monotonic()
            log.warning("Tool search goes on with keywords alone. %s", error)
            return {}
        return dict(enumerate(await run_in_thread(functools.partial(_similarity_scores, self._vectors, query_vectors))))


class _ToolVectorCache:
    def __init__(self) -> None:
        self.failed_at = -math.inf
        self._known: dict[str, Sequence[float]] = {}
        self._lock = LoopLocalLock()

    async def vectors(self, embedder: Embedder, texts: Iterable[str]) -> dict[str, Sequence[float]]:
        async with self._lock.for_running_loop():
            found = {text: self._known.get(text, ()) for text in texts}
            new = sorted((text for text in found if not found[text]), key=len)  # A batch is padded to its longest.
            found |= zip(new, (array("f", vector) for vector in await embedder.embed(new)), strict=True)
            self._known = dict(list((self._known | found).items())[-MAX_CACHED:])
        return found


_caches: WeakKeyDictionary[Embedder, _ToolVectorCache] = WeakKeyDictionary()


def texts_to_embed(spec: ToolSpec) -> tuple[str, str]:
    """The name is embedded apart from the description, in which its few words would be lost."""
    name = split_identifier(spec.name) or spec.name
    return name, spec.description.strip()[:MAX_TEXT] or name


def split_clauses(query: str) -> list[str]:
    """The parts of a query that may each ask for a tool of their own, or none if it is all one."""
    parts = [part for part in _CLAUSE_END.split(query) if len(part.split()) > 1]
    return [] if parts == [query] else parts[:MAX_CLAUSES]


def _parameter_text(spec: ToolSpec) -> str:
    properties = spec.parameters.get("properties")
    return " ".join(
        f"{name} {schema.get('description', '') if isinstance(schema, dict) else ''}"
        for name, schema in (properties.items() if isinstance(properties, dict) else ())
    )


def _tool_vector(spec: ToolSpec, vectors: dict[str, Sequence[float]]) -> Vector:
    name, description = (unit_vector(vectors[text]) for text in texts_to_embed(spec))
    return unit_vector([NAME_WEIGHT * a + b for a, b in zip(name, description, strict=True)])


def _similarity_scores(tools: Sequence[Vector], query_vectors: Sequence[Sequence[float]]) -> list[float]:
    # The cosine of unit vectors, by way of the one loop over floats that the standard library has in C.
    queries = map(unit_vector, query_vectors)
    whole, *clauses = ([1 - math.dist(query, tool) ** 2 / 2 for tool in tools] for query in queries)
    by_tool = zip(whole, *map(_discount_by_best, clauses or [whole]), strict=True)
    return [(1 - CLAUSE_WEIGHT) * score + CLAUSE_WEIGHT * max(clause_scores) for score, *clause_scores in by_tool]


def _discount_by_best(scores: list[float]) -> list[float]:
    """Each clause is marked down by half of its best match, so that one strong clause does not take every place."""
    best = max(scores)
    return [score - best / 2 for score in scores]
