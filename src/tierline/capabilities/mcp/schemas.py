"""A server's schema, made fit for every provider: an object at the top, and no reference that leads nowhere."""

import json
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import cache
from itertools import islice
from typing import Any
from urllib.parse import unquote

from tierline.capabilities.mcp.drafts import upgraded
from tierline.core.errors import ToolError
from tierline.core.values import digest, plain

Json = dict[str, Any]
RETURNS = "tierline/returns"  # Where a listed tool keeps the schema of its result.
MAX_FAULTS = 1000  # Of one call's arguments. The search for more stops there.


def input_schema(listed: object) -> Json | None:
    """A listed tool's schema in draft 2020-12, or None if it describes no object."""
    try:
        schema = json.loads(listed) if isinstance(listed, str) else listed or {}
        if not isinstance(schema, dict) or not isinstance(schema.get("properties") or {}, dict):
            return None
        top = upgraded(schema)
    except (ValueError, RecursionError):
        return None
    assert isinstance(top, dict)
    return {"type": "object"} | top | {"type": "object"} if "object" in top.get("type", "object") else None


def unwrapped(schema: object) -> Json | None:
    """A result loses the wrapper of a value that is no object, and so does its schema."""
    match schema:
        case {"properties": {"result": dict(inner), **others}, **rest} if not others:
            return inner | {"$defs": rest.get("$defs")}
    return schema if isinstance(schema, dict) else None


def shown(schema: Json) -> Json:
    """Raises ValueError if the schema is too large or too deep."""
    root = plain(schema)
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
        if isinstance(reference := node.get("$ref"), str) and _target(root, reference) is not None:
            name = re.sub(r"\W", "_", reference.rpartition("/")[2])
            name = name if re.fullmatch(r"#/\$defs/\w+", reference) else f"{name}_{digest(reference)[:6]}"
            kept["$ref"] = f"#/$defs/{names.setdefault(reference, name)}"
        return {"items": {}} | kept if kept.get("type") == "array" else kept

    top = clean(_flat(root))
    definitions: Json = {}
    while missing := [reference for reference, name in names.items() if name not in definitions]:
        definitions |= {names[reference]: clean(_target(root, reference)) for reference in missing}
    return dict(plain(top | {"$defs": definitions} if definitions else top))


def checker(name: str, schema: Json) -> Callable[[Json], Json]:
    """Return what refuses arguments that do not fit, before a person is asked about them.

    Models write null for what they mean to leave out, so a null that does not fit is left out.
    """

    def faults(arguments: Json) -> list[Any]:
        from referencing import Registry

        try:
            # An empty registry, or a reference to a URL would be fetched.
            return list(islice(_validator()(schema, registry=Registry()).iter_errors(arguments), MAX_FAULTS))
        except Exception:  # The schema is at fault, so the server has to judge.
            return []

    def check(arguments: Json) -> Json:
        found = faults(arguments)
        if nulls := {item.path[0] for item in found if len(item.path) == 1 and item.instance is None}:
            found = faults(arguments := {key: value for key, value in arguments.items() if key not in nulls})
        if problems := [f"{'.'.join(map(str, item.path)) or 'the arguments'}: {item.message:.200}" for item in found]:
            raise ToolError(f"The arguments do not fit {name}: {'; '.join(problems[:10])}.")
        return arguments

    return check


@cache
def _validator() -> Any:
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


def _flat(root: Json) -> Json:
    """Providers allow no alternatives at the top. Their properties are offered together, and checked as they were."""
    top = (_target(root, str(root.get("$ref"))) or {}) | {key: item for key, item in root.items() if key != "$ref"}
    properties = dict(top.get("properties") or {})
    for key in ("allOf", "anyOf", "oneOf"):
        parts = top.pop(key, None)
        for part in parts if isinstance(parts, list) else ():
            part = (_target(root, str(part.get("$ref"))) or part) if isinstance(part, dict) else {}
            properties = (part["properties"] if isinstance(part.get("properties"), dict) else {}) | properties
    return top | {"type": "object", "properties": properties}


def _target(root: Json, reference: str) -> Json | None:
    first, *steps = unquote(reference).split("/")
    node: Any = root if first == "#" else None
    for step in steps:
        if isinstance(node, list):
            node = {str(at): item for at, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else None
