"""The mock of the Chat Completions API. Many services use it, so a request must satisfy all of them at once."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tierline.core.messages import Attachment, Reply, Request, ToolCall, ToolSpec, Usage
from tierline.testing.strict import rules
from tierline.testing.strict.openai import common, models, openrouter
from tierline.testing.strict.prompt_cache import MockPrompt
from tierline.testing.strict.protocol import Json, StrictRequest, StrictStopReason, content_parts, split_for_streaming
from tierline.testing.strict.rules import RequestRejectedError, StrictHistoryBuilder, require

ROUTE = re.compile(r"/chat/completions(?:\?.*)?")

_FINISH_REASONS = {"end": "stop", "calls": "tool_calls", "length": "length", "refusal": "content_filter"}

encode_error = common.encode_error


def overflow_message(tokens: int, window: int) -> str:
    return (
        f"This model's maximum context length is {window} tokens. However, your messages resulted in {tokens} tokens."
    )


def build_prompt(exchange: StrictRequest) -> MockPrompt:
    return common.automatic_cache_prompt(exchange, exchange.body["messages"])


def read_request(exchange: StrictRequest) -> Request:
    body = exchange.body
    history = StrictHistoryBuilder(common.NAME_PATTERN)
    instructions = ""
    _check_settings(body)
    models.check_request(exchange, body.get("reasoning_effort"), [tool["function"] for tool in body.get("tools", ())])
    for index, message in enumerate(body["messages"]):
        match message["role"]:
            case "system" | "developer":
                require(index == 0, f"Message {index} is a system message, but not the first.")
                instructions = _required_text(message)
            case "user":
                _read_user(exchange, message["content"], history, f"messages.{index}.user")
            case "assistant":
                history.reply(_read_reply(exchange, message, index))
            case "tool":
                history.result(message["tool_call_id"], _required_text(message))
            case role:
                raise RequestRejectedError(f"Message {index} has the unknown role {role!r}.")
    messages = history.finish()
    if not openrouter.claude_model(exchange):
        exchange.reasoning_state.require_returned(messages)
    format = body.get("response_format", {})
    output = common.read_output_schema(format["json_schema"]) if format.get("type") == "json_schema" else None
    return Request(messages, instructions, _read_tools(body), output)


def _check_settings(body: Json) -> None:
    common.check_sampling(body)
    require(body.get("stream") or not body.get("stream_options"), "stream_options is only for a stream.")
    require(not {"max_tokens", "max_completion_tokens"} <= set(body), "Set only one limit on tokens.")
    require(not isinstance(body.get("stop"), list) or len(body["stop"]) <= 4, "There may be 4 stop sequences at most.")


def _read_tools(body: Json) -> list[ToolSpec]:
    require(body.get("tools") != [], "The list of tools is empty.")
    tools = [common.read_tool(tool["function"]) for tool in body.get("tools", ())]
    choice = body.get("tool_choice")
    require(tools or not choice, "There is a tool choice without tools.")
    rules.check_tools(tools, common.NAME_PATTERN, [choice["function"]["name"]] if isinstance(choice, dict) else [])
    return tools


def _join_text(content: Any) -> str:
    return "".join(part["text"] for part in content_parts(content or ""))


def _required_text(message: Json) -> str:
    text = _join_text(message.get("content"))
    require(text.strip(), f"A message of the role {message['role']} is empty.")
    return text


def _read_user(exchange: StrictRequest, content: Any, history: StrictHistoryBuilder, path: str) -> None:
    texts = []
    files = []
    for part in content_parts(content):
        match part["type"]:
            case "text":
                texts.append(part["text"])
            case "image_url":
                files.append(common.read_image(exchange, part["image_url"]["url"]))
            case "file" if exchange.host == "azure":
                message = "Invalid Value: 'file'. This model does not support file content types."
                raise RequestRejectedError(message, code="invalid_value", param="messages")
            case "file" if exchange.host == "mistral":  # Its files are uploaded first.
                if "file_id" not in part:
                    param = f"{path}.content.file.file_id"
                    raise RequestRejectedError("file_id: Field required", status=422, param=param)
                files.append(Attachment(b"", "*/*", part["file_id"]))
            case "document_url" if exchange.host == "mistral":
                files.append(_read_document(part["document_url"], part.get("document_name") or ""))
            case "file":
                files.append(common.read_file(part["file"]))
            case type:
                raise RequestRejectedError(f"A user's message has a part of the unknown type {type!r}.")
    history.user(texts, files)


def _read_document(url: str, name: str) -> Attachment:
    if url.startswith(("http://", "https://")):
        return Attachment(b"", "*/*", url)  # It is never fetched.
    return common.read_data_url(url, name)


def _read_reply(exchange: StrictRequest, message: Json, index: int) -> Reply:
    require(message.get("tool_calls") != [], "A list of calls is empty.")
    functions = [(call["id"], call["function"]) for call in message.get("tool_calls") or ()]
    require(all(len(id) <= 40 for id, _ in functions), "The id of a call may have 40 characters at most.")
    calls = tuple(ToolCall(function["name"], json.loads(function["arguments"]), id) for id, function in functions)
    if openrouter.claude_model(exchange):
        return Reply(_join_text(message.get("content")), openrouter.read_reasoning(exchange, index), calls)
    if exchange.host != "mistral":
        return Reply(_join_text(message.get("content")), message.get(_reasoning_field(exchange)) or "", calls)
    path = f"messages.{index}.assistant"
    for name in ("reasoning_content", "reasoning"):
        if name in message:
            raise RequestRejectedError(f"{name}: Extra inputs are not permitted", status=422, param=f"{path}.{name}")
    chunks = content_parts(message.get("content") or "")
    pieces = [inner["text"] for chunk in chunks if chunk["type"] == "thinking" for inner in chunk["thinking"]]
    return Reply(_join_text([chunk for chunk in chunks if chunk["type"] != "thinking"]), "".join(pieces), calls)


def _encode_reasoning(exchange: StrictRequest, text: str) -> Json:
    """Mistral's thinking is a chunk of the content (mistralai's ThinkChunk)."""
    if exchange.host == "mistral":
        return {"content": [{"type": "thinking", "thinking": content_parts(text)}]}
    if openrouter.claude_model(exchange):
        return openrouter.reasoning_fields(exchange, text)
    return {_reasoning_field(exchange): text}


def _reasoning_field(exchange: StrictRequest) -> str:
    """From cerebras-cloud-sdk 2.0.0 and Ollama's openai/openai.go."""
    return "reasoning" if exchange.service.name in ("cerebras", "ollama") else "reasoning_content"


