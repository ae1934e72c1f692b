"""The protocol of a knowledge index. A document changes as a whole, and a filter applies before a limit."""

from collections.abc import Collection, Sequence
from typing import Protocol

from msgspec import Struct


class KnowledgeDocument(Struct, frozen=True):
    """One file, as a `KnowledgeStore` keeps it.

    Attributes:
        key: Tells files apart without naming them, since a name may need masking.
        source: Its path in the folder, as it is shown.
        kind: Its format, such as "pdf".
        modified: When it was last changed, in seconds since 1970.
        stamp: While this stays the same, the file need not be opened. Empty if it must be.
        digest: The digest of its bytes.
        problem: Why it has no passages.

    Example:
        document = KnowledgeDocument(key="3f9a", source="returns.pdf", kind="pdf", modified=1_790_000_000.0)
    """

    key: str
    source: str
    kind: str
    modified: float
    stamp: str = ""
    digest: str = ""
    problem: str = ""


class KnowledgeChunk(Struct, frozen=True):
    """One passage of a document, as a `KnowledgeStore` keeps it.

    Attributes:
        place: Its headings, page or rows, if it has any.
        text: Its text.
        vector: Its embedding, which is empty if there is no embedder.

    Example:
        chunk = KnowledgeChunk(place="Returns", text="Returns are free for 30 days.", vector=[0.6, 0.8])
    """

    place: str
    text: str
    vector: Sequence[float] = ()


class Passage(Struct, frozen=True):
    """A part of a document that a search has found.

    Attributes:
        source: The file's path in the knowledge folder.
        place: Its headings, page or rows, if it has any.
        text: Its text.
        score: How well it matches. Higher is better.

    Example:
        for passage in await Knowledge("handbook", embedder=None).search("returns"):
            print(passage.source, passage.place, passage.text)
    """

    source: str
    place: str
    text: str
    score: float


class KnowledgeFilter(Struct, frozen=True):
    """Which documents a `KnowledgeStore` is to search. An empty field leaves none out.

    Attributes:
        under: The source itself, or a folder that holds it.
        kinds: The formats to search.
        modified_after: Only files that were changed since then, in seconds since 1970.

    Example:
        where = KnowledgeFilter(under="policies", kinds=("pdf",))
    """

    under: str = ""
    kinds: tuple[str, ...] = ()
    modified_after: float | None = None


class KnowledgeStore(Protocol):
    """The index behind `Knowledge`. Implement it to keep passages in a database of your own.

    `recipe` names the settings that passages were made with. A store holds those of one recipe at a time.

    After `prepare`, the other methods raise `StoreError` if someone else has prepared it for another.

    Example:
        def handbook(index: KnowledgeStore) -> Knowledge:
            return Knowledge("handbook", store=index)
    """

    async def prepare(self, recipe: str) -> None:
        """Create the index if it is missing. All that was made with another recipe is erased."""

    async def documents(self) -> Sequence[KnowledgeDocument]:
        """All the documents in the index, including those that have a `problem`."""

    async def chunks(self, key: str) -> Sequence[KnowledgeChunk]:
        """The chunks of the document with this key."""

    async def put(self, document: KnowledgeDocument, chunks: Sequence[KnowledgeChunk] | None) -> None:
        """Add or replace a document, all at once. With None, it keeps the chunks that it has."""

    async def remove(self, keys: Collection[str]) -> None:
        """Delete the documents with these keys, and their chunks."""

    async def matching(self, query: str, where: KnowledgeFilter, limit: int) -> Sequence[Passage]:
        """The best by keywords, best first. Their scores are above 0."""

    async def nearest(self, vector: Sequence[float], where: KnowledgeFilter, limit: int) -> Sequence[Passage]:
        """The best by cosine, which is their score, best first."""


# The names under which these were first released.
Document = KnowledgeDocument
Chunk = KnowledgeChunk
Filter = KnowledgeFilter
