"""A knowledge index on pgvector. A database holds one for each folder, and no search reaches another's passages.

It is a cache, so another version of it has another schema, and is made again.
"""

import unicodedata
import weakref
from array import array
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import asdict

from tierline.core.errors import StoreError
from tierline.core.knowledge import KnowledgeChunk, KnowledgeDocument, KnowledgeFilter, Passage
from tierline.foundation.search.full_text import MAX_WORDS, indexable_text, significant_words
from tierline.foundation.stores.postgres import schema
from tierline.foundation.stores.postgres.pool import (
    PostgresConnection,
    PostgresPool,
    PostgresRow,
    connection_timeout,
    decode_text,
    encode_text,
    fetch_rows,
    vector_text,
)
from tierline.foundation.stores.postgres.url import PostgresURL
from tierline.foundation.system.concurrency import run_in_thread

T = TypeVar("T")
QueryRunner = Callable[..., Awaitable[list[PostgresRow]]]

INDEX_SCHEMA = "tierline_knowledge_1"
INSERT_BATCH_SIZE = 200  # Chunks in one statement.
MAX_WORD = 100  # Characters of a word that count. An entry of an index has a limit.

_TABLES = f"""
    CREATE TEXT SEARCH DICTIONARY {INDEX_SCHEMA}.stem (TEMPLATE = snowball, Language = english);
    CREATE TABLE {INDEX_SCHEMA}.folders (folder text PRIMARY KEY, recipe bytea NOT NULL);
    CREATE TABLE {INDEX_SCHEMA}.documents (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        folder text NOT NULL REFERENCES {INDEX_SCHEMA}.folders ON DELETE CASCADE, key text NOT NULL,
        source bytea NOT NULL, kind text NOT NULL, modified float8 NOT NULL, stamp text NOT NULL, digest text NOT NULL,
        problem bytea NOT NULL, UNIQUE (folder, key));
    CREATE TABLE {INDEX_SCHEMA}.chunks (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        document bigint NOT NULL REFERENCES {INDEX_SCHEMA}.documents ON DELETE CASCADE, length integer NOT NULL,
        embedding vector, words text[] NOT NULL, place bytea NOT NULL, text bytea NOT NULL);
    ALTER TABLE {INDEX_SCHEMA}.chunks ALTER embedding SET STORAGE main;
    CREATE INDEX ON {INDEX_SCHEMA}.chunks (document);
    CREATE INDEX ON {INDEX_SCHEMA}.chunks USING gin (words)"""
_PUT = f"""
    INSERT INTO {INDEX_SCHEMA}.documents (folder, key, source, kind, modified, stamp, digest, problem)
    VALUES (%(folder)s, %(key)s, %(source)s, %(kind)s, %(modified)s, %(stamp)s, %(digest)s, %(problem)s)
    ON CONFLICT (folder, key) DO UPDATE SET source = excluded.source, kind = excluded.kind,
        modified = excluded.modified, stamp = excluded.stamp, digest = excluded.digest, problem = excluded.problem
    RETURNING id"""
_ADD = f"""
    INSERT INTO {INDEX_SCHEMA}.chunks (document, length, embedding, words, place, text)
    SELECT %(id)s, cardinality(words), l2_normalize(embedding::vector),
        ARRAY(SELECT (ts_lexize('{INDEX_SCHEMA}.stem', word))[1] FROM unnest(words) word), place, text
    FROM unnest(%(vectors)b::text[], %(words)b::text[], %(places)b::bytea[], %(texts)b::bytea[])
        AS given (embedding, spaced, place, text), string_to_array(spaced, ' ') words"""
_CHUNKS = f"{INDEX_SCHEMA}.chunks JOIN {INDEX_SCHEMA}.documents ON documents.id = document AND folder = %(folder)s"
_DOCUMENT_FILTER = """
    (%(under)s = '/'::bytea OR position(%(under)s IN source || '/'::bytea) = 1)
    AND (cardinality(%(kinds)s::text[]) = 0 OR kind = ANY (%(kinds)s::text[]))
    AND coalesce(modified > %(after)s, true)"""
