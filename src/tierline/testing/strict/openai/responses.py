"""The mock of OpenAI's Responses API. It stores nothing, so each request must carry the whole conversation."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any
from uuid import uuid4

from tierline.core.messages import Reply, Request, ServerToolCall, ToolCall, ToolSpec, Usage
from tierline.testing.strict import rules, server_tool_calls
from tierline.testing.strict.openai import common, models, server_tools
from tierline.testing.strict.prompt_cache import MockPrompt
from tierline.testing.strict.protocol import (
    Json,
    StrictRequest,
    StrictStopReason,
    content_parts,
    named_sse_event,
    split_for_streaming,
)
from tierline.testing.strict.reasoning import MockReasoningState
from tierline.testing.strict.rules import RequestRejectedError, StrictHistoryBuilder, require

ROUTE = re.compile(r"/responses(?:\?.*)?")

_ID_PREFIXES = {
    "reasoning": "rs",
    "function_call": "fc",
    "message": "msg",
    "web_search_call": "ws",
    "code_interpreter_call": "ci",
}
_INCOMPLETE_REASONS = {"length": "max_output_tokens", "refusal": "content_filter"}

encode_error = common.encode_error


def overflow_message(tokens: int, window: int) -> str:
    return "Your input exceeds the context window of this model. Please adjust your input and try again."


def build_prompt(exchange: StrictRequest) -> MockPrompt:
    return common.automatic_cache_prompt(exchange, _input_items(exchange.body), exchange.body.get("instructions") or "")


def read_request(exchange: StrictRequest) -> Request:
    body = exchange.body
    history = StrictHistoryBuilder(common.NAME_PATTERN)
    require(exchange.headers["Authorization"] or exchange.headers["api-key"], "There is no API key.", "auth")
    require("stop" not in body, "Unknown parameter: 'stop'.")
    common.check_sampling(body)
    rules.check_range(body, "max_output_tokens", 16)
    functions = [tool for tool in body.get("tools", ()) if tool["type"] == "function"]
    models.check_request(exchange, (body.get("reasoning") or {}).get("effort"), functions)
    items = _input_items(body)
    _check_ids(items)
    instructions = [body.get("instructions") or ""]
    for by_model, group in groupby(items, _is_model_item):
        if by_model:
            history.reply(_read_reply(list(group), exchange.reasoning_state))
            continue
        for item in group:
            if item["type"] == "function_call_output":
                history.result(item["call_id"], _join_text(item["output"], "input_text"))
            elif item["role"] in ("system", "developer"):
                instructions.append(_join_text(item["content"], "input_text"))
            else:
                _read_user(exchange, item, history)
    exchange.reasoning_state.require_returned(history.finish())
    format = body.get("text", {}).get("format", {})
    output = common.read_output_schema(format) if format.get("type") == "json_schema" else None
    return Request(history.messages, "\n".join(filter(None, instructions)), _read_tools(exchange), output)


def _input_items(body: Json) -> list[Json]:
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    return [{"type": "message"} | item for item in items]


def _is_model_item(item: Json) -> bool:
    model_types = ("reasoning", "function_call", *server_tools.CALL_ITEM_TYPES)
    return item["type"] in model_types or item.get("role") == "assistant"


def _check_ids(items: list[Json]) -> None:
    named = [item for item in items if item.get("id")]
    require(len({item["id"] for item in named}) == len(named), "Duplicate item found: two items have one id.")
    for item in named:
        prefix = _ID_PREFIXES.get(item["type"], "")
        require(item["id"].startswith(prefix), f"The id {item['id']!r} is illegal: it must begin with {prefix!r}.")
    require(all(len(item.get("call_id", "")) <= 64 for item in items), "A call_id may have 64 characters at most.")


def _read_tools(exchange: StrictRequest) -> list[ToolSpec]:
    body = exchange.body
    for index, tool in enumerate(body.get("tools", ())):
        if tool["type"] != "function":
            server_tools.declare_tool(exchange, tool, f"tools[{index}]")
    tools = [common.read_tool(tool) for tool in body.get("tools", ()) if tool["type"] == "function"]
    choice = body.get("tool_choice")
    require(body.get("tools") or choice != "required", "There is a tool choice without tools.")
    named = isinstance(choice, dict) and choice.get("type", "function") == "function"
    rules.check_tools(tools, common.NAME_PATTERN, [body["tool_choice"]["name"]] if named else [])
    return tools


def _join_text(content: Any, type: str) -> str:
    found = content_parts(content, type)
    require(all(part["type"] == type for part in found), f"The parts of this item must have the type {type!r}.")
    return "".join(part["text"] for part in found)


def _read_user(exchange: StrictRequest, item: Json, history: StrictHistoryBuilder) -> None:
    require(item["role"] == "user", f"An item has the unknown role {item['role']!r}.")
    texts = []
    files = []
    for part in content_parts(item["content"], "input_text"):
        match part["type"]:
            case "input_text":
                texts.append(part["text"])
            case "input_image":
                files.append(common.read_image(exchange, part["image_url"]))
            case "input_file":
                files.append(common.read_file(part))
            case type:
                raise RequestRejectedError(f"A user's message has a part of the unknown type {type!r}.")
    history.user(texts, files)


def _read_reply(items: list[Json], reasoning_state: MockReasoningState) -> Reply:
    require(
        items[-1]["type"] != "reasoning",
        f"Item {items[-1].get('id')!r} of type 'reasoning' was provided without its required following item.",
    )
    text = ""
    reasoning = ""
    calls = []
    server_calls = []
    for item in items:
        match item["type"]:
            case "reasoning":
                require(isinstance(item.get("summary"), list), "A reasoning item needs its summary, even if empty.")
                require(item.get("encrypted_content"), "Reasoning is not stored: it needs its encrypted_content.")
                reasoning += reasoning_state.unseal(item["encrypted_content"])
            case "function_call":
                calls.append(ToolCall(item["name"], json.loads(item["arguments"]), item["call_id"]))
            case type if type in server_tools.CALL_ITEM_TYPES:
                server_calls.append(server_tools.read_call(item, len(text)))
            case _:
                text += _join_text(item["content"], "output_text")
    return Reply(text, reasoning, tuple(calls), server_tool_calls=tuple(server_calls))


def encode_reply(exchange: StrictRequest, reply: Reply, stop: StrictStopReason) -> Json:
    reason = _INCOMPLETE_REASONS.get(stop)
    return {
        "id": f"resp_{uuid4().hex}",
        "object": "response",
        "created_at": 1,
        "model": exchange.model,
        "status": "incomplete" if reason else "completed",
        "error": None,
        "incomplete_details": {"reason": reason} if reason else None,
        "output": list(_output_items(exchange, reply)),
        "parallel_tool_calls": True,
        "tool_choice": exchange.body.get("tool_choice", "auto"),
        "tools": exchange.body.get("tools", []),
        "usage": _encode_usage(reply.usage),
    }


def _output_items(exchange: StrictRequest, reply: Reply) -> Iterator[Json]:
    def item(type: str, **fields: Any) -> Json:
        return {"id": f"{_ID_PREFIXES[type]}_{uuid4().hex}", "type": type} | fields

    if reply.reasoning:
        summary = [{"type": "summary_text", "text": reply.reasoning}]
        yield item("reasoning", summary=summary, encrypted_content=exchange.reasoning_state.seal(reply.reasoning))
    for step in server_tool_calls.interleave_text_and_calls(reply):
        if isinstance(step, ServerToolCall):
            yield item(status="completed", **server_tools.call_item(exchange, step, reply))
            continue
        annotations = server_tools.citation_annotations(reply, step)
        content = [{"type": "output_text", "text": reply.text[step], "annotations": annotations, "logprobs": []}]
        phase = "commentary" if reply.tool_calls or step.stop < len(reply.text) else "final_answer"
        yield item("message", role="assistant", status="completed", phase=phase, content=content)
    for call in reply.tool_calls:
        arguments = json.dumps(call.arguments)
        yield item("function_call", status="completed", call_id=call.id, name=call.name, arguments=arguments)


def _encode_usage(usage: Usage) -> Json:
    cache = {"cached_tokens": usage.cache_read_tokens, "cache_write_tokens": usage.cache_write_tokens}
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": cache,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }


def encode_stream(exchange: StrictRequest, reply: Reply, stop: StrictStopReason) -> Iterator[str]:
    for number, (type, fields) in enumerate(_stream_events(encode_reply(exchange, reply, stop))):
        yield named_sse_event({"type": f"response.{type}", "sequence_number": number} | fields)


def _stream_events(response: Json) -> Iterator[tuple[str, Json]]:
    begun: Json = response | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        yield "output_item.added", {"output_index": index, "item": item | _in_progress_fields(item)}
        for type, fields in _item_delta_events(item):
            yield type, {"output_index": index, "item_id": item["id"]} | fields
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _in_progress_fields(item: Json) -> Json:
    if item["type"] == "reasoning":  # As with the real service, this first copy of the content is of no use.
        return {"summary": [], "encrypted_content": item["encrypted_content"][:16]}
    if item["type"] == "message":
        return {"status": "in_progress", "content": []}
    if item["type"] == "function_call":
        return {"status": "in_progress", "arguments": ""}
    return {"status": "in_progress"} | ({"code": "", "outputs": None} if "code" in item else {})


def _item_delta_events(item: Json) -> Iterator[tuple[str, Json]]:
    if item["type"] == "function_call":
        for piece in split_for_streaming(item["arguments"]):
            yield "function_call_arguments.delta", {"delta": piece}
        yield "function_call_arguments.done", {"arguments": item["arguments"]}
        return
    if item["type"] in server_tools.CALL_ITEM_TYPES:
        yield from server_tools.progress_events(item)
        return
    where: Json
    if item["type"] == "reasoning":
        part = item["summary"][0]
        where = {"summary_index": 0}
        outer = "reasoning_summary_part"
        inner = "reasoning_summary_text"
    else:
        part = item["content"][0]
        where = {"content_index": 0}
        outer = "content_part"
        inner = "output_text"
    within: Json = where | ({"logprobs": []} if "logprobs" in part else {})
    blank: Json = {"text": "", "annotations": []} if "annotations" in part else {"text": ""}
    yield f"{outer}.added", where | {"part": part | blank}
    yield from ((f"{inner}.delta", within | {"delta": piece}) for piece in split_for_streaming(part["text"]))
    for index, annotation in enumerate(part.get("annotations", ())):
        yield "output_text.annotation.added", where | {"annotation_index": index, "annotation": annotation}
    yield f"{inner}.done", within | {"text": part["text"]}
    yield f"{outer}.done", where | {"part": part}
