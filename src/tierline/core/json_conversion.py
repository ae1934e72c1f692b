"""Turns any Python value into JSON's own types, and stops as soon as it is too large or too deep.

A value is converted whole or refused. It never becomes its `repr`.
"""

import copy
import dataclasses
import datetime
import math
from collections.abc import AsyncIterable, Collection, Coroutine, Iterable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import msgspec

from tierline.core.errors import UsageError, describe_error
from tierline.core.foreign_values import (
    LazyPairs,
    content_reader,
    is_plain_iterable,
    iterate,
    text_of_value,
    type_name,
    unique_names,
)
from tierline.core.limits import MAX_NESTING, MAX_TEXT

SCALAR_TYPES = frozenset({int, float, bool, type(None)})
_TEXT_ENCODED_TYPES = frozenset({datetime.datetime, datetime.date, datetime.time, datetime.timedelta, Decimal, UUID})


class ValueTooLargeError(UsageError):
    """A value has more characters than the journal takes."""


class JsonConverter:
    """Converts one value. It counts no more characters than the JSON will have.

    With `field_names`, a named tuple becomes an object. Otherwise it is a list, which code can read by position.
    """

    def __init__(self, *, field_names: bool = False) -> None:
        self.characters_left = MAX_TEXT
        self._field_names = field_names

    def convert(self, value: Any, depth: int = MAX_NESTING) -> Any:
        kind = type(value)
        if kind is str:
            self.spend(len(value))
            return value if value.isascii() else replace_surrogates(value)
        if kind in SCALAR_TYPES:
            return value
        if kind is dict:
            return self._convert_pairs(value.items(), depth)
        if kind is list:
            return self._convert_collection(value, depth)
        try:
            return self._convert_object(value, depth)
        except UsageError:
            raise
        except Exception as error:  # A generator or a serialiser may raise anything.
            raise unreadable_error(value, error) from error

    def spend(self, characters: int) -> None:
        self.characters_left -= characters
        if self.characters_left < 0:
            size = MAX_TEXT - self.characters_left
            raise ValueTooLargeError(f"it has at least {size:,} characters, and the limit is {MAX_TEXT:,}")

    def _check_room(self, characters: int) -> None:
        """Refuse a value by its length, before any of it is read."""
        self.spend(characters)
        self.characters_left += characters

    def _convert_object(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _TEXT_ENCODED_TYPES:
            return self.convert(msgspec.to_builtins(value))
        if read := content_reader(kind):
            if isinstance(shape := getattr(value, "shape", None), tuple) and shape:
                self._check_room(2 * math.prod(shape))
            return self.convert(read(value), depth)
        if isinstance(value, Enum):
            return self.convert(value.value, depth)
        if isinstance(value, bytes | bytearray | memoryview):
            self.spend(len(value))
            return msgspec.to_builtins(bytes(value))
        if isinstance(value, LazyPairs):
            return self._convert_pairs(value.pairs, depth)
        if isinstance(value, Mapping):
            return self._convert_pairs(value.items(), depth)
        if self._field_names and isinstance(value, tuple) and (names := getattr(value, "_fields", None)):
            return self._convert_pairs(zip(unique_names(names), value, strict=True), depth)
        if isinstance(value, list | tuple | set | frozenset):
            return self._convert_collection(value, depth)
        if isinstance(value, msgspec.Struct):
            return self._convert_struct(value, depth)
        if (fields := record_fields(value)) is not None:
            return self._convert_pairs(fields.items(), depth)
        return self._convert_other(value, depth)

    def _convert_other(self, value: Any, depth: int) -> Any:
        if isinstance(value, Coroutine):
            value.close()
            raise UsageError("it is a coroutine, so an await is missing")
        if isinstance(value, BaseException):
            return self.convert(describe_error(value))
        if is_read_by_iteration(value):
            if isinstance(value, Collection):
                self._check_room(2 * len(value))
            return self._convert_items(iterate(value), depth)
        if isinstance(value, AsyncIterable):
            raise UsageError(f"it holds an async iterator of the type {type_name(value)}. Read that into a list")
        return self.convert(self._serialize_with_pydantic(value, depth), depth)

    def _serialize_with_pydantic(self, value: Any, depth: int) -> Any:
        """Pydantic knows its models, paths, patterns, addresses and the subclasses of plain types."""
        from pydantic_core import to_jsonable_python

        refusals: list[UsageError] = []

        def convert_unknown(unknown: Any) -> Any:
            try:
                return text_of_value(value) if unknown is value else self.convert(unknown, depth_inside(depth))
            except UsageError as error:
                refusals.append(error)
                raise

        characters_left = self.characters_left
        try:
            serialized = to_jsonable_python(value, by_alias=True, fallback=convert_unknown)
        except Exception:
            if refusals:  # Pydantic may have wrapped it in an error of its own.
                raise refusals[0] from None
            raise
        self.characters_left = characters_left  # The caller counts all of it.
        return serialized

    def _convert_struct(self, value: msgspec.Struct, depth: int) -> Any:
        """Msgspec has the last word, since a struct may rename, tag or omit its fields."""
        converted = copy.copy(value)
        inner = depth_inside(depth)
        for name, item in (record_fields(value) or {}).items():
            self.spend(1)
            if not (isinstance(item, Enum) or item is msgspec.UNSET):
                msgspec.structs.force_setattr(converted, name, self.convert(item, inner))
        return msgspec.to_builtins(converted)

    def _convert_collection(self, items: Collection[Any], depth: int) -> list[Any]:
        inner = depth_inside(depth)
        self.spend(2 * len(items))
        if SCALAR_TYPES.issuperset(map(type, items)):
            return list(items)
        return [self.convert(item, inner) for item in items]

    def _convert_items(self, items: Iterator[Any], depth: int) -> list[Any]:
        """They may have no end."""
        inner = depth_inside(depth)
        converted = []
        for item in items:
            self.spend(2)
            converted.append(self.convert(item, inner))
        return converted

    def _convert_pairs(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> dict[str, Any]:
        inner = depth_inside(depth)
        converted = {}
        for key, item in pairs:
            if type(key) is str and key.isascii():
                name = key
                self.spend(len(key) + 4)
            else:
                name = self._convert_key(key, inner)
            if name in converted:
                raise UsageError(f"two of its keys are both {name!r:.60} in JSON. Rename one")
            converted[name] = item if type(item) in SCALAR_TYPES else self.convert(item, inner)
        return converted

    def _convert_key(self, key: Any, depth: int) -> str:
        self.spend(4)
        converted = self.convert(key, depth)
        if isinstance(converted, str) or (isinstance(converted, float) and not math.isfinite(converted)):
            return str(converted)
        return msgspec.json.encode(converted).decode()


def is_read_by_iteration(value: object) -> bool:
    """Whether it is converted by reading its items one by one, as a cursor, a query or a range is."""
    has_own_form = isinstance(value, str | bytes | bytearray | memoryview | Mapping | Enum)
    if has_own_form or hasattr(type(value), "__pydantic_serializer__"):
        return False
    return is_plain_iterable(value) and not content_reader(type(value))


def record_fields(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, an attrs class or a struct. None for anything else."""
    kind = type(value)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__ if not field.name.startswith("_")]
    else:
        return None
    return {name: item for name in names if (item := getattr(value, name, msgspec.UNSET)) is not msgspec.UNSET}


def depth_inside(depth: int) -> int:
    """The levels that are left for the items of a list or an object."""
    if not depth:
        raise UsageError(f"it cannot be stored as JSON (it is circular, or nested more than {MAX_NESTING} levels deep)")
    return depth - 1


def unreadable_error(value: object, error: Exception) -> UsageError:
    return UsageError(f"it cannot be stored as JSON (reading its {type_name(value)} raised {describe_error(error)})")


def replace_surrogates(text: str) -> str:
    """Replace the lone surrogates that Python makes of undecodable file names and arguments. UTF-8 has none."""
    return text if text.isascii() and type(text) is str else text.encode(errors="replace").decode()
