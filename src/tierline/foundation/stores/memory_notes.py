"""Notes that last as long as the process, and otherwise behave as the others do."""

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from tierline.core.notes import MAX_NOTES, Note, cosine, notes_full


@dataclass
class _Owner:
    numbers: dict[str, int] = field(default_factory=dict)  # By key, of removed notes too.
    notes: dict[int, Note] = field(default_factory=dict)
    vectors: dict[int, tuple[str, Sequence[float]]] = field(default_factory=dict)  # Each with its recipe.


class MemoryNotes:
    def __init__(self) -> None:
        self._owners: defaultdict[str | None, _Owner] = defaultdict(_Owner)
        self._lock = threading.Lock()

    async def add(self, user: str | None, key: str, text: str, written: datetime, taint: str | None = None) -> int:
        with self._lock:
            owner = self._owners[user]
            same = (note.number for note in owner.notes.values() if note.text == text)
            if number := owner.numbers.get(key) or next(same, None):
                return number
            if len(owner.notes) >= MAX_NOTES:
                raise notes_full()
            number = owner.numbers[key] = len(owner.numbers) + 1
            owner.notes[number] = Note(number, text, written, taint)
            return number

    async def read(self, user: str | None) -> Sequence[Note]:
        with self._lock:
            return list(reversed(self._owners[user].notes.values()))

    async def remove(self, user: str | None, number: int) -> bool:
        with self._lock:
            owner = self._owners[user]
            owner.notes.pop(number, None)
            owner.vectors.pop(number, None)
            return 1 <= number <= len(owner.numbers)

    async def keep_vectors(self, user: str | None, recipe: str, vectors: Mapping[int, Sequence[float]]) -> None:
        with self._lock:
            owner = self._owners[user]
            owner.vectors |= {number: (recipe, vector) for number, vector in vectors.items() if number in owner.notes}

    async def cosines(self, user: str | None, recipe: str, vector: Sequence[float]) -> Mapping[int, float]:
        with self._lock:
            kept = self._owners[user].vectors.items()
            return {number: cosine(vector, other) for number, (made_by, other) in kept if made_by == recipe}
