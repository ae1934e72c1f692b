"""Notes in a table beside the journal. Every statement names the user, and no user is NULL, which equals no name."""

import sqlite3
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime

from tierline.core.notes import MAX_NOTES, Note, cosine, notes_full
from tierline.foundation.threads import in_thread

Access = Callable[[], AbstractContextManager[sqlite3.Connection]]


@dataclass(frozen=True)
class SqliteNotes:
    _reading: Access
    _writing: Access

    async def add(self, user: str | None, key: str, text: str, written: datetime, taint: str | None = None) -> int:
        with self._writing() as db:
            same = "SELECT number FROM notes WHERE user IS ? AND (key = ? OR text = ?) ORDER BY key != ?"
            if found := db.execute(same, (user, key, text, key)).fetchone():
                return int(found[0])
            ever, kept = db.execute("SELECT count(*), count(text) FROM notes WHERE user IS ?", (user,)).fetchone()
            if kept >= MAX_NOTES:
                raise notes_full()
            row = (user, ever + 1, key, written.isoformat(), text, taint)
            db.execute("INSERT INTO notes (user, number, key, written, text, taint) VALUES (?, ?, ?, ?, ?, ?)", row)
            return int(ever + 1)

    async def read(self, user: str | None) -> Sequence[Note]:
        with self._reading() as db:
            query = "SELECT number, text, written, taint FROM notes WHERE user IS ? AND text NOTNULL ORDER BY 1 DESC"
            return [
                Note(n, text, datetime.fromisoformat(at), taint) for n, text, at, taint in db.execute(query, (user,))
            ]

    async def remove(self, user: str | None, number: int) -> bool:
        if number.bit_length() > 63:  # More than SQLite can be asked about.
            return False
        with self._writing() as db:
            erase = (
                "UPDATE notes SET text = NULL, written = NULL, taint = NULL, recipe = NULL, embedding = NULL "
                "WHERE user IS ? AND number = ?"
            )
            return db.execute(erase, (user, number)).rowcount > 0

    async def keep_vectors(self, user: str | None, recipe: str, vectors: Mapping[int, Sequence[float]]) -> None:
        rows = [(recipe, struct.pack(f"<{len(vector)}f", *vector), user, number) for number, vector in vectors.items()]
        with self._writing() as db:
            keep = "UPDATE notes SET recipe = ?, embedding = ? WHERE user IS ? AND number = ? AND text NOTNULL"
            db.executemany(keep, rows)

    async def cosines(self, user: str | None, recipe: str, vector: Sequence[float]) -> Mapping[int, float]:
        with self._reading() as db:
            query = "SELECT number, embedding FROM notes WHERE user IS ? AND recipe = ?"
            rows = db.execute(query, (user, recipe)).fetchall()
        unpack = struct.Struct(f"<{len(vector)}f").unpack
        return await in_thread(lambda: {number: cosine(vector, unpack(packed)) for number, packed in rows})

    async def entries(self) -> list[tuple[str | None, str, Note | None]]:
        """Every user and key, in the order of the numbers, with the note unless it was removed."""
        with self._reading() as db:
            rows = db.execute("SELECT user, key, number, text, written, taint FROM notes ORDER BY user, number")
            return [
                (user, key, None if text is None else Note(number, text, datetime.fromisoformat(at), taint))
                for user, key, number, text, at, taint in rows
            ]
