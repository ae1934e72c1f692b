import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.audited_sessions import completed
from tierline.core.errors import StoreError, TierlineError, UsageError
from tierline.foundation.stores import archive, open_store

FIXTURE = Path(__file__).parents[2] / "fixtures/export-1.jsonl"
DATA = FIXTURE.read_bytes().replace(b"\r\n", b"\n")
LINES = DATA.splitlines(keepends=True)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("archive") / "session.jsonl"

    def read(data):
        path.write_bytes(data)
        return archive.read_archive(path)

    return read


def test_the_first_format_is_read_and_written_as_it_was():
    archive.write_archive(*archive.read_archive(FIXTURE), file := io.BytesIO())
    assert file.getvalue() == DATA


async def test_any_text_comes_back_and_each_event_is_a_line_of_json(read):
    store = open_store(":memory:")
    sku = 'a\r\n\u2028\x85\0"\\ \ufeff🙂'
    await completed(store, "é 1", sku)
    archive.write_archive("é 1", records := await store.read("é 1"), file := io.BytesIO())

    assert read(file.getvalue()) == ("é 1", records)
    assert json.loads(file.getvalue().splitlines()[2])["payload"]["text"] == f"Top up {sku}"


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + DATA.replace(b"\n", b"\r\n"),
        b"\n" + DATA.replace(b"\n", b" \n\n"),
        DATA.rstrip(),
        "\n".join(json.dumps(json.loads(line), ensure_ascii=False) for line in LINES).encode(),
    ],
    ids=["a BOM and CRLF", "blank lines", "no last newline", "spaces"],
)
def test_a_file_survives_git_and_editors(read, data):
    assert read(data) == archive.read_archive(FIXTURE)


@pytest.mark.parametrize(
    ("data", "error", "says"),
    [
        (DATA.replace(b"How many", b"How much"), StoreError, "event 2 was changed"),
        (b"".join(LINES[:5] + LINES[6:]), StoreError, "event 5 was removed"),
        (b"".join([*LINES[:5], LINES[6], LINES[5], *LINES[7:]]), StoreError, "event 5 was moved"),
        (b"".join(LINES[:-1]), StoreError, "ends at event 30"),
        (DATA[:-20], StoreError, "event 31 cannot be read"),
        (DATA.replace(b"restock", b"another", 1), StoreError, "those of 'restock'"),
        (DATA.replace(b'"version":1', b'"version":2', 1), UsageError, "newer Tierline"),
        (DATA.decode().encode("utf-16"), UsageError, "UTF-16"),
        (b"".join(LINES[1:]), UsageError, "not an exported session"),
        (b"", UsageError, "not an exported session"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_as_it_was_exported_is_refused_with_the_cause(read, data, error, says):
    with pytest.raises(error, match=says):
        read(data)


@given(st.integers(0, len(DATA) - 1), st.binary(max_size=3))
def test_no_damage_gives_a_traceback_or_other_records(read, at, junk):
    try:
        found = read(DATA[:at] + junk + DATA[at + 1 :])
    except TierlineError:
        return
    assert found == archive.read_archive(FIXTURE)


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 1000)
    with pytest.raises(UsageError, match="limit for one session"):
        read(DATA)
