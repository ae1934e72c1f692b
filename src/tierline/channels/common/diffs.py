"""Draws the whole diff of a change to a file: long lines wrap, and a changed line ending can be seen."""

import difflib
import io
from collections import Counter
from collections.abc import Iterator, Sequence

from tierline.capabilities.workspace.edit.write_plan import FileChange
from tierline.channels.common import layout
from tierline.channels.common.layout import StyledLine
from tierline.channels.common.screen import styled_text

CONTEXT_LINES = 3
COMPARED_LINES = 4000  # Matching lines one by one can take quadratic time, so more show as replaced together.
_SIGN_STYLES = {"+": "green", "-": "red", " ": "dim"}

DiffRow = tuple[str, int, str]  # A sign, a line's number, and the line. No sign stands for lines that are passed over.


def draw_change(change: FileChange, width: int) -> list[StyledLine]:
    rows = list(diff_rows(change.before or "", change.after or ""))
    signs = Counter(sign for sign, _, _ in rows)
    note = ""
    if change.before is None:
        note = "  new file"
    elif change.after is None:
        note = "  deleted"
    name = change.path.replace("\n", "\\n")
    title = styled_text((name, "bold"), (note, "dim"), (f"  +{signs['+']}", "green"), (f" -{signs['-']}", "red"))
    return [*layout.draw(title, width), *draw_rows(rows, width, numbered=True)]


def draw_rows(rows: Sequence[DiffRow], width: int, *, numbered: bool) -> list[StyledLine]:
    digits = len(str(max((number for _, number, _ in rows), default=0)))
    gutter = digits + 1 if numbered else 0
    all_crlf = all(line.endswith("\r\n") for _, _, line in rows if line.endswith("\n"))
    lines = []
    for sign, number, line in rows:
        if not sign:
            lines.append(layout.row(width, (f"{'⋮':>{digits if numbered else 1}}", "dim")))
            continue
        shown = line.removesuffix("\r\n") if all_crlf else line.removesuffix("\n")
        if sign != " ":  # Or a change of nothing but trailing spaces could not be seen.
            shown = shown.rstrip(" \t").ljust(len(shown), "·")
        unended = "  (no line break)" if numbered and sign != " " and not line.endswith("\n") else ""
        body = layout.draw(styled_text((shown, _SIGN_STYLES[sign]), (unended, "dim")), width - gutter - 2)
        body = layout.prefix_lines(body or [[]], (f"{sign} ", _SIGN_STYLES[sign]), "  ")
        lines += layout.prefix_lines(body, (f"{number:>{digits}} ", "dim"), " " * gutter) if numbered else body
    return lines


def diff_rows(before: str, after: str) -> Iterator[DiffRow]:
    old, new = (io.StringIO(side, newline="\n").readlines() for side in (before, after))
    start = max(0, _common_prefix_length(old, new) - CONTEXT_LINES)
    old = old[start:]
    new = new[start:]
    common_suffix = min(_common_prefix_length(old[::-1], new[::-1]), min(len(old), len(new)) - CONTEXT_LINES)
    end = max(0, common_suffix - CONTEXT_LINES)
    old = old[: len(old) - end]
    new = new[: len(new) - end]
    for index, group in enumerate(_opcode_groups(old, new)):
        if index:
            yield "", 0, ""
        for kind, old_from, old_to, new_from, new_to in group:
            if kind != "equal":
                yield from (("-", start + at + 1, old[at]) for at in range(old_from, old_to))
            yield from ((" " if kind == "equal" else "+", start + at + 1, new[at]) for at in range(new_from, new_to))


def _opcode_groups(old: list[str], new: list[str]) -> Iterator[Sequence[tuple[str, int, int, int, int]]]:
    if min(len(old), len(new)) > COMPARED_LINES:
        yield [("replace", 0, len(old), 0, len(new))]
    else:
        yield from difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(CONTEXT_LINES)


def _common_prefix_length(one: list[str], other: list[str]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
