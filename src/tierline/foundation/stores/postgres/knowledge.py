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
from tierline.core.knowledge import Chunk, Document, Filter, Passage
from tierline.foundation.keywords import MAX_WORDS, searchable, telling
from tierline.foundation.stores.postgres import schema
from tierline.foundation.stores.postgres.address import Address
from tierline.foundation.stores.postgres.database import Connection, Database, Row, raw, text, vector_text, watched
from tierline.foundation.threads import in_thread

T = TypeVar("T")
Run = Callable[..., Awaitable[list[Row]]]

OURS = "tierline_knowledge_1"
BATCH = 200  # Chunks in one statement.
MAX_WORD = 100  # Characters of a word that count. An entry of an index has a limit.

_TABLES = f"""
    CREATE TEXT SEARCH DICTIONARY {OURS}.stem (TEMPLATE = snowball, Language = english);
    CREATE TABLE {OURS}.folders (folder text PRIMARY KEY, recipe bytea NOT NULL);
    CREATE TABLE {OURS}.documents (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        folder text NOT NULL REFERENCES {OURS}.folders ON DELETE CASCADE, key text NOT NULL, source bytea NOT NULL,
        kind text NOT NULL, modified float8 NOT NULL, stamp text NOT NULL, digest text NOT NULL,
        problem bytea NOT NULL, UNIQUE (folder, key));
    CREATE TABLE {OURS}.chunks (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        document bigint NOT NULL REFERENCES {OURS}.documents ON DELETE CASCADE, length integer NOT NULL,
        embedding vector, words text[] NOT NULL, place bytea NOT NULL, text bytea NOT NULL);
    ALTER TABLE {OURS}.chunks ALTER embedding SET STORAGE main;
    CREATE INDEX ON {OURS}.chunks (document);
    CREATE INDEX ON {OURS}.chunks USING gin (words)"""
_PUT = f"""
    INSERT INTO {OURS}.documents (folder, key, source, kind, modified, stamp, digest, problem)
    VALUES (%(folder)s, %(key)s, %(source)s, %(kind)s, %(modified)s, %(stamp)s, %(digest)s, %(problem)s)
    ON CONFLICT (folder, key) DO UPDATE SET source = excluded.source, kind = excluded.kind,
        modified = excluded.modified, stamp = excluded.stamp, digest = excluded.digest, problem = excluded.problem
    RETURNING id"""
_ADD = f"""
    INSERT INTO {OURS}.chunks (document, length, embedding, words, place, text)
    SELECT %(id)s, cardinality(words), l2_normalize(embedding::vector),
        ARRAY(SELECT (ts_lexize('{OURS}.stem', word))[1] FROM unnest(words) word), place, text
    FROM unnest(%(vectors)b::text[], %(words)b::text[], %(places)b::bytea[], %(texts)b::bytea[])
        AS given (embedding, spaced, place, text), string_to_array(spaced, ' ') words"""
_CHUNKS = f"{OURS}.chunks JOIN {OURS}.documents ON documents.id = document AND folder = %(folder)s"
_ADMITTED = """
    (%(under)s = '/'::bytea OR position(%(under)s IN source || '/'::bytea) = 1)
    AND (cardinality(%(kinds)s::text[]) = 0 OR kind = ANY (%(kinds)s::text[]))
    AND coalesce(modified > %(after)s, true)"""
_PASSAGES = (
    f"SELECT source, place, text, score FROM {_CHUNKS} JOIN best ON best.id = chunks.id ORDER BY 4 DESC, best.id"
)
# BM25, as SQLite's index has it. Postgres's own ranking does not know which words are rare.
_MATCHING = f"""
    WITH terms AS (SELECT DISTINCT (ts_lexize('{OURS}.stem', word))[1] AS term FROM unnest(%(words)s::text[]) word),
    whole AS (SELECT count(*)::float8 AS total, avg(length)::float8 AS mean FROM {_CHUNKS}),
    found AS MATERIALIZED (
        SELECT id, document, length, term, cardinality(array_positions(words, term))::float8 AS times
        FROM terms JOIN {OURS}.chunks ON words @> ARRAY[term]),
    hits AS (
        SELECT found.id, length, times, {_ADMITTED} AS admitted, count(*) OVER (PARTITION BY term)::float8 AS spread
        FROM found JOIN {OURS}.documents ON documents.id = document AND folder = %(folder)s),
    best AS (
        SELECT id, sum(greatest(ln((total - spread + 0.5) / (spread + 0.5)), 1e-6)
            * times * 2.2 / (times + 1.2 * (0.25 + 0.75 * length / mean))) AS score
        FROM hits, whole WHERE admitted GROUP BY id ORDER BY score DESC, id LIMIT %(limit)s)
    {_PASSAGES}"""
_NEAREST = f"""
    WITH best AS (
        SELECT chunks.id, -(embedding <#> (SELECT l2_normalize(%(vector)s::vector))) AS score FROM {_CHUNKS}
        WHERE embedding NOTNULL AND {_ADMITTED} ORDER BY score DESC, chunks.id LIMIT %(limit)s)
    {_PASSAGES}"""


