"""`WorkflowSettings`: how the steps of today's workflow relate to those that earlier code has recorded.

A step's full key has the prefixes of `Context.map` and `Context.with_prefix`, joined by dots. A key in the settings
stands for any run of those parts, so "save" covers "rows.7.save".
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

from tierline.core.errors import UsageError
from tierline.core.json_values import checked_name


class StepOptions(TypedDict, total=False):
    renamed: Mapping[str, str]
    retired: Collection[str]
    added: Collection[str]
    changed: Collection[str]
    undo_on_failure: bool


@dataclass(frozen=True, slots=True)
class WorkflowSettings:
    """`workflow` documents the fields."""

    renamed: Mapping[str, str] = field(default_factory=dict, hash=False)
    retired: Collection[str] = ()
    added: Collection[str] = ()
    changed: Collection[str] = ()
    undo_on_failure: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.renamed, Mapping):
            raise UsageError('renamed must be a dict, such as renamed={"old key": "new key"}.')
        checked_names([*self.renamed, *self.renamed.values()], "renamed")
        for option in ("retired", "added", "changed"):
            object.__setattr__(self, option, checked_names(getattr(self, option), option))

    def earlier_keys(self, key: str) -> list[str]:
        """What a step may have been called, through any chain of renames."""
        found = [key]
        for known in found:
            for old, new in self.renamed.items():
                earlier = f".{known}.".replace(f".{new}.", f".{old}.")[1:-1]
                if earlier not in found and len(found) <= 2 * len(self.renamed) ** 2:  # A rename may contain itself.
                    found.append(earlier)
        return found[1:]


def checked_names(names: object, option: str) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise UsageError(f"{option} must be a list. Write {option}=[...].")
    return tuple(checked_name(name, f"Each name in {option}") for name in names)


def is_listed(key: str, listed: Collection[str]) -> bool:
    return any(f".{name}." in f".{key}." for name in listed)


DEFAULT_SETTINGS = WorkflowSettings()
