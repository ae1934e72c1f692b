"""Replaces exact text in a file, as `edit_file` does."""

from tierline.capabilities.workspace.edit import hints
from tierline.capabilities.workspace.text_codec import normalize_newlines
from tierline.capabilities.workspace.text_file import TextFile, TextSplice
from tierline.core.errors import ToolError
from tierline.core.limits import MAX_TEXT

MAX_REPLACED = 100_000  # Matches of one edit.


def replace_text(data: bytes, old: str, new: str, *, everywhere: bool = False) -> bytes:
    """Return `data` with the one occurrence of `old`, or each of them, replaced by `new`."""
    document = TextFile(data)
    old = normalize_newlines(old)
    new = normalize_newlines(new)
    if not old:
        raise ToolError("`old` is empty. Give the text to replace, or use write_file for a whole file.")
    if old == new:
        raise ToolError("`old` and `new` are the same, so nothing would change. Put the changed text in `new`.")
    text = document.text
    if (first := text.find(old)) < 0:
        raise ToolError(f"`old` is not in it. {hints.missing_text_hint(text, old, new)}")
    if not everywhere and (second := text.find(old, first + 1)) >= 0:  # str.count would miss one that overlaps.
        one, two = (text.count("\n", 0, at) + 1 for at in (first, second))
        raise ToolError(
            f"`old` is in it more than once, first on lines {one} and {two}. "
            "Add nearby text to make it unique, or set replace_all."
        )
    if (count := text.count(old)) > MAX_REPLACED or count * len(new) > MAX_TEXT:
        raise ToolError(f"an edit may replace {MAX_REPLACED:,} matches with {MAX_TEXT:,} characters. Do it in parts.")
    splices = []
    at = first
    while at >= 0:
        splices.append(TextSplice(at, at + len(old), new))
        at = text.find(old, at + len(old))
    return document.apply_splices(splices)
