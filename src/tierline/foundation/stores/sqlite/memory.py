"""Long-term memory notes in SQLite. Every statement names the user. No user is NULL, which equals no name."""

import sqlite3
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from tierline.core.memory import MAX_NOTES, MemoryEntry, MemoryNote, cosine, notes_full_error
from tierline.foundation.stores.corruption import coerce_to_text, salvage_note, warn_once
from tierline.foundation.stores.sqlite.connection import SqliteConnection
from tierline.foundation.system.concurrency import run_in_thread

_HAS_VALID_NUMBER = "typeof(number) = 'integer'"


@dataclass(frozen=True)
class SqliteMemoryStore:
    _get_connection: Callable[[], SqliteConnection]

    async def add(self, user: str | None, key: str, text: str, written: datetime, taint: str | None = None) -> int:
        def add(db: sqlite3.Connection) -> int:
            same = (
                f"SELECT number FROM notes WHERE user IS ? AND (key = ? OR text = ?) AND {_HAS_VALID_NUMBER} "
                "ORDER BY key != ?"
            )
            if found := db.execute(same, (user, key, text, key)).fetchone():
                return int(found[0])
            total, highest, live = db.execute(
                f"SELECT count(*), max(CASE WHEN {_HAS_VALID_NUMBER} THEN number ELSE 0 END), count(text) "
                "FROM notes WHERE user IS ?",
                (user,),
            ).fetchone()
            if live >= MAX_NOTES:
                raise notes_full_error()
            number: int = max(total, highest or 0) + 1
            row = (user, number, key, written.isoformat(), text, taint)
            db.execute("INSERT INTO notes (user, number, key, written, text, taint) VALUES (?, ?, ?, ?, ?, ?)", row)
            return number

        return await self._get_connection().write(add)

    async def read(self, user: str | None) -> Sequence[MemoryNote]:
        query = "SELECT number, text, written, taint FROM notes WHERE user IS ? AND text NOTNULL ORDER BY 1 DESC"
        return [salvage_note(self._get_connection().path, user, *row) for row in await self._numbered_rows(query, user)]

    async def remove(self, user: str | None, number: int) -> bool:
        if number.bit_length() > 63:  # More than SQLite can be asked about.
            return False
        erase = (
            "UPDATE notes SET text = NULL, written = NULL, taint = NULL, recipe = NULL, embedding = NULL "
            "WHERE user IS ? AND number = ?"
        )
        return await self._get_connection().write(lambda db: db.execute(erase, (user, number)).rowcount > 0)

    async def keep_vectors(self, user: str | None, recipe: str, vectors: Mapping[int, Sequence[float]]) -> None:
        rows = [(recipe, struct.pack(f"<{len(vector)}f", *vector), user, number) for number, vector in vectors.items()]
        keep = "UPDATE notes SET recipe = ?, embedding = ? WHERE user IS ? AND number = ? AND text NOTNULL"
        await self._get_connection().write(lambda db: db.executemany(keep, rows).close())

    async def cosines(self, user: str | None, recipe: str, vector: Sequence[float]) -> Mapping[int, float]:
        """A damaged vector counts as none, so that it is made again."""
        layout = struct.Struct(f"<{len(vector)}f")
        query = (
            "SELECT number, embedding FROM notes "
            "WHERE user IS ? AND recipe = ? AND typeof(embedding) = 'blob' AND length(embedding) = ?"
        )
        rows = await self._numbered_rows(query, user, recipe, layout.size)
        found = await run_in_thread(lambda: {number: cosine(vector, layout.unpack(packed)) for number, packed in rows})
        return {number: value for number, value in found.items() if abs(value) <= 2}

    async def entries(self) -> list[MemoryEntry]:
        query = "SELECT number, text, written, taint, user, key FROM notes ORDER BY user, number"
        path = self._get_connection().path
        return [
            MemoryEntry(
                None if user is None else coerce_to_text(user),
                coerce_to_text(key),
                None if text is None else salvage_note(path, user, number, text, written, taint),
            )
            for number, text, written, taint, user, key in await self._numbered_rows(query)
        ]

    async def _numbered_rows(self, query: str, *values: object) -> list[Any]:
        """The first column is the note's number. A note without one could never be removed, so it is left out."""
        connection = self._get_connection()
        rows = await connection.read(lambda db: db.execute(query, values).fetchall())
        numbered = [row for row in rows if isinstance(row[0], int)]
        if len(numbered) < len(rows):
            warn_once(f"A note in {connection.path} has a damaged number, and is left out.")
        return numbered