class PostgresKnowledge:
    def __init__(self, url: str, folder: str) -> None:
        self.address, self._folder, self._recipe = Address(url), folder, b""
        self._reset()

    def _reset(self) -> None:
        self._database = Database(self.address, partial(_create, self.address))
        weakref.finalize(self, self._database.discard).atexit = False

    async def prepare(self, recipe: str) -> None:
        self._recipe = raw(recipe)

        async def write(run: Run) -> None:
            await run(f"DELETE FROM {OURS}.folders WHERE folder = %(folder)s AND recipe <> %(recipe)s")
            await run(f"INSERT INTO {OURS}.folders VALUES (%(folder)s, %(recipe)s) ON CONFLICT DO NOTHING")

        await self._transaction(write)

    async def documents(self) -> Sequence[Document]:
        query = f"SELECT key, source, kind, modified, stamp, digest, problem FROM {OURS}.documents"
        rows = await self._read(f"{query} WHERE folder = %(folder)s")
        return [Document(row[0], text(row[1]), row[2], row[3], row[4], row[5], text(row[6])) for row in rows]

    async def chunks(self, key: str) -> Sequence[Chunk]:
        query = f"SELECT place, text, embedding::real[] FROM {_CHUNKS} WHERE key = %(key)s ORDER BY chunks.id"
        rows = await self._read(query, key=key)
        return [Chunk(text(place), text(words), array("f", vector or ())) for place, words, vector in rows]

    async def put(self, document: Document, chunks: Sequence[Chunk] | None) -> None:
        listed = chunks or ()
        starts = range(0, len(listed), BATCH)
        batches = await in_thread(lambda: [_columns(document, listed[at : at + BATCH]) for at in starts])
        values = asdict(document) | {"source": raw(document.source), "problem": raw(document.problem)}

        async def write(run: Run) -> None:
            await self._check(run, "FOR SHARE")
            ((id,),) = await run(_PUT, **values)
            if chunks is not None:
                await run(f"DELETE FROM {OURS}.chunks WHERE document = %(id)s", id=id)
            for batch in batches:
                await run(_ADD, id=id, **batch)

        await self._transaction(write)

    async def remove(self, keys: Collection[str]) -> None:
        async def write(run: Run) -> None:
            await self._check(run, "FOR SHARE")
            await run(f"DELETE FROM {OURS}.documents WHERE folder = %(folder)s AND key = ANY (%(keys)s)", keys=[*keys])

        await self._transaction(write)

    async def matching(self, query: str, where: Filter, limit: int) -> Sequence[Passage]:
        words = _folded(" ".join(telling(query)[:MAX_WORDS]))
        return await self._passages(_MATCHING, where, limit, words=words) if words else []

    async def nearest(self, vector: Sequence[float], where: Filter, limit: int) -> Sequence[Passage]:
        return await self._passages(_NEAREST, where, limit, vector=vector_text(vector))

    async def _passages(self, query: str, where: Filter, limit: int, **values: object) -> list[Passage]:
        admitted = {"under": raw(f"{where.under}/"), "kinds": list(where.kinds), "after": where.modified_after}
        rows = await self._read(query, limit=limit, **admitted, **values)
        return [Passage(text(source), text(place), text(words), score) for source, place, words, score in rows]

    async def _read(self, query: str, **values: object) -> list[Row]:
        async def read(run: Run) -> list[Row]:
            await run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            await self._check(run, "")
            return await run(query, **values)

        return await self._transaction(read)

    async def _check(self, run: Run, lock: str) -> None:
        if not await run(f"SELECT 1 FROM {OURS}.folders WHERE folder = %(folder)s AND recipe = %(recipe)s {lock}"):
            raise StoreError(
                f"The index in {self.address} was deleted, or made again with another embedder or masking, while it "
                "was in use. Try again. To use both settings at once, give each its own database."
            )

    async def _transaction(self, work: Callable[[Run], Awaitable[T]]) -> T:
        async def run(db: Connection, query: str, **values: object) -> list[Row]:
            given = values | {"folder": self._folder, "recipe": self._recipe}
            with watched(db):  # Unprepared, since the best plan depends on the filter.
                cursor = await db.execute(query, given, binary=True, prepare=False)
                return await cursor.fetchall() if cursor.rownumber is not None else []

        async def attempt(db: Connection) -> T:
            async with db.transaction():
                return await work(partial(run, db))

        if self._database.inherited:
            self._reset()
        return await self._database.call(self._database.using(attempt))


async def _create(address: Address, db: Connection) -> None:
    if await schema.tables(db, OURS):
        return
    async with db.transaction():
        await db.execute("SELECT pg_advisory_xact_lock(%s)", [schema.LOCK])
        if await schema.tables(db, OURS):  # Another process was quicker.
            return
        await schema.require_pgvector(address, db, "A knowledge index")
        await schema.create_schema(db, OURS)
        await db.execute(_TABLES)


def _columns(document: Document, chunks: Sequence[Chunk]) -> dict[str, Any]:
    return {
        "vectors": [vector_text(chunk.vector) if len(chunk.vector) else None for chunk in chunks],
        "words": [" ".join(_folded(searchable(f"{document.source} {one.place} {one.text}"))) for one in chunks],
        "places": [raw(chunk.place) for chunk in chunks],
        "texts": [raw(chunk.text) for chunk in chunks],
    }


def _folded(words: str) -> list[str]:
    """Without case, and without the accents of Latin letters."""
    if not words.isascii():
        apart = unicodedata.normalize("NFD", words)
        words = "".join(mark for mark in apart if not "\u0300" <= mark <= "\u036f")
    return [word[:MAX_WORD] for word in words.lower().split()]
