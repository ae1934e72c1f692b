"""Draws a change to a file, whole: long lines wrap, and a changed line ending can be seen."""

import difflib
import io
from collections.abc import Iterator, Sequence

from tierline.capabilities.workspace.changes import Change
from tierline.channels.terminal import ink
from tierline.channels.terminal.ink import Line

CONTEXT = 3
COMPARED = 4000  # Lines that are matched one by one, which can take quadratic time. More show as replaced together.
_STYLES = {"+": "green", "-": "red", " ": "dim"}

Row = tuple[str, int, str]  # A sign, a line's number, and the line. No sign stands for lines that are passed over.


def draw_change(change: Change, width: int) -> list[Line]:
    rows = list(compare(change.before or "", change.after or ""))
    added, removed = (sum(sign == wanted for sign, _, _ in rows) for wanted in "+-")
    fate = "  new file" if change.before is None else "  deleted" if change.after is None else ""
    name = change.path.replace("\n", "\\n")
    title = ink.text((name, "bold"), (fate, "dim"), (f"  +{added}", "green"), (f" -{removed}", "red"))
    return [*ink.draw(title, width), *draw_rows(rows, width, numbered=True)]


def draw_rows(rows: Sequence[Row], width: int, *, numbered: bool) -> list[Line]:
    digits = len(str(max((number for _, number, _ in rows), default=0)))
    all_crlf = all(line.endswith("\r\n") for _, _, line in rows if line.endswith("\n"))
    lines = []
    for sign, number, line in rows:
        if not sign:
            lines.append(ink.row(width, (f"{'⋮':>{digits if numbered else 1}}", "dim")))
            continue
        shown = line.removesuffix("\r\n") if all_crlf else line.removesuffix("\n")
        if sign != " ":  # Or a change of nothing but trailing spaces could not be seen.
            shown = shown.rstrip(" \t").ljust(len(shown), "·")
        unended = "  (no line break)" if numbered and sign != " " and not line.endswith("\n") else ""
        body = ink.draw(ink.text((shown, _STYLES[sign]), (unended, "dim")), width - numbered * (digits + 1) - 2)
        body = ink.hang(body or [[]], (f"{sign} ", _STYLES[sign]), "  ")
        lines += ink.hang(body, (f"{number:>{digits}} ", "dim"), " " * (digits + 1)) if numbered else body
    return lines


def compare(before: str, after: str) -> Iterator[Row]:
    old, new = (io.StringIO(side, newline="\n").readlines() for side in (before, after))
    start = max(0, _shared(old, new) - CONTEXT)
    old, new = old[start:], new[start:]
    end = max(0, min(_shared(old[::-1], new[::-1]), min(len(old), len(new)) - CONTEXT) - CONTEXT)
    old, new = old[: len(old) - end], new[: len(new) - end]
    for index, group in enumerate(_groups(old, new)):
        if index:
            yield "", 0, ""
        for kind, old_from, old_to, new_from, new_to in group:
            if kind != "equal":
                yield from (("-", start + at + 1, old[at]) for at in range(old_from, old_to))
            yield from ((" " if kind == "equal" else "+", start + at + 1, new[at]) for at in range(new_from, new_to))


def _groups(old: list[str], new: list[str]) -> Iterator[Sequence[tuple[str, int, int, int, int]]]:
    if min(len(old), len(new)) > COMPARED:
        yield [("replace", 0, len(old), 0, len(new))]
    else:
        yield from difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(CONTEXT)


def _shared(one: list[str], other: list[str]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
