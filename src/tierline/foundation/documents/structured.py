"""Parsers for CSV and JSON. Each value is written beside its name, so that any part makes sense alone.

Values keep the spelling that the file gives them. No value is converted to a number or a date.
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from tierline.foundation.documents.section import (
    MAX_CHARACTERS,
    MAX_PARTS,
    DocumentSection,
    UnreadableDocumentError,
    check_count,
    decode_utf8,
)

SECTION_CHARACTERS = 700  # Of neighbouring records that make one section.
SAMPLE_ROWS = 50  # Rows that decide the delimiter and the header.
_DECLARED_DELIMITER = re.compile(r"sep=(.)\n")  # Excel's first line.
_DELIMITERS = "\t;,|"
_EMPTY_ROWS = re.compile(rf"^[{_DELIMITERS} \n]+\n", re.MULTILINE)  # A spreadsheet may export a million of them.

TableRow = tuple[int, list[str]]  # Its number in a spreadsheet, and its cells.


def parse_csv(content: bytes) -> Iterator[DocumentSection]:
    text = io.StringIO(decode_utf8(content), newline=None).read()
    if declared := _DECLARED_DELIMITER.match(text):
        text = text[declared.end() :]
    delimiters = declared[1] if declared else _DELIMITERS
    check_count(_max_cell_count(text, delimiters), MAX_PARTS, "cells")
    delimiter = max(delimiters, key=lambda each: _delimiter_score(text, each))
    return _group_into_sections("row", label_rows(list(_rows(text, delimiter))))


def _max_cell_count(text: str, delimiters: str) -> int:
    filled = _EMPTY_ROWS.sub("", text)
    return filled.count("\n") + max(map(filled.count, delimiters))


def label_rows(rows: list[TableRow]) -> Iterator[tuple[int, str]]:
    """Each row as `name: value; name: value`. The header is the first row that is not much emptier than the rest."""
    filled = [sum(map(bool, cells)) for _, cells in rows[:SAMPLE_ROWS]]
    median = sorted(filled)[len(filled) // 2] if filled else 0
    start = next((at for at, count in enumerate(filled) if count > median / 2), 0)
    unlabelled = rows if start == len(rows) - 1 else rows[:start]  # A header with no rows under it is only a row.
    for number, cells in unlabelled:
        yield number, "; ".join(filter(None, cells))
    for number, cells in rows[start + 1 :]:
        names = iter(rows[start][1])
        pairs = [(next(names, ""), cell) for cell in cells]
        yield number, "; ".join(f"{name}: {cell}" if name else cell for name, cell in pairs if cell)


def _rows(text: str, delimiter: str) -> Iterator[TableRow]:
    number = 0
    try:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        for number, row in enumerate(reader, 1):
            if any(cells := [" ".join(cell.split()) for cell in row]):
                yield number, cells
    except csv.Error as error:
        reason = f"row {number + 1} is not valid CSV ({error})"
        raise UnreadableDocumentError(f"{reason}. Check its quotation marks.") from None


def _delimiter_score(text: str, delimiter: str) -> int:
    """How many of the first rows have the same number of cells, and more than one."""
    widths: Counter[int] = Counter()
    with suppress(UnreadableDocumentError):
        widths.update(len(cells) for _, cells in islice(_rows(text, delimiter), SAMPLE_ROWS) if len(cells) > 1)
    return max(widths.values(), default=0)


def parse_json(content: bytes) -> Iterator[DocumentSection]:
    value = _decode_json(decode_utf8(content), 0)
    if isinstance(value, list):
        return _group_into_sections("item", ((number, _flatten_json(item)) for number, item in enumerate(value, 1)))
    return iter([DocumentSection("", _flatten_json(value))])


def parse_json_lines(content: bytes) -> Iterator[DocumentSection]:
    check_count(content.count(b"\n"), MAX_PARTS, "lines")
    numbered = enumerate(io.StringIO(decode_utf8(content), newline=None), 1)
    values = ((number, _decode_json(line.rstrip(), number - 1)) for number, line in numbered if line.strip())
    return _group_into_sections("line", ((number, _flatten_json(value)) for number, value in values))


def _decode_json(text: str, lines_before: int) -> Any:
    """An object is a tuple of pairs, which keeps both values of a name that is there twice."""
    check_count(sum(map(text.count, ",[{")), MAX_PARTS, "values")
    try:
        return json.loads(text, object_pairs_hook=tuple, parse_float=str, parse_int=str, strict=False)
    except json.JSONDecodeError as error:
        where = f"line {lines_before + error.lineno}, column {error.colno}"
        raise UnreadableDocumentError(f"it is not valid JSON at {where} ({error.msg}). Correct it there.") from None


def _flatten_json(value: Any) -> str:
    found = []
    size = 0
    for line in _leaf_lines(value, ""):
        found.append(line)
        size += len(line)
        check_count(size, MAX_CHARACTERS, "characters of text")  # A long name is repeated for every value under it.
    return "\n".join(found).strip()


def _leaf_lines(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, tuple):
        for name, item in value:
            yield from _leaf_lines(item, f"{path}.{name}" if path else name)
        yield ""  # Text is cut at blank lines first, which keeps a record together.
    elif isinstance(value, list):
        for item in value:
            yield from _leaf_lines(item, path)
    elif value is not None:
        text = value.strip() if isinstance(value, str) else json.dumps(value)
        yield f"{path}: {text}" if path else text


def _group_into_sections(unit: str, records: Iterable[tuple[int, str]]) -> Iterator[DocumentSection]:
    def section() -> DocumentSection:
        return DocumentSection(f"{unit} {first}" if first == last else f"{unit}s {first}-{last}", text)

    first = 0
    last = 0
    text = ""
    for number, record in records:
        if text and len(text) + len(record) > SECTION_CHARACTERS:
            yield section()
            text = ""
        if not text:
            first = number
        last = number
        text = f"{text}\n\n{record}".strip()
    yield section()