_PASSAGES = (
    f"SELECT source, place, text, score FROM {_CHUNKS} JOIN best ON best.id = chunks.id ORDER BY 4 DESC, best.id"
)
# BM25, as SQLite's index has it. Postgres's own ranking does not know which words are rare.
_KEYWORD_SEARCH = f"""
    WITH terms AS (
        SELECT DISTINCT (ts_lexize('{INDEX_SCHEMA}.stem', word))[1] AS term FROM unnest(%(words)s::text[]) word),
    whole AS (SELECT count(*)::float8 AS total, avg(length)::float8 AS mean FROM {_CHUNKS}),
    found AS MATERIALIZED (
        SELECT id, document, length, term, cardinality(array_positions(words, term))::float8 AS times
        FROM terms JOIN {INDEX_SCHEMA}.chunks ON words @> ARRAY[term]),
    hits AS (
        SELECT found.id, length, times, {_DOCUMENT_FILTER} AS admitted,
            count(*) OVER (PARTITION BY term)::float8 AS spread
        FROM found JOIN {INDEX_SCHEMA}.documents ON documents.id = document AND folder = %(folder)s),
    best AS (
        SELECT id, sum(greatest(ln((total - spread + 0.5) / (spread + 0.5)), 1e-6)
            * times * 2.2 / (times + 1.2 * (0.25 + 0.75 * length / mean))) AS score
        FROM hits, whole WHERE admitted GROUP BY id ORDER BY score DESC, id LIMIT %(limit)s)
    {_PASSAGES}"""
_VECTOR_SEARCH = f"""
    WITH best AS (
        SELECT chunks.id, -(embedding <#> (SELECT l2_normalize(%(vector)s::vector))) AS score FROM {_CHUNKS}
        WHERE embedding NOTNULL AND {_DOCUMENT_FILTER} ORDER BY score DESC, chunks.id LIMIT %(limit)s)
    {_PASSAGES}"""


