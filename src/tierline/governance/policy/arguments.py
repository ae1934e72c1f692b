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
    wrong = UsageError(f'{text!r:.200} is not a call. Name each argument, as in order(sku="A-17", quantity=101).')
    if not (found := re.fullmatch(r"([\w.-]+)\s*(\(.*\))?", text.strip(), re.DOTALL)):
        raise wrong
    try:
        node = ast.parse(f"f{found[2] or '()'}", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise wrong from None
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)) or node.args:
        raise wrong
    arguments: dict[str, Any] = {}
    for keyword in node.keywords:
        if isinstance(value := literal_value(keyword.value), UndecidableMatch) or not (
            keyword.arg or isinstance(value, dict)
        ):
            raise wrong
        arguments |= {keyword.arg: value} if keyword.arg else value
    return found[1], arguments


def with_defaults(value: Any, root: ArgumentSchema, schema: Any = None) -> Any:
    """A copy of the arguments, in which each that was left out has its default, at any depth."""
    if not isinstance(value, dict | list):
        return value
    shapes = list(_schema_variants(root if schema is None else schema, root))
    if isinstance(value, list):
        items = {"anyOf": [shape.get("items") for shape in shapes]}
        return [with_defaults(item, root, items) for item in value]
    known = [shape["properties"] for shape in shapes if isinstance(shape.get("properties"), dict)]
    fields = known[0] if len(known) == 1 else {}  # Of several shapes, nobody knows which the tool will take it for.
    usual = {name: field["default"] for name, field in fields.items() if isinstance(field, dict) and "default" in field}
    return {name: with_defaults(item, root, fields.get(name, {})) for name, item in (usual | value).items()}


def find_missing_argument(root: ArgumentSchema, route: ArgumentPath) -> tuple[str, list[str]] | None:
    """The first name on a route that the schema does not have, with those that it has there."""
    schema = root
    for key in route:
        shapes = list(_schema_variants(schema, root))
        if isinstance(key, int):
            schema = {"anyOf": [shape.get("items") for shape in shapes]}
            continue
        known = [shape["properties"] for shape in shapes if isinstance(shape.get("properties"), dict)]
        if not (found := [fields[key] for fields in known if key in fields]):
            is_open = not known or any(shape.get("additionalProperties") for shape in shapes)
            return None if is_open else (key, [name for fields in known for name in fields])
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
