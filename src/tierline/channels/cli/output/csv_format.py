"""CSV for spreadsheets. No cell is a live formula, whether the comma, the semicolon or the tab is the separator.

With another separator than the comma, quotes protect nothing: any semicolon, tab or line break starts a new cell.
"""

import csv
import io
import json
import re
from collections.abc import Iterable

from tierline.core.json_values import as_text
from tierline.foundation.text.escaping import escape_controls

_FORMULA_START = "[-=+@＝＋－＠]"  # noqa: RUF001
_PADDING = r'[\s"]*'  # A spreadsheet may drop spaces and quotes from the start of a cell.
# A spreadsheet would take these for a formula, a number or a date, or drop their first character.
_NOT_TEXT = re.compile(rf"{_PADDING}{_FORMULA_START}|[\s']|[\d.,:/eE%$ -]+$")
_INNER_CELL = re.compile(rf"([;\t\n]{_PADDING})({_FORMULA_START})?")
_SEMICOLON_BEFORE_FORMULA = re.compile(rf";(?={_PADDING}{_FORMULA_START})")


def csv_line(values: Iterable[object]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(map(_format_cell, values))
    return line.getvalue()


def _format_cell(value: object) -> str:
    match value:
        case dict() | list():
            return _json_cell(value)
        case str():
            return _text_cell(value)
        case None:
            return ""
        case _:
            return as_text(value)


def _text_cell(value: str) -> str:
    text = _INNER_CELL.sub(_escape_formula, escape_controls(value))
    return f"'{text}" if _NOT_TEXT.match(value) else text


def _escape_formula(cell: re.Match[str]) -> str:
    before, formula_start = cell.groups()
    return f"{before}'{formula_start}" if formula_start else before


def _json_cell(value: object) -> str:
    """JSON has no raw tab or line break, and a semicolon only in a string, where an escape means the same."""
    text = json.dumps(value, ensure_ascii=False)
    if escape_controls(text) != text:
        text = json.dumps(value)
    return _SEMICOLON_BEFORE_FORMULA.sub(r"\\u003b", text)
