"""Finds passages by keywords and by meaning, and puts the best first."""

from collections.abc import Sequence

from msgspec.structs import replace

from tierline.capabilities.knowledge.indexing import Indexer
from tierline.core.knowledge import Filter, Passage
from tierline.foundation.blending import blended, shares

MAX_RESULTS = 50  # Also how many each of the two searches puts forward.
RERANKED = 20  # Or the limit, if that is more.


async def retrieve(indexer: Indexer, query: str, where: Filter, limit: int, rerank: bool) -> list[Passage]:
    query, where = indexer.shown(query), replace(where, under=indexer.shown(where.under))
    scores = shares(_scores(await indexer.store.matching(query, where, MAX_RESULTS)))
    if indexer.embedder:
        (vector,) = await indexer.embedder.embed([query])
        nearest = await indexer.store.nearest(vector, where, MAX_RESULTS)
        scores = blended(scores, _scores(nearest), full=len(nearest) == MAX_RESULTS)
    if rerank and scores:
        from tierline.foundation.reranker import relevance  # It imports numpy.

        best = [replace(each, score=0.0) for each in _best(scores, max(RERANKED, limit))]
        scores = dict(zip(best, await relevance(query, [f"{each.place}\n{each.text}" for each in best]), strict=True))
    return _best(scores, limit)


def _scores(ranking: Sequence[Passage]) -> dict[Passage, float]:
    return {replace(each, score=0.0): each.score for each in ranking}


def _best(scores: dict[Passage, float], limit: int) -> list[Passage]:
    return [replace(each, score=scores[each]) for each in sorted(scores, key=lambda each: -scores[each])[:limit]]
