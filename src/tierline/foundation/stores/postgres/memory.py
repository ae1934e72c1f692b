"""Long-term memory notes in Postgres. Every statement names the owner. No user is an owner that no name equals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from tierline.core.memory import MAX_NOTES, MemoryEntry, MemoryNote, notes_full_error
from tierline.foundation.stores.corruption import salvage_note
from tierline.foundation.stores.postgres import schema
from tierline.foundation.stores.postgres.pool import (
    PostgresConnection,
    PostgresPool,
    connection_timeout,
    decode_text,
    encode_text,
    vector_text,
)
from tierline.foundation.system.concurrency import run_in_thread

_USER_PREFIX = b"user "


@dataclass(frozen=True)
class PostgresMemoryStore:
    _pool: PostgresPool

    async def add(self, user: str | None, key: str, text: str, written: datetime, taint: str | None = None) -> int:
        ((number,),) = await self._pool.query(
            "SELECT tierline.note(%(owner)s, %(key)s, %(written)s, %(text)s, %(taint)s, %(most)s)",
            owner=_owner_key(user),
            key=encode_text(key),
            written=written.isoformat(),
            text=encode_text(text),
            taint=None if taint is None else encode_text(taint),
            most=MAX_NOTES,
        )
        if number is None:
            raise notes_full_error()
        return int(number)

    async def read(self, user: str | None) -> Sequence[MemoryNote]:
        rows = await self._pool.query(
            "SELECT number, text, written, taint FROM tierline.notes WHERE owner = %(owner)s AND text NOTNULL "
            "ORDER BY number DESC",
            owner=_owner_key(user),
        )
        return [self._note(user, *row) for row in rows]

    async def remove(self, user: str | None, number: int) -> bool:
        if number.bit_length() > 63:
            return False
        erase = (
            "UPDATE tierline.notes SET text = NULL, written = NULL, taint = NULL, recipe = NULL, embedding = NULL "
            "WHERE owner = %(owner)s AND number = %(number)s RETURNING 1"
        )
        return bool(await self._pool.query(erase, owner=_owner_key(user), number=number))

    async def keep_vectors(self, user: str | None, recipe: str, vectors: Mapping[int, Sequence[float]]) -> None:
        await self._require_pgvector()
        await self._pool.query(
            "UPDATE tierline.notes SET recipe = %(recipe)s, embedding = given.embedding::vector::real[] "
            "FROM unnest(%(numbers)s::bigint[], %(vectors)b::text[]) AS given (number, embedding) "
            "WHERE owner = %(owner)s AND notes.number = given.number AND text NOTNULL",
            owner=_owner_key(user),
            recipe=encode_text(recipe),
            numbers=list(vectors),
            vectors=await run_in_thread(lambda: [vector_text(vector) for vector in vectors.values()]),
        )

    async def cosines(self, user: str | None, recipe: str, vector: Sequence[float]) -> Mapping[int, float]:
        await self._require_pgvector()
        rows = await self._pool.query(
            "SELECT number, -(embedding::vector <#> (SELECT %(vector)s::vector)) FROM tierline.notes "
            "WHERE owner = %(owner)s AND recipe = %(recipe)s AND array_dims(embedding) = %(dimensions)s "
            "AND 2 >= ALL (embedding) AND -2 <= ALL (embedding)",  # A damaged vector counts as none, and is made again.
            dimensions=f"[1:{len(vector)}]",
            owner=_owner_key(user),
            recipe=encode_text(recipe),
            vector=vector_text(vector),
        )
        return dict(rows)

    async def entries(self) -> list[MemoryEntry]:
        query = "SELECT owner, key, number, text, written, taint FROM tierline.notes ORDER BY owner, number"
        entries = []
        for owner, key, number, text, written, taint in await self._pool.query(query):
            user = decode_text(owner[len(_USER_PREFIX) :]) if owner else None
            note = None if text is None else self._note(user, number, text, written, taint)
            entries.append(MemoryEntry(user, decode_text(key), note))
        return entries

    async def _require_pgvector(self) -> None:
        async def require(db: PostgresConnection) -> None:
            with connection_timeout(db):
                await schema.require_pgvector(self._pool.address, db, "Recall by meaning")

        await self._pool.run(require)

    def _note(self, user: str | None, number: int, text: bytes, written: str | None, taint: bytes | None) -> MemoryNote:
        source = None if taint is None else decode_text(taint)
        return salvage_note(self._pool.address, user, number, decode_text(text), written, source)


def _owner_key(user: str | None) -> bytes:
    return b"" if user is None else _USER_PREFIX + encode_text(user)
