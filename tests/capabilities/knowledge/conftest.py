import re
import zlib

import pytest

from tierline import Knowledge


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


@pytest.fixture
def embedder():
    return Words()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "docs").mkdir()
    return tmp_path / "docs"


@pytest.fixture
def write(folder):
    def write(files):
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    return write


@pytest.fixture(params=["sqlite", pytest.param("pgvector", marks=pytest.mark.slow)])
def index(request, tmp_path):
    return tmp_path / "index.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def knowledge(folder, embedder, index):
    return lambda **options: Knowledge(folder, **{"embedder": embedder, "store": index, **options})
