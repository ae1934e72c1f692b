"""The values that a JSON Schema gives to whatever a call leaves out, at any depth. An approval covers them too."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

Schema = dict[str, Any]


def defaults_of(schema: Schema, arguments: dict[str, Any]) -> dict[str, Any]:
    """By name, such as `rush`, `order.rush` or `lines[].unit`. A default of null counts as none.

    Where the members of a union that may apply have different ones, all are given, as `{"anyOf": [...]}`.
    """
    found: dict[str, list[Any]] = {}

    def visit(schemas: list[Any], value: Any, prefix: str) -> None:
        options = schema_alternatives(schemas, schema)
        if isinstance(value, list):
            for index, item in enumerate(value):
                if isinstance(item, dict | list):
                    visit([item_schema(option, index) for option in options], item, f"{prefix.removesuffix('.')}[].")
            return
        options = _best_fits(options, value) if prefix else options
        for option in options:
            for name, field in _properties(option).items():
                if name not in value and isinstance(field, dict) and field.get("default") is not None:
                    known = found.setdefault(prefix + name, [])
                    if field["default"] not in known:
                        known.append(field["default"])
        for name, item in value.items():
            if isinstance(item, dict | list):
                visit([field for option in options for field in _field_schemas(option, name)], item, f"{prefix}{name}.")

    visit([schema], arguments, "")
    return {name: values[0] if len(values) == 1 else {"anyOf": values} for name, values in found.items()}


def fill_defaults(schema: Schema, arguments: dict[str, Any]) -> dict[str, Any]:
    """A copy of the arguments, with the defaults filled in. Where the members of a union disagree, none is."""

    def fill(schemas: list[Any], value: Any) -> Any:
        if not isinstance(value, dict | list):
            return value
        options = schema_alternatives(schemas, schema)
        if isinstance(value, list):
            return [fill([item_schema(option, at) for option in options], item) for at, item in enumerate(value)]
        options = options if value is arguments else _best_fits(options, value)
        filled = {
            name: fill([field for option in options for field in _field_schemas(option, name)], item)
            for name, item in value.items()
        }
        for name in dict.fromkeys(name for option in options for name in _properties(option) if name not in value):
            fields = [_properties(option).get(name) for option in options]
            defaults = [field["default"] for field in fields if isinstance(field, dict) and "default" in field]
            if defaults and defaults.count(defaults[0]) == len(defaults):
                filled[name] = deepcopy(defaults[0])
        return filled

    return dict(fill([schema], arguments))


def item_schema(schema: Schema, index: int) -> Any:
    first = schema.get("prefixItems")
    return first[index] if isinstance(first, list) and index < len(first) else schema.get("items")


def _field_schemas(schema: Schema, name: str) -> list[Any]:
    """A server's patterns are not run, so any of them may apply."""
    if name in _properties(schema):
        return [_properties(schema)[name]]
    patterns = schema.get("patternProperties")
    return [schema.get("additionalProperties"), *(patterns.values() if isinstance(patterns, dict) else ())]


def _best_fits(options: list[Schema], value: dict[str, Any]) -> list[Schema]:
    """As validation does, this prefers the members of a union that know every field that was given."""
    fitting = [option for option in options if _fits(option, value)]
    whole = [option for option in fitting if _properties(option) and value.keys() <= _properties(option).keys()]
    return whole if whole and not any("allOf" in option for option in options) else fitting


def _properties(schema: Schema) -> Schema:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _fits(schema: Schema, value: dict[str, Any]) -> bool:
    """Tells the members of a union apart, by the fields that they require and by their tags."""
    required = schema.get("required")
    if isinstance(required, list) and any(name not in value for name in required if isinstance(name, str)):
        return False
    fields = ((name, field) for name, field in _properties(schema).items() if isinstance(field, dict))
    return all(value[name] == field["const"] for name, field in fields if "const" in field and name in value)


def schema_alternatives(schemas: Iterable[Any], root: Schema) -> list[Schema]:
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
