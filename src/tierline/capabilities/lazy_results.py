"""Reads the lazy parts of a tool's result: generators, cursors, queries and async iterators.

They do their work as they are read, which belongs on the tool's thread and in its timeout. All else in the result is
left as it is, so that a plugin gets the objects that the tool returned.
"""

import copy
import operator
from collections.abc import AsyncIterable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import msgspec

from tierline.core.errors import ToolError, UsageError
from tierline.core.foreign_values import class_names, iterate
from tierline.core.json_conversion import (
    SCALAR_TYPES,
    JsonConverter,
    depth_inside,
    is_read_by_iteration,
    record_fields,
    unreadable_error,
)
from tierline.core.limits import MAX_NESTING
from tierline.foundation.system.concurrency import run_in_thread

_FLAT_TYPES = SCALAR_TYPES | {str}


class _PostponedRead(NamedTuple):
    source: Any
    items: list[Any]  # It stands in the result already, and is yet to be filled.
    depth: int


class LazyResultReader:
    """Reads one result. Both methods raise `UsageError` for one that is too large, or that cannot be read."""

    def __init__(self) -> None:
        self._converter = JsonConverter()
        self._postponed: list[_PostponedRead] = []
        self._on_loop = False

    def read(self, value: object, *, on_loop: bool) -> object:
        """The value with a list in place of each lazy part. Those that must be awaited are empty until `finish`."""
        self._on_loop = on_loop
        return self._read(value, MAX_NESTING)

    async def finish(self) -> None:
        while self._postponed:
            source, items, depth = self._postponed.pop()
            self._on_loop = not _is_from_django(source)
            if not self._on_loop:
                await run_in_thread(partial(self._fill, source, items, depth))
                continue
            with _reading(source):
                async for item in source:
                    items.append(self._read_item(item, depth))

    def _read(self, value: Any, depth: int) -> Any:
        if type(value) in _FLAT_TYPES:
            return value
        if isinstance(value, dict):
            changed = self._read_all(value.values(), depth)
            return value if changed is None else dict(zip(value, changed, strict=True))
        if isinstance(value, list | tuple):
            changed = self._read_all(value, depth)
            return value if changed is None else getattr(value, "_make", list)(changed)
        if (fields := record_fields(value)) is not None:
            changed = self._read_all(fields.values(), depth)
            return value if changed is None else _with_fields(value, dict(zip(fields, changed, strict=True)))
        is_sync = is_read_by_iteration(value)
        if not (_is_lazy(value) if is_sync else isinstance(value, AsyncIterable)):
            return value
        items: list[Any] = []
        if not is_sync or (self._on_loop and _is_from_django(value)):  # Django refuses to query on an event loop.
            self._postponed.append(_PostponedRead(value, items, depth_inside(depth)))
        else:
            self._fill(value, items, depth_inside(depth))
        return items

    def _read_all(self, items: Collection[Any], depth: int) -> list[Any] | None:
        """None if nothing in them is lazy."""
        inner = depth_inside(depth)
        self._converter.spend(len(items))
        if _FLAT_TYPES.issuperset(map(type, items)):
            return None
        read = [self._read(item, inner) for item in items]
        return None if all(map(operator.is_, read, items)) else read

    def _fill(self, source: Any, items: list[Any], depth: int) -> None:
        with _reading(source):
            items.extend(self._read_item(item, depth) for item in iterate(source))

    def _read_item(self, item: Any, depth: int) -> Any:
        """An item is converted only to count it, since its source may have no end."""
        converter = self._converter
        characters_left = converter.characters_left
        item = self._read(item, depth)
        converter.characters_left = characters_left
        converter.spend(2)
        converter.convert(item, depth)
        return item


@contextmanager
def _reading(source: object) -> Iterator[None]:
    try:
        yield
    except (ToolError, UsageError):
        raise
    except Exception as error:
        raise unreadable_error(source, error) from error


def _is_lazy(iterable: object) -> bool:
    return not isinstance(iterable, Collection) or _is_from_django(iterable)


def _is_from_django(value: object) -> bool:
    return any(name.startswith("django.") for name in class_names(type(value)))


def _with_fields(record: Any, fields: dict[str, Any]) -> Any:
    changed = copy.copy(record)
    assign = msgspec.structs.force_setattr if isinstance(record, msgspec.Struct) else object.__setattr__
    for name, item in fields.items():
        assign(changed, name, item)
    return changed
