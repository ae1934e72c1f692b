"""Parses and applies a patch as models write it: a unified diff, or the "*** Begin Patch" envelope.

No change is silently dropped. Models miscount, so the counts in a hunk's header settle only what the lines
themselves leave open. A hunk is applied where its lines are, or not at all. Context lines keep their bytes.
"""

import codecs
import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise, takewhile
from typing import Literal

from tierline.capabilities.workspace.edit import hints
from tierline.capabilities.workspace.text_codec import normalize_newlines, split_lines
from tierline.capabilities.workspace.text_file import TextFile, TextSplice
from tierline.core.errors import ToolError

MAX_FILES = 100
MAX_HUNKS = 1000
MAX_SEARCHED = 10**9  # Characters of the file, times the hunks and anchors that are each looked for in it.

PATCH_FORMAT_ADVICE = (
    'Write a unified diff ("--- a/PATH", "+++ b/PATH", "@@"), or "*** Begin Patch", "*** Update File: PATH", "@@", '
    'the lines, "*** End Patch". Each line of a hunk starts with a space, - or +.'
)
_SECTION = re.compile(r"\*\*\* (add|update|delete) file:(.*)", re.IGNORECASE)
_HUNK_HEADER = re.compile(r"@@+ *-(\d{1,9})(?:,(\d{1,9}))? +\+\d{1,9}(?:,(\d{1,9}))? *(?:@@|$)")
_GIT_HEADER = re.compile(r"(new file mode|deleted file mode|new mode|rename from|rename to|copy from|copy to) (.*)")
_CLOSING = re.compile(r"```|\*\*\* End Patch|(EOF|PATCH)\s*$", re.IGNORECASE)
_SIGNATURE = re.compile(r"\n-- \n\d+\.\d+.*\n*\Z")  # As git format-patch ends.
# The last is for anchors alone. A hunk that has the wrong indentation would give its new lines the wrong one too.
_LINE_NORMALIZERS: tuple[Callable[[str], str], ...] = (str, str.rstrip, str.strip)


@dataclass(slots=True)
class PatchHunk:
    lines: list[tuple[str, str]] = field(default_factory=list)  # Each is " ", "-" or "+", and the text.
    anchors: list[str] = field(default_factory=list)  # Lines that come before it, such as that of its function.
    line: int | None = None  # How many lines it says come before it.
    at_end: bool = False
    no_newline: set[str] = field(default_factory=set)  # The kinds of line that have "No newline at end of file".


@dataclass(slots=True)
class FilePatch:
    # "either" has two names and no word on why: a move if the second is free, else an update of the second.
    action: Literal["add", "update", "delete", "copy", "either"]
    path: str
    target: str | None = None
    hunks: list[PatchHunk] = field(default_factory=list)
    executable: bool | None = None


def parse_patch(patch: str) -> list[FilePatch]:
    lines = split_lines(_SIGNATURE.sub("\n", normalize_newlines(patch).removeprefix("\ufeff")))
    preamble = takewhile(lambda line: not line.startswith("@@"), lines)  # Later, those words may be a file's text.
    if begin := next((line for line in preamble if line.strip() == "*** Begin Patch"), None):
        if not any(line.lstrip().lower().startswith("*** end patch") for line in lines):
            raise ToolError('The patch has no "*** End Patch", so it may have been cut short. Send it whole.')
        lines = [line.removeprefix(begin[: begin.index("*")]) for line in lines]
    enveloped = [number for number, line in enumerate(lines) if _SECTION.match(line)]
    starts = enveloped or _diff_starts(lines)
    if not starts or any(line.startswith("@@") for line in lines[: starts[0]]):
        raise ToolError(f"The patch does not begin by naming a file. {PATCH_FORMAT_ADVICE}")
    if len(starts) > MAX_FILES or sum(line.startswith("@@") for line in lines) > MAX_HUNKS:
        raise ToolError(f"A patch may have {MAX_FILES} files and {MAX_HUNKS:,} hunks. Send it in parts.")
    sections = [_trim_section(lines[start:end]) for start, end in pairwise([*starts, len(lines)])]
    parse_section = _parse_envelope_section if enveloped else _parse_diff_section
    return [parse_section(section) for section in sections]


