"""Reduces a JSON Schema to the subset that a provider accepts: strict mode, or Gemini's.

Whatever is removed is still checked when the value is validated.
"""

from typing import Any

_STRICT_FORMATS = ("date-time", "date", "time", "duration", "email", "uuid")
_GEMINI_UNSUPPORTED_KEYWORDS = ("$schema", "title", "examples", "discriminator", "exclusiveMinimum", "exclusiveMaximum")


class _OpenSchemaError(Exception):
    """The schema allows values that no strict schema can."""


def to_strict_schema(schema: dict[str, Any]) -> dict[str, Any] | None:
    """The schema with every object closed and every property required, or None if that would refuse good answers."""
    if isinstance(reference := schema.get("$ref"), str):  # A recursive type. The root itself must be an object.
        schema = {"$defs": schema["$defs"], **schema["$defs"][reference.rpartition("/")[2]]}
    try:
        return _to_strict_subschema(schema) if schema.get("type") == "object" else None
    except _OpenSchemaError:
        return None


def _to_strict_subschema(schema: Any) -> dict[str, Any]:
    kept = {key: schema[key] for key in ("type", "enum", "description") if isinstance(schema, dict) and key in schema}
    match schema:
        case {"$ref": reference}:
            return {"$ref": reference}
        case {"anyOf": parts} | {"oneOf": parts}:
            kept["anyOf"] = [_to_strict_subschema(part) for part in parts]
        case {"type": "object", "properties": properties} if not schema.get("additionalProperties"):
            kept["properties"] = {name: _to_strict_subschema(part) for name, part in properties.items()}
            kept |= {"required": list(properties), "additionalProperties": False}
        case {"type": "array", "items": item} if "prefixItems" not in schema:
            kept["items"] = _to_strict_subschema(item)
        case {"type": "string" | "integer" | "number" | "boolean" | "null"}:
            if "const" in schema:
                kept["enum"] = [schema["const"]]
            if schema.get("format") in _STRICT_FORMATS:
                kept["format"] = schema["format"]
        case _:
            raise _OpenSchemaError
    if "$defs" in schema:
        kept["$defs"] = {name: _to_strict_subschema(part) for name, part in schema["$defs"].items()}
    return kept


def count_unions(schema: dict[str, Any]) -> int:
    """The union types in a strict schema. A definition counts wherever it is used, as it does for Anthropic."""
    counted: dict[str, int] = {}

    def count(part: dict[str, Any]) -> int:
        if "$ref" in part:
            name = part["$ref"].rpartition("/")[2]
            if name not in counted:
                counted[name] = 0  # For a reference to it from inside.
                counted[name] = count(schema.get("$defs", {}).get(name, {}))
            return counted[name]
        inner = [*part.get("anyOf", ()), *part.get("properties", {}).values(), *filter(None, [part.get("items")])]
        return int("anyOf" in part) + sum(map(count, inner))

    return count(schema)


def to_gemini_schema(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    for key, value in schema.items():
        match key, value:
            case (("properties" | "$defs" | "definitions"), dict()):
                kept[key] = {name: to_gemini_schema(part) for name, part in value.items()}
            case (("anyOf" | "oneOf" | "allOf" | "prefixItems"), list()):
                kept[key] = [to_gemini_schema(part) for part in value]
            case (("items" | "additionalProperties"), _):
                kept[key] = to_gemini_schema(value)
            case "const", _:
                kept["enum"] = [value]
            case _ if key not in _GEMINI_UNSUPPORTED_KEYWORDS:
                kept[key] = value
    # It allows nothing beside a reference.
    return {key: value for key, value in kept.items() if key.startswith("$")} if "$ref" in kept else kept
