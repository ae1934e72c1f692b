import itertools

import pytest

from tierline.foundation.stores import archive


@pytest.fixture
def export(tmp_path):
    numbers = itertools.count()

    async def export(session):
        with (path := tmp_path / f"{next(numbers)}.jsonl").open("wb") as file:
            archive.write_archive(session.id, await session._store.read(session.id), file)
        return path

    return export
