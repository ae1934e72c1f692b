"""Converts the schemas of an OpenAPI document to those of a request, in JSON Schema 2020-12.

Each schema that is referred to is converted once, and shared by the tools that need it.
"""

import re
from typing import Any, NamedTuple

import msgspec

from tierline.capabilities.openapi.document import MAX_REFERENCE_CHAIN, UnusableOperationError, dereference, referenced
from tierline.core.json_schema import Json, upgrade_schema
from tierline.core.json_values import digest

MAX_SCHEMA = 200_000  # Bytes in one tool's schema, with all that it refers to.
_PLAIN_KEYWORDS = {
    *("type", "enum", "const", "default", "description", "format", "pattern", "required", "dependentRequired"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties", "contentMediaType"),
}
_SUBSCHEMA_KEYWORDS = {"items", "prefixItems", "additionalProperties", "propertyNames", "allOf", "anyOf", "oneOf"}
_MAP_KEYWORDS = {"properties", "patternProperties"}
_OBJECT_KEYWORDS = {"type", "description", "properties", "required", "additionalProperties"}
_KNOWN_KEYWORDS = _PLAIN_KEYWORDS | _SUBSCHEMA_KEYWORDS | _MAP_KEYWORDS


class _SchemaDefinition(NamedTuple):
    schema: Json
    references: list[str]
    size: int


class RequestSchemaConverter:
    def __init__(self, document: Json) -> None:
        self._document = document
        self._definitions: dict[str, _SchemaDefinition] = {}

    def convert(self, schema: Any, references: list[str]) -> Json:
        """Adds what it refers to to `references`."""
        return dict(self._clean(upgrade_schema(schema if isinstance(schema, dict) else {}), references))

    def convert_merged(self, schema: Any, references: list[str]) -> Json:
        """As `convert`, with a reference at the top replaced, and the objects of an `allOf` made into one."""
        return self.convert(self._merge(schema, set()), references)

    def with_definitions(self, schema: Json, references: list[str]) -> Json:
        definitions: Json = {}
        size = len(msgspec.json.encode(schema))
        waiting = list(references)
        for reference in waiting:
            if size <= MAX_SCHEMA and (name := _definition_name(reference)) not in definitions:
                definition = self._definition(reference)
                definitions[name] = definition.schema
                waiting += definition.references
                size += definition.size
        if size > MAX_SCHEMA:
            raise UnusableOperationError(f"its schema has more than {MAX_SCHEMA:,} bytes")
        return schema | {"$defs": definitions} if definitions else schema

    def _definition(self, reference: str) -> _SchemaDefinition:
        if reference not in self._definitions:
            references: list[str] = []
            schema = self.convert_merged(referenced(self._document, reference), references)
            self._definitions[reference] = _SchemaDefinition(schema, references, len(msgspec.json.encode(schema)))
        return self._definitions[reference]

    def _merge(self, schema: Any, merged: set[str]) -> Any:
        """One member of an `allOf` may require what another marks as read-only, so they are read together."""
        if isinstance(schema, dict) and "$ref" in schema:
            if str(schema["$ref"]) in merged or len(merged) > MAX_REFERENCE_CHAIN:
                return schema
            merged.add(str(schema["$ref"]))
        schema = dereference(self._document, schema)
        if not (isinstance(schema, dict) and isinstance(schema.get("allOf"), list)):
            return schema
        own = {key: value for key, value in schema.items() if key != "allOf"}
        parts = [upgrade_schema(part) for part in (*(self._merge(part, merged) for part in schema["allOf"]), own)]
        objects = [part for part in parts if isinstance(part, dict) and is_plain_object(part)]
        if len(objects) < len(parts):
            return schema
        properties: Json = {}
        for name, field in (item for part in objects for item in part.get("properties", {}).items()):
            properties[name] = {"allOf": [properties[name], field]} if properties.get(name, field) != field else field
        required = [name for part in objects for name in part.get("required", ())]
        whole = {key: value for part in objects for key, value in part.items()}
        return whole | {"properties": properties, "required": required}

    def _clean(self, node: Any, references: list[str]) -> Any:
        if isinstance(node, list):
            return [self._clean(item, references) for item in node]
        if not isinstance(node, dict):
            return node
        read_only = {name for name, field in node.get("properties", {}).items() if self._is_read_only(field)}
        kept: Json = {}
        for key, value in node.items():
            if key in _PLAIN_KEYWORDS:
                kept[key] = [name for name in value if name not in read_only] if key == "required" else value
            elif key in _MAP_KEYWORDS:
                kept[key] = {name: self._clean(value[name], references) for name in value if name not in read_only}
            elif key in _SUBSCHEMA_KEYWORDS:
                # Real members of a `oneOf` overlap, and a discriminator or the service tells them apart.
                kept["anyOf" if key == "oneOf" and "anyOf" not in node else key] = self._clean(value, references)
            elif key == "$ref":
                references.append(str(value))
                kept[key] = f"#/$defs/{_definition_name(str(value))}"
        if "array" in kept.get("type", ""):
            kept.setdefault("items", {})
        # This is how OpenAPI 3.0 documents make a reference or a union nullable.
        return {"anyOf": [kept, {"type": "null"}]} if node.get("nullable") is True and kept else kept

    def _is_read_only(self, field: Any) -> bool:
        if not isinstance(field, dict):
            return False
        parts = [field, *field.get("allOf", ())]
        targets = [part if field.get("readOnly") else dereference(self._document, part) for part in parts]
        return any(isinstance(target, dict) and target.get("readOnly") is True for target in targets)


def is_plain_object(schema: Json) -> bool:
    """Whether it says no more than which properties an object has."""
    keywords = schema.keys() & {*_KNOWN_KEYWORDS, "$ref"}
    return keywords <= _OBJECT_KEYWORDS and schema.get("type", "object") in ("object", ["object", "null"])


def _definition_name(reference: str) -> str:
    if simple := re.fullmatch(r"#/components/schemas/(\w+)", reference, re.ASCII):
        return simple[1]
    return re.sub(r"[^A-Za-z0-9]+", "_", reference.rpartition("/")[2]) + f"_{digest(reference)[:6]}"
