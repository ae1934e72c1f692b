"""Python stubs that show a script's author each tool as an async function, typed from its schemas."""

import builtins
import keyword
from collections.abc import Iterable
from typing import Any

from tierline.core.tools import Tool

MAX_LEVELS = 6  # Of a type that is written out.
MAX_TYPE = 2000  # Characters.
_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None", "array": "list"}


def tools_by_python_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    """By their names in Python. A name that Python has a use for gets an underscore."""
    functions: dict[str, Tool] = {}
    for tool in sorted(tools, key=lambda tool: "-" in tool.name):
        name = tool.name.replace("-", "_")
        while keyword.iskeyword(name) or hasattr(builtins, name) or name in functions:
            name += "_"
        functions[name] = tool
    return functions


def positional_parameters(tool: Tool) -> list[str]:
    """In the order in which they can be given by position: the required ones first."""
    schema = tool.spec.parameters
    return sorted(schema.get("properties") or (), key=lambda name: name not in (schema.get("required") or ()))


def function_stub(name: str, tool: Tool) -> str:
    schema = tool.spec.parameters
    returns = tool.returns()
    parameters = []
    notes = [tool.spec.description.strip()]
    for parameter in positional_parameters(tool):
        part = schema["properties"][parameter]
        part = part if isinstance(part, dict) else {}
        declaration = f"{parameter}: {_type_annotation(part, schema, ())}"
        if parameter not in (schema.get("required") or ()):
            default = repr(part["default"]) if "default" in part else "..."
            declaration += f" = {default}"
        parameters.append(declaration)
        if part.get("description"):
            notes.append(f"{parameter}: {part['description']}")
        if not parameter.isidentifier() or keyword.iskeyword(parameter):
            notes.append(f"Give {parameter} as **{{{parameter!r}: value}}.")
    signature = f"async def {name}({', '.join(parameters)}) -> {_type_annotation(returns, returns or {}, ())}:"
    text = "\n".join(filter(None, notes)).replace("\n", "\n    ")
    return f'{signature}\n    """{text}"""' if text else f"{signature} ..."


def _type_annotation(schema: Any, root: dict[str, Any], within: tuple[str, ...]) -> str:
    """`within` holds the definitions being written out, since one may contain itself."""

    def inner(part: Any, name: str = "") -> str:
        return _type_annotation(part, root, (*within, name)) if len(within) < MAX_LEVELS else "Any"

    def joined(parts: Iterable[str], separator: str) -> str:
        text = ""
        for part in parts:
            if len(text) > MAX_TYPE:
                return f"{text}{separator}..."
            text = f"{text}{separator}{part}" if text else part
        return text

    match schema:
        case {"$ref": str(name)} if isinstance(known := root.get("$defs"), dict):
            return "dict" if name in within else inner(known.get(name.rpartition("/")[2]), name)
        case {"const": value}:
            return f"Literal[{value!r}]"
        case {"enum": list(values)}:
            return f"Literal[{joined(map(repr, values), ', ')}]"
        case {"anyOf": list(parts)} | {"oneOf": list(parts)} | {"allOf": [_] as parts}:
            return joined(map(inner, parts), " | ")
        case {"properties": dict(fields)} if fields:
            return f"{{{joined((f'{name!r}: {inner(part)}' for name, part in fields.items()), ', ')}}}"
        case {"additionalProperties": dict(item)}:
            return f"dict[str, {inner(item)}]"
        case {"items": dict(item)}:
            return f"list[{inner(item)}]"
        case {"type": list(kinds)}:
            return " | ".join(_TYPES.get(str(kind), "dict") for kind in kinds)
        case {"type": str(kind)}:
            return _TYPES.get(kind, "dict")
        case _:
            return "Any"
