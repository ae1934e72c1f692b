"""OpenTelemetry's GenAI semantic conventions. They still change, so the names are spelt out and not imported."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tierline.core.json_values import as_text
from tierline.core.messages import Message, Reply, Request, ToolMessage, Usage

SpanAttributes = dict[str, Any]

OPERATION = "gen_ai.operation.name"
AGENT = "gen_ai.agent.name"
TOOL = "gen_ai.tool.name"
ERROR = "error.type"
OUTCOME = "tierline.outcome"
MAX_TEXT = 8000  # Characters of one text.
MAX_MESSAGES = 30  # The latest of a request. Each request repeats the last, so all of them would grow as a square.

_ROLES: dict[type, str] = {Reply: "assistant", ToolMessage: "tool"}
_PROVIDERS = {
    **dict.fromkeys(("azure", "azure-chat"), "azure.ai.openai"),
    **dict.fromkeys(("bedrock", "bedrock-openai", "bedrock-anthropic"), "aws.bedrock"),
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "openai-chat": "openai",
    "xai": "x_ai",
}


def model_attributes(spec: str) -> SpanAttributes:
    provider, _, name = spec.partition(":")
    return {
        OPERATION: "chat",
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": name or provider,
    }


def usage_attributes(usage: Usage) -> SpanAttributes:
    details = {
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "tierline.usage.usd": usage.usd,
    }
    counts = {"gen_ai.usage.input_tokens": usage.input_tokens, "gen_ai.usage.output_tokens": usage.output_tokens}
    return counts | {name: value for name, value in details.items() if value}


def finish_reason(reply: Reply) -> str:
    if reply.stop == "length":
        return "length"
    return "tool_call" if reply.tool_calls else "stop"


def input_attributes(request: Request) -> SpanAttributes:
    attributes = {"gen_ai.input.messages": _json([_message(one) for one in request.messages[-MAX_MESSAGES:]])}
    if request.instructions:
        part = {"type": "text", "content": truncated_text(request.instructions)}
        attributes["gen_ai.system_instructions"] = _json([part])
    return attributes


def output_attributes(reply: Reply) -> SpanAttributes:
    return {"gen_ai.output.messages": _json([_message(reply) | {"finish_reason": finish_reason(reply)}])}


def truncated_text(value: object) -> str:
    text = as_text(value)
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT - 1]}…"


def _message(message: Message) -> dict[str, Any]:
    role = _ROLES.get(type(message), "user")
    return {"role": role, "parts": list(_parts(message))}


def _parts(message: Message) -> Iterator[dict[str, Any]]:
    if isinstance(message, ToolMessage):
        yield {"type": "tool_call_response", "id": message.call_id, "response": truncated_text(message.text)}
        return
    if isinstance(message, Reply) and message.reasoning:
        yield {"type": "reasoning", "content": truncated_text(message.reasoning)}
    if message.text:
        yield {"type": "text", "content": truncated_text(message.text)}
    for call in message.tool_calls if isinstance(message, Reply) else ():
        arguments = call.arguments if len(as_text(call.arguments)) <= MAX_TEXT else truncated_text(call.arguments)
        yield {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}


def _json(items: Sequence[object]) -> str:
    return json.dumps(items, ensure_ascii=False)
