"""Parses the arguments of a tool call.

A value that was JSON-encoded once too often is decoded before policy sees it. Incomplete JSON is never completed.
"""

import json
import math
from contextlib import suppress
from typing import Any

from tierline.core.json_values import to_json_value
from tierline.core.limits import MAX_NESTING

TRUNCATED_CALL_MESSAGE = "The call was cut off by the output limit. Send less in one call."


def parse_tool_arguments(text: str, schema: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Return the arguments, and whether any had to be decoded. Raises ValueError, worded for the model."""
    try:
        given = parse_lenient_json(text or "{}")
        arguments = parse_lenient_json(given) if isinstance(given, str) else given
        if not isinstance(arguments, dict | None):
            raise ValueError(f"they are a {type(arguments).__name__}")
        decoded = to_json_value(_decode_nested_json(arguments or {}, schema, schema, MAX_NESTING))
    except ValueError as error:
        several = isinstance(error, json.JSONDecodeError) and error.msg == "Extra data"
        advice = "Make a separate call for each object" if several else "Call it again"
        raise ValueError(f"The arguments must be one JSON object: {error}. {advice}.") from None
    return decoded, decoded != (given or {})


def parse_lenient_json(text: str) -> Any:
    """As `json.loads`, but it lets a line break stand in a string, as small models write it, and refuses NaN."""
    try:
        return _LENIENT_DECODER.decode(text)
    except RecursionError:
        raise ValueError(f"they are nested more than {MAX_NESTING} levels deep") from None


def to_json_text(arguments: Any) -> str:
    """Arguments as text, whether they came so or as an object."""
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a number that JSON can hold")
    return number


def _decode_nested_json(value: Any, schema: Any, root: dict[str, Any], depth: int) -> Any:
    choices = _candidate_schemas(schema, root, 8) if depth else []
    if isinstance(value, str) and choices and not any(map(_allows_string, choices)):
        with suppress(ValueError):
            value = parse_lenient_json(value)
    if len(fitting := [choice for choice in choices if choice.get("type") != "null"]) != 1:
        return value  # Which of several was meant is for the tool's own validation to say.
    if isinstance(value, dict) and isinstance(properties := fitting[0].get("properties"), dict):
        return {name: _decode_nested_json(item, properties.get(name), root, depth - 1) for name, item in value.items()}
    if isinstance(value, list) and "prefixItems" not in fitting[0]:
        return [_decode_nested_json(item, fitting[0].get("items"), root, depth - 1) for item in value]
    return value


def _candidate_schemas(schema: Any, root: dict[str, Any], depth: int) -> list[dict[str, Any]]:
    """The schemas that a value may fit. One that cannot be followed is `{}`, which admits anything."""
    match schema:
        case {"$ref": str(reference)} if depth:
            section, _, name = reference.removeprefix("#/").partition("/")
            found = root.get(section)
            return _candidate_schemas(found.get(name) if isinstance(found, dict) else None, root, depth - 1)
        case {"anyOf": list(parts)} | {"oneOf": list(parts)} if depth:
            return [choice for part in parts for choice in _candidate_schemas(part, root, depth - 1)]
        case _:
            return [schema if isinstance(schema, dict) else {}]


def _allows_string(schema: dict[str, Any]) -> bool:
    kinds = schema.get("type", "string")
    return "string" in kinds if isinstance(kinds, list) else kinds == "string"


_LENIENT_DECODER = json.JSONDecoder(strict=False, parse_constant=_parse_finite_float, parse_float=_parse_finite_float)
