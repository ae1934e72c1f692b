import re
import zlib


class Words:
    """An embedder that counts words, and keeps all that it was sent."""

    secrets = ()

    def __init__(self, name="words", width=512):
        self.name, self.width, self.seen = name, width, []

    async def embed(self, texts):
        self.seen += texts
        vectors = [[0.0] * self.width for _ in texts]
        for vector, text in zip(vectors, texts, strict=True):
            for word in re.findall(r"\w+", text.lower()):
                vector[zlib.crc32(word.encode()) % self.width] += 1
        return vectors
