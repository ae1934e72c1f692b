"""`TypedArguments`: a call's JSON arguments, which also know where the tool gets a Decimal, a date or the like.

A JSON Schema cannot tell that, since `Decimal` and `float | str` have the same one.
"""

import datetime
from collections import deque
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID

from tierline.core.json_conversion import record_fields
from tierline.core.limits import MAX_NESTING

_TYPES_LOST_IN_JSON = (Decimal, datetime.date, datetime.time, datetime.timedelta, UUID, Enum)


class TypedValue(NamedTuple):
    json: Any
    python: Any


class TypedArguments(dict[str, Any]):
    """`typed` is nested as the arguments are, by name and by index. It holds only the paths to a `TypedValue`."""

    typed: dict[Any, Any]


def attach_types(arguments: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """`values` are the same arguments as the tool gets them, with their defaults."""
    typed = _typed_values(values, MAX_NESTING)
    if not typed:
        return arguments
    attached = TypedArguments(arguments)
    attached.typed = typed
    return attached


def _typed_values(value: Any, depth: int) -> Any:
    from pydantic import BaseModel, RootModel
    from pydantic_core import to_jsonable_python

    if isinstance(value, _TYPES_LOST_IN_JSON):
        return TypedValue(to_jsonable_python(value, fallback=repr), value)
    if not depth:
        return None
    if isinstance(value, RootModel):
        return _typed_values(value.root, depth - 1)
    parts: Any
    if isinstance(value, BaseModel):
        fields = type(value).model_fields.items()
        parts = ((field.serialization_alias or name, getattr(value, name, None)) for name, field in fields)
    elif isinstance(value, dict):
        parts = ((str(to_jsonable_python(key, fallback=repr)), item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset | deque):
        parts = enumerate(value)
    else:
        parts = (record_fields(value) or {}).items()
    found = ((key, _typed_values(item, depth - 1)) for key, item in parts if type(item) not in (str, int, float, bool))
    return {key: typed for key, typed in found if typed}
