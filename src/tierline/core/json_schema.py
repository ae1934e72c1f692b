"""Normalizes a tool's JSON Schema, and validates arguments against it.

Older drafts and loose spellings are converted to draft 2020-12. A keyword that cannot be understood is dropped,
which leaves that check to the server. The schema that a model sees suits every provider: it has an object at the
top, and no dangling reference.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache
from itertools import islice
from typing import Any
from urllib.parse import unquote

from tierline.core.errors import ToolError, UsageError
from tierline.core.json_values import checked_json_value, digest, to_json_value

Json = dict[str, Any]

MAX_ERRORS = 1000  # In one call's arguments. Validation stops there.

_TYPES = {name: name for name in ("string", "number", "integer", "boolean", "array", "object", "null")}
_TYPES |= {"str": "string", "float": "number", "int": "integer", "bool": "boolean", "list": "array", "dict": "object"}
_SINGLE_SCHEMA_KEYWORDS = ("items", "additionalProperties", "contains", "propertyNames", "not", "if", "then", "else")
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_COUNT_KEYWORDS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_NUMBER_KEYWORDS = (*_BOUNDS, *_BOUNDS.values(), *_COUNT_KEYWORDS, "multipleOf")
# Inside a character class these are POSIX classes or set operations, which Python reads as plain characters.
_FOREIGN_CLASS = re.compile(r"(?<!\\)\[(?:\\.|[^\]\\]){0,200}?(?:\[|--|&&|\|\||~~)")


def upgrade_schema(schema: object) -> Json | bool:
    if isinstance(schema, bool):
        return schema
    if isinstance(schema, str):
        schema = {"type": schema}
    if not isinstance(schema, dict):
        return {}
    node = _upgrade_keywords(schema)
    kept = {key: _normalize_keyword(key, value) for key, value in node.items()}
    return {key: value for key, value in kept.items() if value is not None or key in ("default", "const")}


def _upgrade_keywords(schema: Json) -> Json:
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
            node["required"] = [*(_normalize_keyword("required", node.get("required")) or ()), *marked]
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


def _normalize_keyword(key: str, value: Any) -> Any:
    """The value as the keyword takes it, or None."""
    if value is None:
        return None
    if key in _SINGLE_SCHEMA_KEYWORDS:
        return upgrade_schema(value)
    if key in _SCHEMA_LISTS:
        return [upgrade_schema(part) for part in value] if isinstance(value, list) and value else None
    if key in _SCHEMA_MAPS:
        return {name: upgrade_schema(part) for name, part in value.items()} if isinstance(value, dict) else None
    if key in _NUMBER_KEYWORDS:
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


def input_schema(listed: object) -> Json | None:
    """A listed tool's schema in draft 2020-12, or None if it describes no object."""
    try:
        schema = json.loads(listed) if isinstance(listed, str) else listed or {}
        if not isinstance(schema, dict) or not isinstance(schema.get("properties") or {}, dict):
            return None
        top = upgrade_schema(schema)
    except (ValueError, RecursionError):
        return None
    assert isinstance(top, dict)
    return {"type": "object"} | top | {"type": "object"} if "object" in top.get("type", "object") else None


def checked_input_schema(name: str, parameters: object) -> Json:
    """As `input_schema`, for a schema that no server stands behind. What would be dropped there is an error here."""
    from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator
    from jsonschema.exceptions import best_match

    if not isinstance(parameters, dict):
        raise UsageError(f"The parameters of {name} must be a JSON Schema as a dict, not {type(parameters).__name__}.")
    schema = checked_json_value(parameters, f"The schema of {name}")
    drafts = (Draft202012Validator, Draft7Validator, Draft4Validator)
    try:
        if not any(draft(draft.META_SCHEMA).is_valid(schema) for draft in drafts):
            error = best_match(Draft202012Validator(Draft202012Validator.META_SCHEMA).iter_errors(schema))
            assert error
            raise UsageError(f"The schema of {name} is not valid at {error.json_path}: {error.message:.200}.")
    except RecursionError:
        raise UsageError(f"The schema of {name} is nested too deeply. Move parts of it under $defs.") from None
    upgraded = input_schema(schema)
    if upgraded is None or (schema and schema.keys().isdisjoint(("type", "properties", "$ref", *_SCHEMA_LISTS))):
        raise UsageError(f'The schema of {name} must describe an object: {{"type": "object", "properties": ...}}.')
    for node in _subschemas(schema):
        if "$ref" in node and resolve_reference(upgraded, str(node["$ref"])) is None:
            raise UsageError(
                f"The schema of {name} refers to {node['$ref']!r:.200}, which is not a part of it. "
                "Nothing is fetched, so put that under $defs."
            )
        for pattern in (node.get("pattern", ""), *node.get("patternProperties", ())):
            if not _is_python_pattern(pattern):
                raise UsageError(f"The schema of {name} has the pattern {pattern!r:.200}. Write it for Python's re.")
    return upgraded


