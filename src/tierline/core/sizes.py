"""Measures a value before it is converted to JSON, so that refusing one costs no more than the limit allows."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec

from tierline.core.errors import UsageError
from tierline.core.limits import MAX_NESTING, MAX_TEXT

_SCALARS = frozenset({int, float, bool, type(None)})


class SizeMeter:
    """Counts no more characters than the JSON will have, and raises `UsageError` as soon as that is too many."""

    def __init__(self) -> None:
        self._left = MAX_TEXT
        self.is_json = True  # Whether all that it has seen is made of JSON's own types, with ASCII text.

    def measure(self, value: Any, depth: int = MAX_NESTING) -> None:
        kind = type(value)
        if kind is str:
            self.is_json = self.is_json and value.isascii()
            self._spend(len(value))
        elif kind is list:
            self._measure_items(value, depth)
        elif kind is dict:
            self._measure_items(value, depth)
            self._measure_items(value.values(), depth)
        elif kind not in _SCALARS:
            self.is_json = False
            self._measure_object(value, depth)

    def collect(self, iterator: Iterator[Any]) -> list[Any]:
        """Its items, unless there are too many. It may have no end."""
        items = []
        for item in iterator:
            self._spend(2)
            self.measure(item)
            items.append(item)
        return items

    def _measure_object(self, value: Any, depth: int) -> None:
        if isinstance(value, str | bytes | bytearray | memoryview):
            self._spend(len(value))
        elif isinstance(value, Mapping):
            self._measure_items(value, depth)
            self._measure_items(value.values(), depth)
        elif isinstance(value, list | tuple | set | frozenset):
            self._measure_items(value, depth)
        elif fields := _fields(value):
            self._measure_items(fields, depth)

    def _measure_items(self, items: Collection[Any], depth: int) -> None:
        if not depth:
            raise UsageError(
                f"it cannot be stored as JSON (it is circular, or nested more than {MAX_NESTING} levels deep)"
            )
        self._spend(len(items))
        if not _SCALARS.issuperset(map(type, items)):
            for item in items:
                self.measure(item, depth - 1)

    def _spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise UsageError(f"it has at least {MAX_TEXT - self._left:,} characters, and the limit is {MAX_TEXT:,}")


def _fields(value: Any) -> Collection[Any]:
    """The values of a record. A pydantic model may serialise its own in any way, so it is measured after that."""
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()
