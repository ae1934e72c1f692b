import pytest

from tests.support.embeddings import Words
from tierline import Knowledge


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
