"""A tool's schema in a form that providers accept, and the mapping of its arguments to that form and back.

One tool that breaks a provider's rule fails every request that offers it. The tool itself, policy and the journal only
ever see the real names, and the arguments are still validated against the real schema.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from tierline.core.json_values import digest
from tierline.core.messages import ToolSpec

Json = dict[str, Any]
_UNION_KEYWORDS = ("anyOf", "oneOf")
_BRANCH_KEYWORDS = ("allOf", *_UNION_KEYWORDS)
_FORBIDDEN_ROOT_KEYWORDS = (*_BRANCH_KEYWORDS, "$ref", "not", "enum")
_BRANCH_REFERENCE = re.compile(r"#/(allOf|anyOf|oneOf)/(\d{1,6})(.*)")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_NESTED_VALUE_KEYWORDS = ("items", "prefixItems", "additionalProperties", "contains")
_SUBSCHEMA_KEYWORDS = (*_BRANCH_KEYWORDS, *_NESTED_VALUE_KEYWORDS, "not", "if", "then", "else")


class PortableToolSchema:
    """`spec` is what the model is shown. `legal_name` is the provider's pattern for the name of a property."""

    def __init__(self, tool: ToolSpec, legal_name: str | None) -> None:
        self._schema = _flatten_root_union(tool.parameters)
        names = dict.fromkeys(_property_names(self._schema))
        self._aliases = _property_aliases(names, re.compile(legal_name)) if legal_name else {}
        self._real_names = {alias: name for name, alias in self._aliases.items()}
        parameters = _with_aliases(self._schema, self._aliases) if self._aliases else self._schema
        self.spec = replace(tool, parameters=parameters)

    def to_model(self, arguments: Json) -> Json:
        return _rename_arguments(arguments, self._schema, self._aliases)

    def from_model(self, arguments: Json) -> Json:
        return _rename_arguments(arguments, self.spec.parameters, self._real_names)


def _flatten_root_union(schema: Json) -> Json:
    """Anthropic and OpenAI refuse a union at the top. There, the properties of all its branches stand together."""
    if schema.get("type") == "object" and schema.keys().isdisjoint(_FORBIDDEN_ROOT_KEYWORDS):
        return schema
    schema = _move_branch_refs_to_defs(schema)
    variants: dict[str, list[Any]] = {}
    for part in _expand_schemas([schema], schema):
        for name, inner in _as_dict(part.get("properties")).items():
            if inner not in variants.setdefault(name, []):
                variants[name].append(inner)
    flat = {key: value for key, value in schema.items() if key not in (*_FORBIDDEN_ROOT_KEYWORDS, "discriminator")}
    flat["type"] = "object"
    flat["properties"] = {name: found[0] if len(found) == 1 else {"anyOf": found} for name, found in variants.items()}
    if required := _required_properties(schema, schema, depth=8):
        flat["required"] = required
    choices = [
        _required_properties(branch, schema, depth=8) for key in _UNION_KEYWORDS for branch in _as_list(schema.get(key))
    ]
    if choices and all(choices):
        hint = f"Give all of one of these sets: {'; '.join(', '.join(choice) for choice in choices)}."
        flat["description"] = f"{flat.get('description', '')} {hint}".strip()
    return flat


def _move_branch_refs_to_defs(schema: Json) -> Json:
    """A reference into a branch at the top, such as `#/anyOf/0`, is pointed at a copy of that branch in `$defs`."""
    wanted: set[tuple[str, int]] = set()

    def repointed(value: Any) -> Any:
        if isinstance(value, list):
            return [repointed(item) for item in value]
        if not isinstance(value, dict):
            return value
        result = {key: repointed(item) for key, item in value.items()}
        if found := _BRANCH_REFERENCE.fullmatch(str(value.get("$ref"))):
            wanted.add((found[1], int(found[2])))
            result["$ref"] = f"#/$defs/{found[1]}_{found[2]}{found[3]}"
        return result

    changed: Json = repointed(schema)
    copies = {
        f"{key}_{n}": branch
        for key in _BRANCH_KEYWORDS
        for n, branch in enumerate(_as_list(changed.get(key)))
        if (key, n) in wanted
    }
    return changed | {"$defs": _as_dict(changed.get("$defs")) | copies} if copies else schema


