"""Chat Completions. Many services speak it, so a request must satisfy all of them at once."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tierline.core.messages import Attachment, Reply, Request, ToolCall, ToolSpec, Usage
from tierline.testing.strict import openai, openai_models, openrouter, rules
from tierline.testing.strict.caching import Prompt
from tierline.testing.strict.rules import History, RejectedError, require
from tierline.testing.strict.wire import Exchange, Json, Stop, parts, pieces

ROUTE = re.compile(r"/chat/completions(?:\?.*)?")

_FINISH = {"end": "stop", "calls": "tool_calls", "length": "length", "refusal": "content_filter"}

failure = openai.failure


def too_long(tokens: int, window: int) -> str:
    return (
        f"This model's maximum context length is {window} tokens. However, your messages resulted in {tokens} tokens."
    )


def prompt(exchange: Exchange) -> Prompt:
    return openai.prompt(exchange, exchange.body["messages"])


def read(exchange: Exchange) -> Request:
    body, history, instructions = exchange.body, History(openai.NAME), ""
    _check_settings(body)
    openai_models.check(exchange, body.get("reasoning_effort"), [tool["function"] for tool in body.get("tools", ())])
    for index, message in enumerate(body["messages"]):
        match message["role"]:
            case "system" | "developer":
                require(index == 0, f"Message {index} is a system message, but not the first.")
                instructions = _filled(message)
            case "user":
                _read_user(exchange, message["content"], history, f"messages.{index}.user")
            case "assistant":
                history.reply(_reply(exchange, message, index))
            case "tool":
                history.result(message["tool_call_id"], _filled(message))
            case role:
                raise RejectedError(f"Message {index} has the unknown role {role!r}.")
    messages = history.finish()
    if not openrouter.claude_model(exchange):
        exchange.thoughts.require_returned(messages)
    format = body.get("response_format", {})
    output = openai.output(format["json_schema"]) if format.get("type") == "json_schema" else None
    return Request(messages, instructions, _tools(body), output)


def _check_settings(body: Json) -> None:
    openai.check_sampling(body)
    require(body.get("stream") or not body.get("stream_options"), "stream_options is only for a stream.")
    require(not {"max_tokens", "max_completion_tokens"} <= set(body), "Set only one limit on tokens.")
    require(not isinstance(body.get("stop"), list) or len(body["stop"]) <= 4, "There may be 4 stop sequences at most.")


def _tools(body: Json) -> list[ToolSpec]:
    require(body.get("tools") != [], "The list of tools is empty.")
    tools = [openai.tool(tool["function"]) for tool in body.get("tools", ())]
    choice = body.get("tool_choice")
    require(tools or not choice, "There is a tool choice without tools.")
    rules.check_tools(tools, openai.NAME, [choice["function"]["name"]] if isinstance(choice, dict) else [])
    return tools


def _text(content: Any) -> str:
    return "".join(part["text"] for part in parts(content or ""))


def _filled(message: Json) -> str:
    text = _text(message.get("content"))
    require(text.strip(), f"A message of the role {message['role']} is empty.")
    return text


def _read_user(exchange: Exchange, content: Any, history: History, path: str) -> None:
    texts, files = [], []
    for part in parts(content):
        match part["type"]:
            case "text":
                texts.append(part["text"])
            case "image_url":
                files.append(openai.image(exchange, part["image_url"]["url"]))
            case "file" if exchange.host == "azure":
                message = "Invalid Value: 'file'. This model does not support file content types."
                raise RejectedError(message, code="invalid_value", param="messages")
            case "file" if exchange.host == "mistral":  # Its files are uploaded first.
                if "file_id" not in part:
                    raise RejectedError("file_id: Field required", status=422, param=f"{path}.content.file.file_id")
                files.append(Attachment(b"", "*/*", part["file_id"]))
            case "document_url" if exchange.host == "mistral":
                files.append(_document(part["document_url"], part.get("document_name") or ""))
            case "file":
                files.append(openai.file(part["file"]))
            case type:
                raise RejectedError(f"A user's message has a part of the unknown type {type!r}.")
    history.user(texts, files)


def _document(url: str, name: str) -> Attachment:
    if url.startswith(("http://", "https://")):
        return Attachment(b"", "*/*", url)  # It is never fetched.
    return openai.inline(url, name)


def _reply(exchange: Exchange, message: Json, index: int) -> Reply:
    require(message.get("tool_calls") != [], "A list of calls is empty.")
    made = [(call["id"], call["function"]) for call in message.get("tool_calls") or ()]
    require(all(len(id) <= 40 for id, _ in made), "The id of a call may have 40 characters at most.")
    calls = tuple(ToolCall(function["name"], json.loads(function["arguments"]), id) for id, function in made)
    if openrouter.claude_model(exchange):
        return Reply(_text(message.get("content")), openrouter.reasoning(exchange, index), calls)
    if exchange.host != "mistral":
        return Reply(_text(message.get("content")), message.get(_reasoning_field(exchange)) or "", calls)
    path = f"messages.{index}.assistant"
    for name in ("reasoning_content", "reasoning"):
        if name in message:
            raise RejectedError(f"{name}: Extra inputs are not permitted", status=422, param=f"{path}.{name}")
    chunks = parts(message.get("content") or "")
    thoughts = [inner["text"] for chunk in chunks if chunk["type"] == "thinking" for inner in chunk["thinking"]]
    return Reply(_text([chunk for chunk in chunks if chunk["type"] != "thinking"]), "".join(thoughts), calls)


def _thinking(exchange: Exchange, text: str) -> Json:
    """Mistral's thinking is a chunk of the content (mistralai's ThinkChunk)."""
    if exchange.host == "mistral":
        return {"content": [{"type": "thinking", "thinking": parts(text)}]}
    if openrouter.claude_model(exchange):
        return openrouter.details(exchange, text)
    return {_reasoning_field(exchange): text}


def _reasoning_field(exchange: Exchange) -> str:
    """From cerebras-cloud-sdk 2.0.0 and Ollama's openai/openai.go."""
    return "reasoning" if exchange.service.name in ("cerebras", "ollama") else "reasoning_content"


