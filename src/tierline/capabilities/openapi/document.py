"""Reads an OpenAPI document, in JSON or YAML, and follows its references. Nothing outside it is ever fetched."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import yaml

from tierline.core.errors import UsageError
from tierline.core.json_schema import Json, resolve_reference
from tierline.core.limits import MAX_NESTING

MAX_DOCUMENT = 50_000_000  # Bytes, and characters once the aliases of YAML are expanded.
MAX_REFERENCE_CHAIN = 32
_YAML_TAG = "tag:yaml.org,2002:"
# OpenAPI asks for YAML 1.2. PyYAML follows 1.1, in which `no` is false and `12:30` is a number.
_YAML_SCALARS = {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "-?(?:0|[1-9][0-9]*)",
    "float": r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?",
    "merge": "<<",
}


class UnusableOperationError(Exception):
    """An operation cannot be offered. The message is the reason."""


class _OpenAPIYAMLLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_YAML_TAG + tag, re.compile(rf"(?:{pattern})\Z")) for tag, pattern in _YAML_SCALARS.items()]
    }


def read_document(source: Mapping[str, Any] | Path) -> Json:
    if not isinstance(source, Path):
        return _checked_document(dict(source), "The OpenAPI document")
    try:
        with source.open("rb") as file:
            data = file.read(MAX_DOCUMENT + 1)
    except OSError as error:
        raise UsageError(
            f"{source!s:.200} cannot be read ({error.strerror}). Give an OpenAPI document as a dict, a path or a URL."
        ) from None
    return parse_document(data, str(source))


def parse_document(data: bytes, title: str) -> Json:
    too_large = UsageError(
        f"{title} is larger than {MAX_DOCUMENT // 10**6} MB. Keep only the operations that you need."
    )
    too_deep = UsageError(f"{title} is nested more than {MAX_NESTING} levels deep. Use $ref for the inner parts.")
    if len(data) > MAX_DOCUMENT:
        raise too_large
    try:
        return _checked_document(json.loads(data), title)
    except RecursionError:
        raise too_deep from None
    except (json.JSONDecodeError, UnicodeDecodeError):
        pass
    try:
        size, depth = _measure_yaml(data)
        if size > MAX_DOCUMENT or depth > MAX_NESTING:
            raise too_deep if depth > MAX_NESTING else too_large
        return _checked_document(yaml.load(data, _OpenAPIYAMLLoader), title)
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise UsageError(f"{title} is neither JSON nor YAML in UTF-8: {problem:.300}. Correct that.") from None


def _measure_yaml(data: bytes) -> tuple[int, int]:
    """Its size with the aliases expanded, and its depth. This stops at a limit, past which a loader could crash."""
    size = 0
    starts: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(data, _OpenAPIYAMLLoader):
        if isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            size += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size += 10 * sizes.get(event.anchor, 0)  # An expanded value takes far more memory than its text.
        elif isinstance(event, yaml.CollectionStartEvent):
            starts.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = starts.pop()
            sizes[anchor] = size - start
        if size > MAX_DOCUMENT or len(starts) > MAX_NESTING:
            break
    return size, len(starts)


def _checked_document(value: object, title: str) -> Json:
    if isinstance(value, dict) and "swagger" in value:
        raise UsageError(f"{title} is Swagger 2. Convert it to OpenAPI 3, for instance with swagger2openapi.")
    if not (isinstance(value, dict) and re.match(r"3\.[01](\.|$)", str(value.get("openapi")))):
        raise UsageError(f'{title} is not OpenAPI 3.0 or 3.1. Such a document has a field like "openapi": "3.1.0".')
    if not (isinstance(value.get("paths"), dict) and value["paths"]):
        raise UsageError(f"{title} has no paths, so there is nothing to call.")
    try:
        return dict(msgspec.to_builtins(value, str_keys=True))
    except (TypeError, RecursionError) as error:
        raise UsageError(f"{title} is not plain JSON ({error}). Use $ref for a part that holds itself.") from None


def referenced(document: Json, reference: object) -> Json:
    if not str(reference).startswith("#"):
        raise UnusableOperationError(f"it refers to another file, {reference!s:.100}, so bundle the document into one")
    if (target := resolve_reference(document, str(reference))) is None:
        raise UnusableOperationError(f"it refers to {reference!s:.100}, which is not in the document")
    return target


def dereference(document: Json, node: Any) -> Any:
    """What a node refers to, with the fields that stand beside its `$ref`."""
    for _ in range(MAX_REFERENCE_CHAIN + 1):
        if not (isinstance(node, dict) and "$ref" in node):
            return node
        node = referenced(document, node["$ref"]) | {key: value for key, value in node.items() if key != "$ref"}
    raise UnusableOperationError(f"its references go round in a circle, or are over {MAX_REFERENCE_CHAIN} in a row")
