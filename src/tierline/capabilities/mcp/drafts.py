"""Converts a tool's JSON Schema from older drafts, and from loose spellings, to draft 2020-12.

A keyword that cannot be understood is dropped, which leaves that check to the server.
"""

import math
import re
from typing import Any

Json = dict[str, Any]

_TYPES = {name: name for name in ("string", "number", "integer", "boolean", "array", "object", "null")}
_TYPES |= {"str": "string", "float": "number", "int": "integer", "bool": "boolean", "list": "array", "dict": "object"}
_ONE_SCHEMA = ("items", "additionalProperties", "contains", "propertyNames", "not", "if", "then", "else")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_NUMBERS = (*_BOUNDS, *_BOUNDS.values(), *_COUNTS, "multipleOf")
# Inside a character class these are POSIX classes or set operations, which Python reads as plain characters.
_FOREIGN_CLASS = re.compile(r"(?<!\\)\[(?:\\.|[^\]\\]){0,200}?(?:\[|--|&&|\|\||~~)")


def upgraded(schema: object) -> Json | bool:
    if isinstance(schema, bool):
        return schema
    if isinstance(schema, str):
        schema = {"type": schema}
    if not isinstance(schema, dict):
        return {}
    node = _in_latest_draft(schema)
    kept = {key: _keyword(key, value) for key, value in node.items()}
    return {key: value for key, value in kept.items() if value is not None or key in ("default", "const")}


def _in_latest_draft(schema: Json) -> Json:
    node = {key: value for key, value in schema.items() if key != "$schema"}
    for bound, exclusive in _BOUNDS.items():  # Draft 4 has a switch where later ones have the number.
        if node.get(exclusive) is True:
            node[exclusive] = node.pop(bound, None)
    if isinstance(node.get("items"), list):  # Before 2020-12, that is a tuple.
        node["prefixItems"] = node["items"]
        node["items"] = node.pop("additionalItems", None)
    if isinstance(properties := node.get("properties"), dict):  # Draft 3 marks each property as required.
        marked = [name for name, part in properties.items() if isinstance(part, dict) and part.get("required") is True]
        if marked:
            node["required"] = [*(_keyword("required", node.get("required")) or ()), *marked]
    if isinstance(dependencies := node.pop("dependencies", None), dict):
        for key, kind in (("dependentRequired", list), ("dependentSchemas", dict)):
            node[key] = {name: part for name, part in dependencies.items() if isinstance(part, kind)} or node.get(key)
    if node.get("nullable") is True and isinstance(node.get("type"), str):  # OpenAPI 3.0.
        node["type"] = [node["type"], "null"]
        del node["nullable"]
    if isinstance(pattern := node.get("pattern"), str) and not _is_python_pattern(pattern):
        del node["pattern"]
        node["description"] = f"{node.get('description') or ''} (pattern: {pattern})".lstrip()
    return node


def _keyword(key: str, value: Any) -> Any:
    """The value as the keyword takes it, or None."""
    if value is None:
        return None
    if key in _ONE_SCHEMA:
        return upgraded(value)
    if key in _SCHEMA_LISTS:
        return [upgraded(part) for part in value] if isinstance(value, list) and value else None
    if key in _SCHEMA_MAPS:
        return {name: upgraded(part) for name, part in value.items()} if isinstance(value, dict) else None
    if key in _NUMBERS:
        is_number = type(value) is int or (type(value) is float and math.isfinite(value))
        return value if is_number and (key != "multipleOf" or value > 0) else None
    match key:
        case "type":
            names = [_TYPES.get(str(name).lower()) for name in (value if isinstance(value, list) else [value])]
            if not names or None in names:
                return None
            return list(dict.fromkeys(names)) if isinstance(value, list) else names[0]
        case "required":
            return list(dict.fromkeys(map(str, value))) if isinstance(value, list) else None
        case "enum" | "examples":
            return value if isinstance(value, list) and value else None
        case "description" | "title" | "format" | "pattern":
            return value if isinstance(value, str) else None
    return value


def _is_python_pattern(pattern: str) -> bool:
    if _FOREIGN_CLASS.search(pattern):
        return False
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        return False
    return True
