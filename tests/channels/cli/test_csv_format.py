import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.audited_sessions import command, completed
from tierline.channels.cli.output.csv_format import csv_line

SEPARATORS = [",", ";", "\t", ",;\t"]
TEXT = st.text(",;\t\r\n\"' =+-@\\a1\x00\x85\u2028", max_size=8)


def formulas(text, separators):
    """The cells that start as a formula does, for a reader that honours quotes and one that does not."""
    text = text.translate(dict.fromkeys(map(ord, separators), separators[0]))
    quotings = [csv.QUOTE_MINIMAL] if "," in separators else [csv.QUOTE_MINIMAL, csv.QUOTE_NONE]
    readers = [csv.reader(io.StringIO(text, newline=""), delimiter=separators[0], quoting=one) for one in quotings]
    cells = (cell for reader in readers for row in reader for cell in row)
    return [cell for cell in cells if cell.lstrip(' \t\r\n"').startswith(("=", "+", "-", "@"))]


@pytest.mark.parametrize("separators", SEPARATORS)
async def test_an_audit_holds_no_formula_with_any_separator(folder, separators):
    text = 'a;=6*7;\t+1\n@SUM(A1);" -2,=3'
    await completed(folder / "s.db", "s", sku=text, approve=False, reason=text, by="a;=6*7;")

    exported = command("audit", "export", "--format", "csv", "--store", "s.db").out

    *_, order = csv.DictReader(io.StringIO(exported, newline=""))
    assert formulas(exported, separators) == []
    assert order["reason"] == "a;'=6*7;\t'+1\n'@SUM(A1);\" '-2,=3"
    assert json.loads(order["arguments"])["sku"] == text


@pytest.mark.slow
@settings(max_examples=1000, deadline=None)
@given(st.lists(st.lists(TEXT | st.none() | st.dictionaries(TEXT, TEXT, max_size=2), max_size=3), max_size=2))
def test_no_rows_make_a_formula(rows):
    text = "".join(map(csv_line, rows))

    assert [formulas(text, separators) for separators in SEPARATORS] == [[]] * len(SEPARATORS)


@given(st.dictionaries(TEXT, TEXT, max_size=2))
def test_a_cell_of_json_keeps_its_value(value):
    ((cell,),) = csv.reader([csv_line([value])])

    assert json.loads(cell) == value


def test_ordinary_text_is_left_as_it_is():
    assert csv_line(["Zürich; 3 - 1 = 2", {"a": "b; c"}]) == 'Zürich; 3 - 1 = 2,"{""a"": ""b; c""}"\r\n'