def whole(exchange: Exchange, reply: Reply, stop: Stop) -> Json:
    message: Json = {"role": "assistant", "content": reply.text or None}
    if reply.reasoning:
        message |= _thinking(exchange, reply.reasoning)
        if reply.text and isinstance(message["content"], list):
            message["content"] += parts(reply.text)
    if reply.tool_calls:
        message["tool_calls"] = [_call(call, json.dumps(call.arguments)) for call in reply.tool_calls]
    choice = {"index": 0, "message": message, "finish_reason": _FINISH[stop]}
    return _envelope(exchange, "chat.completion", choices=[choice], usage=_usage(reply.usage))


def stream(exchange: Exchange, reply: Reply, stop: Stop) -> Iterator[str]:
    def event(**fields: Any) -> str:
        return f"data: {json.dumps(_envelope(exchange, 'chat.completion.chunk', **fields))}\n\n"

    def chunk(finish: str | None = None, **delta: Any) -> str:
        return event(choices=[{"index": 0, "delta": delta, "finish_reason": finish}], usage=None)

    yield chunk(role="assistant", content=None)
    is_signed = reply.reasoning and openrouter.claude_model(exchange)  # A signature covers the whole text.
    thoughts = [reply.reasoning] if is_signed else pieces(reply.reasoning)
    yield from (chunk(**_thinking(exchange, piece)) for piece in thoughts)
    yield from (chunk(content=piece) for piece in pieces(reply.text))
    for index, call in enumerate(reply.tool_calls):
        yield chunk(tool_calls=[{"index": index} | _call(call, "")])
        for piece in pieces(json.dumps(call.arguments)):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
    yield chunk(_FINISH[stop])
    if exchange.host == "mistral" or (exchange.body.get("stream_options") or {}).get("include_usage"):
        yield event(choices=[], usage=_usage(reply.usage))
    yield "data: [DONE]\n\n"


def _envelope(exchange: Exchange, kind: str, **fields: Any) -> Json:
    return {"id": "chatcmpl-strict", "object": kind, "created": 1, "model": exchange.model} | fields


def _call(call: ToolCall, arguments: str) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _usage(usage: Usage) -> Json:
    cache = {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": cache,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
