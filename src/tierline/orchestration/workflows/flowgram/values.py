"""A node's input values: constants, references and templates. A value put into a URL or JSON stays a value."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote, unquote

import msgspec

from tierline.core.errors import ToolError, UsageError
from tierline.core.json_values import as_text
from tierline.orchestration.workflows.flowgram.schemas import FlowGramSchema

TemplateContext = Literal["text", "url", "json"]
_PLACEHOLDER = re.compile(r"\{\{([^{}]+)\}\}")
_QUOTE = re.compile(r'\\.|"', re.DOTALL)


@dataclass(frozen=True)
class FlowGramConstant:
    value: Any


@dataclass(frozen=True)
class FlowGramReference:
    """A node's id, one of its outputs, and the way into that."""

    path: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join(self.path)[:200]


@dataclass(frozen=True)
class FlowGramTemplate:
    parts: tuple[str | FlowGramReference, ...]
    context: TemplateContext


FlowGramValue = FlowGramConstant | FlowGramReference | FlowGramTemplate | dict[str, "FlowGramValue"]
ReferenceLookup = Callable[[FlowGramReference], Any]
NULL_CONSTANT = FlowGramConstant(None)
UNTYPED_SCHEMA = FlowGramSchema()


def read_value(
    raw: Any, where: str, declared: FlowGramSchema = UNTYPED_SCHEMA, context: TemplateContext = "text"
) -> FlowGramValue:
    match raw:
        case None:
            return NULL_CONSTANT
        case {"type": "constant"}:
            own = raw["schema"].get("type") if isinstance(raw.get("schema"), dict) else None
            return FlowGramConstant(FlowGramSchema(declared.type or own).parse_constant(raw.get("content")))
        case {"type": "ref", "content": [str(), str(), *_] as path}:
            return FlowGramReference(tuple(map(str, path)))
        case {"type": "ref"} if not raw.get("content"):
            return NULL_CONSTANT
        case {"type": "ref"}:
            raise UsageError(f'Its {where} must refer to a node and an output, as in ["start_0", "query"].')
        case {"type": "template"} if isinstance(text := raw.get("content") or "", str):
            return _parse_template(text, context) if _PLACEHOLDER.search(text) else FlowGramConstant(text)
        case dict() if not isinstance(raw.get("type"), str):
            return read_fields(raw, f"{where}.", declared)
    raise UsageError(f'Its {where} must have the type "constant", "ref" or "template", and content to match.')


def _parse_template(text: str, context: TemplateContext) -> FlowGramTemplate:
    parts = (
        FlowGramReference(tuple(piece.strip().split("."))) if index % 2 else piece
        for index, piece in enumerate(_PLACEHOLDER.split(text))
        if piece
    )
    return FlowGramTemplate(tuple(parts), context)


def read_fields(raw: dict[str, Any], prefix: str, declared: FlowGramSchema) -> dict[str, FlowGramValue]:
    return {
        name: read_value(item, prefix + name[:60], declared.properties.get(name, UNTYPED_SCHEMA))
        for name, item in raw.items()
    }


def find_references(value: FlowGramValue) -> Iterator[FlowGramReference]:
    match value:
        case FlowGramReference():
            yield value
        case FlowGramTemplate():
            yield from (part for part in value.parts if isinstance(part, FlowGramReference))
        case dict():
            yield from (ref for part in value.values() for ref in find_references(part))


def resolve_value(value: FlowGramValue, find: ReferenceLookup) -> Any:
    """A field that comes to nothing is left out."""
    match value:
        case FlowGramConstant():
            return value.value
        case FlowGramReference():
            return find(value)
        case FlowGramTemplate():
            return "".join(_render_template(value, find))
        case dict():
            return {name: found for name, part in value.items() if (found := resolve_value(part, find)) is not None}


def stringify(value: Any) -> str:
    """A value as JavaScript puts it into a text, but with JSON where that would be "[object Object]"."""
    match value:
        case None:
            return ""
        case float() if value.is_integer() and abs(value) < 1e21:
            return str(int(value))
        case list() if not any(isinstance(item, dict | list) for item in value):
            return ",".join(map(stringify, value))
    return as_text(value)


def _render_template(template: FlowGramTemplate, find: ReferenceLookup) -> Iterator[str]:
    in_query = False
    in_string = False
    for number, part in enumerate(template.parts):
        if isinstance(part, str):
            in_query |= "?" in part
            in_string ^= _QUOTE.findall(part).count('"') % 2 == 1
            yield part
        elif template.context == "json":
            yield msgspec.json.encode(stringify(find(part))).decode()[1:-1] if in_string else _to_json(find(part))
        elif template.context == "url" and number:  # What comes first is the address itself.
            yield quote(stringify(find(part)), safe="%") if in_query else _quote_url_path(stringify(find(part)), part)
        else:
            yield stringify(find(part))


def _to_json(value: Any) -> str:
    """A text that is JSON already, as a model may write it, goes in as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            msgspec.json.decode(value, type=msgspec.Raw)
            return value
    return msgspec.json.encode(value).decode()


def _quote_url_path(text: str, ref: FlowGramReference) -> str:
    if ".." in unquote(text).split("/"):
        raise ToolError(f'{ref} has a ".." that would lead out of the path in its url. Give it another value.')
    return quote(text, safe="%/:")