class PostgresKnowledgeIndex:
    def __init__(self, url: str, folder: str) -> None:
        self.address = PostgresURL(url)
        self._folder = folder
        self._recipe = b""
        self._reset()

    def _reset(self) -> None:
        self._pool = PostgresPool(self.address, partial(_create_index_schema, self.address))
        weakref.finalize(self, self._pool.discard).atexit = False

    async def prepare(self, recipe: str) -> None:
        self._recipe = encode_text(recipe)

        async def write(run: QueryRunner) -> None:
            await run(f"DELETE FROM {INDEX_SCHEMA}.folders WHERE folder = %(folder)s AND recipe <> %(recipe)s")
            await run(f"INSERT INTO {INDEX_SCHEMA}.folders VALUES (%(folder)s, %(recipe)s) ON CONFLICT DO NOTHING")

        await self._transaction(write)

    async def documents(self) -> Sequence[KnowledgeDocument]:
        query = f"SELECT key, source, kind, modified, stamp, digest, problem FROM {INDEX_SCHEMA}.documents"
        rows = await self._read(f"{query} WHERE folder = %(folder)s")
        return [
            KnowledgeDocument(key, decode_text(source), kind, modified, stamp, digest, decode_text(problem))
            for key, source, kind, modified, stamp, digest, problem in rows
        ]

    async def chunks(self, key: str) -> Sequence[KnowledgeChunk]:
        query = f"SELECT place, text, embedding::real[] FROM {_CHUNKS} WHERE key = %(key)s ORDER BY chunks.id"
        rows = await self._read(query, key=key)
        return [
            KnowledgeChunk(decode_text(place), decode_text(words), array("f", vector or ()))
            for place, words, vector in rows
        ]

    async def put(self, document: KnowledgeDocument, chunks: Sequence[KnowledgeChunk] | None) -> None:
        listed = chunks or ()
        slices = [listed[start : start + INSERT_BATCH_SIZE] for start in range(0, len(listed), INSERT_BATCH_SIZE)]
        batches = await run_in_thread(lambda: [_chunk_columns(document, some) for some in slices])
        values = asdict(document) | {"source": encode_text(document.source), "problem": encode_text(document.problem)}

        async def write(run: QueryRunner) -> None:
            await self._check_recipe(run, "FOR SHARE")
            ((id,),) = await run(_PUT, **values)
            if chunks is not None:
                await run(f"DELETE FROM {INDEX_SCHEMA}.chunks WHERE document = %(id)s", id=id)
            for batch in batches:
                await run(_ADD, id=id, **batch)

        await self._transaction(write)

    async def remove(self, keys: Collection[str]) -> None:
        async def write(run: QueryRunner) -> None:
            await self._check_recipe(run, "FOR SHARE")
            query = f"DELETE FROM {INDEX_SCHEMA}.documents WHERE folder = %(folder)s AND key = ANY (%(keys)s)"
            await run(query, keys=list(keys))

        await self._transaction(write)

    async def matching(self, query: str, where: KnowledgeFilter, limit: int) -> Sequence[Passage]:
        words = _normalize_words(" ".join(significant_words(query)[:MAX_WORDS]))
        return await self._passages(_KEYWORD_SEARCH, where, limit, words=words) if words else []

    async def nearest(self, vector: Sequence[float], where: KnowledgeFilter, limit: int) -> Sequence[Passage]:
        return await self._passages(_VECTOR_SEARCH, where, limit, vector=vector_text(vector))

    async def _passages(self, query: str, where: KnowledgeFilter, limit: int, **values: object) -> list[Passage]:
        filters = {"under": encode_text(f"{where.under}/"), "kinds": list(where.kinds), "after": where.modified_after}
        rows = await self._read(query, limit=limit, **filters, **values)
        return [
            Passage(decode_text(source), decode_text(place), decode_text(words), score)
            for source, place, words, score in rows
        ]

    async def _read(self, query: str, **values: object) -> list[PostgresRow]:
        async def read(run: QueryRunner) -> list[PostgresRow]:
            await run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            await self._check_recipe(run, "")
            return await run(query, **values)

        return await self._transaction(read)

    async def _check_recipe(self, run: QueryRunner, lock: str) -> None:
        query = f"SELECT 1 FROM {INDEX_SCHEMA}.folders WHERE folder = %(folder)s AND recipe = %(recipe)s {lock}"
        if not await run(query):
            raise StoreError(
                f"The index in {self.address} was deleted, or made again with another embedder or masking, while it "
                "was in use. Try again. To use both settings at once, give each its own database."
            )

    async def _transaction(self, work: Callable[[QueryRunner], Awaitable[T]]) -> T:
        async def run(db: PostgresConnection, query: str, **values: object) -> list[PostgresRow]:
            parameters = values | {"folder": self._folder, "recipe": self._recipe}
            with connection_timeout(db):  # Unprepared, since the best plan depends on the filter.
                return await fetch_rows(await db.execute(query, parameters, binary=True, prepare=False))

        async def attempt(db: PostgresConnection) -> T:
            async with db.transaction():
                return await work(partial(run, db))

        if self._pool.inherited:
            self._reset()
        return await self._pool.run(attempt)


async def _create_index_schema(address: PostgresURL, db: PostgresConnection) -> None:
    if await schema.table_names(db, INDEX_SCHEMA):
        return
    async with db.transaction():
        await db.execute("SELECT pg_advisory_xact_lock(%s)", [schema.MIGRATION_LOCK])
        if await schema.table_names(db, INDEX_SCHEMA):  # Another process was quicker.
            return
        await schema.require_pgvector(address, db, "A knowledge index")
        await schema.create_schema(db, INDEX_SCHEMA)
        await db.execute(_TABLES)


def _chunk_columns(document: KnowledgeDocument, chunks: Sequence[KnowledgeChunk]) -> dict[str, Any]:
    texts = (indexable_text(f"{document.source} {chunk.place} {chunk.text}") for chunk in chunks)
    return {
        "vectors": [vector_text(chunk.vector) if len(chunk.vector) else None for chunk in chunks],
        "words": [" ".join(_normalize_words(text)) for text in texts],
        "places": [encode_text(chunk.place) for chunk in chunks],
        "texts": [encode_text(chunk.text) for chunk in chunks],
    }


def _normalize_words(words: str) -> list[str]:
    """Without case, and without the accents of Latin letters."""
    if not words.isascii():
        decomposed = unicodedata.normalize("NFD", words)
        words = "".join(mark for mark in decomposed if not "\u0300" <= mark <= "\u036f")
    return [word[:MAX_WORD] for word in words.lower().split()]
