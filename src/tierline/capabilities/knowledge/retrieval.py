"""Hybrid retrieval: finds passages by keywords and by embeddings, and ranks them."""

from collections.abc import Sequence

from msgspec.structs import replace

from tierline.capabilities.knowledge.indexer import KnowledgeIndexer
from tierline.core.knowledge import KnowledgeFilter, Passage
from tierline.foundation.search.hybrid import hybrid_scores, normalize_scores

MAX_RESULTS = 50  # Also how many each of the two searches puts forward.
RERANK_CANDIDATES = 20  # Or the limit, if that is more.


async def retrieve(
    indexer: KnowledgeIndexer, query: str, where: KnowledgeFilter, limit: int, rerank: bool
) -> list[Passage]:
    query = indexer.sanitize(query)
    where = replace(where, under=indexer.sanitize(where.under))
    scores = normalize_scores(_scores_by_passage(await indexer.store.matching(query, where, MAX_RESULTS)))
    if indexer.embedder:
        (vector,) = await indexer.embedder.embed([query])
        nearest = await indexer.store.nearest(vector, where, MAX_RESULTS)
        scores = hybrid_scores(scores, _scores_by_passage(nearest), full=len(nearest) == MAX_RESULTS)
    if rerank and scores:
        from tierline.foundation.search.reranker import rerank_scores  # It imports numpy.

        best = [replace(each, score=0.0) for each in _top_passages(scores, max(RERANK_CANDIDATES, limit))]
        reranked = await rerank_scores(query, [f"{each.place}\n{each.text}" for each in best])
        scores = dict(zip(best, reranked, strict=True))
    return _top_passages(scores, limit)


def _scores_by_passage(ranking: Sequence[Passage]) -> dict[Passage, float]:
    return {replace(each, score=0.0): each.score for each in ranking}


def _top_passages(scores: dict[Passage, float], limit: int) -> list[Passage]:
    return [replace(each, score=scores[each]) for each in sorted(scores, key=lambda each: -scores[each])[:limit]]
