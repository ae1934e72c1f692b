"""The values that a JSON Schema gives to whatever a call leaves out, at any depth. An approval covers them too."""

from collections.abc import Iterable
from typing import Any

Schema = dict[str, Any]


def defaults_of(schema: Schema, arguments: dict[str, Any]) -> dict[str, Any]:
    """By name, such as `rush`, `order.rush` or `lines[].unit`. A default of null counts as none."""
    found: dict[str, Any] = {}

    def visit(schemas: list[Any], value: Any, prefix: str) -> None:
        options = _alternatives(schemas, schema)
        if isinstance(value, list):
            items = [option["items"] for option in options if "items" in option]
            for item in value if items else ():
                if isinstance(item, dict | list):
                    visit(items, item, f"{prefix.removesuffix('.')}[].")
            return
        options = [option for option in options if not prefix or _fits(option, value)]
        for option in options:
            for name, field in _properties(option).items():
                if name not in value and isinstance(field, dict) and field.get("default") is not None:
                    found.setdefault(prefix + name, field["default"])
        for name, item in value.items():
            if isinstance(item, dict | list):
                fields = [_properties(option).get(name, option.get("additionalProperties")) for option in options]
                visit(fields, item, f"{prefix}{name}.")

    visit([schema], arguments, "")
    return found


def _properties(schema: Schema) -> Schema:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _fits(schema: Schema, value: dict[str, Any]) -> bool:
    """Tells the members of a union apart, by the fields that they require and by their tags."""
    required = schema.get("required")
    if isinstance(required, list) and any(name not in value for name in required if isinstance(name, str)):
        return False
    fields = ((name, field) for name, field in _properties(schema).items() if isinstance(field, dict))
    return all(value[name] == field["const"] for name, field in fields if "const" in field and name in value)


def _alternatives(schemas: Iterable[Any], root: Schema) -> list[Schema]:
    """These schemas, and all that they refer to or combine."""
    found: dict[int, Schema] = {}
    waiting = list(schemas)
    for schema in waiting:
        if isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            waiting.append(_resolve(schema.get("$ref"), root))
            for keyword in ("allOf", "anyOf", "oneOf"):
                waiting += parts if isinstance(parts := schema.get(keyword), list) else []
    return list(found.values())


def _resolve(reference: object, root: Schema) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    target: Any = root
    for name in reference.split("/")[1:]:
        target = target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
