"""Updates a knowledge index from its folder, one file at a time. A bad file or a crash affects only that file."""

import hashlib
import os
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from tierline.capabilities.knowledge import chunking
from tierline.capabilities.knowledge.pii import mask_contact_details
from tierline.capabilities.knowledge.source_files import KnowledgeFile, read_source_file, scan_folder
from tierline.core.json_values import as_text, replace_surrogates
from tierline.core.knowledge import KnowledgeChunk, KnowledgeDocument, KnowledgeStore
from tierline.foundation.documents import FORMATS, UnreadableDocumentError, extract_sections
from tierline.foundation.search.embeddings import Embedder
from tierline.foundation.system.concurrency import run_in_thread

# Raise it when a change to reading, masking or chunking should reach the files that are indexed already.
INDEX_VERSION = 1
EMBED_BATCH_SIZE = 64  # Chunks that are embedded between two reports of progress.

# The file at hand, how many are done, with a fraction for a long one, and how many need work.
IndexProgress = Callable[[str, float, int], object]
_FileProgress = Callable[[float], object]  # The fraction of one file that is done.


@dataclass(frozen=True, slots=True)
class IndexReport:
    """What `Knowledge.index` did, by each file's path in the folder.

    Attributes:
        added: The files that are new to the index.
        changed: The files that were indexed again.
        removed: The files that are no longer in it.
        problems: The files that could not be read, with the reason for each.
        skipped: The files that were left out on purpose, with the reason for each.

    Example:
        report = await Knowledge("handbook", embedder=None).index()
        print(report.added, report.problems)
    """

    added: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class KnowledgeIndexer:
    root: Path
    exclude: Sequence[str]
    store: KnowledgeStore
    embedder: Embedder | None
    mask: bool
    _model: tuple[str, int] | None = None

    def sanitize(self, text: str) -> str:
        """All that is stored or embedded passes through here."""
        return mask_contact_details(replace_surrogates(text)) if self.mask else replace_surrogates(text)

    async def prepare(self) -> None:
        if self.embedder and not self._model:  # Only a vector tells how long they are.
            self._model = self.embedder.name, len((await self.embedder.embed(["length"]))[0])
        await self.store.prepare(as_text([INDEX_VERSION, self._model, self.mask]))

    async def update(self, progress: IndexProgress) -> IndexReport:
        scan = await run_in_thread(lambda: scan_folder(self.root, self.exclude))
        await self.prepare()
        known = {document.key: document for document in await self.store.documents()}
        files = await run_in_thread(lambda: {hashlib.sha256(os.fsencode(f.name)).hexdigest(): f for f in scan.files})
        report = IndexReport(
            removed=sorted(known[key].source for key in known.keys() - files.keys()),
            problems={self.sanitize(name): reason for name, reason in scan.problems.items()},
            skipped=await run_in_thread(lambda: {self.sanitize(name): why for name, why in scan.skipped.items()}),
        )
        if report.removed:
            await self.store.remove(known.keys() - files.keys())
        stamps = {key: document.stamp for key, document in known.items()}
        stale = [key for key, file in files.items() if not file.stamp or file.stamp != stamps.get(key)]
        any_changed = False  # No progress is reported for files that were only touched.
        for done, key in enumerate(stale):
            old = known.get(key)
            source = self.sanitize(files[key].name)
            on_progress = partial(_report_progress, progress, source, done, len(stale))
            new = await self._index_file(key, source, files[key], old, on_progress)
            known[key] = new
            differs = old is None or old.digest != new.digest
            if differs and not new.problem:
                listed_under = report.changed if old and not old.problem else report.added
                listed_under.append(source)
            any_changed = any_changed or differs
            if any_changed:
                on_progress(1)
        report.problems.update({known[key].source: known[key].problem for key in files if known[key].problem})
        return report

    async def _index_file(
        self, key: str, source: str, file: KnowledgeFile, old: KnowledgeDocument | None, on_progress: _FileProgress
    ) -> KnowledgeDocument:
        document = KnowledgeDocument(key, source, FORMATS[file.suffix][0], file.modified)
        chunks: Sequence[KnowledgeChunk] | None = None
        try:
            data = await run_in_thread(lambda: read_source_file(self.root / file.name))
            # Only now is it stamped, so that a file which could not be opened is tried again.
            digest = await run_in_thread(lambda: hashlib.sha256(data).hexdigest())
            document = replace(document, stamp=file.stamp, digest=digest)
            if old and old.digest == digest:
                document = replace(document, problem=old.problem)
            else:
                on_progress(0)
                split = await run_in_thread(lambda: self._split(data, file.suffix))
                chunks = await self._embed(document, split, on_progress)
        except UnreadableDocumentError as error:
            document = replace(document, problem=self.sanitize(str(error)))
            chunks = []
        if document != old:
            await self.store.put(document, chunks)
        return document

    def _split(self, data: bytes, suffix: str) -> list[KnowledgeChunk]:
        """Masking comes first, since a cut could part an address."""
        sections = ((self.sanitize(place), self.sanitize(text)) for place, text in extract_sections(data, suffix))
        return [KnowledgeChunk(place, chunk) for place, text in sections for chunk in chunking.split_into_chunks(text)]

    async def _embed(
        self, document: KnowledgeDocument, chunks: list[KnowledgeChunk], on_progress: _FileProgress
    ) -> list[KnowledgeChunk]:
        if not self.embedder:
            return chunks
        vectors = {_embedding_text(document, chunk): chunk.vector for chunk in await self.store.chunks(document.key)}
        texts = [_embedding_text(document, chunk) for chunk in chunks]
        new = sorted(set(texts) - vectors.keys(), key=len)  # A batch is padded to its longest.
        for start in range(0, len(new), EMBED_BATCH_SIZE):
            if start:
                on_progress(start / len(new))
            batch = new[start : start + EMBED_BATCH_SIZE]
            vectors |= zip(batch, (array("f", vector) for vector in await self.embedder.embed(batch)), strict=True)
        return [replace(chunk, vector=vectors[text]) for chunk, text in zip(chunks, texts, strict=True)]


def _embedding_text(document: KnowledgeDocument, chunk: KnowledgeChunk) -> str:
    """What is embedded. A passage seldom repeats the subject that its file and headings name."""
    place = "" if document.kind in ("csv", "json", "pdf") else chunk.place  # A number says nothing, and may shift.
    return f"{Path(document.source).stem} {place}\n{chunk.text}"


def _report_progress(progress: IndexProgress, source: str, done: int, total: int, part: float) -> None:
    progress(source, done + part, total)