def _required_properties(schema: Any, root: Json, depth: int) -> list[str]:
    """The properties that every value of the schema has."""
    if not (isinstance(schema, dict) and depth):
        return []
    names = [name for name in _as_list(schema.get("required")) if isinstance(name, str)]
    for part in (_resolve_ref(schema, root), *_as_list(schema.get("allOf"))):
        names += _required_properties(part, root, depth - 1)
    for key in _UNION_KEYWORDS:
        if choices := [_required_properties(branch, root, depth - 1) for branch in _as_list(schema.get(key))]:
            names += [name for name in choices[0] if all(name in choice for choice in choices)]
    return list(dict.fromkeys(names))


def _property_names(schema: Any) -> Iterator[str]:
    if isinstance(schema, list):
        for inner in schema:
            yield from _property_names(inner)
    elif isinstance(schema, dict):
        yield from _as_dict(schema.get("properties"))
        for key in _SCHEMA_MAP_KEYWORDS:
            yield from _property_names(list(_as_dict(schema.get(key)).values()))
        yield from _property_names([schema[key] for key in _SUBSCHEMA_KEYWORDS if key in schema])


def _property_aliases(names: Mapping[str, None], legal: re.Pattern[str]) -> dict[str, str]:
    aliases: dict[str, str] = {}
    taken = set(names)
    for name in names:
        if not legal.fullmatch(name):
            alias = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")
            if alias in taken or not legal.fullmatch(alias):
                alias = f"p_{alias[:54]}_{digest(name)[:6]}"
            aliases[name] = alias
            taken.add(alias)
    return aliases


def _with_aliases(schema: Any, aliases: Mapping[str, str]) -> Any:
    if isinstance(schema, list):
        return [_with_aliases(inner, aliases) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    changed = dict(schema)
    for key in schema.keys() & _SUBSCHEMA_KEYWORDS:
        changed[key] = _with_aliases(schema[key], aliases)
    for key in schema.keys() & _SCHEMA_MAP_KEYWORDS:
        changed[key] = {name: _with_aliases(inner, aliases) for name, inner in _as_dict(schema[key]).items()}
    if "properties" in changed:
        pairs = changed["properties"].items()
        changed["properties"] = {
            aliases.get(name, name): _describe_real_name(inner, name, aliases) for name, inner in pairs
        }
    if isinstance(schema.get("required"), list):
        changed["required"] = [aliases.get(str(name), name) for name in schema["required"]]
    if isinstance(reference := schema.get("$ref"), str):
        steps = reference.split("/")
        pairs = zip(["", *steps], steps, strict=False)
        changed["$ref"] = "/".join(aliases.get(step, step) if last == "properties" else step for last, step in pairs)
    return changed


def _describe_real_name(schema: Any, name: str, aliases: Mapping[str, str]) -> Any:
    """The tool's description may speak of the property by its real name."""
    if name not in aliases or not isinstance(schema, dict):
        return schema
    return schema | {"description": f"Stands for {name}. {schema.get('description', '')}".strip()}


def _rename_arguments(arguments: Json, schema: Json, names: Mapping[str, str]) -> Json:
    def renamed(value: Any, schemas: list[Any]) -> Any:
        parts = list(_expand_schemas(schemas, schema))
        if isinstance(value, list):
            inner = [item for part in parts for key in ("items", "prefixItems") for item in _as_list(part.get(key))]
            return [renamed(item, inner) for item in value]
        if not isinstance(value, dict):
            return value
        others = [part.get("additionalProperties") for part in parts]
        others += [inner for part in parts for inner in _as_dict(part.get("patternProperties")).values()]
        result = {}
        for key, item in value.items():
            declared = [part["properties"][key] for part in parts if key in _as_dict(part.get("properties"))]
            # The keys of a free-form mapping are data, and keep their spelling.
            result[names.get(key, key) if declared else key] = renamed(item, declared or others)
        return result

    return renamed(arguments, [schema]) if names else arguments


def _expand_schemas(schemas: list[Any], root: Json) -> Iterator[Json]:
    """The schemas with all that they refer to and all their branches, each once."""
    queue = list(schemas)
    seen: set[int] = set()
    for schema in queue:
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            queue.append(_resolve_ref(schema, root))
            queue.extend(inner for key in (*_BRANCH_KEYWORDS, "then", "else") for inner in _as_list(schema.get(key)))


def _resolve_ref(schema: Json, root: Json) -> Any:
    reference = schema.get("$ref")
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    found: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(found, list):
            found = {str(n): item for n, item in enumerate(found)}
        found = _as_dict(found).get(step.replace("~1", "/").replace("~0", "~"))
    return found


def _as_dict(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
