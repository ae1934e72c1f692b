"""Renders a tool as a function signature for the embedded model's prompt.

A signature takes a fraction of the schema's tokens. The grammar enforces the rest of the schema.
"""

from typing import Any

from tierline.core.messages import ToolSpec
from tierline.foundation.models.local.call_format import to_grammar_json
from tierline.foundation.models.local.grammar import resolve_definition


def signature(tool: ToolSpec) -> str:
    """As in `grep(pattern: string, limit?: integer): Search the files.`"""
    head = f"{tool.name}({_render_fields(tool.parameters, tool.parameters, ())})"
    return f"{head}: {' '.join(tool.description.split())}" if tool.description else head


def _render_fields(schema: dict[str, Any], root: dict[str, Any], within: tuple[str, ...]) -> str:
    fields = []
    required = schema.get("required")
    for name, part in (schema.get("properties") or {}).items():
        mark = "" if isinstance(required, list) and name in required else "?"
        field = f"{name}{mark}: {_render_type(part, root, within)}"
        if isinstance(part, dict) and part.get("default") is not None:
            field += f" = {to_grammar_json(part['default'])}"
        if isinstance(part, dict) and part.get("description"):
            field += f" ({' '.join(str(part['description']).split()).rstrip('.')})"
        fields.append(field)
    return ", ".join(fields)


def _render_type(schema: Any, root: dict[str, Any], within: tuple[str, ...]) -> str:
    """`within` holds the definitions being written out, since one may contain itself."""
    match schema:
        case {"$ref": str(name)}:
            return "object" if name in within else _render_type(resolve_definition(name, root), root, (*within, name))
        case {"const": value}:
            return to_grammar_json(value)
        case {"enum": list(values)}:
            return " | ".join(map(to_grammar_json, values))
        case {"anyOf": list(parts)} | {"oneOf": list(parts)} | {"allOf": [_] as parts}:
            return " | ".join(_render_type(part, root, within) for part in parts)
        case {"properties": dict()}:
            return f"{{{_render_fields(schema, root, within)}}}"
        case {"prefixItems": list(parts)}:
            return f"[{', '.join(_render_type(part, root, within) for part in parts)}]"
        case {"items": item}:
            return f"list[{_render_type(item, root, within)}]"
        case {"type": "string", "format": str(kind)}:
            return f"{kind} string"
        case {"type": list(kinds)}:
            return " | ".join(map(str, kinds))
        case {"type": str(kind)}:
            return kind
        case _:
            return "any"
