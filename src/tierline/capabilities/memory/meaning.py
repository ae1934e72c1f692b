"""How near each note is to a query. A vector is a cache: a note gets one when a search first finds it without."""

import math
from collections.abc import Mapping, Sequence

from tierline.core.notes import Note, Notes
from tierline.foundation.embeddings import Embedder
from tierline.foundation.embeddings.embedder import BATCH


async def cosines(
    store: Notes, user: str | None, notes: Sequence[Note], query: str, embedder: Embedder
) -> Mapping[int, float]:
    (vector,) = map(_unit, await embedder.embed([query]))
    recipe = f"{embedder.name} {len(vector)}"
    found = await store.cosines(user, recipe, vector)
    if not (missing := [note for note in notes if note.number not in found]):
        return found
    for start in range(0, len(missing), BATCH):  # Each is kept at once, so that a failure wastes no earlier one.
        batch = missing[start : start + BATCH]
        made = zip(batch, await embedder.embed(note.text for note in batch), strict=True)
        await store.keep_vectors(user, recipe, {note.number: _unit(each) for note, each in made})
    return await store.cosines(user, recipe, vector)


def _unit(vector: Sequence[float]) -> list[float]:
    length = math.hypot(*vector) or 1.0
    return [number / length for number in vector]
