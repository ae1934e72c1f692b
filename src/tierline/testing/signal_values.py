"""Looks up the value of a signal among those that a crash test or an eval case was given."""

from collections.abc import Mapping
from fnmatch import fnmatchcase


def value_for_signal(name: str, given: Mapping[str, object]) -> object:
    """That of its own name, or else of the first pattern that matches. None means that no signal is to be sent."""
    if name in given:
        return given[name]
    return next((value for pattern, value in given.items() if fnmatchcase(name, pattern)), None)