def encode_reply(exchange: StrictRequest, reply: Reply, stop: StrictStopReason) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or None}
    if reply.reasoning:
        message |= _encode_reasoning(exchange, reply.reasoning)
        if reply.text and isinstance(message["content"], list):
            message["content"] += content_parts(reply.text)
    if reply.tool_calls:
        message["tool_calls"] = [_encode_call(call, json.dumps(call.arguments)) for call in reply.tool_calls]
    choice = {"index": 0, "message": message, "finish_reason": _FINISH_REASONS[stop]}
    return _envelope(exchange, "chat.completion", choices=[choice], usage=_encode_usage(reply.usage))


def encode_stream(exchange: StrictRequest, reply: Reply, stop: StrictStopReason) -> Iterator[str]:
    def event(**fields: Any) -> str:
        return f"data: {json.dumps(_envelope(exchange, 'chat.completion.chunk', **fields))}\n\n"

    def chunk(finish: str | None = None, **delta: Any) -> str:
        return event(choices=[{"index": 0, "delta": delta, "finish_reason": finish}], usage=None)

    yield chunk(role="assistant", content=None)
    is_signed = reply.reasoning and openrouter.claude_model(exchange)  # A signature covers the whole text.
    pieces = [reply.reasoning] if is_signed else split_for_streaming(reply.reasoning)
    yield from (chunk(**_encode_reasoning(exchange, piece)) for piece in pieces)
    yield from (chunk(content=piece) for piece in split_for_streaming(reply.text))
    for index, call in enumerate(reply.tool_calls):
        yield chunk(tool_calls=[{"index": index} | _encode_call(call, "")])
        for piece in split_for_streaming(json.dumps(call.arguments)):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
    yield chunk(_FINISH_REASONS[stop])
    if exchange.host == "mistral" or (exchange.body.get("stream_options") or {}).get("include_usage"):
        yield event(choices=[], usage=_encode_usage(reply.usage))
    yield "data: [DONE]\n\n"


def _envelope(exchange: StrictRequest, kind: str, **fields: Any) -> Json:
    return {"id": "chatcmpl-strict", "object": kind, "created": 1, "model": exchange.model} | fields


def _encode_call(call: ToolCall, arguments: str) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _encode_usage(usage: Usage) -> Json:
    cache = {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": cache,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
