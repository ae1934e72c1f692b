"""A call's arguments as rules see them: parsed from a written example, and filled with the schema's defaults."""

import ast
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tierline.core.errors import UsageError
from tierline.governance.policy.conditions import ArgumentPath, literal_value
from tierline.governance.policy.three_valued import UndecidableMatch

MAX_CALL = 100_000  # Characters.
MAX_REFERENCES = 8  # In a row, since a schema may refer to itself.

ArgumentSchema = dict[str, Any]


def parse_call(text: str) -> tuple[str, dict[str, Any]]:
    """The tool and the arguments of a call that is written as `order(quantity=101)`."""
    if len(text) > MAX_CALL:
        raise UsageError(f"A call may have {MAX_CALL:,} characters. Shorten its values.")
    malformed = UsageError(f'{text!r:.200} is not a call. Name each argument, as in order(sku="A-17", quantity=101).')
    if not (found := re.fullmatch(r"([\w.-]+)\s*(\(.*\))?", text.strip(), re.DOTALL)):
        raise malformed
    try:
        node = ast.parse(f"f{found[2] or '()'}", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise malformed from None
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)) or node.args:
        raise malformed
    arguments: dict[str, Any] = {}
    for keyword in node.keywords:
        value = literal_value(keyword.value)
        if isinstance(value, UndecidableMatch) or not (keyword.arg or isinstance(value, dict)):
            raise malformed
        arguments |= {keyword.arg: value} if keyword.arg else value
    return found[1], arguments


def with_defaults(value: Any, root: ArgumentSchema, schema: Any = None) -> Any:
    """A copy of the arguments, in which each that was left out has its default, at any depth."""
    if not isinstance(value, dict | list):
        return value
    variants = list(_schema_variants(root if schema is None else schema, root))
    if isinstance(value, list):
        items = {"anyOf": [variant.get("items") for variant in variants]}
        return [with_defaults(item, root, items) for item in value]
    objects = [variant["properties"] for variant in variants if isinstance(variant.get("properties"), dict)]
    fields = objects[0] if len(objects) == 1 else {}  # Of several variants, the tool may choose any.
    defaults = {
        name: field["default"] for name, field in fields.items() if isinstance(field, dict) and "default" in field
    }
    return {name: with_defaults(item, root, fields.get(name, {})) for name, item in (defaults | value).items()}


def find_missing_argument(root: ArgumentSchema, path: ArgumentPath) -> tuple[str, list[str]] | None:
    """The first name on a path that the schema does not have, with those that it has there."""
    schema = root
    for key in path:
        variants = list(_schema_variants(schema, root))
        if isinstance(key, int):
            schema = {"anyOf": [variant.get("items") for variant in variants]}
            continue
        objects = [variant["properties"] for variant in variants if isinstance(variant.get("properties"), dict)]
        if not (found := [fields[key] for fields in objects if key in fields]):
            is_open = not objects or any(variant.get("additionalProperties") for variant in variants)
            return None if is_open else (key, [name for fields in objects for name in fields])
        schema = {"anyOf": found}
    return None


def json_children(value: Any) -> Iterable[Any]:
    """The values directly inside a JSON object or array. Nothing else has any."""
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def _schema_variants(schema: Any, root: ArgumentSchema, depth: int = 0) -> Iterator[ArgumentSchema]:
    if not isinstance(schema, dict) or depth > MAX_REFERENCES:
        return
    yield schema
    others = [each for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list) for each in schema[key]]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for name in reference.split("/")[1:]:
            target = target.get(name) if isinstance(target, dict) else None
        others.append(target)
    for other in others:
        yield from _schema_variants(other, root, depth + 1)
