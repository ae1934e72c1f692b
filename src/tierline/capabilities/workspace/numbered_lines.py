"""A file's lines with their numbers, as the coding agent sees them: a page of a file, or what an edit changed.

Each row is a number, a tab and the line. In a change, the number of a removed or added line has - or + before it.
"""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import islice

from tierline.capabilities.workspace.text_codec import split_lines
from tierline.capabilities.workspace.text_file import common_prefix_length

MAX_PAGE_CHARS = 28_000  # Which leaves room in one result for the last line, and for what plugins add.
MAX_LINE_CHARS = 2000  # On a page of several lines.
MAX_CHANGE_ROWS = 80
MAX_CHANGE_WIDTH = 200  # Characters of each.
CONTEXT_LINES = 3
COMPARED_LINES = 300  # At a time, so that the time is linear in the file's size.
GAP = "..."

_LINE_NUMBER = re.compile(r"^ *[-+]?\d+(?:\t|→|$)", re.MULTILINE)


def format_page(lines: list[str], first: int, limit: int, room: int) -> str:
    """Whole lines from the index `first`, in about `room` characters, and then their range and the way on."""
    if not lines:
        return "[The file is empty.]"
    wanted = lines[first : first + limit if limit > 0 else None]
    width = room if len(wanted) == 1 else min(MAX_LINE_CHARS, room)
    rows: list[str] = []
    for number, line in enumerate(wanted, first + 1):
        row = f"{number}\t{_cut(line, width)}"
        room -= len(row) + 1
        if rows and room < 0:
            break
        rows.append(row)
    last = first + len(rows)
    footer = f"Lines {first + 1} to {last} of {len(lines)}."
    if last < len(lines):
        footer += f" To go on, use offset={last + 1}."
    if len(wanted) > 1 and any(len(line) > width for line in wanted[: len(rows)]):
        footer += " For more of a line that is cut, read it with limit=1."
    return "\n".join([*rows, f"[{footer}]"])


def format_changes(changes: list[tuple[str, str, str]], *, with_names: bool) -> list[str]:
    """The changed lines of files, each given as its name, its old text and its new text."""
    rows: list[str] = []
    for name, before, after in changes:
        changed = list(islice(_changed_rows(split_lines(before), split_lines(after)), MAX_CHANGE_ROWS + 1))
        rows += [f"{name}:", *changed] if with_names and changed else changed
        if len(rows) > MAX_CHANGE_ROWS:
            return [*rows[:MAX_CHANGE_ROWS], "[More lines changed than are shown.]"]
    return rows


def has_line_numbers(text: str) -> bool:
    """Whether text looks copied from such rows. Its first line may begin after the number."""
    lines = split_lines(text)
    later = [line for line in lines[1:] if line] or lines
    return ("\t" in text or "→" in text) and all(map(_LINE_NUMBER.match, later))


def _changed_rows(old: list[str], new: list[str]) -> Iterator[str]:
    done = None  # The index of the new line that follows the latest change.
    for removed, added in _differences(old, new):
        lead = max(0, added.start - CONTEXT_LINES)
        if done is not None and lead <= done + CONTEXT_LINES:
            lead = done
        elif done is not None:
            yield from _rows("", new, range(done, done + CONTEXT_LINES))
            yield GAP
        yield from _rows("", new, range(lead, added.start))
        same = common_prefix_length(old[removed.start], new[added.start]) if removed and added else 0
        yield from _rows("-", old, removed, same)
        yield from _rows("+", new, added, same)
        done = added.stop
    if done is not None:
        yield from _rows("", new, range(done, min(len(new), done + CONTEXT_LINES)))


def _differences(old: list[str], new: list[str]) -> Iterator[tuple[range, range]]:
    """Each run of removed lines, with the lines that were added in its place."""
    old_end = len(old)
    new_end = len(new)
    while old_end and new_end and old[old_end - 1] == new[new_end - 1]:
        old_end -= 1
        new_end -= 1
    old_at = 0
    new_at = 0
    while old_at < old_end or new_at < new_end:
        if old_at < old_end and new_at < new_end and old[old_at] == new[new_at]:
            old_at += 1
            new_at += 1
            continue
        old_part = old[old_at : min(old_end, old_at + COMPARED_LINES)]
        new_part = new[new_at : min(new_end, new_at + COMPARED_LINES)]
        same = SequenceMatcher(None, old_part, new_part).get_matching_blocks()[0]
        yield range(old_at, old_at + same.a), range(new_at, new_at + same.b)
        old_at += same.a
        new_at += same.b


def _rows(mark: str, lines: list[str], indexes: range, column: int = 0) -> Iterator[str]:
    """The change in the first line begins at `column`, which has to be shown however long the line is."""
    for index in indexes:
        line = lines[index]
        if index == indexes.start and column > MAX_CHANGE_WIDTH * 3 // 4:
            line = f"…{line[column - MAX_CHANGE_WIDTH // 4 :]}"
        yield f"{mark}{index + 1}\t{_cut(line, MAX_CHANGE_WIDTH)}"


def _cut(line: str, width: int) -> str:
    return line if len(line) <= width else f"{line[:width]}[… {len(line) - width:,} more characters]"
