"""A hunk is applied where its lines are, or not at all. Lines that it only quotes keep their bytes."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise

from tierline.capabilities.workspace import hints
from tierline.capabilities.workspace.decoding import lines_of
from tierline.capabilities.workspace.diffs import Hunk
from tierline.capabilities.workspace.text import Document, Splice
from tierline.core.errors import ToolError

MAX_SEARCHED = 10**9  # Characters of the file, times the hunks and anchors that are each looked for in it.

# The last is for anchors alone. A hunk that has the wrong indentation would give its new lines the wrong one too.
_LENIENCY: tuple[Callable[[str], str], ...] = (str, str.rstrip, str.strip)


class _Lines:
    """A file's lines in one spelling, joined so that finding a run of them is a search for a string."""

    def __init__(self, lines: list[str], spell: Callable[[str], str]) -> None:
        self._spell = spell
        self._joined = "\n".join(["", *map(spell, lines), ""])
        self.starts = array("q", accumulate((len(spell(line)) + 1 for line in lines), initial=0))

    def after(self, wanted: list[str], line: int) -> int | None:
        return self._number(self._joined.find(self._needle(wanted), self.starts[min(line, len(self.starts) - 1)]))

    def before(self, wanted: list[str], line: int) -> int | None:
        needle = self._needle(wanted)
        return self._number(self._joined.rfind(needle, 0, self.starts[min(line, len(self.starts) - 1)] + len(needle)))

    def mentioning(self, words: str, line: int) -> int | None:
        at = self._joined.find(words, self.starts[line])
        return None if at < 0 else bisect_left(self.starts, at) - 1

    def _needle(self, wanted: list[str]) -> str:
        return "\n".join(["", *map(self._spell, wanted), ""])

    def _number(self, at: int) -> int | None:
        return None if at < 0 else bisect_left(self.starts, at)


def patched(data: bytes, hunks: list[Hunk]) -> bytes:
    document = Document(data)
    if sum(1 + len(hunk.anchors) for hunk in hunks) * len(document.text) > MAX_SEARCHED:
        raise ToolError(f"a file this large takes {MAX_SEARCHED // len(document.text)} hunks at a time. Send fewer.")
    lines = lines_of(document.text)
    spellings = [_Lines(lines, spell) for spell in _LENIENCY]
    blocks: list[tuple[int, int, list[str]]] = []
    cursor, drift, ended = 0, 0, not lines or document.text.endswith("\n")
    for number, hunk in enumerate(hunks, 1):
        old = [text for kind, text in hunk.lines if kind != "+"]
        try:
            start = _locate(spellings, hunk, old, cursor, drift)
        except ToolError as error:
            raise ToolError(f"hunk {number} {error}") from None
        if start is None:
            hint = hints.for_missing(document.text, "\n".join(old) + "\n")
            raise ToolError(f"the lines that hunk {number} keeps or removes are not in it. {hint}")
        blocks += _blocks(hunk, start)
        cursor = start + len(old)
        if hunk.line is not None and old:
            drift = start - hunk.line
        if hunk.unended and cursor == len(lines):
            ended = hunk.unended == {"-"}
    blocks.sort(key=lambda block: block[:2])
    if any(one[1] > other[0] for one, other in pairwise(blocks)):
        raise ToolError("two hunks change the same lines. Make one hunk of them.")
    return document.spliced(_splices(document.text, spellings[0].starts, blocks, ended))


def _locate(spellings: list[_Lines], hunk: Hunk, old: list[str], cursor: int, drift: int) -> int | None:
    count, anchored = len(spellings[0].starts) - 1, False
    for anchor in hunk.anchors:
        # The hunk before may lie in the same function, whose line is then behind the cursor.
        tries = (spellings[-1].after([anchor], cursor), *(spellings[0].mentioning(anchor, at) for at in (cursor, 0)))
        found = next((line for line in tries if line is not None), None)
        anchored = found is not None
        if found is not None:
            cursor = max(cursor, found) if old else found + 1
    if not old:
        if hunk.anchors and not anchored:
            raise ToolError(f"goes after {hunk.anchors[-1]!r:.200}, which is not in it. Quote the lines around it.")
        if hunk.line is not None:
            return max(0, min(hunk.line + drift, count))
        return cursor if anchored and not hunk.at_end else count
    for lines in spellings[:-1]:
        if (hunk.at_end or hunk.unended) and lines.before(old, count) == count - len(old):
            return count - len(old)
        first = lines.after(old, cursor)
        if anchored and first is not None:
            return first
        if hunk.line is not None:
            said = max(0, hunk.line + drift)
            if near := [line for line in (lines.after(old, said), lines.before(old, said)) if line is not None]:
                return min(near, key=lambda line: abs(line - said))
            continue
        if first is None and not anchored:
            first = lines.after(old, 0)
        if first is not None:
            if (second := lines.after(old, first + 1)) is not None:
                raise ToolError(f"fits at lines {first + 1} and {second + 1}. Quote more of the lines around it.")
            return first
    return None


def _blocks(hunk: Hunk, line: int) -> Iterator[tuple[int, int, list[str]]]:
    """Each run of changed lines: the first that goes, the one after the last, and what comes instead."""
    for kept, group in groupby(hunk.lines, key=lambda each: each[0] == " "):
        run = list(group)
        end = line + sum(kind != "+" for kind, _ in run)
        if not kept:
            yield line, end, [text for kind, text in run if kind == "+"]
        line = end


def _splices(text: str, starts: Sequence[int], blocks: list[tuple[int, int, list[str]]], ended: bool) -> list[Splice]:
    """The blocks as changes to the text. Those that reach its end become one, which settles the last newline."""
    splices = [Splice(starts[first], starts[end], "".join(f"{line}\n" for line in new)) for first, end, new in blocks]
    start, tail = starts[-1], list[str]()
    while splices and splices[-1].end == start:
        start, _, new = splices.pop()
        tail.insert(0, new)
    # The last newline before the tail is taken into it, since it may be missing, or have to go.
    new = ("\n" if start else "") + "".join(tail)
    return [*splices, Splice(max(0, start - 1), len(text), new if ended else new.removesuffix("\n"))]
