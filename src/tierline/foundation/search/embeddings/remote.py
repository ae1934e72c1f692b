"""Embeddings from a server. A vector is returned only when it is certain which text it belongs to."""

import base64
import math
import re
import struct
from typing import Any

import msgspec
from msgspec import Struct

from tierline.core.errors import ModelFailure
from tierline.foundation.models.parsing.json_decoder import ResponseDecoder
from tierline.foundation.models.providers.account import ProviderAccount
from tierline.foundation.models.retry import call_with_retries
from tierline.foundation.models.transport.failures import ProviderFailure, parse_provider_error

_CHECK_MODEL_ADVICE = (
    "Check that the name is that of an embedding model, and that the server at this base URL serves embeddings."
)
_TOO_LONG = re.compile("too large to process|larger than the max context")  # llama.cpp's words, the first in a 500.
# The usual advice speaks of conversations and fallbacks.
_ADVICE: dict[ModelFailure, str] = {
    "overflow": "Split the longest texts, or lower batch_size.",
    "rate": "Wait and try again.",
    "malformed": _CHECK_MODEL_ADVICE,
    "request": _CHECK_MODEL_ADVICE,
}


class _EmbeddingItem(Struct):
    embedding: list[float] | str
    index: int | None = None


class _EmbeddingResponse(Struct):
    data: list[_EmbeddingItem] | None = None
    error: Any = None
    object: Any = None


_RESPONSE_DECODER = ResponseDecoder(_EmbeddingResponse, "a list of embeddings")


class RemoteEmbeddingBackend:
    def __init__(self, account: ProviderAccount, model: str, dimensions: int | None) -> None:
        self.secrets = account.secrets
        self._account = account
        self._endpoint = account.endpoint("embeddings")
        self._model = model
        self._dimensions = dimensions

    async def embed_batch(self, texts: list[str]) -> list[list[float]]:
        options = {"dimensions": self._dimensions} if self._dimensions else {}
        body = msgspec.json.encode({"model": self._model, "input": texts, **options})
        return await call_with_retries(lambda: self._attempt(body, len(texts)), self._account.settings.retries)

    async def _attempt(self, body: bytes, count: int) -> list[list[float]]:
        items: list[_EmbeddingItem] = []

        def on_data(data: bytes) -> bool:
            response = _RESPONSE_DECODER.decode(data)
            if response.error or response.object == "error":
                raise parse_provider_error(data)
            items.extend(response.data or ())
            return True

        try:
            await self._endpoint.post(body, on_data)
            return [self._vector(item.embedding) for item in _sort_by_index(items, count)]
        except ProviderFailure as failure:
            if failure.status == 501:  # llama.cpp and Ollama say so of a model that is served for chat.
                failure.kind = "request"
            elif _TOO_LONG.search(failure.description):
                failure.kind = "overflow"
            failure.advice = failure.advice or _ADVICE.get(failure.kind)
            raise self._account.explain(self._endpoint, failure) from None

    def _vector(self, embedding: list[float] | str) -> list[float]:
        vector = _decode_base64_vector(embedding) if isinstance(embedding, str) else embedding
        if not vector or not all(map(math.isfinite, vector)):
            raise ProviderFailure("malformed", "sent a vector that is empty, or holds what is not a finite number")
        if self._dimensions not in (None, len(vector)):
            description = f"sent a vector of {len(vector):,} numbers when asked for {self._dimensions:,}"
            raise ProviderFailure(
                "request", description, "Leave dimensions out, or use a model that can shorten its vectors."
            )
        return vector


def _sort_by_index(items: list[_EmbeddingItem], count: int) -> list[_EmbeddingItem]:
    if len(items) != count:
        raise ProviderFailure("malformed", f"sent {len(items):,} vectors for {count:,} texts")
    by_index = {at if item.index is None else item.index: item for at, item in enumerate(items)}
    if by_index.keys() != set(range(count)):
        raise ProviderFailure("malformed", "sent vectors whose indexes are not those of the texts", "Set batch_size=1.")
    return [by_index[at] for at in range(count)]


def _decode_base64_vector(encoded: str) -> list[float]:
    try:
        return [number for (number,) in struct.iter_unpack("<f", base64.b64decode(encoded, validate=True))]
    except (ValueError, struct.error):
        description = "sent a vector that is neither numbers nor 32-bit floats in base64"
        raise ProviderFailure("malformed", description) from None
