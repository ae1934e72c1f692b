"""Reads the diff of a finished edit from its call, since the file has already changed.

The coding agent's tools return the changed lines with their numbers and context. Otherwise the arguments serve.
"""

import re
from typing import Any, NamedTuple

from tierline.capabilities.workspace.edit.patches import FilePatch, parse_patch
from tierline.channels.common.diffs import DiffRow, diff_rows
from tierline.core.errors import ToolError

_NUMBERED_ROW = re.compile(r"([-+]?)(\d{1,9})\t(.*)")
_GAP: DiffRow = ("", 0, "")


class FileDiff(NamedTuple):
    name: str
    rows: list[DiffRow]
    is_numbered: bool = True


class EditDiff(NamedTuple):
    message: str  # The result without its rows.
    files: list[FileDiff]


def read_edit_diff(arguments: dict[str, Any], result: str) -> EditDiff:
    """It has no files if the call is no edit."""
    match arguments:
        case {"path": str(), "old": str(old), "new": str(new)}:
            message, files = _split_result(result)
            return EditDiff(message, files or [FileDiff("", list(diff_rows(f"{old}\n", f"{new}\n")), False)])
        case {"path": str(), "content": str(content)}:
            return EditDiff(result, [FileDiff("", list(diff_rows("", content)))])
        case {"patch": str(patch)}:
            message, files = _split_result(result)
            try:
                patched = [one for one in parse_patch(patch) if one.hunks and (one.action == "add" or not files)]
            except ToolError:  # It is another tool's argument of that name.
                return EditDiff(result, [])
            return EditDiff(message, [*files, *map(_patch_diff, patched)])
    return EditDiff(result, [])


def _split_result(result: str) -> EditDiff:
    heading, *lines = result.split("\n")
    message = [heading]
    files = [FileDiff("", [])]
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        if row := _NUMBERED_ROW.fullmatch(line):
            files[-1].rows.append((row[1] or " ", int(row[2]), f"{row[3]}\n"))
        elif line == "...":
            files[-1].rows.append(_GAP)
        elif line.endswith(":") and _NUMBERED_ROW.fullmatch(following):
            files.append(FileDiff(line.removesuffix(":"), []))
        elif line:
            message.append(line)
    return EditDiff("\n".join(message), [file for file in files if file.rows])


def _patch_diff(patch: FilePatch) -> FileDiff:
    """Only a new file's lines are numbered, since a hunk is applied wherever its lines are found."""
    rows: list[DiffRow] = []
    for hunk in patch.hunks:
        if rows:
            rows.append(_GAP)
        rows += [(sign, number, f"{text}\n") for number, (sign, text) in enumerate(hunk.lines, 1)]
    return FileDiff(patch.target or patch.path, rows, patch.action == "add")
