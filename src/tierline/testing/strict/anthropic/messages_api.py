"""The mock of Anthropic's Messages API.

Ids must be unique in the whole conversation, and thinking must come back exactly as it was sent.
"""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal

from tierline.core.errors import ModelError
from tierline.core.messages import Attachment, Message, Reply, Request, ServerToolCall, ToolCall, ToolSpec, Usage
from tierline.testing.strict import rules
from tierline.testing.strict.anthropic import model_rules, models, server_tools, thinking_blocks
from tierline.testing.strict.gemini import generate_content
from tierline.testing.strict.prompt_cache import MockPrompt, MockPromptBlock
from tierline.testing.strict.protocol import (
    Json,
    StrictErrorResponse,
    StrictRequest,
    StrictStopReason,
    content_parts,
    named_sse_event,
    split_for_streaming,
)
from tierline.testing.strict.rules import RequestRejectedError, StrictHistoryBuilder, require
from tierline.testing.strict.services import MockedService

ROUTE = re.compile(r"/v1/messages(?:\?.*)?")

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,128}")
_TOOL_USE_ID = re.compile(r"[A-Za-z0-9_-]+")
_OLD_API_VERSION = "2023-06-01"
_NEW_API_VERSION = "2026-10-21"
_VERTEX_API_VERSION = "vertex-2023-10-16"
_NON_STRICT_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "maxItems", "oneOf"}
_STOP_REASONS = {
    "end": "end_turn",
    "calls": "tool_use",
    "length": "max_tokens",
    "refusal": "refusal",
    "pause": "pause_turn",
}
_ERRORS = {
    "auth": (401, "authentication_error"),
    "quota": (402, "billing_error"),
    "rate": (429, "rate_limit_error"),
    "transport": (529, "overloaded_error"),
}


def encode_error(error: ModelError, service: MockedService) -> StrictErrorResponse:
    if service.cloud == "google" and error.kind == "auth":  # Google answers before Claude is asked.
        return generate_content.encode_error(error, service)
    status, type = _ERRORS.get(error.kind, (400, "invalid_request_error"))
    message = str(error)
    if isinstance(error, RequestRejectedError) and error.status:
        status = error.status
        type = error.code or type
    elif error.kind == "overflow" and not isinstance(error, RequestRejectedError):
        message = f"prompt is too long: {error}"
    body = {"type": "error", "error": {"type": type, "message": message}, "request_id": "req_strict"}
    return StrictErrorResponse(status, body, error.retry_after)


def overflow_message(tokens: int, window: int) -> str:
    return f"prompt is too long: {tokens} tokens > {window} maximum"


def read_request(exchange: StrictRequest) -> Request:
    require(exchange.headers["x-api-key"] or exchange.headers["Authorization"], "There is no API key.", "auth")
    return read_body(exchange, _read_api_version(exchange))


def _read_api_version(exchange: StrictRequest) -> str:
    body = exchange.body
    if exchange.service.cloud == "google":
        require("model" not in body, "model: Extra inputs are not permitted")
        require("anthropic_version" in body, "anthropic_version: Field required")
        require(
            body["anthropic_version"] in (_VERTEX_API_VERSION, _NEW_API_VERSION),
            f"anthropic_version must be {_VERTEX_API_VERSION} or {_NEW_API_VERSION}.",
        )
        return str(body["anthropic_version"])
    version = exchange.headers["anthropic-version"]
    require(
        version in (_OLD_API_VERSION, _NEW_API_VERSION),
        f"The header anthropic-version must be {_OLD_API_VERSION} or {_NEW_API_VERSION}.",
    )
    return str(version)


