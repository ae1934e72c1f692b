"""Globs on the files that a call touches. An allow rule matches strictly, and any other rule broadly."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from tierline.core.errors import UsageError
from tierline.core.tools import Tool
from tierline.governance.policy.arguments import json_children
from tierline.governance.policy.three_valued import MatchResult, UndecidableMatch, all_match, any_match

MAX_PATH = 4096  # Characters.
_PATH = re.compile(r"(^|_)(path|file|file_?name|filepath|dir|directory|directories|folder|cwd)s?$")
_MAYBE_PATH = re.compile(r"(source|src|destination|dest|dst|target)s?")  # These count only if they hold text.
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_AMBIGUOUS_PATH = re.compile(r"^[~\s]|^\w+:(?!/[^/])|[*?$\0]|%[0-9A-Fa-f]{2}|(^|/)\.\.[. ]*(/|$)")
_UNRESOLVED_PATH = UndecidableMatch("it cannot be told where its path leads")


class PathGlob:
    def __init__(self, pattern: str, *, broad: bool) -> None:
        text = os.path.expanduser(pattern).replace("\\", "/")
        if ".." in text.split("/") or text.startswith("!") or re.search(r"\{.*,.*\}", text) or len(text) > MAX_PATH:
            raise UsageError(
                f"The path {pattern!r:.200} cannot be used. Write one without .., ! or braces, such as docs/**, "
                "and several as a list."
            )
        self._broad = broad
        self._absolute = bool(_ABSOLUTE.match(text))
        self._parts = self._split(text)
        if self._parts and "/" not in text.rstrip("/"):  # A bare name matches in any folder.
            self._parts.insert(0, "**")
        if broad or text.endswith("/") or not self._parts:
            self._parts.append("**")

    def matches_resolved(self, root: str, name: str) -> bool:
        """For a path whose location is known. To restrict, /docs also means the folder's own, as it does to git."""
        if name.startswith("/"):  # It is in an added folder.
            return (self._absolute or self._broad) and self._matches_segments(self._split(name))
        relative = (self._broad or not self._absolute) and self._matches_segments(self._split(name))
        return relative or (self._absolute and self._matches_segments(self._split(f"{root}/{name}")))

    def matches(self, path: Any) -> MatchResult:
        """For a path that only the tool can resolve."""
        if not isinstance(path, str) or len(path) > MAX_PATH:
            return _UNRESOLVED_PATH
        path = path.replace("\\", "/")
        if _AMBIGUOUS_PATH.search(path) or bool(_ABSOLUTE.match(path)) != self._absolute:
            return _UNRESOLVED_PATH
        if self._matches_segments(names := self._split(path)):
            return True
        if not self._broad:
            return False
        fixed = self._parts[: self._parts.index("**")]
        above = len(names) < max(1, len(fixed)) and all(map(_segment_matches, names, fixed))
        return UndecidableMatch("its path may be a folder above that one") if above else False

    def _split(self, path: str) -> list[str]:
        names = [name for name in path.split("/") if name not in ("", ".")]
        if not self._broad:
            return names
        # The spellings that macOS or Windows take for one name.
        return [unicodedata.normalize("NFC", name.casefold()).partition(":")[0].rstrip(". ") for name in names]

    def _matches_segments(self, names: list[str]) -> bool:
        reached = {0}  # How many names the parts so far can account for. So no pattern takes exponential time.
        for part in self._parts:
            if part == "**":
                reached = set(range(min(reached), len(names) + 1))
            elif not (reached := {at + 1 for at in reached if at < len(names) and _segment_matches(names[at], part)}):
                return False
        return len(names) in reached


def match_call_paths(globs: Sequence[PathGlob], tool: Tool, arguments: dict[str, Any], *, broad: bool) -> MatchResult:
    """Whether any of a call's files is covered or, unless `broad`, whether all are."""
    if tool.touches:
        try:
            root, names = tool.touches(arguments)
        except Exception:
            return _UNRESOLVED_PATH
        found: list[MatchResult] = [any(glob.matches_resolved(root, name) for glob in globs) for name in names]
    else:
        absent = [None for name in tool.spec.parameters.get("properties", {}).keys() - arguments if _is_path(name)]
        found = [any_match(glob.matches(path) for glob in globs) for path in (*_path_values(arguments), *absent)]
    return any_match(found) if broad else bool(found) and all_match(found)


def takes_paths(tool: Tool) -> bool:
    return bool(tool.touches) or any(map(_may_be_path, _property_names(tool.spec.parameters)))


def _path_values(value: Any, name: str = "") -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _path_values(item, name)
    elif isinstance(value, dict):
        inner = [path for key, item in value.items() for path in _path_values(item, key)]
        yield from inner or ([value] if _is_path(name) else [])
    elif not isinstance(value, bool) and (_is_path(name) or (isinstance(value, str) and _may_be_path(name))):
        yield value


def _property_names(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        yield from schema["properties"]
    for inner in json_children(schema):
        yield from _property_names(inner)


def _is_path(name: str) -> bool:
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
    return bool(_PATH.search(snake)) and not snake.startswith(("max_", "num_"))


def _may_be_path(name: str) -> bool:
    return _is_path(name) or bool(_MAYBE_PATH.fullmatch(name.lower()))


def _segment_matches(name: str, part: str) -> bool:
    return name == part or fnmatchcase(name, part)  # Web frameworks have folders that are really named [id].
