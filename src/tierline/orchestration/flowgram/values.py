"""What a node is given: constants, references and templates. A value that is put into a URL or JSON stays a value."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote, unquote

import msgspec

from tierline.core.errors import ToolError, UsageError
from tierline.core.values import as_text
from tierline.orchestration.flowgram.schemas import Schema

Setting = Literal["text", "url", "json"]
_SLOT = re.compile(r"\{\{([^{}]+)\}\}")
_QUOTE = re.compile(r'\\.|"', re.DOTALL)


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class Ref:
    """A node's id, one of its outputs, and the way into that."""

    path: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join(self.path)[:200]


@dataclass(frozen=True)
class Template:
    parts: tuple[str | Ref, ...]
    setting: Setting


Value = Constant | Ref | Template | dict[str, "Value"]
Lookup = Callable[[Ref], Any]
NOTHING, UNTYPED = Constant(None), Schema()


def read_value(raw: Any, where: str, declared: Schema = UNTYPED, setting: Setting = "text") -> Value:
    match raw:
        case None:
            return NOTHING
        case {"type": "constant"}:
            own = raw["schema"].get("type") if isinstance(raw.get("schema"), dict) else None
            return Constant(Schema(declared.type or own).loaded(raw.get("content")))
        case {"type": "ref", "content": [str(), str(), *_] as path}:
            return Ref(tuple(map(str, path)))
        case {"type": "ref"} if not raw.get("content"):
            return NOTHING
        case {"type": "ref"}:
            raise UsageError(f'Its {where} must refer to a node and an output, as in ["start_0", "query"].')
        case {"type": "template"} if isinstance(text := raw.get("content") or "", str):
            pieces = enumerate(_SLOT.split(text))
            parts = tuple(Ref(tuple(it.strip().split("."))) if number % 2 else it for number, it in pieces if it)
            return Template(parts, setting) if _SLOT.search(text) else Constant(text)
        case dict() if not isinstance(raw.get("type"), str):
            return read_fields(raw, f"{where}.", declared)
    raise UsageError(f'Its {where} must have the type "constant", "ref" or "template", and content to match.')


def read_fields(raw: dict[str, Any], prefix: str, declared: Schema) -> dict[str, Value]:
    return {
        name: read_value(it, prefix + name[:60], declared.properties.get(name, UNTYPED)) for name, it in raw.items()
    }


def refs_in(value: Value) -> Iterator[Ref]:
    match value:
        case Ref():
            yield value
        case Template():
            yield from (part for part in value.parts if isinstance(part, Ref))
        case dict():
            yield from (ref for part in value.values() for ref in refs_in(part))


def resolve(value: Value, find: Lookup) -> Any:
    """A field that comes to nothing is left out."""
    match value:
        case Constant():
            return value.value
        case Ref():
            return find(value)
        case Template():
            return "".join(_rendered(value, find))
        case dict():
            return {name: found for name, part in value.items() if (found := resolve(part, find)) is not None}


def written(value: Any) -> str:
    """A value as JavaScript puts it into a text, but with JSON where that would be "[object Object]"."""
    match value:
        case None:
            return ""
        case float() if value.is_integer() and abs(value) < 1e21:
            return str(int(value))
        case list() if not any(isinstance(item, dict | list) for item in value):
            return ",".join(map(written, value))
    return as_text(value)


def _rendered(template: Template, find: Lookup) -> Iterator[str]:
    in_query = in_string = False
    for number, part in enumerate(template.parts):
        if isinstance(part, str):
            in_query |= "?" in part
            in_string ^= _QUOTE.findall(part).count('"') % 2 == 1
            yield part
        elif template.setting == "json":
            yield msgspec.json.encode(written(find(part))).decode()[1:-1] if in_string else _json(find(part))
        elif template.setting == "url" and number:  # What comes first is the address itself.
            yield quote(written(find(part)), safe="%") if in_query else _in_path(written(find(part)), part)
        else:
            yield written(find(part))


def _json(value: Any) -> str:
    """A text that is JSON already, as a model may write it, goes in as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            msgspec.json.decode(value, type=msgspec.Raw)
            return value
    return msgspec.json.encode(value).decode()


def _in_path(text: str, ref: Ref) -> str:
    if ".." in unquote(text).split("/"):
        raise ToolError(f'{ref} has a ".." that would lead out of the path in its url. Give it another value.')
    return quote(text, safe="%/:")
