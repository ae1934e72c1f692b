"""Hybrid search: combines keyword scores with vector similarity.

Scores are combined, not ranks. By rank, a text that shares one stray word would beat the one that answers.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

K = TypeVar("K")

VECTOR_WEIGHT = 2 / 3  # The rest goes to keywords.
MIN_COSINE = 0.15  # Something is always nearest. Under this, MiniLM sees nothing in common.


def hybrid_scores(keywords: Mapping[K, float], cosines: Mapping[K, float], *, full: bool = False) -> dict[K, float]:
    """A score for all that either search found. `full` says that a limit ended the vector search."""
    keyword_scores = normalize_scores(keywords)
    vector_scores = normalize_scores({key: cosine for key, cosine in cosines.items() if cosine >= MIN_COSINE})
    # What missed a full list may have missed it narrowly, as a part number does among thousands like it.
    unlisted = min(vector_scores.values()) if full and len(vector_scores) == len(cosines) else 0.0
    return {
        key: VECTOR_WEIGHT * vector_scores.get(key, unlisted) + (1 - VECTOR_WEIGHT) * keyword_scores.get(key, 0.0)
        for key in vector_scores | keyword_scores
    }


def normalize_scores(scores: Mapping[K, float]) -> dict[K, float]:
    """Each score as a share of the best, which makes a cosine and BM25 comparable."""
    best = max(scores.values(), default=1.0)
    return {key: score / best for key, score in scores.items()}


def unit_vector(vector: Sequence[float]) -> tuple[float, ...]:
    length = math.hypot(*vector) or 1.0
    return tuple(number / length for number in vector)
