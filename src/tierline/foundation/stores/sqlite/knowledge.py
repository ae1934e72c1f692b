"""A knowledge index in one SQLite file, private to its owner. It is a cache: one of another version is made again.

Each operation has a thread, a connection and a transaction of its own, so processes can share the file.
"""

import json
import secrets
import sqlite3
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from tierline.core.errors import StoreError
from tierline.core.knowledge import KnowledgeChunk, KnowledgeDocument, KnowledgeFilter, Passage
from tierline.foundation.search.full_text import TOKENIZER, fts_query, indexable_text
from tierline.foundation.system.concurrency import run_in_thread

T = TypeVar("T")
APPLICATION_ID = int.from_bytes(b"TieK")
VERSION = 1
BUSY_SECONDS = 30.0

# `edition` changes with every write, which tells each process that its copy of the vectors is out of date.
_TABLES = {
    "words": f"CREATE VIRTUAL TABLE words USING fts5(title, text, tokenize='{TOKENIZER}')",
    "state": "CREATE TABLE state (recipe TEXT NOT NULL, edition TEXT NOT NULL)",
    "documents": """CREATE TABLE documents (
        id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, source TEXT NOT NULL, kind TEXT NOT NULL,
        modified REAL NOT NULL, stamp TEXT NOT NULL, digest TEXT NOT NULL, problem TEXT NOT NULL)""",
    "chunks": """CREATE TABLE chunks (
        id INTEGER PRIMARY KEY, document INTEGER NOT NULL, place TEXT NOT NULL, text TEXT NOT NULL,
        vector BLOB NOT NULL)""",
}
_FILTERED_DOCUMENTS = """SELECT id FROM documents
    WHERE (:under = '' OR substr(source || '/', 1, length(:under) + 1) = :under || '/')
    AND (:kinds = '[]' OR kind IN (SELECT value FROM json_each(:kinds))) AND (:after IS NULL OR modified > :after)"""


class _VectorCache(NamedTuple):
    edition: str
    ids: NDArray[np.int64]  # Of each row's chunk and document.
    rows: NDArray[np.float32]


