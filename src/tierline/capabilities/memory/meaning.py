"""How near each note is to a query. A vector is a cache: a note gets one when a search first finds it without."""

import math
from collections.abc import Mapping, Sequence

from tierline.core.notes import Note, Notes
from tierline.foundation.embeddings import Embedder


async def cosines(
    store: Notes, user: str | None, notes: Sequence[Note], query: str, embedder: Embedder
) -> Mapping[int, float]:
    (vector,) = map(_unit, await embedder.embed([query]))
    recipe = f"{embedder.name} {len(vector)}"
    found = await store.cosines(user, recipe, vector)
    if not (missing := {note.number: note.text for note in notes if note.number not in found}):
        return found
    made = map(_unit, await embedder.embed(missing.values()))
    await store.keep_vectors(user, recipe, dict(zip(missing, made, strict=True)))
    return await store.cosines(user, recipe, vector)


def _unit(vector: Sequence[float]) -> list[float]:
    length = math.hypot(*vector) or 1.0
    return [number / length for number in vector]
