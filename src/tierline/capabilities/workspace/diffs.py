"""Reads a patch as models write it: a unified diff, or the "*** Begin Patch" envelope. No change is silently dropped.

Models miscount, so the counts in a hunk's header settle only what the lines themselves leave open.
"""

import codecs
import re
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from typing import Literal

from tierline.capabilities.workspace.decoding import lines_of, unified
from tierline.core.errors import ToolError

MAX_FILES = 100
MAX_HUNKS = 1000

FORMAT = (
    'Write a unified diff ("--- a/PATH", "+++ b/PATH", "@@"), or "*** Begin Patch", "*** Update File: PATH", "@@", '
    'the lines, "*** End Patch". Each line of a hunk starts with a space, - or +.'
)
_SECTION = re.compile(r"\*\*\* (add|update|delete) file:(.*)", re.IGNORECASE)
_NUMBERS = re.compile(r"@@+ *-(\d{1,9})(?:,(\d{1,9}))? +\+\d{1,9}(?:,(\d{1,9}))? *(?:@@|$)")
_GIT_HEADER = re.compile(r"(new file mode|deleted file mode|new mode|rename from|rename to|copy from|copy to) (.*)")
_CLOSING = re.compile(r"```|\*\*\* End Patch|(EOF|PATCH)\s*$", re.IGNORECASE)
_SIGNATURE = re.compile(r"\n-- \n\d+\.\d+.*\n*\Z")  # As git format-patch ends.


@dataclass(slots=True)
class Hunk:
    lines: list[tuple[str, str]] = field(default_factory=list)  # Each is " ", "-" or "+", and the text.
    anchors: list[str] = field(default_factory=list)  # Lines that come before it, such as that of its function.
    line: int | None = None  # How many lines it says come before it.
    at_end: bool = False
    unended: set[str] = field(default_factory=set)  # The kinds of line that have "No newline at end of file".


@dataclass(slots=True)
class FilePatch:
    # "either" has two names and no word on why: a move if the second is free, else an update of the second.
    action: Literal["add", "update", "delete", "copy", "either"]
    path: str
    target: str | None = None
    hunks: list[Hunk] = field(default_factory=list)
    executable: bool | None = None


def parse(patch: str) -> list[FilePatch]:
    lines = lines_of(_SIGNATURE.sub("\n", unified(patch).removeprefix("\ufeff")))
    preamble = takewhile(lambda line: not line.startswith("@@"), lines)  # Later, those words may be a file's text.
    if begin := next((line for line in preamble if line.strip() == "*** Begin Patch"), None):
        if not any(line.lstrip().lower().startswith("*** end patch") for line in lines):
            raise ToolError('The patch has no "*** End Patch", so it may have been cut short. Send it whole.')
        lines = [line.removeprefix(begin[: begin.index("*")]) for line in lines]
    enveloped = [number for number, line in enumerate(lines) if _SECTION.match(line)]
    starts = enveloped or _diff_starts(lines)
    if not starts or any(line.startswith("@@") for line in lines[: starts[0]]):
        raise ToolError(f"The patch does not begin by naming a file. {FORMAT}")
    if len(starts) > MAX_FILES or sum(line.startswith("@@") for line in lines) > MAX_HUNKS:
        raise ToolError(f"A patch may have {MAX_FILES} files and {MAX_HUNKS:,} hunks. Send it in parts.")
    sections = [_trimmed(lines[start:end]) for start, end in pairwise([*starts, len(lines)])]
    return list(map(_from_envelope if enveloped else _from_diff, sections))


def _diff_starts(lines: list[str]) -> list[int]:
    starts: list[int] = []
    announced = False  # Whether a "diff" line has begun this file's part already.
    old, new = 0, 0  # The lines that the hunk's header says are still to come, on each side.
    for number, line in enumerate(lines):
        if line.startswith("diff "):
            starts.append(number)
            announced, old, new = True, 0, 0
        elif line.startswith("@@"):
            counts = _NUMBERS.match(line)
            old, new = (int(counts[2] or 1), int(counts[3] or 1)) if counts else (0, 0)
            announced = False
        elif [each[:3] for each in lines[number : number + 2]] == ["---", "+++"] and _names_files(lines, number):
            # Removing "-- a" and adding "++ b" at the end of a hunk looks just like a header.
            if not announced and ((old, new) != (1, 1) or "/" in line):
                starts.append(number)
            announced, old = False, old - 1
        else:
            old, new = old - (line[:1] != "+"), new - (line[:1] != "-")
    return starts