def _diff_starts(lines: list[str]) -> list[int]:
    starts: list[int] = []
    announced = False  # Whether a "diff" line has begun this file's part already.
    # The lines that the hunk's header says are still to come, on each side.
    old = 0
    new = 0
    for number, line in enumerate(lines):
        if line.startswith("diff "):
            starts.append(number)
            announced = True
            old = 0
            new = 0
        elif line.startswith("@@"):
            counts = _HUNK_HEADER.match(line)
            old = int(counts[2] or 1) if counts else 0
            new = int(counts[3] or 1) if counts else 0
            announced = False
        elif [each[:3] for each in lines[number : number + 2]] == ["---", "+++"] and _is_file_header(lines, number):
            # Removing "-- a" and adding "++ b" at the end of a hunk looks just like a header.
            if not announced and ((old, new) != (1, 1) or "/" in line):
                starts.append(number)
            announced = False
            old -= 1
        else:
            if not line.startswith("+"):
                old -= 1
            if not line.startswith("-"):
                new -= 1
    return starts


def _is_file_header(lines: list[str], number: int) -> bool:
    old, new, after = [*lines[number : number + 3], "@@"][:3]
    return old[3:4] == new[3:4] == " " and (after.startswith("@@") or "/dev/null" in old + new)


def _trim_section(section: list[str]) -> list[str]:
    """Without the fence or closing words, and the prose after them, provided that no change follows."""
    end = len(section)
    for number in range(len(section) - 1, 0, -1):
        if section[number].startswith(("+", "-", "@@")):
            break
        if _CLOSING.match(section[number]) or section[number].startswith(("Index: ", "*** Begin Patch")):
            end = number
    while not section[end - 1]:
        end -= 1
    return section[:end]


def _parse_envelope_section(section: list[str]) -> FilePatch:
    verb, _, path = section[0].partition(":")
    path = path.strip()
    body = section[1:]
    if "add" in verb.lower():
        if body and body[0].startswith("@@"):
            del body[0]
        if body and body[-1].strip() == "*** End of File":
            del body[-1]
        return FilePatch("add", path, hunks=_parse_hunks(path, [line or "+" for line in body]))
    if "delete" in verb.lower():
        return FilePatch("delete", path, hunks=_parse_hunks(path, body))
    target = body.pop(0).partition(":")[2].strip() if body and body[0].lower().startswith("*** move to:") else None
    if [line[:4] for line in body[:2]] == ["--- ", "+++ "]:  # A diff's header inside the envelope.
        del body[:2]
    return _require_change(FilePatch("update", path, target, _parse_hunks(path, body, anchored=True)))


def _parse_diff_section(section: list[str]) -> FilePatch:
    named = next((n for n, line in enumerate(section[:-1]) if line[:4] + section[n + 1][:4] == "--- +++ "), None)
    first = next((n for n, line in enumerate(section) if line.startswith(("@@", "+", "-"))), len(section))
    head = section[:first]
    headers = {found[1]: found[2].strip() for found in map(_GIT_HEADER.match, head) if found}
    mode = headers.get("new mode") or headers.get("new file mode")
    if any(line.startswith(("Binary files", "GIT binary")) or line.endswith(("120000", "160000")) for line in head):
        raise ToolError(f"A patch cannot change binary files, links or submodules, as {section[0]!r:.200} does.")
    if named == first:
        old = _parse_path(section[first][4:])
        new = _parse_path(section[first + 1][4:])
        body = section[first + 2 :]
    else:
        names = section[0].removeprefix("diff --git ")
        middle = names.find(" b/") if names.count(" b/") == 1 else len(names) // 2
        old = _parse_path(names[:middle])
        new = _parse_path(names[middle:])
        body = section[first:]
    if (old.startswith("a/") or old == "/dev/null") and (new.startswith("b/") or new == "/dev/null"):
        old = old.removeprefix("a/")
        new = new.removeprefix("b/")
    if old == "/dev/null" or "new file mode" in headers:
        file = FilePatch("add", new)
    elif new == "/dev/null" or "deleted file mode" in headers:
        file = FilePatch("delete", old)
    elif verb := next((verb for verb in ("rename", "copy") if {f"{verb} from", f"{verb} to"} <= headers.keys()), None):
        source = _parse_path(headers[f"{verb} from"])
        target = _parse_path(headers[f"{verb} to"])
        file = FilePatch("copy" if verb == "copy" else "update", source, target)
    else:
        file = FilePatch("update", old) if old == new else FilePatch("either", old, new)
    file.hunks = _parse_hunks(file.path, [line or "+" for line in body] if file.action == "add" else body)
    file.executable = mode.endswith("755") if mode else None
    return _require_change(file)


