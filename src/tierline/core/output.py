"""Structured output. It is asked for in the prompt and checked in code, so it works with any model and tools."""

import json
import re
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import TYPE_CHECKING, Any, Union, get_args, get_origin

import msgspec

from tierline.core.errors import UsageError
from tierline.core.json_values import as_text, to_json_value
from tierline.core.messages import Reply

if TYPE_CHECKING:
    from pydantic import ValidationError

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
# In prose, a bracket before anything else is a citation or an aside, unless it follows a colon or begins a line.
_JSON_IN_PROSE = re.compile(r'\{\s*"|\[\s*[{"]|(?:^|(?<=: ))[\[{]', re.MULTILINE)
Schema = dict[str, Any]


class OutputSchema:
    """The type of a final answer."""

    def __init__(self, shape: Any, option: str = "output") -> None:
        from pydantic import PydanticUserError, TypeAdapter

        from tierline.core.typed_dicts import backport_typed_dicts

        if isinstance(shape, Mapping):
            raise UsageError(f"{option}= takes a type, such as a pydantic model or a dataclass, and not a JSON Schema.")
        self.type = shape
        self._option = option
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(backport_typed_dicts(shape))
            self.schema = self._adapter.json_schema()
        except (PydanticUserError, SyntaxError) as error:
            raise UsageError(f"{option}={shape!r} is not a type that JSON can hold: {error}") from None
        self.instructions = f"Give your final answer as JSON alone, matching this schema:\n{as_text(self.schema)}"

    @classmethod
    def of(cls, shape: Any) -> "OutputSchema | None":
        return None if shape in (str, None) else cls(shape)

    def object_schema(self) -> Schema:
        """The schema as a tool's parameters. That of a recursive type only refers to its definition."""
        name = self.schema.get("$ref", "").rpartition("/")[2]
        schema: Schema = {**self.schema["$defs"][name], "$defs": self.schema["$defs"]} if name else self.schema
        if "properties" not in schema:
            raise UsageError(f"{self._option}= must have fields, as a pydantic model, a dataclass or a TypedDict does.")
        return schema

    def includes(self, other: "OutputSchema") -> bool:
        """Whether the other type is this one, or some members of its union."""
        return all(member in union_members(self.type) for member in union_members(other.type))

    def extract(self, answer: str) -> Any:
        """Return the JSON in a model's answer. Raises ValueError, worded for the model, if it does not fit."""
        word = answer.strip()
        value = word if word in self.schema.get("enum", ()) else parse_json_answer(answer)
        self.check(value)
        return value

    def check(self, value: Any) -> None:
        """As `load`, for what a model has just written, of which no branch of a union may ignore the gist.

        Types ignore unknown keys, so `NotFound` would take whatever `Flight` refuses. The value is therefore tried once
        more with no unknown keys allowed, and without those that no branch knows.
        """
        self.load(value)
        pruner = _UnknownKeyPruner(self.schema)
        pruned = pruner.prune(value, [self.schema])
        if pruner.met_union:
            self._validate(pruned, extra="forbid")

    def load(self, value: Any) -> Any:
        """Turn recorded JSON into the type."""
        return self._validate(value)

    def dump(self, typed: Any) -> Any:
        """The JSON that `load` turns into this value."""
        fields = self._adapter.dump_python(typed, mode="json", by_alias=True, round_trip=True, warnings=False)
        return to_json_value(fields)

    def _validate(self, value: Any, **options: Any) -> Any:
        from pydantic import ValidationError

        try:
            return self._adapter.validate_json(msgspec.json.encode(value), **options)
        except ValidationError as error:
            subject = "answer" if self._option == "output" else "input"
            raise UsageError(f"The {subject} does not fit the schema: {describe_validation_error(error)}.") from None


class _UnknownKeyPruner:
    """Copies a JSON value without the keys that no schema at their place names."""

    def __init__(self, root: Schema) -> None:
        self._definitions: dict[str, Schema] = root.get("$defs", {})
        self.met_union = False  # Whether some object of the value had several types to choose from.

    def prune(self, value: Any, schemas: list[Any]) -> Any:
        if not (schemas and isinstance(value, dict | list)):
            return value
        branches = [branch for schema in schemas for branch in self._branches(schema)]
        if isinstance(value, list):
            return [self.prune(item, [_item_schema(one, at) for one in branches]) for at, item in enumerate(value)]
        objects = [branch for branch in branches if branch.get("type") == "object"]
        known = {key: found for key in value if (found := _property_schemas(objects, key))}
        is_union = len(objects) > 1
        self.met_union = self.met_union or is_union
        if not objects or (is_union and not known):  # With nothing that any branch knows, it is none of them.
            return value
        return {key: self.prune(value[key], found) for key, found in known.items()}

    def _branches(self, schema: Any) -> Iterator[Schema]:
        if not isinstance(schema, dict):
            return
        if "$ref" in schema:
            yield from self._branches(self._definitions.get(schema["$ref"].rpartition("/")[2]))
        elif choices := schema.get("anyOf") or schema.get("oneOf"):
            for choice in choices:
                yield from self._branches(choice)
        else:
            yield schema


def _item_schema(array: Schema, position: int) -> Any:
    fixed = array.get("prefixItems", ())
    return fixed[position] if position < len(fixed) else array.get("items")


def _property_schemas(objects: list[Schema], key: str) -> list[Any]:
    """What each object says of a key. A mapping, which has no properties, knows every key."""
    found = (
        one["properties"].get(key) if "properties" in one else one.get("additionalProperties", True) for one in objects
    )
    return [schema for schema in found if schema is not None]


def union_members(shape: Any) -> tuple[Any, ...]:
    return get_args(shape) if get_origin(shape) in (Union, UnionType) else (shape,)


def parse_json_answer(answer: str) -> Any:
    """The JSON in a model's answer: bare, fenced or amid prose. Otherwise raises ValueError, worded for the model."""
    fenced = None if answer.lstrip().startswith(("{", "[", '"')) else _FENCED.search(answer)
    try:
        return to_json_value(msgspec.json.decode(fenced[1] if fenced else answer))
    except (msgspec.DecodeError, RecursionError) as error:
        if (found := _only_json_in_prose(answer)) is None:
            raise ValueError(f"The answer is not JSON ({error}).") from None
        return found


def _only_json_in_prose(text: str) -> Any:
    """None unless there is just one object or array. A part of a broken one is no answer, nor is one of two."""
    if not (start := _JSON_IN_PROSE.search(text)) or text[: start.start()].lstrip().startswith(("{", "[", '"')):
        return None
    try:
        end = json.JSONDecoder().raw_decode(text, start.start())[1]
        value = to_json_value(msgspec.json.decode(text[start.start() : end]))
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    goes_on = text[end:].lstrip().startswith(("}", "]", '"', ', "', ',"'))
    return None if goes_on or _JSON_IN_PROSE.search(text, end) else value


def check_not_truncated(answer: Reply) -> None:
    """Raises ValueError, worded for the model, if it did not get to the end of its answer."""
    if answer.stop == "length":
        raise ValueError("The answer was cut off by the output limit. It has to be shorter.")


def describe_validation_error(error: "ValidationError") -> str:
    """What pydantic found, short enough for a model to act on."""
    found = error.errors(include_url=False, include_input=False)
    lines = [f"{'.'.join(map(str, item['loc'])) or 'the value'}: {item['msg']}" for item in found[:10]]
    return "; ".join(lines) + (f"; and {len(found) - 10} more" if len(found) > 10 else "")
