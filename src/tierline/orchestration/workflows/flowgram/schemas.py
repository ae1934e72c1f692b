"""The FlowGram editor's types. They are a small part of JSON Schema, with `map` and `date-time` besides."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct

Json = dict[str, Any]
_JSON_SCHEMA_TYPES = {"map": "object", "date-time": "string"}
_PYTHON_TYPES: dict[str, type | tuple[type, ...]] = {
    "string": str,
    "number": (int, float),
    "integer": (int, float),
    "boolean": bool,
    "array": list,
    "object": dict,
}
SCHEMA_TYPES = (*_PYTHON_TYPES, *_JSON_SCHEMA_TYPES)
_DATETIME_PREFIX = re.compile(r"\d{4}-\d\d-\d\dT")


class FlowGramSchema(Struct, frozen=True, rename="camel"):
    type: str | None = None
    default: Any = None
    description: str | None = None
    enum: list[Any] = []
    required: list[str] = []
    properties: dict[str, "FlowGramSchema"] = {}
    items: "FlowGramSchema | None" = None
    additional_properties: "FlowGramSchema | bool | None" = None

    def parse_constant(self, value: Any) -> Any:
        """The editor keeps a constant object or array as JSON in a string."""
        if isinstance(value, str) and self.type in ("object", "array", "map"):
            with suppress(ValueError, RecursionError):
                return msgspec.json.decode(value)
        return value

    def with_defaults(self, values: Json) -> Json:
        """With the defaults in the place of what is absent or null."""
        defaults = {name: part.parse_constant(part.default) for name, part in self.properties.items()}
        absent = [name for name, default in defaults.items() if default is not None and values.get(name) is None]
        return values | {name: defaults[name] for name in absent}

    def problems(self, value: Any, where: str = "") -> Iterator[str]:
        expected = _JSON_SCHEMA_TYPES.get(self.type or "", self.type or "")
        if not _has_type(value, expected):
            yield f"The input {where:.200} must be of the type {self.type}, not {preview_json(value)}."
        elif self.enum and not any(strictly_equal(value, option) for option in self.enum):
            yield f"The input {where:.200} must be one of {preview_json(self.enum)}, not {preview_json(value)}."
        elif isinstance(value, list) and self.items:
            for index, item in enumerate(value):
                yield from self.items.problems(item, f"{where}[{index}]")
        elif isinstance(value, dict):
            prefix = where and f"{where}."
            yield from (f"The input {prefix + name:.200} is missing." for name in self.required if name not in value)
            for name, item in value.items():
                if isinstance(part := self.properties.get(name, self.additional_properties), FlowGramSchema):
                    yield from part.problems(item, prefix + name)

    def unknown_types(self) -> Iterator[str]:
        """Those that nothing could be checked against."""
        if self.type is not None and self.type not in SCHEMA_TYPES:
            yield self.type
        for part in (*self.properties.values(), self.items, self.additional_properties):
            if isinstance(part, FlowGramSchema):
                yield from part.unknown_types()

    def to_json_schema(self) -> Json:
        """As JSON Schema that a model's provider accepts."""
        kind = _JSON_SCHEMA_TYPES.get(self.type or "", self.type)
        additional = self.additional_properties
        defaults = self.with_defaults({})
        any_items: Json | None = {} if kind == "array" else None
        parts = {
            "type": kind if kind in _PYTHON_TYPES else None,
            "description": self.description,
            "default": self.parse_constant(self.default),
            "enum": self.enum or None,
            "required": [name for name in self.required if name not in defaults] or None,
            "properties": {name: part.to_json_schema() for name, part in self.properties.items()} or None,
            "items": self.items.to_json_schema() if self.items else any_items,
            "additionalProperties": additional.to_json_schema() if isinstance(additional, FlowGramSchema) else None,
        }
        return {name: part for name, part in parts.items() if part is not None}


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def parse_datetime(value: object) -> datetime | None:
    """The instant that an ISO 8601 text names. One with no zone is in UTC."""
    if isinstance(value, str) and _DATETIME_PREFIX.match(value):
        with suppress(ValueError):
            found = datetime.fromisoformat(value)
            return found if found.tzinfo else found.replace(tzinfo=UTC)
    return None


def strictly_equal(left: Any, right: Any) -> bool:
    """As JavaScript has it, true is not 1."""
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def preview_json(value: Any) -> str:
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= 60 else f"{text[:57]}..."


def _has_type(value: Any, kind: str) -> bool:
    if kind not in _PYTHON_TYPES:
        return True
    whole = kind != "integer" or not (isinstance(value, float) and value % 1)
    return isinstance(value, _PYTHON_TYPES[kind]) and isinstance(value, bool) == (kind == "boolean") and whole
