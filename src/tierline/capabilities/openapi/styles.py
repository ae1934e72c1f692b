"""Writes the values of parameters and form fields in the styles of OpenAPI. A value never becomes a delimiter."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from tierline.core.json_values import as_text

STYLES = {  # By location. The first is the default.
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
    "header": ("simple",),
    "cookie": ("form",),
}
_DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C"}


def scalar_text(value: Any) -> str:
    """JSON Schema counts 3.0 as an integer, and a service that reads text does not."""
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value)


def percent_encode(value: Any) -> str:
    return quote(scalar_text(value), safe="")


def path_text(name: str, value: Any, style: str, explode: bool) -> str:
    if style == "matrix":
        return "".join(
            f";{key}={text}" if text else f";{key}" for key, text in form_pairs(name, value, "form", explode)
        )
    separator = "." if style == "label" and explode else ","
    if isinstance(value, dict) and explode:
        items = [f"{key}={text}" for key, text in form_pairs(name, value, "form", explode)]
    else:
        items = [percent_encode(item) for item in _flatten(value)]
    return ("." if style == "label" else "") + separator.join(items)


def header_text(value: Any, explode: bool) -> str:
    if isinstance(value, dict) and explode:
        return ",".join(f"{key}={scalar_text(item)}" for key, item in value.items())
    return ",".join(map(scalar_text, _flatten(value)))


def form_pairs(name: str, value: Any, style: str, explode: bool) -> list[tuple[str, str]]:
    """The names and values for a query, a cookie or a form, percent-encoded."""
    if style == "deepObject":
        pairs = list(_deep_pairs(name, value))
    elif explode and isinstance(value, dict):
        pairs = [(key, item) for key, one in value.items() for item in (one if isinstance(one, list) else [one])]
    elif explode:
        pairs = [(name, item) for item in _flatten(value)]
    else:
        items = [percent_encode(item) for item in _flatten(value)]
        return [(percent_encode(name), _DELIMITERS.get(style, ",").join(items))] if items else []
    return [(percent_encode(key), percent_encode(item)) for key, item in pairs if item is not None]


def _flatten(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [part for pair in value.items() if pair[1] is not None for part in pair]
    return [item for item in (value if isinstance(value, list) else [value]) if item is not None]


def _deep_pairs(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """OpenAPI defines one level. Below it, this does as the services do that use the style: `lines[0][sku]`."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _deep_pairs(f"{name}[{key}]", item)
    else:
        yield name, value
