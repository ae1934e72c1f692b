"""`Embedder`, the public interface to an embedding model.

It returns one vector for each text, in order and all of one length, or raises an error. Bad input costs no request.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol, TypedDict, Unpack

from tierline.core.errors import ModelError, UsageError
from tierline.core.json_values import replace_surrogates
from tierline.foundation.models.model import provider_of
from tierline.foundation.models.providers.catalogue import ProviderCatalogue
from tierline.foundation.models.settings import ApiKey, validate_model_settings
from tierline.foundation.search.embeddings.local import DEFAULT_EMBEDDING_MODEL, LocalEmbeddingBackend

MAX_TEXTS = 50_000  # In one call. Their vectors are all held in memory.
MAX_CHARACTERS = 100_000  # In one text.
DEFAULT_BATCH_SIZE = 32  # OpenAI takes 8,192 tokens in a text and 300,000 in a request, so this many always fit.


class EmbedderOptions(TypedDict, total=False):
    """The settings that embeddings share with models."""

    retries: int
    timeout: float | None
    headers: Mapping[str, str]


class EmbeddingBackend(Protocol):
    @property
    def secrets(self) -> Sequence[str]: ...

    async def embed_batch(self, texts: list[str]) -> list[list[float]]:
        """One vector for each text of a batch, in their order."""


class Embedder:
    """An embedding model. Nothing is fetched, loaded or sent until the first `embed`.

    Args:
        spec: `local`, `local:HUB/REPO` for another of fastembed's models, or `provider:name` for a server.
        base_url: The server, as for a `Model`.
        api_key: Text, or a function that is asked before each request. By default the provider's variable, such as
            `$OPENAI_API_KEY`, or else the cloud's default credentials.
        dimensions: The length of vector to ask a server for.
        batch_size: The most texts in one request.
        providers: More providers, or changes to known ones, as tierline.toml's `[providers]` has them.
        retries: Further attempts after a failure that may pass. By default 2.
        timeout: Seconds that a server may stay silent. By default 300.
        headers: More HTTP headers.

    Attributes:
        dimensions: The length of its vectors. Unless it was asked for, it is known once there has been one.
        name: Its provider and model. Vectors can be compared only with those of the same name and length.

    Example:
        embedder = Embedder("openai:text-embedding-3-small", dimensions=256)
        (vector,) = await embedder.embed(["Returns are free for 30 days."])
    """

    def __init__(
        self,
        spec: str = "local",
        *,
        base_url: str | None = None,
        api_key: ApiKey | None = None,
        dimensions: int | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        providers: Mapping[str, Mapping[str, Any]] | None = None,
        **options: Unpack[EmbedderOptions],
    ) -> None:
        if unknown := options.keys() - EmbedderOptions.__optional_keys__:
            raise TypeError(f"An embedder has no setting {min(unknown)!r}.")
        if not isinstance(spec, str):
            raise UsageError(f"An embedder is named by text, such as local or openai:NAME, not by {spec!r:.60}.")
        self.dimensions = None if dimensions is None else _validate_count(dimensions, "dimensions")
        self._batch_size = _validate_count(batch_size, "batch_size")
        self._backend: EmbeddingBackend
        provider = provider_of(spec)
        model = spec.partition(":")[2].strip()
        if provider == "local":
            given = {"base_url": base_url, "api_key": api_key, "dimensions": dimensions, **options}
            if unused := [name for name, value in given.items() if value is not None]:
                raise UsageError(f"A local embedder has no {unused[0]}. Leave it out, or name a server's model.")
            model = model or DEFAULT_EMBEDDING_MODEL
            self._backend = LocalEmbeddingBackend(model)
        else:
            from tierline.foundation.models.providers.account import ProviderAccount
            from tierline.foundation.search.embeddings.remote import RemoteEmbeddingBackend

            config = ProviderCatalogue(providers).find(spec)[1]
            if config.protocol not in ("chat", "responses"):
                raise UsageError(
                    f"{provider} speaks the {config.protocol} protocol, over which Tierline has no embeddings. "
                    "Use local, or openai-chat:NAME with the base URL of a compatible server."
                )
            if not model:  # The provider's usual model is one for chat.
                raise UsageError(f"Name one of {provider}'s embedding models, as {provider}:NAME.")
            account = ProviderAccount(provider, config, validate_model_settings(options), base_url, api_key)
            self._backend = RemoteEmbeddingBackend(account, model, dimensions)
        self.name: str = f"{provider}:{model}"

    def __repr__(self) -> str:
        return f"Embedder({self.name!r})"

    @property
    def secrets(self) -> Sequence[str]:
        return self._backend.secrets

    async def embed(self, texts: Iterable[str]) -> list[list[float]]:
        """Return a vector for each text, in their order. Raises `ModelError` if the model fails."""
        checked = _validate_texts(texts)
        vectors = []
        for start in range(0, len(checked), self._batch_size):
            batch = await self._backend.embed_batch(checked[start : start + self._batch_size])
            expected = self.dimensions or len(batch[0])
            if wrong := {len(vector) for vector in batch} - {expected}:
                raise ModelError(
                    f"{self.name} gave a vector of {min(wrong):,} numbers, and others have {expected:,}. "
                    "They cannot be compared. Check that the server has one model under this name."
                )
            self.dimensions = expected
            vectors += batch
        return vectors


def _validate_count(value: object, name: str) -> int:
    if type(value) is not int or not 0 < value < 2**31:
        raise UsageError(f"{name} must be a whole number above 0, not {value!r:.60}.")
    return value


def _validate_texts(texts: Iterable[str]) -> list[str]:
    if isinstance(texts, str | bytes | Mapping | set | frozenset) or not isinstance(texts, Iterable):
        raise UsageError(f"embed takes a list of texts, not {type(texts).__name__}. For one text, write embed([text]).")
    listed = list(islice(texts, MAX_TEXTS + 1))
    if len(listed) > MAX_TEXTS:
        raise UsageError(f"embed takes at most {MAX_TEXTS:,} texts at a time. Call it for each part of them.")
    for index, text in enumerate(listed):
        if not isinstance(text, str):
            raise UsageError(f"texts[{index}] must be text, not {type(text).__name__}.")
        if not text.strip():
            raise UsageError(f"texts[{index}] is empty, so it has no meaning to embed. Leave it out.")
        if len(text) > MAX_CHARACTERS:
            raise UsageError(
                f"texts[{index}] has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Split it."
            )
    return [replace_surrogates(text) for text in listed]
