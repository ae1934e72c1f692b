"""`PathPatterns`: absolute globs, each of which covers what it matches and all below that."""

import fnmatch
import re
from collections.abc import Iterable
from pathlib import Path


class PathPatterns:
    """`**` stands for any number of folders. A name also matches itself, since folders are really named [id]."""

    def __init__(self, patterns: Iterable[Path]) -> None:
        self._patterns = [without_trailing_wildcard(pattern).parts for pattern in patterns]
        last_names = {parts[-1] for parts in self._patterns}
        self._last_name = re.compile(
            "|".join(f"{fnmatch.translate(n)}|{re.escape(n)}\\Z" for n in last_names) or "(?!)"
        )

    def may_end_with(self, name: str) -> bool:
        """A quick test, which spares most files of a large tree the slow one."""
        return bool(self._last_name.match(name))

    def covers(self, path: Path) -> bool:
        return any(_covers(parts, path.parts) for parts in self._patterns)


def is_pattern(path: Path) -> bool:
    return any(character in str(path) for character in "*?[")


def without_trailing_wildcard(pattern: Path) -> Path:
    while pattern.name == "**":
        pattern = pattern.parent
    return pattern


def _covers(parts: tuple[str, ...], names: tuple[str, ...]) -> bool:
    reached = {0}  # How many names the parts so far can account for. So no pattern takes exponential time.
    for part in parts:
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            rest = (at for at in reached if at < len(names))
            reached = {at + 1 for at in rest if names[at] == part or fnmatch.fnmatchcase(names[at], part)}
        if not reached:
            return False
    return True