def _parse_path(written: str) -> str:
    """A path without the time that diff puts after it, or the quotes and escapes that git puts on an unusual one."""
    name = written.strip().partition("\t")[0]
    if len(name) < 2 or not name[0] == name[-1] == '"':
        return name
    try:
        if not re.fullmatch(r'(?:[^\\]|\\[0-3][0-7]{2}|\\[\\"tn])*+', name[1:-1]):
            raise ValueError
        return codecs.decode(name[1:-1].encode(), "unicode_escape").encode("latin-1").decode()
    except ValueError:
        raise ToolError(f"The path {name:.200} cannot be read. Write it plainly, without quotes.") from None


def _parse_hunks(path: str, body: list[str], *, anchored: bool = False) -> list[PatchHunk]:
    hunks = [PatchHunk()]
    for line, following in pairwise([*body, ""]):
        hunk = hunks[-1]
        if line.startswith("@@"):
            hunk = PatchHunk(anchors=[] if hunk.lines else hunk.anchors)
            hunks.append(hunk)
            if numbers := _HUNK_HEADER.match(line):
                start = int(numbers[1])
                hunk.line = start if numbers[2] == "0" else max(0, start - 1)  # An empty range names the line before.
            elif anchored and (anchor := line.removeprefix("@@").strip().removesuffix("@@").strip()).strip("."):
                hunk.anchors.append(anchor)
        elif line.strip() == "*** End of File":
            hunk.at_end = True
        elif line.startswith("\\ ") and hunk.lines:
            hunk.no_newline.add(hunk.lines[-1][0])
        elif line[:1] in " -+":
            if line or not following.startswith("@@"):  # An empty line has lost its space, or just parts two hunks.
                hunk.lines.append((line[:1] or " ", line[1:]))
        else:
            raise ToolError(
                f"In the patch for {path:.200}, the line {line!r:.200} is not part of a hunk. {PATCH_FORMAT_ADVICE}"
            )
    return [hunk for hunk in hunks if hunk.lines]


def _require_change(file: FilePatch) -> FilePatch:
    changes = any(kind != " " for hunk in file.hunks for kind, _ in hunk.lines)
    if file.action == "update" and not (changes or file.target or file.executable is not None):
        raise ToolError(f"The patch for {file.path:.200} changes nothing. {PATCH_FORMAT_ADVICE}")
    return file


class _PatchLineIndex:
    """A file's lines under one normalization, joined so that finding a run of them is a search for a string."""

    def __init__(self, lines: list[str], normalize: Callable[[str], str]) -> None:
        self._normalize = normalize
        self._joined = "\n".join(["", *map(normalize, lines), ""])
        self.starts = array("q", accumulate((len(normalize(line)) + 1 for line in lines), initial=0))

    def after(self, wanted: list[str], line: int) -> int | None:
        return self._line_at(self._joined.find(self._needle(wanted), self.starts[min(line, len(self.starts) - 1)]))

    def before(self, wanted: list[str], line: int) -> int | None:
        needle = self._needle(wanted)
        return self._line_at(self._joined.rfind(needle, 0, self.starts[min(line, len(self.starts) - 1)] + len(needle)))

    def containing(self, words: str, line: int) -> int | None:
        at = self._joined.find(words, self.starts[line])
        return None if at < 0 else bisect_left(self.starts, at) - 1

    def _needle(self, wanted: list[str]) -> str:
        return "\n".join(["", *map(self._normalize, wanted), ""])

    def _line_at(self, at: int) -> int | None:
        return None if at < 0 else bisect_left(self.starts, at)