class SqliteKnowledgeIndex:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._recipe = ""
        self._vectors: _VectorCache | None = None
        self._loading = threading.Lock()

    async def prepare(self, recipe: str) -> None:
        self._recipe = recipe
        await self._with_connection(self._prepare)

    async def documents(self) -> Sequence[KnowledgeDocument]:
        query = "SELECT key, source, kind, modified, stamp, digest, problem FROM documents"
        return await self._transaction("BEGIN", lambda db: [KnowledgeDocument(*row) for row in db.execute(query)])

    async def chunks(self, key: str) -> Sequence[KnowledgeChunk]:
        def read(db: sqlite3.Connection) -> list[KnowledgeChunk]:
            query = "SELECT place, text, vector FROM chunks JOIN documents d ON d.id = document WHERE key = ?"
            rows = db.execute(query, [key])
            return [KnowledgeChunk(place, text, memoryview(blob).cast("f")) for place, text, blob in rows]

        return await self._transaction("BEGIN", read)

    async def put(self, document: KnowledgeDocument, chunks: Sequence[KnowledgeChunk] | None) -> None:
        def write(db: sqlite3.Connection) -> None:
            number = db.execute(
                "REPLACE INTO documents VALUES ((SELECT id FROM documents WHERE key = ?), ?, ?, ?, ?, ?, ?, ?)",
                [document.key, *astuple(document)],
            ).lastrowid
            if chunks is not None:
                _delete_chunks(db, document.key)
            for chunk in chunks or ():
                row = [number, chunk.place, chunk.text, _unit_vector(chunk.vector).tobytes()]
                added = db.execute("INSERT INTO chunks VALUES (NULL, ?, ?, ?, ?)", row).lastrowid
                words = [added, indexable_text(f"{document.source} {chunk.place}"), indexable_text(chunk.text)]
                db.execute("INSERT INTO words (rowid, title, text) VALUES (?, ?, ?)", words)

        await self._transaction("BEGIN IMMEDIATE", write)

    async def remove(self, keys: Collection[str]) -> None:
        def write(db: sqlite3.Connection) -> None:
            for key in keys:
                _delete_chunks(db, key)
                db.execute("DELETE FROM documents WHERE key = ?", [key])

        await self._transaction("BEGIN IMMEDIATE", write)

    async def matching(self, query: str, where: KnowledgeFilter, limit: int) -> Sequence[Passage]:
        if not (expression := fts_query(query)):
            return []
        condition = ""
        if where != KnowledgeFilter():  # With the plus, FTS5 searches once and not once for each chunk that passes.
            condition = f"WHERE +rowid IN (SELECT id FROM chunks WHERE document IN ({_FILTERED_DOCUMENTS}))"
        best = f"SELECT rowid, -bm25(words) AS score FROM words(:words) {condition} ORDER BY score DESC LIMIT :limit"
        values = _filter_parameters(where) | {"words": expression, "limit": limit}
        return await self._transaction("BEGIN", lambda db: _passages(db, db.execute(best, values).fetchall()))

    async def nearest(self, vector: Sequence[float], where: KnowledgeFilter, limit: int) -> Sequence[Passage]:
        def read(db: sqlite3.Connection) -> list[Passage]:
            _, ids, rows = self._load_vectors(db, len(vector))
            documents = [id for (id,) in db.execute(_FILTERED_DOCUMENTS, _filter_parameters(where))]
            candidates = np.flatnonzero(np.isin(ids[:, 1], documents))
            # BLAS would start threads, which on a busy machine wait for each other longer than this takes.
            scores = np.einsum("ij,j->i", rows, _unit_vector(vector))
            best = candidates[np.argsort(-scores[candidates])[:limit]]
            return _passages(db, [(int(ids[at, 0]), float(scores[at])) for at in best])

        return await self._transaction("BEGIN", read)

    def _load_vectors(self, db: sqlite3.Connection, width: int) -> _VectorCache:
        (edition,) = db.execute("SELECT edition FROM state").fetchone()
        with self._loading:
            if not self._vectors or self._vectors.edition != edition:
                self._vectors = None  # Or both copies would be in memory at once.
                (count,) = db.execute("SELECT count(*) FROM chunks").fetchone()
                ids = np.empty((count, 2), np.int64)
                rows = np.empty((count, width), np.float32)
                for at, (chunk, document, blob) in enumerate(db.execute("SELECT id, document, vector FROM chunks")):
                    ids[at] = (chunk, document)
                    rows[at] = np.frombuffer(blob, np.float32)
                self._vectors = _VectorCache(edition, ids, rows)
            return self._vectors

    def _prepare(self, db: sqlite3.Connection) -> None:
        if self._is_current(db):
            return
        with db:
            db.execute("BEGIN IMMEDIATE")
            if self._is_current(db):  # Another process was quicker.
                return
            self.path.chmod(0o600)  # The user may have made the empty file.
            for name, statement in _TABLES.items():
                db.execute(f"DROP TABLE IF EXISTS {name}")
                db.execute(statement)
            db.execute("CREATE INDEX chunks_by_document ON chunks (document)")
            db.execute("INSERT INTO state VALUES (?, ?)", [self._recipe, secrets.token_hex(8)])
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {VERSION}")
        db.execute("VACUUM")

    def _is_current(self, db: sqlite3.Connection) -> bool:
        owner, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if owner != APPLICATION_ID and (owner or version or tables):
            raise StoreError(f"{self.path} is not a knowledge index. Name another file as its store.")
        return bool(version == VERSION and db.execute("SELECT recipe FROM state").fetchall() == [(self._recipe,)])

    async def _transaction(self, begin: str, work: Callable[[sqlite3.Connection], T]) -> T:
        def transaction(db: sqlite3.Connection) -> T:
            with db:
                db.execute(begin)
                if not self._is_current(db):
                    raise StoreError(
                        f"The index {self.path} was deleted, or made again with another embedder or masking, while "
                        "it was in use. Try again. To use both settings at once, give each its own store=."
                    )
                return work(db)

        return await self._with_connection(transaction)

    async def _with_connection(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def run() -> T:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                self.path.touch(0o600, exist_ok=False)
            with closing(sqlite3.connect(self.path, timeout=BUSY_SECONDS, isolation_level=None)) as db:
                db.execute("PRAGMA secure_delete = ON")  # Text from before masking must not linger in free pages.
                db.execute("PRAGMA synchronous = NORMAL")
                return work(db)

        try:
            return await run_in_thread(run)
        except (sqlite3.Error, OSError, ValueError, TypeError) as error:  # The last two come of damaged rows.
            raise StoreError(
                f"The index {self.path} cannot be used ({error}). Check its disk, or name another file as its store. "
                "A damaged index can be deleted, and is then made again."
            ) from None


def _delete_chunks(db: sqlite3.Connection, key: str) -> None:
    own = "FROM chunks WHERE document = (SELECT id FROM documents WHERE key = ?)"
    db.execute(f"DELETE FROM words WHERE rowid IN (SELECT id {own})", [key])
    db.execute(f"DELETE {own}", [key])
    db.execute("UPDATE state SET edition = ?", [secrets.token_hex(8)])


def _passages(db: sqlite3.Connection, scored: Sequence[tuple[int, float]]) -> list[Passage]:
    query = "SELECT source, place, text, ? FROM chunks JOIN documents ON documents.id = document WHERE chunks.id = ?"
    return [Passage(*db.execute(query, [score, chunk]).fetchone()) for chunk, score in scored]


def _filter_parameters(where: KnowledgeFilter) -> dict[str, Any]:
    return {"under": where.under, "kinds": json.dumps(where.kinds), "after": where.modified_after}


def _unit_vector(vector: Sequence[float]) -> NDArray[np.float32]:
    row = np.array(vector, np.float32)
    row /= np.linalg.norm(row) or 1
    return row
