"""Keeps a value from passing as the wrong member of a union that has no tag.

Types ignore unknown keys, so `NoFlight` would take whatever `Flight` refuses. A value therefore has to pass with no
unknown keys allowed, once those that no member knows are left out.
"""

import dataclasses
from collections.abc import Callable, Iterator
from itertools import combinations
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

import msgspec

from tierline.core.schema_defaults import Schema, item_schema, schema_alternatives

T = TypeVar("T")
TAG_ADVICE = 'Give each member a field of its own, such as kind: Literal["approved"].'


class UnionGuard:
    """Validates JSON for one schema."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._unions = [members for node in _nodes(root) if len(members := self._containers(node)) > 1]

    @property
    def ambiguity(self) -> str | None:
        """Why some members of a union cannot be told apart, if that is so."""
        for one, other in (pair for members in self._unions for pair in combinations(members, 2)):
            if "properties" in one and _without_wording(one) == _without_wording(other):
                names = f"{one.get('title', 'One member')} and {other.get('title', 'another')}"
                return f"{names} have the same fields, so JSON cannot tell them apart. {TAG_ADVICE}"
        return None

    def validate(self, validate_json: Callable[..., T], value: Any) -> T:
        """`validate_json` is pydantic's, and so is the error."""
        encoded = msgspec.json.encode(value)
        typed = validate_json(encoded)
        if not self._unions:
            return typed
        try:
            return validate_json(encoded, extra="forbid")  # It may use an alias that the schema does not show.
        except ValueError:
            meant = validate_json(msgspec.json.encode(self._prune(value, [self._root])), extra="forbid")
            if _types_within(meant) != _types_within(typed):  # The member that it meant refuses the further keys.
                raise
            return typed

    def _containers(self, schema: Schema) -> list[Schema]:
        """The members of a union that may hold keys. Empty for any other schema."""
        branches = schema_alternatives([schema], self._root) if "anyOf" in schema else ()
        return [branch for branch in branches if branch.get("type") in ("object", "array")]

    def _prune(self, value: Any, schemas: list[Any]) -> Any:
        """A copy without the keys that no schema at their place names."""
        if not (schemas and isinstance(value, dict | list)):
            return value
        branches = schema_alternatives(schemas, self._root)
        if isinstance(value, list):
            return [self._prune(item, [item_schema(one, at) for one in branches]) for at, item in enumerate(value)]
        objects = [branch for branch in branches if branch.get("type") == "object"]
        known = {key: found for key in value if (found := _property_schemas(objects, key))}
        if not objects or (len(objects) > 1 and not known):  # With nothing that any branch knows, it is none of them.
            return value
        return {key: self._prune(value[key], found) for key, found in known.items()}


def _property_schemas(objects: list[Schema], key: str) -> list[Any]:
    """What each object says of a key. A mapping, which has no properties, knows every key."""
    found = (
        one["properties"].get(key) if "properties" in one else one.get("additionalProperties", True) for one in objects
    )
    return [schema for schema in found if schema is not None]


def union_members(shape: Any) -> tuple[Any, ...]:
    return get_args(shape) if get_origin(shape) in (Union, UnionType) else (shape,)


def is_record(value: object) -> bool:
    return hasattr(type(value), "model_fields") or dataclasses.is_dataclass(value)


def _nodes(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, dict):
        yield schema
    if isinstance(schema, dict | list):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            yield from _nodes(inner)


def _without_wording(schema: Schema) -> Any:
    fields = {name: {**part, "title": "", "description": ""} for name, part in schema.get("properties", {}).items()}
    return fields, set(schema.get("required", ()))


def _types_within(value: Any) -> Any:
    """The class of each record in a value, in the value's shape."""
    if dataclasses.is_dataclass(value):
        return type(value), [_types_within(getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if is_record(value):
        return type(value), [_types_within(getattr(value, name, None)) for name in type(value).model_fields]
    if isinstance(value, dict):
        return {key: _types_within(item) for key, item in value.items()}
    return [_types_within(item) for item in value] if isinstance(value, list | tuple) else None
