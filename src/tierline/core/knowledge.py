"""The protocol of a knowledge index. A document changes as a whole, and a filter applies before a limit."""

from collections.abc import Collection, Sequence
from typing import Protocol

from msgspec import Struct


class KnowledgeDocument(Struct, frozen=True):
    key: str  # Tells files apart without naming them, since a name may need masking.
    source: str  # Its path in the folder, as it is shown.
    kind: str
    modified: float  # Seconds since 1970.
    stamp: str = ""  # While this stays the same, the file need not be opened. Empty if it must be.
    digest: str = ""  # Of its bytes.
    problem: str = ""  # Why it has no passages.


class KnowledgeChunk(Struct, frozen=True):
    place: str
    text: str
    vector: Sequence[float] = ()


class Passage(Struct, frozen=True):
    """A part of a document. `place` is its headings, page or rows, if it has any. A higher `score` is better."""

    source: str
    place: str
    text: str
    score: float


class KnowledgeFilter(Struct, frozen=True):
    under: str = ""  # The source itself, or a folder that holds it.
    kinds: tuple[str, ...] = ()
    modified_after: float | None = None


class KnowledgeStore(Protocol):
    """`recipe` names the settings that passages were made with. A store holds those of one recipe at a time.

    After `prepare`, the other methods raise `StoreError` if someone else has prepared it for another.
    """

    async def prepare(self, recipe: str) -> None:
        """Create the index if it is missing. All that was made with another recipe is erased."""

    async def documents(self) -> Sequence[KnowledgeDocument]: ...

    async def chunks(self, key: str) -> Sequence[KnowledgeChunk]: ...

    async def put(self, document: KnowledgeDocument, chunks: Sequence[KnowledgeChunk] | None) -> None:
        """Add or replace a document, all at once. With None, it keeps the chunks that it has."""

    async def remove(self, keys: Collection[str]) -> None: ...

    async def matching(self, query: str, where: KnowledgeFilter, limit: int) -> Sequence[Passage]:
        """The best by keywords, best first. Their scores are above 0."""

    async def nearest(self, vector: Sequence[float], where: KnowledgeFilter, limit: int) -> Sequence[Passage]:
        """The best by cosine, which is their score, best first."""


# The names under which these were first released.
Document = KnowledgeDocument
Chunk = KnowledgeChunk
Filter = KnowledgeFilter
