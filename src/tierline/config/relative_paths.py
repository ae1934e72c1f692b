"""Rewrites the relative paths of a file that is not in the workspace, so that they go on meaning the same files."""

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec.structs import replace

from tierline.config.tierline_toml import RuleTable, SettingsTable

_ABSOLUTE = re.compile(r"[/~]|[A-Za-z]:[/\\]")


def with_absolute_locations(table: SettingsTable, root: Path) -> SettingsTable:
    """For the code and the documents that a file in `root` names."""
    table = dict(table)
    if "tools" in table:
        table["tools"] = tuple(_absolute_reference(reference, root) for reference in table["tools"])
    if knowledge := table.get("knowledge"):
        table["knowledge"] = replace(knowledge, path=_absolute(knowledge.path, root))
    return table


def with_absolute_folders(table: SettingsTable, root: Path) -> SettingsTable:
    if not (folders := table.get("workspace", {}).get("add_dirs")):
        return table
    return table | {"workspace": table["workspace"] | {"add_dirs": tuple(_absolute(name, root) for name in folders)}}


def as_seen_from(table: SettingsTable, root: Path, workspace: Path) -> SettingsTable:
    """For the rules and folders of a file in `root`, which lies above the workspace."""
    limits = dict(table.get("workspace", {}))
    for key in limits.keys() & {"read", "write"}:
        folders = (Path(_absolute(name, root)) for name in limits[key])
        inside = (workspace if workspace.is_relative_to(folder) else folder for folder in folders)
        limits[key] = tuple(str(folder.relative_to(workspace)) for folder in inside if folder.is_relative_to(workspace))
    for key in limits.keys() & {"protect", "read_only"}:
        limits[key] = tuple(_absolute_glob(pattern, root) for pattern in limits[key])
    if "expose" in limits:
        limits["expose"] = tuple(_absolute(name, root) for name in limits["expose"])
    policy = dict(table.get("policy", {}))
    if "rules" in policy:
        rules = (rule for rule in policy["rules"] if rule.verdict != "allow" or not compares_a_path(rule))
        policy["rules"] = tuple(_rule_from(rule, root, workspace) for rule in rules)
    return table | {"workspace": limits, "policy": policy}


def with_restrictions_from(table: SettingsTable, top: Path, workspace: Path) -> SettingsTable:
    """For the personal file, whose globs are for any project. Those that restrict also hold from its top."""
    moved = as_seen_from(table, top, workspace)
    limits = dict(table.get("workspace", {}))
    for key in limits.keys() & {"protect", "read_only"}:
        limits[key] += moved["workspace"][key]
    policy = dict(table.get("policy", {}))
    if "rules" in policy:
        policy["rules"] = tuple(_rule_from_both(rule, top, workspace) for rule in policy["rules"])
    return table | {"workspace": limits, "policy": policy}


def as_exclusions(globs: Iterable[str], workspace: Path, documents: Path) -> Iterator[str]:
    """Patterns from a folder of documents, in which * also stands for a slash, that cover at least these globs."""
    for glob in globs:
        parts = Path(os.path.expanduser(_absolute_glob(glob, workspace))).parts
        fixed = parts.index("**") if "**" in parts else len(parts)
        pairs = list(zip(documents.parts, parts[:fixed], strict=False))
        if all(name == part or fnmatchcase(name, part) for name, part in pairs):
            rest = "/".join(parts[len(pairs) :]).removeprefix("**/") or "*"
            yield from dict.fromkeys((rest, rest.replace("/**/", "/")))
            if "**" in parts[len(pairs) : -1]:
                yield f"*/{rest}"


def compares_a_path(rule: RuleTable) -> bool:
    """Whether its condition reads a path as the model wrote it, which is from the workspace."""
    condition = rule.build().condition
    return condition is not None and any(path[0] == "path" for path in condition.argument_paths)


def _rule_from(rule: RuleTable, root: Path, workspace: Path) -> RuleTable:
    if not rule.path:
        return rule
    paths = []
    between = [name.casefold() for name in workspace.relative_to(root).parts]
    for pattern in _patterns(rule):
        name = pattern.rstrip("/")
        if _is_bare(pattern) and not any(fnmatchcase(folder, name.casefold()) for folder in between):
            paths.append(pattern)  # It matches in any folder, so it stays usable for tools with relative paths.
            continue
        paths.append(_absolute_glob(pattern, root))
        if pattern.startswith("/") and rule.verdict != "allow":  # To restrict, /docs also means the folder's own.
            paths.append(root.as_posix() + pattern)
    return replace(rule, path=tuple(paths), match=None, not_match=None)  # The examples were tried as it was read.


def _rule_from_both(rule: RuleTable, top: Path, workspace: Path) -> RuleTable:
    if not rule.path or rule.verdict == "allow":
        return rule
    moved = _rule_from(rule, top, workspace)
    return replace(moved, path=tuple(dict.fromkeys((*_patterns(rule), *_patterns(moved)))))


def _patterns(rule: RuleTable) -> list[str]:
    written = (rule.path,) if isinstance(rule.path, str) else rule.path or ()
    return [pattern.strip().replace("\\", "/") for pattern in written]


def _is_bare(pattern: str) -> bool:
    return "/" not in pattern.rstrip("/") and pattern.rstrip("/") not in ("", ".") and not _ABSOLUTE.match(pattern)


def _absolute_glob(pattern: str, root: Path) -> str:
    if _ABSOLUTE.match(pattern):
        return pattern
    below = "/**" if pattern.endswith("/") or pattern == "." else ""
    return Path(_absolute(f"**/{pattern}" if _is_bare(pattern) else pattern, root)).as_posix() + below


def _absolute(name: str, root: Path) -> str:
    return os.path.normpath(root / os.path.expanduser(name))


def _absolute_reference(reference: str, root: Path) -> str:
    """`load_object` looks for any module that is given as a file in that file's folder first."""
    module, _, name = (part.strip() for part in reference.rpartition(":"))
    return f"{root / module.removesuffix('.py')}.py:{name}" if module and name else reference