def _names_files(lines: list[str], number: int) -> bool:
    old, new, after = [*lines[number : number + 3], "@@"][:3]
    return old[3:4] == new[3:4] == " " and (after.startswith("@@") or "/dev/null" in old + new)


def _trimmed(section: list[str]) -> list[str]:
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


def _from_envelope(section: list[str]) -> FilePatch:
    verb, _, path = section[0].partition(":")
    path, body = path.strip(), section[1:]
    if "add" in verb.lower():
        body = body[1:] if body and body[0].startswith("@@") else body
        body = body[:-1] if body and body[-1].strip() == "*** End of File" else body
        return FilePatch("add", path, hunks=_hunks(path, [line or "+" for line in body]))
    if "delete" in verb.lower():
        return FilePatch("delete", path, hunks=_hunks(path, body))
    target = body.pop(0).partition(":")[2].strip() if body and body[0].lower().startswith("*** move to:") else None
    if [line[:4] for line in body[:2]] == ["--- ", "+++ "]:  # A diff's header inside the envelope.
        del body[:2]
    return _checked(FilePatch("update", path, target, _hunks(path, body, anchored=True)))


def _from_diff(section: list[str]) -> FilePatch:
    named = next((n for n, line in enumerate(section[:-1]) if line[:4] + section[n + 1][:4] == "--- +++ "), None)
    first = next((n for n, line in enumerate(section) if line.startswith(("@@", "+", "-"))), len(section))
    head = section[:first]
    facts = {found[1]: found[2].strip() for found in map(_GIT_HEADER.match, head) if found}
    mode = facts.get("new mode") or facts.get("new file mode")
    if any(line.startswith(("Binary files", "GIT binary")) or line.endswith(("120000", "160000")) for line in head):
        raise ToolError(f"A patch cannot change binary files, links or submodules, as {section[0]!r:.200} does.")
    if named == first:
        old, new, body = _name(section[first][4:]), _name(section[first + 1][4:]), section[first + 2 :]
    else:
        names = section[0].removeprefix("diff --git ")
        middle = names.find(" b/") if names.count(" b/") == 1 else len(names) // 2
        old, new, body = _name(names[:middle]), _name(names[middle:]), section[first:]
    if (old.startswith("a/") or old == "/dev/null") and (new.startswith("b/") or new == "/dev/null"):
        old, new = old.removeprefix("a/"), new.removeprefix("b/")
    if old == "/dev/null" or "new file mode" in facts:
        file = FilePatch("add", new)
    elif new == "/dev/null" or "deleted file mode" in facts:
        file = FilePatch("delete", old)
    elif verb := next((verb for verb in ("rename", "copy") if {f"{verb} from", f"{verb} to"} <= facts.keys()), None):
        source, target = _name(facts[f"{verb} from"]), _name(facts[f"{verb} to"])
        file = FilePatch("copy" if verb == "copy" else "update", source, target)
    else:
        file = FilePatch("update", old) if old == new else FilePatch("either", old, new)
    file.hunks = _hunks(file.path, [line or "+" for line in body] if file.action == "add" else body)
    file.executable = mode.endswith("755") if mode else None
    return _checked(file)


def _name(written: str) -> str:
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


def _hunks(path: str, body: list[str], *, anchored: bool = False) -> list[Hunk]:
    hunks = [Hunk()]
    for line, following in pairwise([*body, ""]):
        hunk = hunks[-1]
        if line.startswith("@@"):
            hunks.append(hunk := Hunk(anchors=[] if hunk.lines else hunk.anchors))
            if numbers := _NUMBERS.match(line):
                hunk.line = max(0, int(numbers[1]) - (numbers[2] != "0"))  # An empty range names the line before.
            elif anchored and (anchor := line.removeprefix("@@").strip().removesuffix("@@").strip()).strip("."):
                hunk.anchors.append(anchor)
        elif line.strip() == "*** End of File":
            hunk.at_end = True
        elif line.startswith("\\ ") and hunk.lines:
            hunk.unended.add(hunk.lines[-1][0])
        elif line[:1] in " -+":
            if line or not following.startswith("@@"):  # An empty line has lost its space, or just parts two hunks.
                hunk.lines.append((line[:1] or " ", line[1:]))
        else:
            raise ToolError(f"In the patch for {path:.200}, the line {line!r:.200} is not part of a hunk. {FORMAT}")
    return [hunk for hunk in hunks if hunk.lines]


def _checked(file: FilePatch) -> FilePatch:
    changes = any(kind != " " for hunk in file.hunks for kind, _ in hunk.lines)
    if file.action == "update" and not (changes or file.target or file.executable is not None):
        raise ToolError(f"The patch for {file.path:.200} changes nothing. {FORMAT}")
    return file