def read_body(exchange: StrictRequest, version: str = _OLD_API_VERSION) -> Request:
    """Apply the rules of the model itself, which hold behind Converse too."""
    body = exchange.body
    require(isinstance(body.get("max_tokens"), int), "max_tokens: Field required.")
    if model := models.find_claude_model(exchange.name):
        model_rules.check_request(exchange, model)
    _check_settings(body, version)
    tools = _read_tools(exchange)
    for message in body["messages"]:
        require(content_parts(message["content"]), "The content of a message is empty.")
    _check_blocks(body)
    server_tools.check_history(exchange)
    if model:
        thinking_blocks.check_signatures(exchange)
    history = read_history(exchange)
    thinking_blocks.require_returned(exchange, history)
    system = [*content_parts(body.get("system") or [])]
    system += [block for _, role, block in model_rules.message_blocks(body) if role == "system"]
    format = body.get("output_config", {}).get("format")
    return Request(history, _join_text(system), tools, _checked_strict_schema(format["schema"]) if format else None)


def read_history(exchange: StrictRequest) -> list[Message]:
    history = StrictHistoryBuilder(_TOOL_NAME, exchange.reasoning_state.pauses)
    turns = [(message["role"], content_parts(message["content"])) for message in exchange.body["messages"]]
    dialogue = (turn for turn in turns if turn[0] != "system")
    for role, group in groupby(dialogue, lambda turn: turn[0]):  # Neighbours of one role count as one turn.
        if role == "assistant":
            history.reply(_read_reply([block for _, blocks in group for block in blocks], exchange))
            continue
        require(role == "user", f"A message has the unknown role {role!r}.")
        for _, blocks in group:
            _read_user(blocks, history)
    return history.finish()


def build_prompt(exchange: StrictRequest) -> MockPrompt:
    """The order, and the settings that the messages' cache depends on, are from Anthropic's guide to caching."""
    body = exchange.body
    shared = [*body.get("tools", ()), *content_parts(body.get("system") or [])]
    blocks = [MockPromptBlock(model_rules.normalize_block(block), bool(block.get("cache_control"))) for block in shared]
    thinking = body.get("thinking") or {}
    model = models.find_claude_model(exchange.name)
    settings = [
        body.get("tool_choice", {"type": "auto"}),
        model_rules.thinking_type(body, model) if model else thinking.get("type"),
        thinking.get("budget_tokens"),
        body.get("output_config", {}).get("effort"),
    ]
    blocks.append(MockPromptBlock(settings, joined=True))
    dropped = thinking_blocks.dropped_block_paths(exchange)
    last_type = ""
    for path, _, block in model_rules.message_blocks(body):
        if path in dropped:
            continue
        # Bedrock counts each of a run of calls or results. Anthropic counts the run once.
        run = block["type"] == last_type and last_type in ("tool_use", "tool_result")
        inside = content_parts(block.get("content") or []) if block["type"] == "tool_result" else []
        marked = any(each.get("cache_control") for each in (block, *inside))
        joined = run and exchange.service.cloud != "aws"
        blocks.append(MockPromptBlock(model_rules.normalize_block(block), marked, joined))
        last_type = block["type"]
    if body.get("cache_control"):
        blocks[-1] = blocks[-1]._replace(breakpoint=True)
    return MockPrompt(blocks, minimum=model.cache_minimum if model else 1024)


def _check_settings(body: Json, version: str) -> None:
    for name in ("temperature", "top_p", "top_k"):
        require(
            version != _NEW_API_VERSION or name not in body,
            f"{name} is not supported under anthropic-version {_NEW_API_VERSION}.",
        )
    rules.check_range(body, "temperature", 0, 1)
    rules.check_range(body, "top_p", 0, 1)
    require(all(stop.strip() for stop in body.get("stop_sequences", ())), "A stop sequence is only whitespace.")
    thinking = body.get("thinking", {"type": "disabled"})
    if thinking["type"] != "disabled":
        require(body.get("temperature", 1) == 1, "temperature may only be 1 with thinking.")
        require(body.get("top_p", 1) >= 0.95, "top_p must be 0.95 or more with thinking.")
    if thinking["type"] == "enabled":
        require(1024 <= thinking["budget_tokens"] < body["max_tokens"], "budget_tokens: from 1024, under max_tokens.")
        require(not model_rules.forces_tool(body), "Thinking may not be enabled when tool_choice forces tool use.")