def apply_hunks(data: bytes, hunks: list[PatchHunk]) -> bytes:
    document = TextFile(data)
    if sum(1 + len(hunk.anchors) for hunk in hunks) * len(document.text) > MAX_SEARCHED:
        raise ToolError(f"a file this large takes {MAX_SEARCHED // len(document.text)} hunks at a time. Send fewer.")
    lines = split_lines(document.text)
    indexes = [_PatchLineIndex(lines, normalize) for normalize in _LINE_NORMALIZERS]
    blocks: list[tuple[int, int, list[str]]] = []
    cursor = 0
    offset = 0
    ends_in_newline = not lines or document.text.endswith("\n")
    for number, hunk in enumerate(hunks, 1):
        old = [text for kind, text in hunk.lines if kind != "+"]
        try:
            start = _locate_hunk(indexes, hunk, old, cursor, offset)
        except ToolError as error:
            raise ToolError(f"hunk {number} {error}") from None
        if start is None:
            quoted = "\n".join(old) + "\n"
            problem = f"the lines that hunk {number} keeps or removes are not in it."
            raise hints.MissingTextError(problem, hints.missing_text_hint(document.text, quoted), quoted)
        blocks += _changed_blocks(hunk, start)
        cursor = start + len(old)
        if hunk.line is not None and old:
            offset = start - hunk.line
        if hunk.no_newline and cursor == len(lines):
            ends_in_newline = hunk.no_newline == {"-"}
    blocks.sort(key=lambda block: block[:2])
    if any(one[1] > other[0] for one, other in pairwise(blocks)):
        raise ToolError("two hunks change the same lines. Make one hunk of them.")
    return document.apply_splices(_blocks_to_splices(document.text, indexes[0].starts, blocks, ends_in_newline))


def _locate_hunk(
    indexes: list[_PatchLineIndex], hunk: PatchHunk, old: list[str], cursor: int, offset: int
) -> int | None:
    count = len(indexes[0].starts) - 1
    anchored = False
    for anchor in hunk.anchors:
        # The hunk before may lie in the same function, whose line is then behind the cursor.
        tries = (indexes[-1].after([anchor], cursor), *(indexes[0].containing(anchor, at) for at in (cursor, 0)))
        found = next((line for line in tries if line is not None), None)
        anchored = found is not None
        if found is not None:
            cursor = max(cursor, found) if old else found + 1
    if not old:
        if hunk.anchors and not anchored:
            raise ToolError(f"goes after {hunk.anchors[-1]!r:.200}, which is not in it. Quote the lines around it.")
        if hunk.line is not None:
            return max(0, min(hunk.line + offset, count))
        return cursor if anchored and not hunk.at_end else count
    for lines in indexes[:-1]:
        if (hunk.at_end or hunk.no_newline) and lines.before(old, count) == count - len(old):
            return count - len(old)
        first = lines.after(old, cursor)
        if anchored and first is not None:
            return first
        if hunk.line is not None:
            expected = max(0, hunk.line + offset)
            if near := [line for line in (lines.after(old, expected), lines.before(old, expected)) if line is not None]:
                return min(near, key=lambda line: abs(line - expected))
            continue
        if first is None and not anchored:
            first = lines.after(old, 0)
        if first is not None:
            if (second := lines.after(old, first + 1)) is not None:
                raise ToolError(f"fits at lines {first + 1} and {second + 1}. Quote more of the lines around it.")
            return first
    return None


def _changed_blocks(hunk: PatchHunk, line: int) -> Iterator[tuple[int, int, list[str]]]:
    """Each run of changed lines: the first that goes, the one after the last, and what comes instead."""
    for kept, group in groupby(hunk.lines, key=lambda each: each[0] == " "):
        run = list(group)
        end = line + sum(kind != "+" for kind, _ in run)
        if not kept:
            yield line, end, [text for kind, text in run if kind == "+"]
        line = end


def _blocks_to_splices(
    text: str, starts: Sequence[int], blocks: list[tuple[int, int, list[str]]], ends_in_newline: bool
) -> list[TextSplice]:
    """The blocks as changes to the text. Those that reach its end become one, which settles the last newline."""
    splices = [TextSplice(starts[first], starts[end], "\n".join([*new, ""])) for first, end, new in blocks]
    start = starts[-1]
    tail = list[str]()
    while splices and splices[-1].end == start:
        start, _, new = splices.pop()
        tail.insert(0, new)
    # The last newline before the tail is taken into it, since it may be missing, or have to go.
    new = ("\n" if start else "") + "".join(tail)
    return [*splices, TextSplice(max(0, start - 1), len(text), new if ends_in_newline else new.removesuffix("\n"))]
