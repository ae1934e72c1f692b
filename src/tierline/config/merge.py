"""Merges the settings of several files, by what each really sets.

Lists of rules are joined, so no file drops another's rule. Of any other value the nearer file's holds, but a file that
is not trusted can only make it stricter.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import Struct

from tierline.capabilities.workspace.toolset import SHELL_TOOLS
from tierline.config.tierline_toml import ProjectConfig, SettingsTable
from tierline.foundation.models.model import provider_of

MODEL_KEYS = ("model", "base_url", "model_settings", "fallback")
_JOINED_LISTS = (
    "tools",
    *(f"policy.{key}" for key in ("allow", "ask", "deny", "rules", "taint_exempt", "redact")),
    *(f"workspace.{key}" for key in ("env", "expose", "add_dirs", "protect", "read_only")),
)
_MERGED_TABLES = ("policy", "budget", "workspace", "model_settings", "web", "memory")
# An entry is replaced whole, or one file's key could go to another file's address.
_TABLES_OF_ENTRIES = ("providers", "mcp", "a2a")
_STRICTEST_FIRST: dict[str, tuple[object, ...]] = {
    "mode": ("plan", "ask", "auto-edit", "auto", "full"),
    "sandbox": ("read-only", "workspace-write", "off"),
    "policy.writes": ("deny", "ask", "allow"),
    "policy.taint": ("ask", "quiet", "off"),
    "workspace.network": (False, True),
    "user_skills": (False, True),
    "review_plan": (True, False),
}
_FACTS_OF_MODEL = ("price", "window", "base_model")
_GENERAL_MODEL_SETTINGS = ("retries", "timeout", "temperature", "top_p", "max_tokens", "reasoning", "cache")


def values_set(config: Struct, written: SettingsTable) -> SettingsTable:
    """The checked values of the keys that a file has."""
    values = {key: getattr(config, key) for key in written}
    return {key: values_set(value, written[key]) if key in _MERGED_TABLES else value for key, value in values.items()}


def values_left(restricted: ProjectConfig, table: SettingsTable) -> SettingsTable:
    """What is left of a file's values. One that was put back to its default is unset, so a farther file's holds."""

    def left(config: Struct, values: SettingsTable, prefix: str) -> SettingsTable:
        kept = {}
        for key, value in values.items():
            now = getattr(config, key)
            if not prefix and key in _MERGED_TABLES and now is not None:
                kept[key] = left(now, value, f"{key}.")
            elif now == value or prefix + key in _JOINED_LISTS:
                kept[key] = now
        return kept

    return left(restricted, table, "")


def merge_tables(far: SettingsTable, near: SettingsTable, *, is_trusted: bool, workspace: Path) -> SettingsTable:
    def merge(key: str, old: Any, new: Any) -> Any:
        if key in _JOINED_LISTS:
            return (*(item for item in old if item not in new), *new)
        if key in _MERGED_TABLES:
            return _merge_keys(old, new, lambda name, *values: merge(f"{key}.{name}", *values))
        if key in _TABLES_OF_ENTRIES:
            return {name: entry for name, entry in old.items() if name.lower() not in map(str.lower, new)} | new
        if key == "extra_instructions":
            return f"{old}\n\n{new}"
        return new if is_trusted else _stricter(key, old, new, workspace)

    if not is_trusted:
        near = without_new_shell(near, far)
    return _merge_keys(_without_other_model(far, near), near, merge)


def without_model(table: SettingsTable) -> SettingsTable:
    return {key: value for key, value in table.items() if key not in MODEL_KEYS}


def with_model(table: SettingsTable, model: str) -> SettingsTable:
    """For another model of the same provider, which is at the same server."""
    settings = {key: value for key, value in table.get("model_settings", {}).items() if key not in _FACTS_OF_MODEL}
    return table | {"model": model, "model_settings": settings}


def _merge_keys(far: SettingsTable, near: SettingsTable, merge: Callable[[str, Any, Any], Any]) -> SettingsTable:
    return far | {key: merge(key, far[key], value) if key in far else value for key, value in near.items()}


def _without_other_model(far: SettingsTable, near: SettingsTable) -> SettingsTable:
    """A server and settings go with the provider that they were given for, and no header goes to another server."""
    if all(near.get(key, far.get(key)) == far.get(key) for key in ("model", "base_url")):
        return far
    if "model" in far:
        is_same_server = "base_url" not in near and provider_of(near["model"]) == provider_of(far["model"])
        return with_model(far, near["model"]) if is_same_server else without_model(far)
    general = {key: value for key, value in far.get("model_settings", {}).items() if key in _GENERAL_MODEL_SETTINGS}
    return {key: value for key, value in far.items() if key != "base_url"} | {"model_settings": general}


def _stricter(key: str, old: Any, new: Any, workspace: Path) -> Any:
    if order := _STRICTEST_FIRST.get(key):
        return min(old, new, key=order.index)
    if key.startswith("budget."):
        return min(old, new)
    if key == "workspace.tools":
        return tuple(name for name in new if name in old)
    if key in ("workspace.read", "workspace.write"):
        pairs = [(workspace / one, workspace / other) for one in old for other in new]
        real = [sorted(Path(os.path.realpath(path)) for path in pair) for pair in pairs]
        shared = (inner for outer, inner in real if inner.is_relative_to(outer))
        return tuple(dict.fromkeys(os.path.relpath(folder, workspace) for folder in shared))
    return new


def without_new_shell(table: SettingsTable, other: SettingsTable) -> SettingsTable:
    """Where `other` lets nothing be edited there is no shell, and `table` must not bring it back by naming it."""
    limits = other.get("workspace", {})
    named = table.get("workspace", {}).get("tools")
    if not named or "tools" in limits or () not in (limits.get("read"), limits.get("write")):
        return table
    tools = tuple(name for name in named if name not in SHELL_TOOLS)
    return table | {"workspace": table["workspace"] | {"tools": tools}}