def _check_blocks(body: Json) -> None:
    blocks = [body, *content_parts(body.get("system") or []), *body.get("tools", ())]
    for message in body["messages"]:
        content = content_parts(message["content"])
        # Citations and server calls cut a reply's text into blocks, of which some may be only a space.
        cut = any(block.get("citations") or block["type"] == "server_tool_use" for block in content)
        blocks += [block for block in content if not (cut and block.get("text", "").isspace())]
    require(sum(bool(block.get("cache_control")) for block in blocks) <= 4, "There may be 4 cache_control at most.")
    require(all(block["text"].strip() for block in blocks if block.get("type") == "text"), "A text block is empty.")
    ids = [block["id"] for block in blocks if block.get("type") == "tool_use"]
    require(len(set(ids)) == len(ids), "tool_use ids must be unique.")
    for id in ids:
        require(_TOOL_USE_ID.fullmatch(id), f"The id {id!r} is illegal.")


def _read_tools(exchange: StrictRequest) -> list[ToolSpec]:
    tools = []
    typed = []
    for index, tool in enumerate(exchange.body.get("tools", ())):
        if tool.get("type") not in (None, "custom"):
            server_tools.declare_tool(exchange, tool, f"tools.{index}")
            typed.append(ToolSpec(tool["name"], "", {"type": "object"}))
            continue
        schema = _checked_strict_schema(tool["input_schema"]) if tool.get("strict") else tool["input_schema"]
        tools.append(ToolSpec(tool["name"], tool.get("description", ""), schema))
    choice = exchange.body.get("tool_choice", {"type": "auto"})
    require(tools or typed or choice["type"] in ("auto", "none"), "There is a tool choice without tools.")
    rules.check_tools([*tools, *typed], _TOOL_NAME, [choice["name"]] if choice["type"] == "tool" else [])
    return tools


def _checked_strict_schema(schema: Json) -> Json:
    rules.check_no_additional_properties(schema)
    rules.check_keywords(schema, _NON_STRICT_KEYWORDS)
    return schema


def _join_text(blocks: list[Json]) -> str:
    return "".join(block["text"] for block in blocks if block["type"] == "text")


def _read_user(blocks: list[Json], history: StrictHistoryBuilder) -> None:
    texts: list[str] = []
    files: list[Attachment] = []
    for block in blocks:
        match block["type"]:
            case "tool_result":
                require(not texts and not files, "Results must come first in their message.")
                text = _join_text(content_parts(block.get("content", "")))
                failed = block.get("is_error", False)
                require(text or not failed, "The content of a result that is an error is empty.")
                history.result(block["tool_use_id"], text, failed or block.get("status") == "failed")
            case "text":
                texts.append(block["text"])
            case "image" | "document":
                files.append(_read_file(block))
            case type:
                raise RequestRejectedError(f"A user's message has a block of the unknown type {type!r}.")
    if texts or files:
        history.user(texts, files)


def _read_file(block: Json) -> Attachment:
    source = block["source"]
    name = block.get("title") or ""
    if source["type"] != "base64":  # Plain text, or a reference that is never fetched.
        return Attachment(source.get("data", "").encode(), source.get("media_type", "*/*"), source.get("url", name))
    file = rules.decode_attachment(source["data"], source["media_type"], name)
    if block["type"] == "document":
        require(file.media_type == rules.PDF_MEDIA_TYPE, f"{file.media_type} is not a supported type of document.")
    else:
        require(file.media_type in rules.IMAGE_SIGNATURES, f"{file.media_type} is not a supported type of image.")
        require(re.match(rules.IMAGE_SIGNATURES[file.media_type], file.data), f"The image is no {file.media_type}.")
    return file


