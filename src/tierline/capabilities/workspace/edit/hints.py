"""Hints for a failed edit, which show the model the nearest text in the file. Time is linear in the file's size."""

import re
import unicodedata
from collections import Counter, defaultdict

from tierline.capabilities.workspace.text_codec import split_lines
from tierline.core.errors import ToolError

MAX_SHOWN = 30  # Lines in a hint.
MAX_WIDTH = 300  # Characters of each.
MAX_COMPARED = 200  # Lines of the missing text.

_WORD = re.compile(r"[^\W_]+")


class MissingTextError(ToolError):
    """An edit or a hunk quotes `text`, which is not in the file."""

    def __init__(self, problem: str, hint: str, text: str) -> None:
        super().__init__(f"{problem} {hint}")
        self.problem = problem
        self.hint = hint
        self.text = text


def missing_text_hint(text: str, old: str, new: str = "") -> str:
    lines = split_lines(text)
    wanted = split_lines(old)[:MAX_COMPARED]
    cause = ""
    if (words := _normalize_spacing(old)) and words in _normalize_spacing(text):
        cause = "It is there only with other spaces, line breaks or accents. "
    elif len(new.strip()) > 10 and new in text:
        cause = "`new` is there already, so this edit may have been made. "
    if (start := _locate_by_lines(lines, wanted)) is None:
        start = _locate_by_words(lines, wanted)
    if start is None:
        return f"{cause}Read the file, and copy the text exactly."
    # In a long passage, the part to show is where it first differs.
    same = next((n for n, (a, b) in enumerate(zip(wanted, lines[start:], strict=False)) if a != b), 0)
    first = max(0, start - 1, start + same - MAX_SHOWN // 2)
    near = lines[first : min(start + len(wanted) + 1, first + MAX_SHOWN)]
    quoted = "\n".join(line if len(line) <= MAX_WIDTH else f"{line[:MAX_WIDTH]}…" for line in near)
    return f"{cause}Copy from the nearest text, lines {first + 1} to {first + len(near)}:\n{quoted}"


def _normalize_spacing(text: str) -> str:
    """Text without the differences that are hard to see, such as tabs, no-break spaces and combining accents."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _locate_by_lines(lines: list[str], wanted: list[str]) -> int | None:
    """Each line that both have votes for where the passage starts. A long line counts for more than a brace."""
    offsets = defaultdict(list)
    for offset, line in enumerate(wanted):
        offsets[line.strip()].append(offset)
    votes: Counter[int] = Counter()
    for number, line in enumerate(map(str.strip, lines)):
        for offset in offsets.get(line, ())[:3] if len(line) > 2 else ():
            votes[max(0, number - offset)] += len(line)
    return votes.most_common(1)[0][0] if votes else None


def _locate_by_words(lines: list[str], wanted: list[str]) -> int | None:
    """Where the passage would start, going by the line that has most of the words of its longest one."""
    offset, longest = max(enumerate(wanted), key=lambda pair: len(pair[1].strip()), default=(0, ""))
    words = set(_WORD.findall(longest.casefold()))
    best = 0.0
    found = None
    for number, line in enumerate(lines):
        own = set(_WORD.findall(line.casefold()))
        if 3 * (shared := len(own & words)) >= len(words) and (score := shared + shared / (len(own) + 1)) > best:
            best = score
            found = max(0, number - offset)
    return found
