"""Splits text, at its strongest breaks, into chunks that an embedding model reads whole. No word is left out."""

import re
from collections.abc import Iterator

CHUNK_SIZE = 800  # Characters: about 200 tokens of English, and MiniLM was trained on 256 at most.
CHUNK_OVERLAP = 150  # A cut inside a paragraph repeats the last sentence or line, if it is no longer than this.

_BREAKS = [re.compile(pattern) for pattern in (r"\n\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\n", r"\s")]
_SENTENCE_START = re.compile(r"[.!?]\s+(?=\S)|\n(?=\S)")


def split_into_chunks(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > CHUNK_SIZE:
        end = _chunk_end(text, start)
        if chunk := text[start:end].strip():
            yield chunk
        sentences = list(_SENTENCE_START.finditer(text, end - CHUNK_OVERLAP, end))
        ends_paragraph = text.endswith("\n\n", 0, end)
        start = sentences[-1].end() if sentences and not ends_paragraph else end
    if chunk := text[start:].strip():
        yield chunk


def _chunk_end(text: str, start: int) -> int:
    """Where a chunk ends: at the last break of the strongest kind that leaves it a third full."""
    for kind in _BREAKS:
        if found := list(kind.finditer(text, start + CHUNK_SIZE // 3, start + CHUNK_SIZE)):
            return found[-1].end()
    return start + CHUNK_SIZE
