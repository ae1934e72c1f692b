"""The grammars that constrain the embedded model's output.

llama.cpp silently drops a grammar that it cannot compile, so these ask for little. Whatever is left out of a schema
here is still checked when the call or the answer is validated.
"""

from collections.abc import Sequence
from typing import Any

from tierline.core.messages import Message, ToolMessage, ToolSpec
from tierline.foundation.models.local.call_format import (
    CALL_CLOSE_TAG,
    CALL_OPEN_TAG,
    TOOL_CHOICE_PHRASE,
    answer_prefix,
    answer_tool_name,
    call_prefix,
    to_grammar_json,
)

MAX_THOUGHT = 160  # Characters, roughly.
# The rest of one sentence. A point may stand inside a name or a number. With no `<`, it holds no call and no marker.
_SENTENCE = rf"/([^\r\n<.]|\.[a-z0-9]){{1,{MAX_THOUGHT}}}/"
_GUIDANCE_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}
_COPIED_KEYWORDS = ("type", "enum", "const", "required")
_BOUND_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems", "minLength")
_ENFORCEABLE_FORMATS = ("date", "time", "date-time", "duration", "uuid")


def thought_prefix(messages: Sequence[Message]) -> str:
    """How the next thought begins. Left to begin as it likes, a small model skips to the last step and guesses."""
    # The space ends the word. A model that wants "No" would otherwise run on into one such as "Nowoocommerce".
    return "Now " if messages and isinstance(messages[-1], ToolMessage) else "First, I need to "


def call_grammar(tools: Sequence[ToolSpec], output: dict[str, Any] | None, opening: str) -> str:
    """One sentence of thought, then exactly one call: to a tool, or to the answer.

    Each schema stands alone, so its `$ref`s keep their meaning.
    """
    answer = answer_tool_name(tools)
    choices = [(tool.name, call_prefix(tool.name), {"type": "object"} | tool.parameters, "}") for tool in tools]
    answer_schema = {"type": "string", "minLength": 1} if output is None else output
    choices.append((answer, answer_prefix(answer), answer_schema, "}}"))
    calls = " | ".join(f"call{n}" for n in range(len(choices)))
    rules = [
        "%llguidance {}",
        f"start: THOUGHT ({calls}) {to_grammar_json(CALL_CLOSE_TAG)}",
        # The tool is chosen in prose. In JSON, a small model copies the name from its last call.
        f"THOUGHT: {to_grammar_json(opening)} {_SENTENCE} {to_grammar_json(TOOL_CHOICE_PHRASE)}",
    ]
    for n, (name, head, schema, tail) in enumerate(choices):
        named = f" {name} tool.\n{CALL_OPEN_TAG}{head}"
        rules.append(f"call{n}: {to_grammar_json(named)} json{n} {to_grammar_json(tail)}")
        rules.append(f"json{n}: {_json(schema)}")
    return "\n".join(rules)


def json_grammar(schema: dict[str, Any]) -> str:
    return f"%llguidance {{}}\nstart: {_json(schema)}"


def _json(schema: dict[str, Any]) -> str:
    return f"%json {to_grammar_json(enforceable_schema(schema, schema) | {'x-guidance': _GUIDANCE_OPTIONS})}"


def enforceable_schema(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """The part of a schema that a grammar can hold."""
    if not isinstance(schema, dict):
        return {}
    kept: dict[str, Any] = {}
    for key, value in schema.items():
        match key, value:
            case (("properties" | "$defs" | "definitions"), dict()):
                kept[key] = {name: enforceable_schema(part, root) for name, part in value.items()}
            case (("anyOf" | "oneOf" | "allOf" | "prefixItems"), [_, *_]):
                kept[key.replace("oneOf", "anyOf")] = [enforceable_schema(part, root) for part in value]
            case (("items" | "additionalProperties"), _):
                kept[key] = value if isinstance(value, bool) else enforceable_schema(value, root)
            case "$ref", str() if value == "#" or resolve_definition(value, root) is not None:
                kept[key] = value
            case "format", _ if value in _ENFORCEABLE_FORMATS:
                kept[key] = value
            case _, int() | float() if key in _BOUND_KEYWORDS and not isinstance(value, bool) and abs(value) <= 10_000:
                kept[key] = value
            case _ if key in _COPIED_KEYWORDS:
                kept[key] = value
    if "properties" in kept:  # JSON Schema allows further keys by default, and a small model would invent them.
        kept.setdefault("additionalProperties", False)
    return kept


def resolve_definition(reference: str, root: dict[str, Any]) -> Any:
    """What a `$ref` names, or None if it is not among the schema's own definitions."""
    match reference.split("/"):
        case ["#", "$defs" | "definitions" as section, name] if isinstance(root.get(section), dict):
            return root[section].get(name)
        case _:
            return None
