"""Placeholders: the values that stand in for the results of steps that a dry run cannot make."""

from typing import Any

MAX_PLACEHOLDER_PARTS = 1000
_TEXTS = {
    "date": "2000-01-01",
    "date-time": "2000-01-01T00:00:00Z",
    "duration": "PT1S",
    "email": "placeholder@example.com",
    "time": "00:00:00",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


class PlaceholderMaker:
    """Every boolean that it makes is `truth`, so a second dry run can try the other way."""

    def __init__(self, *, truth: bool) -> None:
        self.has_chosen = False  # Whether it has made a boolean.
        self._truth = truth
        self._parts_left = 0

    def boolean(self) -> bool:
        self.has_chosen = True
        return self._truth

    def of(self, schema: dict[str, Any] | None) -> Any:
        """A simple value that is likely to fit a JSON Schema."""
        self._parts_left = MAX_PLACEHOLDER_PARTS
        return self._value(schema, (schema or {}).get("$defs", {}), ())

    def _value(self, schema: Any, definitions: dict[str, Any], entered: tuple[str, ...]) -> Any:
        self._parts_left -= 1
        if not isinstance(schema, dict) or self._parts_left < 0:
            return None
        if reference := schema.get("$ref"):
            name = reference.rpartition("/")[2]
            return None if name in entered else self._value(definitions.get(name), definitions, (*entered, name))
        if "const" in schema:
            return schema["const"]
        if schema.get("enum"):
            return schema["enum"][0]
        if members := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            return self._value(members[0], definitions, entered)
        kind = schema.get("type")
        match kind[0] if isinstance(kind, list) and kind else kind:
            case "boolean":
                return self.boolean()
            case "integer" | "number":
                least = max(1, schema.get("minimum", 1), schema.get("exclusiveMinimum", 0) + 1)
                return min(least, schema["maximum"]) if "maximum" in schema else least
            case "string":
                return _TEXTS.get(schema.get("format", ""), "placeholder")
            case "array":
                count = min(schema.get("minItems", 0), MAX_PLACEHOLDER_PARTS)
                items = schema.get("prefixItems") or [schema.get("items")] * count
                return [self._value(item, definitions, entered) for item in items]
            case "object":
                fields = schema.get("properties", {})
                required = schema.get("required", ())
                return {name: self._value(fields.get(name), definitions, entered) for name in required}
        return None
