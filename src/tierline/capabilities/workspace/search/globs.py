"""Matches paths against a glob, name by name, so that no pattern can take exponential time."""

import fnmatch
import functools
import re
from collections.abc import Callable

from tierline.core.errors import ToolError

MAX_PATTERN = 1000  # Characters.
MAX_ALTERNATIVES = 64

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


def filter_by_glob(paths: list[str], pattern: str, within: str = "") -> list[str]:
    """Those of `paths` that match. A pattern without a slash is for a file's name, at any depth.

    One with a slash may start at the workspace or at the folder `within`, since models write both.
    """
    if len(pattern) > MAX_PATTERN:
        raise ToolError(f"A glob may have {MAX_PATTERN:,} characters. Use a shorter one.")
    found: set[str] = set()
    for alternative in _expand_braces(pattern.removeprefix("!")):
        if ".." in (parts := alternative.split("/")) or alternative.startswith(("/", "~/")):
            raise ToolError(f"The glob {pattern!r:.200} leaves the workspace. Write it relative to the workspace.")
        parts = ["**", *parts] if len(parts) == 1 else [part for part in parts if part != "."]
        if not parts or parts[-1] in ("", "**"):
            parts = [*parts[:-1], "**", "*"]
        *folders, name = parts
        name_matches = _name_matcher(name or "*")
        folder_matches = _folder_matcher(list(filter(None, folders)), within)
        for path in paths:
            folder, _, basename = path.rpartition("/")
            if name_matches(basename) and folder_matches(folder):
                found.add(path)
    return [path for path in paths if (path in found) != pattern.startswith("!")]


def _expand_braces(pattern: str) -> set[str]:
    pending = [pattern]
    done = list[str]()
    while pending:
        if len(pending) + len(done) > MAX_ALTERNATIVES:
            raise ToolError(f"A glob may have {MAX_ALTERNATIVES} alternatives in braces. Use fewer.")
        if braces := _BRACES.search(each := pending.pop()):
            pending += [each[: braces.start()] + one.strip() + each[braces.end() :] for one in braces[1].split(",")]
        else:
            done.append(each)
    return set(done)


def _name_matcher(part: str) -> Callable[[str], object]:
    # Web frameworks have folders that are really named [id].
    return re.compile(f"{fnmatch.translate(part)}|{re.escape(part)}\\Z").match


def _folder_matcher(parts: list[str], within: str) -> Callable[[str], bool]:
    tests = [None if part == "**" else _name_matcher(part) for part in parts]

    @functools.cache
    def matches(folder: str) -> bool:
        names = folder.split("/") if folder else []
        reached = {0, within.count("/") + 1 if within else 0}  # How many names the parts so far can account for.
        for test in tests:
            if test:
                reached = {at + 1 for at in reached if at < len(names) and test(names[at])}
            elif reached:
                reached = set(range(min(reached), len(names) + 1))
        return len(names) in reached

    return matches
