"""The schema and reducers of a graph's state.

The state is kept as JSON and built anew for each reader, so a node can change it only by its update.
"""

import dataclasses
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from typing_extensions import is_typeddict

from tierline.core.errors import ToolError, UsageError
from tierline.core.json_values import checked_json_value
from tierline.core.output import describe_validation_error

Json = dict[str, Any]


class GraphStateSchema:
    def __init__(self, kind: Any) -> None:
        if not _has_fields(kind):
            raise UsageError(f"A graph's state must be a dataclass, a pydantic model or a TypedDict, not {kind!r}.")
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            self.json_schema = self._adapter.json_schema(by_alias=False)
            if root := self.json_schema.pop("$ref", None):  # A type that holds itself.
                self.json_schema |= self.json_schema["$defs"][root.rpartition("/")[2]]
            hints = typing.get_type_hints(kind, include_extras=True)
            self._fields: dict[str, TypeAdapter[Any]] = {
                name: TypeAdapter(_strip_annotations(hints[name])) for name in self.json_schema.get("properties", ())
            }
        except (PydanticUserError, NameError) as error:
            raise UsageError(f"The state {kind.__name__} is not a type that JSON can hold: {error}") from None
        self._reducers = {name: reducer for name in self._fields if (reducer := _find_reducer(hints[name]))}

    @property
    def fields(self) -> list[str]:
        return list(self._fields)

    def merges_as(self, other: "GraphStateSchema", name: str) -> bool:
        return name not in self._fields or (name in self._reducers) == (name in other._reducers)

    def load(self, state: Json) -> Any:
        try:
            return self._adapter.validate_json(msgspec.json.encode(state), by_name=True)
        except ValidationError as error:
            raise ToolError(f"The state is not valid: {describe_validation_error(error)}.") from None

    def with_defaults(self, state: Json) -> Json:
        filled: Json = self._adapter.dump_python(self.load(self.parse_update(state)), mode="json", by_alias=False)
        return filled

    def own_fields(self, state: Json) -> Json:
        return {name: state[name] for name in self._fields if name in state}

    def parse_update(self, given: object) -> Json:
        """What a node returned, checked and as JSON."""
        if not isinstance(given, Mapping | None):
            raise ToolError(f"A node must return a dict of the fields that it changes, or None, not {given!r:.60}.")
        update: Json = checked_json_value(dict(given or {}), "The update")
        for name, value in update.items():
            if name not in self._fields:
                raise ToolError(f"The state has no field {name!r:.60}. It has: {', '.join(self._fields)}.")
            self._load_field(name, value)
        return update

    def merge(self, state: Json, updates: Mapping[str, list[Json]]) -> Json:
        """Apply the updates of one round, given by node."""
        merged = dict(state)
        writers = dict[str, str]()
        changes = ((node, *change) for node, own in updates.items() for update in own for change in update.items())
        for node, name, value in changes:
            if name not in self._reducers and writers.setdefault(name, node) != node:
                raise UsageError(
                    f"{writers[name]} and {node} both set {name} in one round. "
                    "Give that field a reducer, as in Annotated[list[str], operator.add]."
                )
            if name in self._reducers and name in merged:
                reduced = self._reducers[name](self._load_field(name, merged[name]), self._load_field(name, value))
                value = self._fields[name].dump_python(reduced, mode="json")
            merged[name] = value
        self.load(merged)
        return merged

    def _load_field(self, name: str, value: Any) -> Any:
        try:
            return self._fields[name].validate_json(msgspec.json.encode(value))
        except ValidationError as error:
            raise ToolError(
                f"The value of {name} does not fit the state: {describe_validation_error(error)}."
            ) from None


def _has_fields(kind: Any) -> bool:
    if not isinstance(kind, type):
        return False
    return issubclass(kind, BaseModel) or dataclasses.is_dataclass(kind) or is_typeddict(kind)


def _strip_required(kind: Any) -> Any:
    return typing.get_args(kind)[0] if typing.get_origin(kind) in (typing.Required, typing.NotRequired) else kind


def _strip_annotations(kind: Any) -> Any:
    """A field's bounds are for its whole value, and not for what a node adds to that."""
    kind = _strip_required(kind)
    return typing.get_args(kind)[0] if typing.get_origin(kind) is Annotated else kind


def _find_reducer(kind: Any) -> Callable[[Any, Any], Any] | None:
    metadata = getattr(_strip_required(kind), "__metadata__", ())
    return next((item for item in metadata if callable(item) and not isinstance(item, type)), None)
