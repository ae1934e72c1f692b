"""What the model may write. llama.cpp silently drops a grammar that it cannot compile, so this one asks for little.

Whatever is left out of a schema here is still checked when the call or the answer is validated.
"""

from collections.abc import Sequence
from typing import Any

from tierline.core.messages import Message, ToolMessage, ToolSpec
from tierline.foundation.models.local.answers import CLOSE, INTENT, OPEN, answer_head, answer_name, as_json, call_head

MAX_THOUGHT = 160  # Characters, roughly.
# The rest of one sentence. A point may stand inside a name or a number. With no `<`, it holds no call and no marker.
_SENTENCE = rf"/([^\r\n<.]|\.[a-z0-9]){{1,{MAX_THOUGHT}}}/"
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}
_VERBATIM = ("type", "enum", "const", "required")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems", "minLength")
_FORMATS = ("date", "time", "date-time", "duration", "uuid")


def opening(messages: Sequence[Message]) -> str:
    """How the next thought begins. Left to begin as it likes, a small model skips to the last step and guesses."""
    # The space ends the word. A model that wants "No" would otherwise run on into one such as "Nowoocommerce".
    return "Now " if messages and isinstance(messages[-1], ToolMessage) else "First, I need to "


def call_grammar(tools: Sequence[ToolSpec], output: dict[str, Any] | None, opening: str) -> str:
    """One sentence of thought, then exactly one call: to a tool, or to the answer.

    Each schema stands alone, so its `$ref`s keep their meaning.
    """
    answer = answer_name(tools)
    choices = [(tool.name, call_head(tool.name), {"type": "object"} | tool.parameters, "}") for tool in tools]
    choices.append(
        (answer, answer_head(answer), {"type": "string", "minLength": 1} if output is None else output, "}}")
    )
    calls = " | ".join(f"call{n}" for n in range(len(choices)))
    rules = [
        "%llguidance {}",
        f"start: THOUGHT ({calls}) {as_json(CLOSE)}",
        # The tool is chosen in prose. In JSON, a small model copies the name from its last call.
        f"THOUGHT: {as_json(opening)} {_SENTENCE} {as_json(INTENT)}",
    ]
    for n, (name, head, schema, tail) in enumerate(choices):
        named = f" {name} tool.\n{OPEN}{head}"
        rules += [f"call{n}: {as_json(named)} json{n} {as_json(tail)}", f"json{n}: {_json(schema)}"]
    return "\n".join(rules)


def json_grammar(schema: dict[str, Any]) -> str:
    return f"%llguidance {{}}\nstart: {_json(schema)}"


def _json(schema: dict[str, Any]) -> str:
    return f"%json {as_json(enforceable(schema, schema) | {'x-guidance': _OPTIONS})}"


def enforceable(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """The part of a schema that a grammar can hold."""
    if not isinstance(schema, dict):
        return {}
    kept: dict[str, Any] = {}
    for key, value in schema.items():
        match key, value:
            case (("properties" | "$defs" | "definitions"), dict()):
                kept[key] = {name: enforceable(part, root) for name, part in value.items()}
            case (("anyOf" | "oneOf" | "allOf" | "prefixItems"), [_, *_]):
                kept[key.replace("oneOf", "anyOf")] = [enforceable(part, root) for part in value]
            case (("items" | "additionalProperties"), _):
                kept[key] = value if isinstance(value, bool) else enforceable(value, root)
            case "$ref", str() if value == "#" or definition(value, root) is not None:
                kept[key] = value
            case "format", _ if value in _FORMATS:
                kept[key] = value
            case _, int() | float() if key in _BOUNDS and not isinstance(value, bool) and abs(value) <= 10_000:
                kept[key] = value
            case _ if key in _VERBATIM:
                kept[key] = value
    if "properties" in kept:  # JSON Schema allows further keys by default, and a small model would invent them.
        kept.setdefault("additionalProperties", False)
    return kept


def definition(reference: str, root: dict[str, Any]) -> Any:
    """What a `$ref` names, or None if it is not among the schema's own definitions."""
    match reference.split("/"):
        case ["#", "$defs" | "definitions" as section, name] if isinstance(root.get(section), dict):
            return root[section].get(name)
        case _:
            return None
