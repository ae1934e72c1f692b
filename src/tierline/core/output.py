"""Structured output. It is asked for in the prompt and checked in code, so it works with any model and tools."""

import json
import logging
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from tierline.core.errors import UsageError
from tierline.core.json_values import as_text, to_json_value
from tierline.core.messages import Reply
from tierline.core.schema_defaults import Schema
from tierline.core.unions import TAG_ADVICE, UnionGuard, is_record, union_members

if TYPE_CHECKING:
    from pydantic import ValidationError

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
# In prose, a bracket before anything else is a citation or an aside, unless it follows a colon or begins a line.
_JSON_IN_PROSE = re.compile(r'\{\s*"|\[\s*[{"]|(?:^|(?<=: ))[\[{]', re.MULTILINE)
log = logging.getLogger("tierline.warnings")


class OutputSchema:
    """The type of a final answer."""

    def __init__(self, shape: Any, option: str = "output", subject: str = "answer") -> None:
        from pydantic import PydanticUserError, TypeAdapter

        from tierline.core.typed_dicts import backport_typed_dicts

        if isinstance(shape, Mapping):
            raise UsageError(f"{option}= takes a type, such as a pydantic model or a dataclass, and not a JSON Schema.")
        self.type = shape
        self._option = option
        self._subject = subject
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(backport_typed_dicts(shape))
            self.schema = self._adapter.json_schema()
        except (PydanticUserError, SyntaxError) as error:
            raise UsageError(f"{option}={shape!r} is not a type that JSON can hold: {error}") from None
        self._unions = UnionGuard(self.schema)
        if self._unions.ambiguity:
            log.warning("%s=: %s", option, self._unions.ambiguity)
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
        self.load(value)
        return value

    def load(self, value: Any) -> Any:
        """Turn JSON into the type. Raises `UsageError` if it does not fit."""
        from pydantic import ValidationError

        try:
            return self._unions.validate(self._adapter.validate_json, value)
        except ValidationError as error:
            problems = describe_validation_error(error)
            raise UsageError(f"The {self._subject} does not fit the schema: {problems}.") from None

    def check_keeps_type(self, typed: Any, value: Any) -> None:
        """Raises `UsageError` unless the JSON that code has made of `typed` would be read back as the same member."""
        loaded = self.load(value)
        if type(typed) in union_members(self.type) and is_record(typed) and type(loaded) is not type(typed):
            raise UsageError(f"A {type(typed).__name__} would be read back as {type(loaded).__name__}. {TAG_ADVICE}")

    def dump(self, typed: Any, *, by_alias: bool = True) -> Any:
        """The value as JSON."""
        fields = self._adapter.dump_python(typed, mode="json", by_alias=by_alias, round_trip=True, warnings=False)
        return to_json_value(fields)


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
