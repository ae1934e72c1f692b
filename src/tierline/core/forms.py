"""Validation of the answers to a form, which is a flat JSON Schema as in MCP's elicitation."""

import re
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from tierline.core.errors import UsageError

_TYPES: dict[object, type] = {"string": str, "integer": int, "number": float, "boolean": bool}
_BOUNDS = {"minimum": "ge", "maximum": "le", "minLength": "min_length", "maxLength": "max_length"}
_CONSENT = re.compile("approv|confirm|accept|agree|proceed|^ok|^yes", re.IGNORECASE)
_WORDS = {"y": True, "yes": True, "n": False, "no": False}


def form_fields(schema: dict[str, Any] | None) -> dict[str, dict[str, Any]]:
    properties = (schema or {}).get("properties")
    return {n: f for n, f in properties.items() if isinstance(f, dict)} if isinstance(properties, dict) else {}


def is_confirmation(schema: dict[str, Any] | None) -> bool:
    """Whether yes or no is all that there is to say. An optional boolean may be about something else."""
    match list(form_fields(schema).items()):
        case [(name, {"type": "boolean"})]:
            return name in ((schema or {}).get("required") or ()) or bool(_CONSENT.search(name))
        case others:
            return not others


def field_choices(field: dict[str, Any]) -> list[Any]:
    field = field["items"] if isinstance(field.get("items"), dict) else field
    titled = field.get("oneOf") or field.get("anyOf") or ()
    return list(field.get("enum") or (item["const"] for item in titled if isinstance(item, dict) and "const" in item))


def validate_form(schema: dict[str, Any], answer: Any) -> dict[str, Any]:
    """The form with the answer and the defaults in it. A value may be given as a person would type it."""
    form = form_fields(schema)
    required = list(schema.get("required") or ())
    if isinstance(answer, str) and answer.lstrip().startswith("{"):
        with suppress(msgspec.DecodeError, RecursionError):
            answer = msgspec.json.decode(answer)
    if answer is None:
        answer = dict.fromkeys(form, True) if is_confirmation(schema) else {}
    elif not isinstance(answer, dict):
        if len(only := required or list(form)) != 1:
            raise UsageError(f"The answer must be an object with these fields: {', '.join(form) or 'none'}.")
        answer = {only[0]: answer}
    if strange := answer.keys() - form.keys():
        raise UsageError(f"The form has no field {min(strange)!r:.60}. It has: {', '.join(form) or 'none'}.")
    values = {name: field["default"] for name, field in form.items() if field.get("default") is not None}
    values |= {name: parse_field_value(name, form[name], value) for name, value in answer.items() if value is not None}
    if missing := [name for name in required if name not in values]:
        raise UsageError(f"The answer needs a value for: {', '.join(map(str, missing))}.")
    return values


def parse_field_value(name: str, field: dict[str, Any], value: Any) -> Any:
    kind: Any = _TYPES.get(str(field.get("type")), Any)
    if field.get("type") == "array":
        kind = list[str]
        value = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
    elif kind is bool and isinstance(value, str):
        value = _WORDS.get(value.lower(), value)
    try:
        bounds: dict[str, Any] = {ours: field[key] for key, ours in _BOUNDS.items() if field.get(key) is not None}
        if kind is int:
            bounds = {key: int(bound) for key, bound in bounds.items()}
        value = msgspec.convert(value, Annotated[kind, Meta(**bounds)], strict=False)
    except (msgspec.ValidationError, TypeError, ValueError) as error:
        raise UsageError(f"The value of {name} does not fit: {error}.") from None
    allowed = field_choices(field)
    if allowed and any(item not in allowed for item in (value if isinstance(value, list) else [value])):
        raise UsageError(f"The value of {name} must be among: {', '.join(map(str, allowed))}.")
    return value
