"""Folder listings and file errors for the model. They are bounded, and name only what it may read."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from tierline.capabilities.workspace.access.boundary import WorkspaceBoundary
from tierline.core.errors import ToolError

MAX_LISTED = 200  # Entries in the listing of a folder.
MAX_HINTED = 20  # Entries in the error for a missing file.


def list_folder(boundary: WorkspaceBoundary, folder: Path) -> str:
    return "\n".join(_entry_names(boundary, sorted(folder.iterdir()), MAX_LISTED)) or "(empty folder)"


@contextmanager
def explain_file_errors(boundary: WorkspaceBoundary, real: Path, verb: str) -> Iterator[None]:
    """Complete any failure into a sentence that names the file as the model knows it."""
    try:
        yield
    except (ToolError, OSError) as error:
        raise ToolError(f"Cannot {verb} {boundary.relative_name(real)}: {_error_text(boundary, error, real)}") from None


def _error_text(boundary: WorkspaceBoundary, error: ToolError | OSError, real: Path) -> str:
    match error:
        case ToolError():
            return str(error)
        case FileNotFoundError():
            return f"it does not exist. {_path_advice(boundary, real)}"
        case NotADirectoryError() | FileExistsError():
            return "part of its path is a file, not a folder. Check the path."
        case _:  # The error's own text would show the absolute path.
            return f"{error.strerror or type(error).__name__}. Try another path, or report this."


def _path_advice(boundary: WorkspaceBoundary, missing: Path) -> str:
    """What may have been meant by a path that does not exist."""
    with suppress(OSError):  # A hint must not hide the error that it adds to.
        if advice := _suggest_paths(boundary, missing):
            return advice
    return "Check the path."


def _suggest_paths(boundary: WorkspaceBoundary, missing: Path) -> str | None:
    while missing != boundary.root and not missing.parent.exists():
        missing = missing.parent
    folder = missing.parent
    if not boundary.is_visible(folder):
        return None
    entries = sorted(folder.iterdir())
    by_name = {entry.name.casefold(): entry for entry in entries}
    close = [by_name[name] for name in difflib.get_close_matches(missing.name.casefold(), by_name, cutoff=0.75)]
    if matches := [boundary.relative_name(entry) for entry in close if entry != missing and boundary.is_visible(entry)]:
        return f"Did you mean {' or '.join(matches)}?"
    place = "The workspace" if folder == boundary.root else f"{boundary.relative_name(folder)}/"
    return f"{place} holds: {', '.join(_entry_names(boundary, entries, MAX_HINTED)) or 'nothing'}"


def _entry_names(boundary: WorkspaceBoundary, entries: list[Path], limit: int) -> list[str]:
    rest = iter(entries)
    shown = islice(filter(boundary.is_visible, rest), limit)
    labels = [f"{entry.name}/" if entry.is_dir() else entry.name for entry in shown]
    more = len(list(rest))
    return [*labels, f"(and {more:,} more)"] if more else labels