def _subschemas(schema: Json) -> Iterator[Json]:
    waiting: list[Any] = [schema]
    for node in waiting:
        if isinstance(node, list):
            waiting += node
        elif isinstance(node, dict):
            yield node
            waiting += [node.get(key) for key in (*_SINGLE_SCHEMA_KEYWORDS, *_SCHEMA_LISTS)]
            waiting += [list(node[key].values()) for key in _SCHEMA_MAPS if isinstance(node.get(key), dict)]


def schema_for_model(schema: Json) -> Json:
    """Raises ValueError if the schema is too large or too deep."""
    root = to_json_value(schema)
    names: dict[str, str] = {}  # By reference. Whatever one points at is moved under $defs.

    def clean(node: Any, *, is_schema: bool = True) -> Any:
        if isinstance(node, list):
            return [clean(item) for item in node]
        if not isinstance(node, dict):
            return node
        if not is_schema:
            return {name: clean(item) for name, item in node.items()}
        kept = {
            key: item if key in ("default", "const", "enum", "examples") else clean(item, is_schema=key != "properties")
            for key, item in node.items()
            if key not in ("$schema", "$id", "$defs", "definitions", "$ref")
        }
        if isinstance(reference := node.get("$ref"), str) and resolve_reference(root, reference) is not None:
            name = re.sub(r"\W", "_", reference.rpartition("/")[2])
            name = name if re.fullmatch(r"#/\$defs/\w+", reference) else f"{name}_{digest(reference)[:6]}"
            kept["$ref"] = f"#/$defs/{names.setdefault(reference, name)}"
        return {"items": {}} | kept if kept.get("type") == "array" else kept

    top = clean(_flatten_top_level(root))
    definitions: Json = {}
    while missing := [reference for reference, name in names.items() if name not in definitions]:
        definitions |= {names[reference]: clean(resolve_reference(root, reference)) for reference in missing}
    return dict(to_json_value(top | {"$defs": definitions} if definitions else top))


def argument_validator(name: str, schema: Json, *, server_validates: bool = True) -> Callable[[Json], Json]:
    """Return what refuses arguments that do not fit, before a person is asked about them.

    Models write null for what they mean to leave out, so a null that does not fit is left out.
    """

    def find_errors(arguments: Json) -> list[Any]:
        from referencing import Registry

        try:
            # An empty registry, or a reference to a URL would be fetched.
            return list(islice(_validator_class()(schema, registry=Registry()).iter_errors(arguments), MAX_ERRORS))
        except Exception as error:  # The schema is at fault, so a server has to judge.
            if server_validates:
                return []
            raise ToolError(f"The schema of {name} cannot be applied ({type(error).__name__}). Correct it.") from None

    def check(arguments: Json) -> Json:
        errors = find_errors(arguments)
        if nulls := {item.path[0] for item in errors if len(item.path) == 1 and item.instance is None}:
            arguments = {key: value for key, value in arguments.items() if key not in nulls}
            errors = find_errors(arguments)
        if problems := [f"{'.'.join(map(str, item.path)) or 'the arguments'}: {item.message:.200}" for item in errors]:
            raise ToolError(f"The arguments do not fit {name}: {'; '.join(problems[:10])}.")
        return arguments

    return check


@cache
def _validator_class() -> Any:
    from jsonschema import Draft202012Validator, ValidationError
    from jsonschema.validators import extend

    def multiple_of(validator: Any, step: float, number: Any, schema: Json) -> Iterator[ValidationError]:
        """In decimal, as the numbers were written. In binary, 19.99 is no multiple of 0.01."""
        if validator.is_type(number, "number"):
            quotient = Fraction(str(number)) / Fraction(str(step))
            tolerance = 0 if isinstance(step, int) else 1e-9  # A step such as a third has no exact decimal.
            if abs(quotient - round(quotient)) > tolerance:
                yield ValidationError(f"{number!r} is not a multiple of {step}")

    return extend(Draft202012Validator, {"multipleOf": multiple_of})  # type: ignore[no-untyped-call]


def _flatten_top_level(root: Json) -> Json:
    """Providers allow no alternatives at the top. Their properties are offered together, and checked as they were."""
    referenced = resolve_reference(root, str(root.get("$ref"))) or {}
    top = referenced | {key: item for key, item in root.items() if key != "$ref"}
    properties = dict(top.get("properties") or {})
    for key in ("allOf", "anyOf", "oneOf"):
        parts = top.pop(key, None)
        for part in parts if isinstance(parts, list) else ():
            part = (resolve_reference(root, str(part.get("$ref"))) or part) if isinstance(part, dict) else {}
            properties = (part["properties"] if isinstance(part.get("properties"), dict) else {}) | properties
    return top | {"type": "object", "properties": properties}


def resolve_reference(root: Json, reference: str) -> Json | None:
    first, *steps = unquote(reference).split("/")
    node: Any = root if first == "#" else None
    for step in steps:
        if isinstance(node, list):
            node = {str(at): item for at, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else None