def _read_reply(blocks: list[Json], exchange: StrictRequest) -> Reply:
    text = ""
    reasoning = ""
    calls = []
    server_calls: list[ServerToolCall] = []
    for block in blocks:
        match block["type"]:
            case "thinking" | "redacted_thinking":
                reasoning += thinking_blocks.read_reasoning(exchange, block)
                anywhere = server_calls or exchange.reasoning_state.pauses or models.find_claude_model(exchange.name)
                require(anywhere or thinking_blocks.is_thinking(blocks[0]), "Thinking must come first in its message.")
            case "text":
                text += block["text"]
            case "tool_use":
                calls.append(ToolCall(block["name"], block["input"], block["id"]))
            case "server_tool_use":
                server_calls.append(server_tools.read_call(block, len(text)))
            case type:
                known = server_tools.is_result_block(block)
                require(known, f"An assistant's message has a block of the unknown type {type!r}.")
    paused = blocks[-1]["type"] == "server_tool_use" and not calls
    stop: Literal["pause", "end"] = "pause" if paused else "end"
    return Reply(text, reasoning, tuple(calls), stop=stop, server_tool_calls=tuple(server_calls))


def encode_reply(exchange: StrictRequest, reply: Reply, stop: StrictStopReason) -> Json:
    content = server_tools.pending_result_blocks(exchange, reply)
    if stop != "refusal":
        content += thinking_blocks.reply_blocks(exchange, reply, content)
    content += server_tools.content_blocks(exchange, reply)
    for call in reply.tool_calls:
        content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
    message = {
        "id": "msg_strict",
        "type": "message",
        "role": "assistant",
        "model": exchange.model,
        "content": content,
        "stop_reason": _STOP_REASONS[stop],
        "stop_sequence": None,
        "usage": _encode_usage(reply.usage) | server_tools.usage_field(exchange, reply, content),
    }
    if model_rules.BINDING_BETA in model_rules.requested_betas(exchange):
        message["input_transformations"] = [
            {"type": "thinking_dropped", "path": path, "reason": "prefix_binding_mismatch"}
            for path in thinking_blocks.dropped_block_paths(exchange)
        ]
    return message | server_tools.container_field(exchange, content)


def _encode_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cache_read_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def encode_stream(exchange: StrictRequest, reply: Reply, stop: StrictStopReason) -> Iterator[str]:
    def event(type: str, **fields: Any) -> str:
        return named_sse_event({"type": type} | fields)

    message = encode_reply(exchange, reply, stop)
    end = {name: message.pop(name) for name in ("stop_reason", "container") if name in message}
    so_far = _encode_usage(reply.usage) | {"output_tokens": 1, "output_tokens_details": None}
    yield event("message_start", message=message | {"content": [], "stop_reason": None, "usage": so_far})
    yield event("ping")
    for index, block in enumerate(message["content"]):
        blank, deltas = _block_deltas(block)
        yield event("content_block_start", index=index, content_block=block | blank)
        yield from (event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield event("content_block_stop", index=index)
    yield event("message_delta", delta=end | {"stop_sequence": None}, usage=message["usage"])
    yield event("message_stop")


def _block_deltas(block: Json) -> tuple[Json, list[Json]]:
    """What a block lacks at its start, and the deltas that fill it."""
    match block["type"]:
        case "thinking":
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in split_for_streaming(block["thinking"])]
            signature = {"type": "signature_delta", "signature": block["signature"]}
            return {"thinking": "", "signature": ""}, [*deltas, signature]
        case "text":
            cited = [{"type": "citations_delta", "citation": citation} for citation in block.get("citations", ())]
            deltas = [{"type": "text_delta", "text": piece} for piece in split_for_streaming(block["text"])]
            return {"text": ""} | ({"citations": []} if cited else {}), [*cited, *deltas]
        case "tool_use" | "server_tool_use":
            arguments = split_for_streaming(json.dumps(block["input"])) if block["input"] else []
            return {"input": {}}, [{"type": "input_json_delta", "partial_json": piece} for piece in ["", *arguments]]
        case _:  # The result of a server tool comes whole.
            return {}, []
